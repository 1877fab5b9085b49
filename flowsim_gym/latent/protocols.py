"""Anchor protocols: which logged frame each prediction starts from."""

import math

import torch
from torch import Tensor

from flowsim_gym.latent.pool import Pool
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.bank import Slots
from flowsim_gym.sim.geometry import norm, wrap
from flowsim_gym.sim.kernels import Array, brief
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState

# "nearest": the encoded frame that is closest in position and heading, and then in time. "anchored": the reset's frame.
PROTOCOLS = ("nearest", "anchored")
METRES_PER_RADIAN = 5.0
METRES_PER_FRAME = 0.005  # just enough to break ties among the frames of a log that stands still


def choose_anchors(protocol: str, pool: Pool, simulator: Simulator, reset_frame: Tensor) -> tuple[Tensor, Tensor]:
    """Each env's anchor frame, and its distance from the ego in metres. (envs,), (envs,)"""
    frames, distances_m = reset_frame.clone(), torch.zeros(simulator.envs, device=simulator.device)
    simulator.run(find_anchor, protocol == "nearest", pool.encoded, frames, distances_m)
    return frames, distances_m


@brief
def find_anchor(
    env: int, slots: Slots, state: SimState, search: bool, encoded: Array, frames: Array, distances_m: Array
) -> None:
    slot, ego, least = state.slot[env], state.ego[env], math.inf
    log, first = slots.padded.ego[slot], frames[env]
    for frame in range(0 if search else first, encoded.shape[1] if search else first + 1):
        apart_m = norm(log[frame, c.X] - ego[c.X], log[frame, c.Y] - ego[c.Y])
        cost = apart_m + METRES_PER_RADIAN * abs(wrap(log[frame, c.HEADING] - ego[c.HEADING]))
        cost += METRES_PER_FRAME * abs(frame - state.frame[env])
        if cost < least and encoded[slot, frame]:
            least, frames[env], distances_m[env] = cost, frame, apart_m
