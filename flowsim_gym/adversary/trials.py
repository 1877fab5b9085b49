"""Plays the planner and the expert against one adversary each, a batch at a time, and says how each trial went."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.adversary.escape import AFTERMATH, BRAKING, Escapes, Expert, stack_steps
from flowsim_gym.env.adversary_slots import AdversarySlots
from flowsim_gym.env.ends import ENDED_IN_COLLISION, is_failure
from flowsim_gym.env.engine import CULPRITS, Engine
from flowsim_gym.env.finite_check import all_finite
from flowsim_gym.evaluation.episodes import check_plans
from flowsim_gym.sim import state as s
from flowsim_gym.sim.rollout import rollout

LEAST_CONTACT_MPS = 1.5  # a slower ego only nudges, and whether it does depends on the predictor's smallest errors


class Played(NamedTuple):
    """How the planner's episodes went. Each field has the envs as its first axis."""

    end: np.ndarray
    steps: np.ndarray
    events: np.ndarray  # (envs, 17), of its last step
    blamed: np.ndarray  # bool: the ego failed, by more than a nudge, and the adversary committed no foul
    danger: np.ndarray  # from 0 to 1 for a near miss, and above that for a crash
    ego: Tensor  # (envs, steps + 1, 11)
    actions: Tensor  # (envs, steps, 2), the adversary's


class Trials:
    """Plays rollouts. Every episode has the noise of one seed, so a kept one can be played again in any batch."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine, self.seed, self._expert, self.steps = engine, seed, Expert(engine), engine.rules.horizon[0]
        self.last_step = self.steps - AFTERMATH  # by which the planner must fail
        self.adversaries = next(actor for actor in engine.actors if isinstance(actor, AdversarySlots))

    def begin(self, starts: np.ndarray, wanted: np.ndarray | None = None) -> None:
        """Start an env at each of these anchors, or at the `wanted` ones of them. The other envs rest."""
        mask = np.zeros(self.engine.num_envs, bool)
        mask[: len(starts)] = True if wanted is None else wanted
        self.engine.reset_at([self.seed] * len(mask), np.resize(starts, len(mask)), mask)

    def play_planner(self, steps: int, agents: Tensor | None = None, actions: Tensor | None = None) -> Played:
        """Let the planner drive on from `begin`, against `agents`. They follow `actions`, or else their policy."""
        engine, sim = self.engine, self.engine.simulator.state
        if agents is not None:
            engine.simulator.take_over(self._padded(agents)[:, None], engine.running)
        braking = sim.status.new_tensor(BRAKING).repeat(engine.num_envs, self.steps, 1)
        taken = braking if actions is None else self._padded(actions)

        def adversary(number: int) -> Tensor:
            if agents is not None and actions is None:
                chosen = self.adversaries.actions(engine.simulator, engine.specs)[:, 0]
                engine.finite_check.add(engine.running & ~all_finite(chosen), CULPRITS["actions"])
                taken[engine.running, number] = chosen[engine.running]
            return taken[:, number, None]

        ego, lived, near = [sim.ego.clone()], torch.zeros_like(engine.end), torch.zeros_like(sim.events[:, s.COLLISION])
        for _, moved, _ in rollout(engine, lambda engine: check_plans(engine, engine.own_plans()), steps, adversary):
            near, lived = near.maximum(sim.adversaries[:, 0, s.NEAR_MISS] * moved), lived + moved
            ego.append(sim.ego.clone())
        end, fair, contact_mps = engine.end, sim.adversaries[:, 0, s.OUT] == 0, sim.events[:, s.CONTACT_MPS]
        blamed = fair & is_failure(end) & ((end != ENDED_IN_COLLISION) | (contact_mps >= LEAST_CONTACT_MPS))
        danger = fair * near.where(end != ENDED_IN_COLLISION, 1 + contact_mps / 10)
        arrays = (each.cpu().numpy().copy() for each in (end, lived, sim.events, blamed, danger))
        return Played(*arrays, stack_steps(ego, steps), taken)  # type: ignore[call-arg, arg-type]

    def play_expert(
        self, starts: np.ndarray, agents: Tensor, actions: Tensor, wanted: np.ndarray | None = None
    ) -> Escapes:
        """Let the expert drive from these anchors, which must have their slots, against the same `actions`."""
        slot, frame = (agents.new_tensor(starts[field].copy()) for field in ("slot", "frame"))
        steps = self.steps * (torch.ones_like(agents) if wanted is None else agents.new_tensor(wanted))
        return self._expert.play(*map(self._padded, (slot, frame, agents, actions, steps)))

    def _padded(self, values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(self.engine.num_envs - len(values), *values.shape[1:])])
