"""The actor of adversaries: which agents they take over, what they see from there, and what a policy makes them do."""

import math
from typing import Any

import torch
from torch import Tensor

from flowsim_gym.env.actors import Actor
from flowsim_gym.env.adversary_policy import Adversary, AdversaryPolicy
from flowsim_gym.env.state import EpisodeSpecs
from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Tensors
from flowsim_gym.sim.adversaries import rate_agents, take_over
from flowsim_gym.sim.adversary_view import FEATURES, write_views
from flowsim_gym.sim.kernels import launch
from flowsim_gym.sim.noise import uniform
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState

SPARE_CANDIDATES = 7  # beyond one for each slot, where a critic chooses


class AdversarySlots(Actor):
    """Takes over `count` agents in a share of episodes. Without a `policy`, a step must be given their actions."""

    role = "adversary"

    def __init__(self, count: int, policy: Adversary | None = None, attacked_share: float = 1.0) -> None:
        self.adversary_slots, self.policy, self.attacked_share = count, policy, attacked_share
        self.name = "" if policy is None else getattr(policy, "name", "custom")

    def init(self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, state: Tensors) -> Tensors:
        if self.adversary_slots and self.attacked_share:
            simulator.take_over(self.choose(simulator, specs, mask, self.attacked_share), mask)
        return state

    def act(
        self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, state: Tensors
    ) -> tuple[dict[str, Any], Tensors]:
        steered = self.adversary_slots and self.policy is not None
        return {"actions": self.actions(simulator, specs)} if steered else {}, state

    @torch.no_grad()
    def choose(self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, share: float = 1.0) -> Tensor:
        """Return the best rated agents, give or take some chance, or those from which the policy's critic expects most.

        It is -1 where there are too few, and in all but `share` of the episodes. (envs, slots)
        """
        state, ratings = simulator.state, rate_for_attack(simulator, mask)
        critic = self.policy.critic if isinstance(self.policy, AdversaryPolicy) else None
        numbers = -3 - torch.arange(1 + ratings.shape[1], device=simulator.device)
        chance: Tensor = uniform(specs.key[:, None], numbers)  # type: ignore[arg-type, assignment]
        count = self.adversary_slots + (0 if critic is None else SPARE_CANDIDATES)
        best, agents = (ratings * (0.3 + chance[:, 1:])).topk(count, largest=False)
        agents = agents.where(best.isfinite() & (chance[:, :1] <= share), -1)
        if critic is None:
            return agents
        candidates = state.adversaries.new_full((*agents.shape, state.adversaries.shape[2]), -1)
        trial = state._replace(agents=state.agents.clone(), adversaries=candidates)
        launch(take_over, simulator.envs, simulator.device, simulator.scene_batch.slots, trial, mask, agents)
        values = critic(adversary_views(simulator, specs, trial))[..., 0].masked_fill(agents < 0, -math.inf)
        return agents.gather(1, values.topk(self.adversary_slots).indices)

    @torch.no_grad()
    def actions(self, simulator: Simulator, specs: EpisodeSpecs) -> Tensor:
        """Return what the policy does now. (envs, slots, 2)"""
        assert self.policy is not None
        views = adversary_views(simulator, specs).flatten(0, 1)
        if not isinstance(actions := self.policy(views), Tensor) or actions.shape != (len(views), 2):
            raise InputError("An adversary must turn a tensor of observations (batch, 79) into actions (batch, 2).")
        return actions.reshape(simulator.envs, -1, 2)


def rate_for_attack(simulator: Simulator, mask: Tensor) -> Tensor:
    """Rate each agent lower, the sooner it could be in the ego's way; infinity if it cannot be taken. (envs, agents)"""
    agents = max(simulator.state.agents.shape[1], simulator.adversary_slots + SPARE_CANDIDATES)
    ratings = torch.full((simulator.envs, agents), math.inf, device=simulator.device)
    simulator.run(rate_agents, mask, ratings)
    return ratings


def adversary_views(simulator: Simulator, specs: EpisodeSpecs, state: SimState | None = None) -> Tensor:
    """Return what the adversaries observe, now or in another `state`. (envs, slots, 79)"""
    state = state or simulator.state
    views = torch.zeros(*state.adversaries.shape[:2], FEATURES, device=simulator.device)
    steps_left = specs.first_frame + specs.horizon - state.frame
    launch(write_views, simulator.envs, simulator.device, simulator.scene_batch.slots, state, steps_left, views)
    return views
