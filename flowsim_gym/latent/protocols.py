"""Anchor protocols: which latent each prediction starts from."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.sources import Source
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import norm, wrap
from flowsim_gym.sim.kernels import Array, brief
from flowsim_gym.sim.rows import Table
from flowsim_gym.sim.scene_batch import SceneArrays
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState

METRES_PER_RADIAN = 5.0
METRES_PER_FRAME = 0.005  # just enough to break ties among the frames of a log that stands still


class AnchorChoice(NamedTuple):
    anchor: Anchor
    distance_m: Tensor  # (envs,), from the ego
    untrained: Tensor  # (envs,), bool: the gap or the distance is one that the source was not trained for


class AnchorProtocol:
    """The "anchored" protocol, and the base of the others. It predicts from the frame at which the episode began.

    A frame from later in the log shows the future, so none is taken unless `later_anchors` allows it.
    """

    name, searches = "anchored", False  # one that searches considers every encoded frame of the window

    def __init__(self, source: Source, later_anchors: bool = False) -> None:
        least_s, most_s = source.gaps_s
        if not self.searches and not least_s <= c.FRAME_S <= most_s:
            raise InputError(
                f"Protocol {self.name!r} needs a gap of {c.FRAME_S} s, but predictor {source.name} was trained for "
                f"{least_s:g} to {most_s:g} s. Choose 'nearest', or train on a store with every frame encoded."
            )
        self._range = float(least_s if later_anchors else max(least_s, 0)), float(most_s), float(source.max_distance_m)

    def remember(self, simulator: Simulator, latent: Tensor) -> Anchor | None:
        """Return what `choose` will need of the present, before the simulator moves on from it."""
        return None

    def choose(self, pool: Pool, simulator: Simulator, reset_frame: Tensor, previous: Any = None) -> AnchorChoice:
        """Return each env's anchor for the present state. `previous` is what `remember` returned before the step."""
        frame, distance_m = reset_frame.clone(), torch.empty(simulator.envs, device=simulator.device)
        untrained = torch.empty_like(distance_m, dtype=torch.bool)
        simulator.run(find_anchor, self.searches, pool.encoded, *self._range, frame, distance_m, untrained)
        return AnchorChoice(Anchor(pool.latent_at(simulator.state.slot, frame), frame), distance_m, untrained)


class Nearest(AnchorProtocol):
    """Predicts from the encoded frame that is closest in position and heading, and then in time."""

    name, searches = "nearest", True


class Autoregressive(AnchorProtocol):
    """Predicts from the last observation."""

    name = "autoregressive"

    def remember(self, simulator: Simulator, latent: Tensor) -> Anchor:
        state = simulator.state
        return Anchor(latent, state.frame.clone(), (state.ego.clone(), state.agents.clone()))

    def choose(self, pool: Pool, simulator: Simulator, reset_frame: Tensor, previous: Any = None) -> AnchorChoice:
        distance_m = (simulator.state.ego[:, :2] - previous.simulated[0][:, :2]).norm(dim=1).float()
        return AnchorChoice(previous, distance_m, distance_m > self._range[2])


PROTOCOLS = {kind.name: kind for kind in (Nearest, AnchorProtocol, Autoregressive)}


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
    """Find the nearest encoded frame, or only judge the one in `frames`. That stays where no frame is in range."""
    slot, ego, least = state.slot[env], state.ego[env], math.inf
    log: Table[c.Ego] = slots.padded.ego[slot]
    first = frames[env]
    distances_m[env] = norm(log[first, c.X] - ego[c.X], log[first, c.Y] - ego[c.Y])
    for frame in range(0 if search else first, encoded.shape[1] if search else first + 1):
        apart_m, gap = norm(log[frame, c.X] - ego[c.X], log[frame, c.Y] - ego[c.Y]), state.frame[env] - frame
        cost = apart_m + METRES_PER_RADIAN * abs(wrap(log[frame, c.HEADING] - ego[c.HEADING]))
        cost += METRES_PER_FRAME * abs(gap)
        if cost < least and encoded[slot, frame] and least_s <= gap * c.FRAME_S <= most_s and apart_m <= farthest_m:
            least, frames[env], distances_m[env] = cost, frame, apart_m
    untrained[env] = least == math.inf
