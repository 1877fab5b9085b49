"""The interface for a user's own model of the other road users."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flowsim_gym.env.actors import Actor
from flowsim_gym.env.state import EpisodeSpecs, choose_each
from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Tensors
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import HISTORY_FRAMES, Window
from flowsim_gym.sim import state as s
from flowsim_gym.sim.noise import mix, uniform
from flowsim_gym.sim.scene_batch import grown
from flowsim_gym.sim.simulator import Simulator

OWN = "own_"  # in the state that the engine holds, before the names of the model's own tensors


@dataclass(frozen=True)
class TrafficView:
    """What a traffic model sees of a batch of envs, in each scene's own frame. It holds nothing of the log's future."""

    history: Tensor  # (envs, agents, steps, 5): x, y, heading, vx and vy every 0.5 s, the present last; 0 if not valid
    valid: Tensor  # (envs, agents, steps), bool: whether the agent was there
    ego: Tensor  # (envs, steps, 5), the same for the ego's rear axle
    size_m: Tensor  # (envs, agents, 2): length and width
    kind: Tensor  # (envs, agents), int64: 0 for a vehicle, 1 a cyclist, 2 a pedestrian and 3 a static object
    marks: Tensor  # (envs, marks, 6), short strokes of lanes, kerbs and crossings; see `scenes.columns`; 0 as padding
    lights: Tensor  # (envs, lights, 4): the x, y and heading of each stop line; 0 for green, 1 amber, 2 red, -1 padding
    keys: Tensor  # (envs,), int64: a hash of the episode and the step

    def uniform(self, *shape: int) -> Tensor:
        """Return random numbers from 0 to 1 that the seed fixes, and that forks share. (envs, *shape)"""
        numbers = torch.arange(math.prod(shape), device=self.keys.device)
        return uniform(self.keys[:, None], numbers).float().view(-1, *shape)  # type: ignore[arg-type, attr-defined]


class TrafficModel(Actor, ABC):
    """Moves the other road users of all envs at once. Give an instance as the env's `traffic`.

    Agents enter as their logs say. From the step at which `controls` picks one, the model moves it until the episode
    ends. The rest react as the default traffic does, and adversaries and scripted agents are never the model's.
    """

    reactive = True
    history_steps: int = 4  # from 1 to 9; at a reset, the earlier ones are the log's

    @abstractmethod
    def predict(self, view: TrafficView, state: Tensors) -> tuple[Tensor, Tensors]:
        """Return each agent's x, y, heading, vx and vy in 0.5 s (envs, agents, 5), and the next state.

        It must not change `state` in place. What it returns for an agent that it does not control is ignored.
        """

    def initial_state(self, envs: int, agents: int, device: torch.device) -> Tensors:
        """Return the memory that each episode starts with, as tensors with the envs first."""
        return {}

    def controls(self, view: TrafficView) -> Tensor:
        """Return which agents to take over now. By default it is all but static objects. (envs, agents), bool"""
        return view.kind != c.STATIC

    def init(self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, state: Tensors) -> Tensors:
        fresh = self._fresh(simulator)
        return choose_each(mask, fresh, _fitted(state, fresh) or fresh)

    def act(
        self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, state: Tensors
    ) -> tuple[dict[str, Any], Tensors]:
        sim, windows = simulator.state, simulator.scene_batch.slots.padded
        if state["controlled"].shape != sim.agents.shape[:2]:  # the pool has since loaded a more crowded window
            state = _fitted(state, self._fresh(simulator))
        present, bodies = sim.agents[..., s.PRESENT] > 0, windows.bodies[sim.slot]
        now = {
            "history": sim.agents[..., : c.VY + 1] * present[..., None],
            "valid": present,
            "ego": _ego_states(sim.ego),
        }
        seen = {name: torch.cat([state[name], now[name].unsqueeze(axis)], axis) for name, axis in _TIME_AXES.items()}
        view = TrafficView(
            **seen,
            size_m=bodies[..., [c.LENGTH, c.WIDTH]],
            kind=bodies[..., c.KIND].long(),
            marks=windows.marks[sim.slot],
            lights=_lights(simulator, windows),
            keys=mix(specs.key, sim.frame),  # type: ignore[arg-type]
        )
        own = {name.removeprefix(OWN): values for name, values in state.items() if name.startswith(OWN)}
        moved, own = self.predict(view, own)
        free = present & (sim.agents[..., s.DRIVEN] != s.STEERED) & (bodies[..., c.SCRIPTED] == 0)
        controlled = state["controlled"] | (self.controls(view) & free)
        self._check_shape(moved, controlled)
        after = {name: seen[name].narrow(axis, 1, self.history_steps - 1) for name, axis in _TIME_AXES.items()}
        after |= {OWN + name: values for name, values in own.items()} | {"controlled": controlled}
        placed = torch.cat(
            [moved.float().where(controlled[..., None], 0), (controlled & moved.isfinite().all(-1))[..., None]], -1
        )
        return {"placed": placed}, choose_each(mask, after, state)

    def _fresh(self, simulator: Simulator) -> Tensors:
        """Return the state at the start of an episode: the log's frames before the present one, and the model's own."""
        if self.history_steps not in range(1, HISTORY_FRAMES + 2):
            raise InputError(f"history_steps must be from 1 to {HISTORY_FRAMES + 1}, not {self.history_steps!r}.")
        sim, windows = simulator.state, simulator.scene_batch.slots.padded
        slot, frames = (
            sim.slot[:, None],
            sim.frame[:, None] + torch.arange(1 - self.history_steps, 0, device=simulator.device),
        )
        first, last, hidden, length = windows.bodies[sim.slot][..., [c.FIRST, c.LAST, c.HIDDEN, c.LENGTH], None].unbind(
            2
        )
        valid = (first <= frames[:, None]) & (frames[:, None] <= last) & (hidden == 0) & (length > 0)
        history = windows.tracks[slot, :, frames.clamp(min=0), : c.VY + 1].transpose(1, 2) * valid[..., None]
        state = {"history": history, "valid": valid, "ego": _ego_states(windows.ego[slot, frames.clamp(min=0)])}
        state["controlled"] = valid.new_zeros(valid.shape[:2])
        own = self.initial_state(simulator.envs, valid.shape[1], simulator.device)
        return state | {OWN + name: values for name, values in own.items()}

    def _check_shape(self, moved: Tensor, used: Tensor) -> None:
        if not isinstance(moved, Tensor) or moved.shape != (*used.shape, 5):
            raise InputError(
                f"Traffic model {self.name} must predict a tensor of shape {(*used.shape, 5)}: each agent's x, y, "
                f"heading, vx and vy. It gave {getattr(moved, 'shape', type(moved))}."
            )


_TIME_AXES = {"history": 2, "valid": 2, "ego": 1}


def _fitted(state: Tensors, like: Tensors) -> Tensors:
    """Pad or cut a state that was made for another number of agents."""
    return {name: grown(old, like[name].shape)[tuple(map(slice, like[name].shape))] for name, old in state.items()}


def _ego_states(ego: Tensor) -> Tensor:
    x, y, heading, speed = ego[..., [c.X, c.Y, c.HEADING, c.SPEED]].float().unbind(-1)
    return torch.stack([x, y, heading, speed * heading.cos(), speed * heading.sin()], -1)


def _lights(simulator: Simulator, windows: Window) -> Tensor:
    slot, counts = simulator.state.slot, simulator.scene_batch.slots.rows[:, Window._fields.index("lights")]
    padding = torch.arange(windows.lights.shape[1], device=slot.device) >= counts[slot, None]
    colours = windows.light_states[slot, :, simulator.state.frame].float().masked_fill(padding, -1)
    return torch.cat([windows.lights[slot][..., : c.HEADING + 1], colours[..., None]], -1)
