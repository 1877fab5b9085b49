"""Closed-loop driving on an end-to-end planner's own latents. Importing this package registers the envs."""

import gymnasium

gymnasium.register(
    "FlowSim-NavSim-v0",
    entry_point="flowsim_gym.env.single:FlowSimEnv",
    vector_entry_point="flowsim_gym.env.vector:FlowSimVectorEnv",
    # The passive checker only repeats the tests, and breaks for good when an env's first reset or step is refused.
    disable_env_checker=True,
)
