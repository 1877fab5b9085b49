"""Which agents the adversaries of an episode take over, and what they see from there."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from flowsim_gym.sim.adversaries import rate_agents, take_over
from flowsim_gym.sim.adversary_view import FEATURES, write_views
from flowsim_gym.sim.kernels import launch
from flowsim_gym.sim.noise import uniform
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState

SPARE_CANDIDATES = 7  # beyond one for each seat, where a critic chooses


def ratings_of(simulator: Simulator, mask: Tensor) -> Tensor:
    """The lower, the sooner an agent could get in the ego's way; infinity if it cannot be taken over. (envs, agents)"""
    agents = max(simulator.state.agents.shape[1], simulator.seats + SPARE_CANDIDATES)
    ratings = torch.full((simulator.envs, agents), math.inf, device=simulator.device)
    simulator.run(rate_agents, mask, ratings)
    return ratings


def choose_agents(
    simulator: Simulator,
    keys: Tensor,
    mask: Tensor,
    share: float,
    steps: Tensor,
    critic: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """The best rated, give or take some chance; or those of them from which a `critic` expects most. (envs, seats)

    It is -1 where there are too few, and in all but `share` of the episodes, which last `steps`.
    """
    ratings = ratings_of(simulator, mask)
    chance: Tensor = uniform(keys[:, None], -3 - torch.arange(1 + ratings.shape[1], device=keys.device))  # type: ignore
    count = simulator.seats + (0 if critic is None else SPARE_CANDIDATES)
    best, agents = (ratings * (0.3 + chance[:, 1:])).topk(count, largest=False)
    agents = agents.where(best.isfinite() & (chance[:, :1] <= share), -1)
    if critic is None:
        return agents
    state = simulator.state
    seats = state.adversaries.new_full((*agents.shape, state.adversaries.shape[2]), -1)
    trial = state._replace(agents=state.agents.clone(), adversaries=seats)
    launch(take_over, simulator.envs, simulator.device, simulator.bank.slots, trial, mask, agents)
    values = critic(views_of(simulator, steps, trial))[..., 0].masked_fill(agents < 0, -math.inf)
    return agents.gather(1, values.topk(simulator.seats).indices)


def views_of(simulator: Simulator, steps_left: Tensor, state: SimState) -> Tensor:
    views = torch.zeros(*state.adversaries.shape[:2], FEATURES, device=simulator.device)
    launch(write_views, simulator.envs, simulator.device, simulator.bank.slots, state, steps_left, views)
    return views
