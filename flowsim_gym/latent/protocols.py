"""Anchor protocols: which logged frame each prediction starts from."""

from collections.abc import Callable

import torch
from torch import Tensor

from flowsim_gym.latent.pool import Pool
from flowsim_gym.sim.state import SimState

METRES_PER_RADIAN = 5.0
METRES_PER_FRAME = 0.005  # just enough to break ties among the frames of a log that stands still


def nearest(pool: Pool, state: SimState, reset_frame: Tensor) -> Tensor:
    """The encoded frame that is closest in position and heading, and then in time. (envs,)"""
    dx, dy, turn = (pool.bank.slots.padded.ego[state.slot, :, :3] - state.ego[:, None, :3].float()).unbind(-1)
    frames_apart = (torch.arange(dx.shape[1], device=dx.device) - state.frame[:, None]).abs()
    cost = dx.hypot(dy) + 2 * METRES_PER_RADIAN * (turn / 2).sin().abs() + METRES_PER_FRAME * frames_apart
    return cost.where(pool.encoded[state.slot], torch.inf).argmin(1)


def anchored(pool: Pool, state: SimState, reset_frame: Tensor) -> Tensor:
    """The frame that the episode started from. (envs,)"""
    return reset_frame


PROTOCOLS: dict[str, Callable[[Pool, SimState, Tensor], Tensor]] = {"nearest": nearest, "anchored": anchored}
