"""What the flow and the U-Net share. Inside them, cells are channels last: (envs, rows, columns, width)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.latent import scene_conditions as cond
from flowsim_gym.latent.conditions import Conditions
from flowsim_gym.latent.scene_conditions import Layout
from flowsim_gym.latent.warping import warp_for
from flowsim_gym.planners.latent_spec import Grid, Part
from flowsim_gym.planners.transfuser.heads import attend
from flowsim_gym.sim import raster

STATE_UNITS = (16, 16, 1, 1, 4, 2, 6, 6)
AGENT_UNITS = (*STATE_UNITS, 32, 32, *STATE_UNITS[2:], 16, 16, 1, 1, 1, 1, 1, 1, 0.5)
EGO_UNITS = (16, 8, 1, 0.5, 8, 3, 3)
HEAD_WIDTH = 32

Noise = Callable[..., Tensor]  # given `torch.rand` or `torch.randn` and a shape, draws that for each sample


@dataclass(frozen=True)
class Sizes:
    """The form of the network that predicts one part of a latent."""

    architecture: str
    width: int  # of the flow's cells, or of the U-Net's finest ones
    blocks: int  # of the flow, or the U-Net's halvings
    grid_pixels: int  # the size at which the picture of the scene is laid on a `Grid`, cell by cell; 0 if it is not
    map_pixels: int  # the size at which the whole map is read as tokens, for attention; 0 if it is not
    attention_every: int = 1  # of the flow's blocks; the others mix only neighbouring cells
    passes: int = 1  # Euler steps from noise to latent
    association: bool = True
    # Whether each cell chooses how much of the warped anchor to keep. The paper's networks do not.
    aligned: bool = True


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs))


class GridConvolution(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class RectifiedConvolution(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        # In place, but before the permutation: on a view, the backward pass would copy.
        return super().forward(input.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)


def resized(cells: Tensor, shape: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    if cells.shape[1:3] == shape:
        return cells
    return functional.interpolate(cells.permute(0, 3, 1, 2), shape, mode=mode).permute(0, 2, 3, 1)


class Neighbours(nn.Sequential):
    """Mixes each cell with the eight around it. Cells that are not `spatial` have no neighbours, so it is an MLP."""

    def __init__(self, width: int, spatial: bool = True) -> None:
        convolution = RectifiedConvolution(width, width, 3 if spatial else 1, padding=int(spatial))
        super().__init__(convolution, nn.Linear(width, width, bias=False))


class Block(nn.Module):
    """A DiT block, with a convolution in its MLP. Cells attend to cells and to the conditions' tokens at once."""

    def __init__(self, width: int, attends: bool, spatial: bool = True) -> None:
        super().__init__()
        heads = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.attention = nn.MultiheadAttention(width, heads) if attends else None
        self.modulation = nn.Linear(width, 2 * width)
        self.neighbours = Neighbours(width, spatial)

    def forward(self, cells: Tensor, tokens: Tensor, context: Tensor) -> Tensor:
        if self.attention is not None:
            queries = functional.layer_norm(cells, cells.shape[-1:]).flatten(1, 2)
            cells = cells + attend(self.attention, queries, torch.cat([queries, tokens], 1)).view_as(cells)
        shift, scale = self.modulation(context)[:, None, None].chunk(2, -1)
        return cells + self.neighbours(torch.addcmul(shift, functional.layer_norm(cells, cells.shape[-1:]), 1 + scale))


class Network(nn.Module, ABC):
    """Predicts one part of a latent, as standardised images (envs, C, H, W).

    The agents, the map and the ego's motion reach it as tokens and a context vector of `width`.
    """

    uses_noise: bool
    mean: Tensor
    spread: Tensor
    agent_scales: Tensor
    ego_scales: Tensor

    def __init__(self, part: Part, sizes: Sizes, layout: Layout, cameras: Sequence[str], width: int = 0) -> None:
        super().__init__()
        self.sizes, self.warp, width = sizes, warp_for(part, cameras), width or sizes.width
        self._margins = _margins(part, layout) if isinstance(part, Grid) else ()
        channels, agent_scales = part.image_shape[0], 1 / torch.tensor(AGENT_UNITS)
        agent_scales[cond.THEN : cond.MATCHED + 1] *= sizes.association
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))
        self.register_buffer("agent_scales", agent_scales, persistent=False)
        self.register_buffer("ego_scales", 1 / torch.tensor(EGO_UNITS), persistent=False)
        self.read_agents = nn.Sequential(mlp(cond.AGENT_FEATURES, width, width), nn.LayerNorm(width))
        self.read_context = mlp(cond.EGO_FEATURES + 1 + channels, width, width)
        if sizes.map_pixels:
            self.read_map = picture_reader(raster.SOLID, width)
            self.map_positions = nn.Parameter(0.1 * torch.randn((sizes.map_pixels // 8) ** 2, width))

    @abstractmethod
    def training_forward(self, anchor: Tensor, conditions: Conditions, target: Tensor, noise: Noise) -> Tensor:
        """Return the prediction that training compares with `target`. All three latents are standardised."""

    @abstractmethod
    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        """Return the present latent, as the env needs it."""

    def standardise(self, latent: Tensor) -> Tensor:
        return (latent - self.mean) / self.spread

    def restore(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.mean, standard, self.spread)

    def read(self, anchor: Tensor, conditions: Conditions, time: Tensor) -> tuple[Tensor, Tensor]:
        """Return the conditions as tokens (envs, tokens, width), and the context (envs, width)."""
        tokens = self.read_agents(conditions.agents * self.agent_scales)
        if self.sizes.map_pixels:
            road = resized(conditions.picture[..., : raster.SOLID], (self.sizes.map_pixels,) * 2, "area")
            road = self.read_map(road).flatten(1, 2) + self.map_positions
            tokens = torch.cat([tokens, functional.layer_norm(road, road.shape[-1:])], 1)
        context = torch.cat([conditions.ego * self.ego_scales, time[:, None], anchor.mean((2, 3))], 1)
        return tokens, self.read_context(context)

    def warped(self, anchor: Tensor, conditions: Conditions) -> Tensor:
        """Return the anchor in the present ego's frame, and how much of each cell it covers. (envs, H, W, C + 1)"""
        return self.warp.with_coverage(anchor, conditions).permute(0, 2, 3, 1)

    def picture(self, conditions: Conditions) -> Tensor:
        """Return the part of the picture that lies on the latent's grid, to the nearest whole pixel."""
        picture = (
            functional.pad(conditions.picture, (0, 0, *self._margins)) if any(self._margins) else conditions.picture
        )
        return resized(picture, (self.sizes.grid_pixels,) * 2)


def _margins(grid: Grid, layout: Layout) -> tuple[int, ...]:
    """Return how many pixels the grid reaches beyond the picture's right, left, back and front edge."""
    beyond_m = -grid.y_m[0], grid.y_m[1], -grid.x_m[0], grid.x_m[1]
    return tuple(round((edge_m / layout.reach_m - 1) * layout.pixels / 2) for edge_m in beyond_m)


def picture_reader(channels: int, width: int) -> nn.Sequential:
    """Return layers that turn every 8 × 8 pixels into a cell."""
    return nn.Sequential(
        RectifiedConvolution(channels, width, 4, stride=4),
        RectifiedConvolution(width, width, 4, stride=2, padding=1),
    )


def blend(written: Tensor, warped: Tensor) -> Tensor:
    """Return the new content, plus as much of the warped anchor as each value chooses to keep. (envs, C, H, W)"""
    fresh, kept = written.chunk(2, -1)
    return torch.addcmul(fresh, kept.sigmoid(), warped[..., :-1]).permute(0, 3, 1, 2)
