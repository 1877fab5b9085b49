"""For stable-baselines3: a native `VecEnv`, a policy that starts as the planner, and rollout storage for latents."""

from flowsim_gym.sb3.adversaries import AdversaryVecEnv, make_adversary_vec_env, save_adversary
from flowsim_gym.sb3.buffer import LatentRolloutBuffer
from flowsim_gym.sb3.policy import PlannerPolicy, make_ppo
from flowsim_gym.sb3.vec_env import FlowSimVecEnv, make_vec_env

__all__ = [
    "AdversaryVecEnv",
    "FlowSimVecEnv",
    "LatentRolloutBuffer",
    "PlannerPolicy",
    "make_adversary_vec_env",
    "make_ppo",
    "make_vec_env",
    "save_adversary",
]
