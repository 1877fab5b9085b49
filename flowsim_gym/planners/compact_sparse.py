"""compact-sparse: TransFuser's heads at a small width, on a small encoder of the built-in sensor."""

import torch
from torch import nn

from flowsim_gym.planners.compact import CompactPlanner, Residual, convolution
from flowsim_gym.planners.transfuser.heads import GRID, HeadSizes, TransFuserHeads, TransFuserPlanner
from flowsim_gym.world import sensor

SIZES = HeadSizes(
    latent_channels=32,
    width=64,
    hidden=192,
    layers=3,
    attention_heads=4,
    boxes=16,
    map_channels=24,
    map_features=32,
    map_rows=sensor.PIXELS,
    map_columns=sensor.PIXELS,
)


class CompactSparse(CompactPlanner, TransFuserPlanner):
    architecture = "compact-sparse"
    latent_shape = (SIZES.latent_channels, GRID, GRID)

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            convolution(sensor.CHANNELS, 48, 4, stride=4),
            convolution(48, 64, 4, stride=2),
            Residual(convolution(64, 64, 3), convolution(64, 64, 1)),
            Residual(convolution(64, 64, 3), convolution(64, 64, 1)),
            nn.Conv2d(64, SIZES.latent_channels, 1, bias=False),
            nn.BatchNorm2d(SIZES.latent_channels, affine=False),
        )
        self.heads = TransFuserHeads(SIZES)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
