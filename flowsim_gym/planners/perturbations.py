"""A few smooth ways to change a plan, each of which a car can drive: faster or slower, and to either side."""

import torch
from torch import Tensor

from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.polyline import wrap

# The usual change of speed is a share of the plan's own and some more, which fades for plans of under CREEP_M.
SPEED_SHARE, SPEED_MPS, STANDING_MPS, CREEP_M = 0.15, 0.35, 0.03, 3.0
SOON_S = 1.0  # the first mode changes the speed within about this time, and the second evenly over the whole plan
# Each of the other modes eases this far to the left, between two shares of the plan's length.
SHIFTS = ((0.2, 0.0, 0.35), (0.25, 0.1, 0.7), (0.3, 0.4, 1.0))
FULL_SHIFT_M = 16.0  # a shorter plan shifts less, as its length squared, which bounds the curvature
MODES = 2 + len(SHIFTS)
METRES_PER_RADIAN = 5.0
RIDGE_M2 = 0.1  # modes that hardly move the plan count for less, or their gradients would drown all others


class Perturbations:
    """Changes plans (batch, poses, 3) along a few smooth directions, the *modes*.

    A change is given as an amount of each mode. An amount of 1 is a usual step of exploration.
    """

    def __init__(self, plans: Tensor) -> None:
        self.plans, poses = plans, plans.detach()
        steps = poses.diff(dim=1, prepend=torch.zeros_like(poses[:, :1]))
        step_m, heading = steps[..., :2].norm(dim=-1), poses[..., 2]
        length_m = step_m.sum(1, keepdim=True) + 1e-3
        time_s = FRAME_S * torch.arange(1, poses.shape[1] + 1, device=poses.device)

        change_mps = STANDING_MPS + SPEED_MPS * (length_m / CREEP_M).tanh() + SPEED_SHARE * length_m / time_s[-1]
        ahead_m = [change_mps * (time_s + SOON_S * (-time_s / SOON_S).expm1()), change_mps * time_s**2 / time_s[-1] / 2]
        curvature = wrap(steps[..., 2]) * step_m / (step_m**2 + 0.25)  # type: ignore[arg-type]
        ahead = torch.stack([heading.cos(), heading.sin(), curvature], -1)
        modes = [distance[..., None] * ahead for distance in ahead_m]

        share, scale = step_m.cumsum(1) / length_m, (length_m / FULL_SHIFT_M).clamp(max=1) ** 2
        for left_m, start, end in SHIFTS:
            eased = ((share - start) / (end - start)).clamp(0, 1)
            offset_m = left_m * scale * eased**2 * (3 - 2 * eased)
            slope = left_m * scale * 6 * eased * (1 - eased) / ((end - start) * length_m)
            modes.append(torch.stack([-heading.sin() * offset_m, heading.cos() * offset_m, slope], -1))
        self.modes = torch.stack(modes, 1)  # (batch, modes, poses, 3)

    def apply(self, amounts: Tensor) -> Tensor:
        """Return the plans that result from these amounts (batch, count, modes). (batch, count, poses, 3)"""
        return self.plans[:, None] + torch.einsum("bcm,bmpx->bcpx", amounts, self.modes)

    def measure(self, plans: Tensor) -> tuple[Tensor, Tensor]:
        """Return the amounts (batch, count, modes) that best fit other plans, and the mean square left over, in m².

        Gradients reach the plans that were given to the constructor.
        """
        modes, change = _in_metres(self.modes), _in_metres(plans - self.plans[:, None])
        gram = modes.double() @ modes.double().mT + RIDGE_M2 * torch.eye(MODES, device=modes.device)
        amounts = change @ torch.linalg.solve_ex(gram, modes.double())[0].float().mT
        return amounts, (change - amounts @ modes).square().mean(-1)


def _in_metres(changes: Tensor) -> Tensor:
    return torch.cat([changes[..., :2], METRES_PER_RADIAN * changes[..., 2:]], -1).flatten(-2)
