"""Anchor protocols: which latent each prediction starts from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.sources import Source
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import norm, wrap
from flowsim_gym.sim.kernels import Array, brief
from flowsim_gym.sim.scene_batch import SceneArrays
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState

# "nearest": the encoded frame that is closest in position and heading, and then in time.
# "anchored": the reset's frame. "autoregressive": the last observation.
PROTOCOLS = ("nearest", "anchored", "autoregressive")
METRES_PER_RADIAN = 5.0
METRES_PER_FRAME = 0.005  # just enough to break ties among the frames of a log that stands still


class Choice(NamedTuple):
    anchor: Anchor
    distance_m: Tensor  # (envs,), from the ego
    untrained: Tensor  # (envs,), bool: the gap or the distance is one that the source was not trained for


class Protocol:
    """A frame from later in the log shows the future, so `nearest` takes one only with `later_anchors`."""

    def __init__(self, name: str, source: Source, later_anchors: bool = False) -> None:
        least_s, most_s = source.gaps_s
        if name != "nearest" and not least_s <= c.FRAME_S <= most_s:
            raise InputError(
                f"Protocol {name!r} needs a gap of {c.FRAME_S} s, but predictor {source.name} was trained for "
                f"{least_s:g} to {most_s:g} s. Choose 'nearest', or train on a store with every frame encoded."
            )
        self.name = name
        self._range = float(least_s if later_anchors else max(least_s, 0)), float(most_s), float(source.max_distance_m)

    def remember(self, simulator: Simulator, latent: Tensor) -> Anchor | None:
        """Call this before the simulator moves on from `latent`, and give the result to `choose`."""
        if self.name != "autoregressive":
            return None
        state = simulator.state
        return Anchor(latent, state.frame.clone(), (state.ego.clone(), state.agents.clone()))

    def choose(self, pool: Pool, simulator: Simulator, reset_frame: Tensor, previous: Anchor | None = None) -> Choice:
        state = simulator.state
        if previous is not None and previous.simulated is not None:
            distance_m = (state.ego[:, :2] - previous.simulated[0][:, :2]).norm(dim=1).float()
            return Choice(previous, distance_m, distance_m > self._range[2])
        frame = reset_frame.clone(memory_format=torch.contiguous_format)
        distance_m = torch.empty(simulator.envs, device=simulator.device)
        untrained = torch.empty_like(distance_m, dtype=torch.bool)
        simulator.run(find_anchor, self.name == "nearest", pool.encoded, *self._range, frame, distance_m, untrained)
        return Choice(Anchor(pool.latent_at(state.slot, frame), frame), distance_m, untrained)


@brief
def find_anchor(
    env: int,
    slots: SceneArrays,
    state: SimState,
    search: bool,
    encoded: Array,
    least_s: float,
    most_s: float,
    farthest_m: float,
    frames: Array,
    distances_m: Array,
    untrained: Array,
) -> None:
    """Where no frame is in range, the anchor stays the reset's."""
    slot, ego, least = state.slot[env], state.ego[env], math.inf
    log, first = slots.padded.ego[slot], frames[env]
    distances_m[env] = norm(log[first, c.X] - ego[c.X], log[first, c.Y] - ego[c.Y])
    for frame in range(0 if search else first, encoded.shape[1] if search else first + 1):
        apart_m, gap = norm(log[frame, c.X] - ego[c.X], log[frame, c.Y] - ego[c.Y]), state.frame[env] - frame
        cost = apart_m + METRES_PER_RADIAN * abs(wrap(log[frame, c.HEADING] - ego[c.HEADING]))
        cost += METRES_PER_FRAME * abs(gap)
        if cost < least and encoded[slot, frame] and least_s <= gap * c.FRAME_S <= most_s and apart_m <= farthest_m:
            least, frames[env], distances_m[env] = cost, frame, apart_m
    untrained[env] = least == math.inf
