"""What the two learned predictors share. Grids are channels last inside them: (envs, rows, columns, width)."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.latent import conditions as cond
from flowsim_gym.latent.conditions import Conditions, Layout
from flowsim_gym.latent.predictor import Predictor, warp
from flowsim_gym.planners.transfuser.heads import attend
from flowsim_gym.sim import raster

STATE_UNITS = (16, 16, 1, 1, 4, 2, 6, 6)
AGENT_UNITS = (*STATE_UNITS, 32, 32, *STATE_UNITS[2:], 16, 16, 1, 1, 1, 1, 1, 1, 0.5)
EGO_UNITS = (16, 8, 1, 0.5, 8, 3, 3)
HEAD_WIDTH = 32

Noise = Callable[..., Tensor]  # given `torch.rand` or `torch.randn` and a shape, draws that for each sample


@dataclass(frozen=True)
class Sizes:
    latent_shape: tuple[int, int, int]
    latent_reach_m: float
    width: int  # of the flow's cells, or of the U-Net's finest ones
    blocks: int  # of the flow, or the U-Net's halvings
    pixels: int
    agents: int
    attention_every: int = 1  # of the flow's blocks; the others mix only neighbouring cells
    passes: int = 1  # Euler steps from noise to latent
    association: bool = True
    # Whether the picture of the scene, and the anchor warped to match it, are laid on the grid cell by cell.
    # If not, as in the paper, the map and the agents reach it only as tokens, through attention.
    aligned: bool = True
    latent_ahead_m: float = 0.0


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
    """Mixes each cell with the eight around it."""

    def __init__(self, width: int) -> None:
        super().__init__(RectifiedConvolution(width, width, 3, padding=1), nn.Linear(width, width, bias=False))


class Block(nn.Module):
    """A DiT block, with a convolution in its MLP. Cells attend to cells and to the conditions' tokens at once."""

    def __init__(self, width: int, attends: bool) -> None:
        super().__init__()
        heads = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.attention = nn.MultiheadAttention(width, heads) if attends else None
        self.modulation = nn.Linear(width, 2 * width)
        self.neighbours = Neighbours(width)

    def forward(self, cells: Tensor, tokens: Tensor, context: Tensor) -> Tensor:
        if self.attention is not None:
            queries = functional.layer_norm(cells, cells.shape[-1:]).flatten(1, 2)
            cells = cells + attend(self.attention, queries, torch.cat([queries, tokens], 1)).view_as(cells)
        shift, scale = self.modulation(context)[:, None, None].chunk(2, -1)
        return cells + self.neighbours(torch.addcmul(shift, functional.layer_norm(cells, cells.shape[-1:]), 1 + scale))


class Network(Predictor):
    """Works on standardised latents. Agents, map and ego become tokens and a context of `width`."""

    architecture: str
    mean: Tensor
    spread: Tensor
    agent_scales: Tensor
    ego_scales: Tensor

    def __init__(self, sizes: Sizes, width: int) -> None:
        super().__init__()
        self.sizes, self.layout = sizes, Layout(sizes.pixels, sizes.latent_reach_m, sizes.agents)
        channels, agent_scales = sizes.latent_shape[0], 1 / torch.tensor(AGENT_UNITS)
        agent_scales[cond.THEN : cond.MATCHED + 1] *= sizes.association
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))
        self.register_buffer("agent_scales", agent_scales, persistent=False)
        self.register_buffer("ego_scales", 1 / torch.tensor(EGO_UNITS), persistent=False)
        self.read_agents = nn.Sequential(mlp(cond.AGENT_FEATURES, width, width), nn.LayerNorm(width))
        self.read_context = mlp(cond.EGO_FEATURES + 1 + channels, width, width)
        if not sizes.aligned:
            self.read_map = picture_reader(raster.SOLID, width)
            self.map_positions = nn.Parameter(0.1 * torch.randn((sizes.pixels // 8) ** 2, width))

    @abstractmethod
    def attempt(self, anchor: Tensor, conditions: Conditions, target: Tensor, noise: Noise) -> Tensor:
        """The prediction that training compares with `target`. All three latents are standardised."""

    def standardise(self, latent: Tensor) -> Tensor:
        return (latent - self.mean) / self.spread

    def restore(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.mean, standard, self.spread)

    def read(self, anchor: Tensor, conditions: Conditions, time: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens (envs, tokens, width), and the context (envs, width)."""
        tokens = self.read_agents(conditions.agents * self.agent_scales)
        if not self.sizes.aligned:
            road = self.read_map(conditions.picture[..., : raster.SOLID]).flatten(1, 2) + self.map_positions
            tokens = torch.cat([tokens, functional.layer_norm(road, road.shape[-1:])], 1)
        context = torch.cat([conditions.ego * self.ego_scales, time[:, None], anchor.mean((2, 3))], 1)
        return tokens, self.read_context(context)

    def warped(self, anchor: Tensor, conditions: Conditions) -> Tensor:
        """The anchor in the present ego's frame, and how much of each cell it covers. (envs, H, W, C + 1)"""
        covered = functional.pad(anchor, (0, 0, 0, 0, 0, 1), value=1.0)
        return warp(covered, conditions.ego, self.sizes.latent_reach_m, self.sizes.latent_ahead_m).permute(0, 2, 3, 1)

    def picture(self, conditions: Conditions) -> Tensor:
        """Drawn around the rear axle, and moved by whole pixels to lie on the latent's grid."""
        rows = round(self.sizes.latent_ahead_m * self.sizes.pixels / (2 * self.sizes.latent_reach_m))
        return functional.pad(conditions.picture, (0, 0, 0, 0, -rows, rows)) if rows else conditions.picture


def picture_reader(channels: int, width: int) -> nn.Sequential:
    """A cell for every 8×8 pixels."""
    return nn.Sequential(
        RectifiedConvolution(channels, width, 4, stride=4),
        RectifiedConvolution(width, width, 4, stride=2, padding=1),
    )


def blend(written: Tensor, warped: Tensor) -> Tensor:
    """New content, plus as much of the warped anchor as each value chooses to keep. (envs, C, H, W)"""
    fresh, kept = written.chunk(2, -1)
    return torch.addcmul(fresh, kept.sigmoid(), warped[..., :-1]).permute(0, 3, 1, 2)
