"""The test of avoidability: the expert drives the same episode, and knows only the present."""

from typing import NamedTuple

import torch
from torch import Tensor

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.step import Step
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.sim.rollout import rollout
from flowsim_gym.sim.simulator import Simulator

AFTERMATH = 3  # steps that the expert must last beyond the planner's failure, so that it has not just put it off
BRAKING = (-0.6, 0.0)  # the action of an adversary that has nothing more to do


class Escapes(NamedTuple):
    escaped: Tensor  # (envs,), bool: no contact, no leaving the road, and no foul by the adversary
    ego: Tensor  # (envs, steps + 1, 3)
    script: Tensor  # (envs, steps + 1, 5), the adversary's x, y, heading, vx and vy


class Expert:
    """Lets `sim.expert` drive against one adversary, in a simulator of its own with an engine's windows and traffic."""

    def __init__(self, engine: Engine) -> None:
        own = engine.simulator
        self.simulator = Simulator(own.scene_batch, own.envs, own.poses, own.reactive, adversary_slots=1)

    def play(self, slot: Tensor, frame: Tensor, agent: Tensor, actions: Tensor, steps: Tensor) -> Escapes:
        """Play each env for its number of `steps`, which may be 0, against `actions` (envs, steps, 2)."""
        simulator, most = self.simulator, actions.shape[1]
        simulator.running = safe = steps > 0
        simulator.start(slot, frame, safe)
        simulator.take_over(agent[:, None], safe)
        poses, adversary = simulator.state.ego[:, :3], simulator.state.adversaries[:, 0]
        ego, script = [poses.clone()], [adversary[:, : c.VY + 1].clone()]
        for number, moved, _ in rollout(simulator, _expert_plans, most, lambda number: actions[:, number, None]):
            step = Step(simulator.state)
            harm = step.failed | step.struck | step.strayed | step.at_map_edge | (adversary[:, s.OUT] > 0)
            safe = safe & ~(harm & moved)
            simulator.running = safe & (number + 1 < steps)
            ego.append(poses.clone())
            script.append(adversary[:, : c.VY + 1].clone())
        return Escapes(safe, stack_steps(ego, most), stack_steps(script, most))


def stack_steps(moments: list[Tensor], steps: int) -> Tensor:
    """Stack the moments of a rollout, repeating the last if it ended early. (envs, steps + 1, ...)"""
    return torch.stack(moments + moments[-1:] * (steps + 1 - len(moments)), 1)


def _expert_plans(simulator: Simulator) -> Tensor:
    return simulator.expert_plans(mask=simulator.running)
