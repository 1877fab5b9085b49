"""The dense predictor: the anchor warped into the present ego's frame, plus a residual from a U-Net."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from flowsim_gym.latent.conditions import Conditions
from flowsim_gym.latent.network import Block, GridConvolution, Neighbours, Network, Noise, Sizes, blend, resized
from flowsim_gym.latent.scene_conditions import Layout
from flowsim_gym.planners.latent_spec import Part
from flowsim_gym.sim import raster


class _Level(nn.Module):
    """The way down from one scale to the next, and the way back."""

    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        self.down = GridConvolution(fine, coarse, 3, stride=2, padding=1)
        self.modulation = nn.Linear(coarse, 2 * fine)
        self.neighbours = Neighbours(fine)

    def up(self, coarse: Tensor, skipped: Tensor) -> Tensor:
        """Let the coarse cells scale the fine ones as well as shift them, which is how shadows and lighting act."""
        shift, scale = self.modulation(coarse).chunk(2, -1)
        shape = skipped.shape[1:3]
        cells = torch.addcmul(resized(shift, shape, "nearest"), skipped, resized(1 + scale, shape, "nearest"))
        return cells + self.neighbours(cells)


class UNet(Network):
    uses_noise = False

    def __init__(self, part: Part, sizes: Sizes, layout: Layout, cameras: Sequence[str]) -> None:
        channels, rows, columns = part.image_shape
        widths = [16 * math.ceil(sizes.width * (1 + level / 2) / 16) for level in range(sizes.blocks + 1)]
        super().__init__(part, sizes, layout, cameras, widths[-1])
        if sizes.grid_pixels:
            stride = 2 if sizes.grid_pixels >= 2 * max(rows, columns) else 1
            self.read_picture = GridConvolution(raster.CHANNELS, widths[0], 2 + stride, stride, padding=1)
        self.read_anchor = nn.Linear(channels + 1, widths[0], bias=not sizes.aligned)
        self.levels = nn.ModuleList(_Level(*pair) for pair in pairwise(widths))
        coarsest = (-(-length // 2**sizes.blocks) for length in (rows, columns))
        self.positions = nn.Parameter(0.1 * torch.randn(*coarsest, widths[-1]))
        self.bottleneck = Block(widths[-1], attends=True)
        self.write = nn.Linear(widths[0], channels * (1 + sizes.aligned))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, anchor: Tensor, conditions: Conditions) -> Tensor:
        warped = self.warped(anchor, conditions)
        cells, skipped = self.read_anchor(warped), []
        if self.sizes.grid_pixels:
            cells = cells + resized(self.read_picture(self.picture(conditions)), anchor.shape[2:])
        levels: list[_Level] = list(self.levels)  # type: ignore[arg-type]
        for level in levels:
            skipped.append(cells.relu_())
            cells = level.down(cells)
        cells = self.bottleneck(cells + self.positions, *self.read(anchor, conditions, anchor.new_zeros(len(anchor))))
        for level in reversed(levels):
            cells = level.up(cells, skipped.pop())
        if self.sizes.aligned:
            return blend(self.write(cells), warped)
        return (warped[..., :-1] + self.write(cells)).permute(0, 3, 1, 2)

    def training_forward(self, anchor: Tensor, conditions: Conditions, target: Tensor, noise: Noise) -> Tensor:
        return self(anchor, conditions)

    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        return self(anchor, conditions)
