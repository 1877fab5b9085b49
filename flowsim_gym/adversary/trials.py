"""Plays the planner and the expert against one adversary each, a batch at a time, and says which trials to keep."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.adversary.escape import AFTERMATH, BRAKING, Escapes, Expert
from flowsim_gym.env import anchors as a
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.settings import horizon_steps
from flowsim_gym.env.state import COLLISION, OFF_ROAD, RUNNING
from flowsim_gym.evaluation.episodes import check_plans
from flowsim_gym.sim import state as s

LEAST_CONTACT_MPS = 1.5  # a slower ego only nudges, and whether it does depends on the predictor's smallest errors


class Played(NamedTuple):
    """The planner's episodes. Each has the envs as its first axis."""

    end: np.ndarray
    steps: np.ndarray
    events: np.ndarray  # (envs, 17), of its last step
    blamed: np.ndarray  # bool: the ego failed beyond doubt, and the adversary committed no foul
    danger: np.ndarray  # from 0 to 1 for a near miss, and above that for a crash
    ego: Tensor  # (envs, steps + 1, 11)
    actions: Tensor  # (envs, steps, 2), the adversary's


class Trials:
    """Every episode has the noise of one seed, so a kept one can be played again anywhere in any batch."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine, self.seed, self._expert = engine, seed, Expert(engine)
        self.steps = horizon_steps(engine.settings.horizon_s)[0]
        self.last_step = self.steps - AFTERMATH  # by which the planner must fail

    def begin(self, rows: np.ndarray, wanted: np.ndarray | None = None) -> Tensor:
        """Start at these anchors, or at the `wanted` ones of them. Returns which envs are in play."""
        mask = np.zeros(self.engine.envs, bool)
        mask[: len(rows)] = True if wanted is None else wanted
        self.engine.reset_at([self.seed] * self.engine.envs, np.resize(rows, (self.engine.envs, 4)), mask)
        playing = torch.from_numpy(mask).to(self.engine.device)
        self.engine.abandon(~playing)
        return playing

    def planner(
        self, playing: Tensor, steps: int, agents: Tensor | None = None, actions: Tensor | None = None
    ) -> Played:
        """Play on from `begin`. An adversary with no `actions` follows the engine's policy, and then brakes."""
        engine, sim = self.engine, self.engine.simulator.state
        if agents is not None:
            engine.simulator.take_over(self._padded(agents)[:, None], playing)
        taken = sim.status.new_tensor(BRAKING).repeat(engine.envs, self.steps, 1)
        taken = taken if actions is None else self._padded(actions)
        ego, lived, near = [sim.ego.clone()], torch.zeros_like(engine.state.end), torch.zeros_like(sim.status[:, 0])
        for number in range(steps):
            if (running := engine.state.end == RUNNING).any():
                if agents is not None and actions is None:
                    taken[running, number] = engine.adversary_slots.actions(engine.state.episode_specs)[running, 0]  # type: ignore[index]
                engine.step(check_plans(engine, engine.own_plans()), None, taken[:, number, None])
                near, lived = near.maximum(sim.adversaries[:, 0, s.NEAR_MISS] * running), lived + running
            ego.append(sim.ego.clone())
        end, fair, contact_mps = engine.state.end, sim.adversaries[:, 0, s.OUT] == 0, sim.events[:, s.CONTACT_MPS]
        blamed = fair & ((end == OFF_ROAD) | ((end == COLLISION) & (contact_mps >= LEAST_CONTACT_MPS)))
        danger = fair * near.where(end != COLLISION, 1 + contact_mps / 10)
        arrays = (each.cpu().numpy().copy() for each in (end, lived, sim.events, blamed, danger))
        return Played(*arrays, torch.stack(ego, 1), taken)  # type: ignore[call-arg, arg-type]

    def expert(self, rows: np.ndarray, agents: Tensor, actions: Tensor, wanted: np.ndarray | None = None) -> Escapes:
        """`rows` must have their slots."""
        starts, steps = torch.from_numpy(rows).to(agents.device), torch.full_like(agents, self.steps)
        if wanted is not None:
            steps = steps * torch.from_numpy(wanted).to(agents.device)
        return self._expert.play(*map(self._padded, (starts[:, a.SLOT], starts[:, a.FRAME], agents, actions, steps)))

    def _padded(self, values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(self.engine.envs - len(values), *values.shape[1:])])
