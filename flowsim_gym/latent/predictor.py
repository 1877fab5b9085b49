"""The interface of whatever predicts latents, and the two baselines that need no training."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.latent.conditions import Conditions, Layout


class Predictor(nn.Module, ABC):
    name: str = "custom"
    fingerprint: str | None = None  # of the encoder whose latents it predicts; None if it suits any
    layout: Layout = Layout()
    uses_noise: bool = True  # if not, it is given zeros
    # What it was trained for. An episode that has no such anchor ends as `out_of_range`.
    gaps_s: tuple[float, float] = (-math.inf, math.inf)  # the least and the most time from the anchor to the present
    max_distance_m: float = math.inf
    trained_on: str | None = None  # the identity of that store

    @abstractmethod
    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        """The present latent, from the anchor's and standard normal noise of the same shape. (envs, C, H, W)"""


class CopyAnchor(Predictor):
    name, layout, uses_noise = "copy", Layout(pixels=0, agents=0), False

    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        return anchor


class WarpAnchor(CopyAnchor):
    name = "warp"

    def __init__(self, reach_m: float, ahead_m: float = 0.0) -> None:
        super().__init__()
        self.reach_m, self.ahead_m = reach_m, ahead_m

    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        return warp(anchor, conditions.ego, self.reach_m, self.ahead_m)


def warp(anchor: Tensor, change: Tensor, reach_m: float, ahead_m: float = 0.0) -> Tensor:
    """A grid moved into the present ego's frame, given that ego's x, y, cos, sin in the anchor's. (envs, C, H, W)

    The grid's centre is `ahead_m` in front of the rear axle. What the anchor did not cover is zero.
    """
    x, y, cos, sin = change[:, :4].unbind(1)
    if ahead_m:
        x, y = x + ahead_m * (cos - 1), y + ahead_m * sin
    # grid_sample wants columns (our y) before rows (our x).
    matrix = torch.stack([cos, sin, y / reach_m, -sin, cos, x / reach_m], 1).view(-1, 2, 3)
    with torch.autocast(anchor.device.type, enabled=False):  # bfloat16 cannot tell the cells of a large grid apart
        grid = functional.affine_grid(matrix, list(anchor.shape), align_corners=False)
        return functional.grid_sample(anchor, grid, align_corners=False)
