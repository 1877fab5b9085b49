"""For stable-baselines3: a native `VecEnv`, a policy that starts as the planner, and rollout storage for latents."""

from flowsim_gym.sb3.buffer import LatentRolloutBuffer
from flowsim_gym.sb3.policy import PlannerPolicy, make_ppo
from flowsim_gym.sb3.vec_env import FlowSimVecEnv, make_vec_env

__all__ = ["FlowSimVecEnv", "LatentRolloutBuffer", "PlannerPolicy", "make_ppo", "make_vec_env"]
