"""Which agents the adversaries of an episode take over, and what they see from there."""

import math

import torch
from torch import Tensor

from flowsim_gym.sim.adversaries import rate_agents
from flowsim_gym.sim.adversary_view import FEATURES, write_views
from flowsim_gym.sim.noise import uniform
from flowsim_gym.sim.simulator import Simulator


def ratings_of(simulator: Simulator, mask: Tensor) -> Tensor:
    """The lower, the sooner an agent could get in the ego's way; infinity if it cannot be taken over. (envs, agents)"""
    agents = max(simulator.state.agents.shape[1], simulator.seats)
    ratings = torch.full((simulator.envs, agents), math.inf, device=simulator.device)
    simulator.run(rate_agents, mask, ratings)
    return ratings


def choose_agents(simulator: Simulator, keys: Tensor, mask: Tensor, share: float) -> Tensor:
    """The best rated, give or take some chance; -1 where there are too few, and in all but `share` of episodes."""
    ratings = ratings_of(simulator, mask)
    chance: Tensor = uniform(keys[:, None], -3 - torch.arange(1 + ratings.shape[1], device=keys.device))  # type: ignore
    best, agents = (ratings * (0.3 + chance[:, 1:])).topk(simulator.seats, largest=False)
    return agents.where(best.isfinite() & (chance[:, :1] <= share), -1)


def views_of(simulator: Simulator, steps_left: Tensor) -> Tensor:
    views = torch.zeros(simulator.envs, simulator.seats, FEATURES, device=simulator.device)
    simulator.run(write_views, steps_left, views)
    return views
