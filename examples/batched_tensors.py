"""Many envs at once, with everything kept as tensors on the device."""

import gymnasium as gym

import flowsim_gym  # noqa: F401

envs = gym.make_vec("FlowSim-NavSim-v0", num_envs=64, scenes="builtin:test", tensors=True, autoreset_mode="SameStep")
obs, info = envs.reset(seed=0)
failures = episodes = 0
for _ in range(32):
    obs, reward, terminated, truncated, info = envs.step(envs.plan(obs))
    failures += terminated.sum()
    episodes += (terminated | truncated).sum()
print(f"{failures} failures in {episodes} episodes")
