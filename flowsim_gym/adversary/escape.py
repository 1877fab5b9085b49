"""The test of avoidability: the expert drives the same episode, and knows only the present."""

from typing import NamedTuple

import torch
from torch import Tensor

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.step import Step
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.sim.simulator import Simulator

AFTERMATH = 3  # steps that the expert must last beyond the planner's failure, so that it has not just put it off
BRAKING = (-0.6, 0.0)  # the action of an adversary that has nothing more to do


class Escapes(NamedTuple):
    escaped: Tensor  # (envs,), bool: no contact, no leaving the road, and no foul by the adversary
    ego: Tensor  # (envs, steps + 1, 3)
    script: Tensor  # (envs, steps + 1, 5), the adversary's x, y, heading, vx and vy


class Expert:
    """Plays beside an engine, in its windows and its traffic, against one adversary."""

    def __init__(self, engine: Engine) -> None:
        self.simulator = Simulator(
            engine.pool.scene_batch, engine.envs, engine.planner.poses, engine.simulator.reactive, 1
        )

    def play(self, slot: Tensor, frame: Tensor, agent: Tensor, actions: Tensor, steps: Tensor) -> Escapes:
        """Each env plays its number of `steps`, which may be 0, against `actions` (envs, steps, 2)."""
        simulator, safe = self.simulator, steps > 0
        simulator.start(slot, frame, safe)
        simulator.take_over(agent[:, None], safe)
        state = simulator.state
        ego, script = [state.ego[:, :3].clone()], [state.adversaries[:, 0, : c.VY + 1].clone()]
        for number in range(actions.shape[1]):
            if (moving := safe & (number < steps)).any():
                simulator.step(simulator.expert_plans(mask=moving), moving, actions[:, number, None])
                step = Step(state)
                harm = step.collision | step.struck | step.off_road | step.strayed | step.at_map_edge
                harm |= state.adversaries[:, 0, s.OUT] > 0
                safe = safe & ~(harm & moving)
            ego.append(state.ego[:, :3].clone())
            script.append(state.adversaries[:, 0, : c.VY + 1].clone())
        return Escapes(safe, torch.stack(ego, 1), torch.stack(script, 1))
