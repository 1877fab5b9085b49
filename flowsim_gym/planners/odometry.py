"""The ego's own motion, for planners whose memory holds places."""

import torch
from torch import Tensor

from flowsim_gym.planners.base import ODOMETRY, Tensors
from flowsim_gym.scenes import columns as c


def with_motion(state: Tensors, before: Tensor, after: Tensor, seconds: float = c.FRAME_S) -> Tensors:
    """Add the move between two poses of the ego (batch, 3 or more) to the odometry of `state`, if it has any.

    Odometry (batch, 4) is the ego's x, y and heading, and the seconds, since the moment at which it was zero.
    """
    if ODOMETRY not in state:
        return state
    odometry, (dx, dy, turn) = state[ODOMETRY], (after - before)[:, :3].unbind(1)
    angle = odometry[:, c.HEADING] - before[:, c.HEADING]
    cos, sin = angle.cos(), angle.sin()
    move = [cos * dx - sin * dy, sin * dx + cos * dy, turn.sin().atan2(turn.cos()), torch.full_like(dx, seconds)]
    return state | {ODOMETRY: odometry + torch.stack(move, 1).to(odometry.dtype)}
