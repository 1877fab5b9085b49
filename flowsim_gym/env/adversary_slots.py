"""Which agents the adversaries of an episode take over, what they see from there, and what a policy makes them do."""

import math

import torch
from torch import Tensor

from flowsim_gym.env.adversary_policy import Adversary, AdversaryPolicy
from flowsim_gym.env.anchors import FRAME, HORIZON, KEY
from flowsim_gym.errors import InputError
from flowsim_gym.sim.adversaries import rate_agents, take_over
from flowsim_gym.sim.adversary_view import FEATURES, write_views
from flowsim_gym.sim.kernels import launch
from flowsim_gym.sim.noise import uniform
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState

SPARE_CANDIDATES = 7  # beyond one for each seat, where a critic chooses


class AdversarySlots:
    """A simulator's adversaries. `draws` are the episodes', as `anchors` lays them out."""

    def __init__(self, simulator: Simulator, policy: Adversary | None) -> None:
        self.simulator, self.policy = simulator, policy

    def ratings(self, mask: Tensor) -> Tensor:
        """The lower, the sooner an agent could be in the ego's way; infinity if it cannot be taken. (envs, agents)"""
        simulator = self.simulator
        agents = max(simulator.state.agents.shape[1], simulator.adversary_slots + SPARE_CANDIDATES)
        ratings = torch.full((simulator.envs, agents), math.inf, device=simulator.device)
        simulator.run(rate_agents, mask, ratings)
        return ratings

    @torch.no_grad()
    def choose(self, episode_specs: Tensor, mask: Tensor, share: float) -> Tensor:
        """The best rated agents, give or take some chance; or those from which the policy's critic expects most.

        It is -1 where there are too few, and in all but `share` of the episodes. (envs, seats)
        """
        simulator, state, ratings = self.simulator, self.simulator.state, self.ratings(mask)
        critic = self.policy.critic if isinstance(self.policy, AdversaryPolicy) else None
        numbers = -3 - torch.arange(1 + ratings.shape[1], device=simulator.device)
        chance: Tensor = uniform(episode_specs[:, KEY, None], numbers)  # type: ignore[arg-type, assignment]
        count = simulator.adversary_slots + (0 if critic is None else SPARE_CANDIDATES)
        best, agents = (ratings * (0.3 + chance[:, 1:])).topk(count, largest=False)
        agents = agents.where(best.isfinite() & (chance[:, :1] <= share), -1)
        if critic is None:
            return agents
        candidates = state.adversaries.new_full((*agents.shape, state.adversaries.shape[2]), -1)
        trial = state._replace(agents=state.agents.clone(), adversaries=candidates)
        launch(take_over, simulator.envs, simulator.device, simulator.scene_batch.slots, trial, mask, agents)
        values = critic(self.views(episode_specs, trial))[..., 0].masked_fill(agents < 0, -math.inf)
        return agents.gather(1, values.topk(simulator.adversary_slots).indices)

    def views(self, episode_specs: Tensor, state: SimState | None = None) -> Tensor:
        """What the adversaries observe, now or in another `state`. (envs, seats, 79)"""
        simulator, state = self.simulator, state or self.simulator.state
        views = torch.zeros(*state.adversaries.shape[:2], FEATURES, device=simulator.device)
        steps_left = episode_specs[:, FRAME] + episode_specs[:, HORIZON] - state.frame
        launch(write_views, simulator.envs, simulator.device, simulator.scene_batch.slots, state, steps_left, views)
        return views

    @torch.no_grad()
    def actions(self, episode_specs: Tensor) -> Tensor | None:
        """The policy's, if there is one and it has seats. (envs, seats, 2)"""
        if not self.simulator.adversary_slots or self.policy is None:
            return None
        views = self.views(episode_specs).flatten(0, 1)
        if not isinstance(actions := self.policy(views), Tensor) or actions.shape != (len(views), 2):
            raise InputError("An adversary must turn a tensor of observations (batch, 79) into actions (batch, 2).")
        if actions.is_cpu and not actions.isfinite().all():  # on a GPU, looking would wait for it
            raise InputError("The adversary's actions hold NaN or infinity, so the env did not move. Check it.")
        return actions.nan_to_num().view(self.simulator.envs, -1, 2)
