"""The frozen planner drives one episode on predicted latents."""

import gymnasium as gym

import flowsim_gym  # noqa: F401

env = gym.make("FlowSim-NavSim-v0", scenes="builtin:test")
obs, info = env.reset(seed=0, options={"horizon_s": 8.0})
while info["end"] is None:
    obs, reward, terminated, truncated, info = env.step(env.unwrapped.plan(obs))
print(f"{info['scene']}: {info['end']} after {info['progress_m']:.1f} m")
