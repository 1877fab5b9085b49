"""Plans that need no perception: follow the log, or keep going."""

import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.simulator import Simulator


def relative_poses(poses: Tensor, frame: Tensor) -> Tensor:
    """Poses (..., 3 or more) as seen from the pose `frame` (..., 3 or more). (..., 3)"""
    dx, dy, turn = (poses[..., :3] - frame[..., :3]).unbind(-1)
    cos, sin = frame[..., c.HEADING].cos(), frame[..., c.HEADING].sin()
    return torch.stack([cos * dx + sin * dy, cos * dy - sin * dx, (turn + torch.pi) % (2 * torch.pi) - torch.pi], -1)


def log_plans(simulator: Simulator) -> Tensor:
    """The logged ego's next poses in the simulated ego's frame, going on straight past the log's end."""
    state, slots = simulator.state, simulator.bank.slots
    wanted = state.frame[:, None] + torch.arange(1, simulator.poses + 1, device=simulator.device)
    frames = wanted.minimum(simulator.bank.frames(state.slot)[:, None] - 1)
    logged = slots.padded.ego[state.slot[:, None], frames]
    beyond_m = (wanted - frames) * c.FRAME_S * logged[..., c.SPEED]
    logged[..., c.X] += beyond_m * logged[..., c.HEADING].cos()
    logged[..., c.Y] += beyond_m * logged[..., c.HEADING].sin()
    return relative_poses(logged, state.ego[:, None]).float()


def constant_velocity_plans(simulator: Simulator) -> Tensor:
    """Straight on at the present speed, as NAVSIM's baseline does."""
    plans = torch.zeros(simulator.envs, simulator.poses, 3, device=simulator.device)
    time_s = c.FRAME_S * torch.arange(1, simulator.poses + 1, device=simulator.device)
    plans[..., c.X] = simulator.state.ego[:, c.SPEED, None] * time_s
    return plans
