"""The sparse predictor: conditional flow matching from noise to the present latent."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.latent import conditions as cond
from flowsim_gym.latent.conditions import Conditions
from flowsim_gym.latent.predictor import Predictor
from flowsim_gym.planners.transfuser_heads import attend
from flowsim_gym.sim import raster

STATE_UNITS = (16, 16, 1, 1, 4, 2, 6, 6)
AGENT_UNITS = (*STATE_UNITS, 32, 32, *STATE_UNITS[2:], 16, 16, 1, 1, 1, 1, 1, 1, 0.5)
EGO_UNITS = (16, 8, 1, 0.5, 8, 3, 3)


@dataclass(frozen=True)
class FlowSizes:
    latent_shape: tuple[int, int, int]
    latent_reach_m: float
    width: int = 64
    blocks: int = 4
    attention_every: int = 4  # the other blocks mix only neighbouring cells, which costs a third as much
    attention_heads: int = 2
    passes: int = 1  # Euler steps from noise to latent


def warp(anchor: Tensor, change: Tensor, reach_m: float) -> Tensor:
    """A grid moved into the present ego's frame, given that ego's x, y, cos, sin in the anchor's. (envs, C, H, W)"""
    x, y, cos, sin = change[:, :4].unbind(1)
    # grid_sample wants columns (our y) before rows (our x).
    matrix = torch.stack([cos, sin, y / reach_m, -sin, cos, x / reach_m], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(anchor.shape), align_corners=False)
    return functional.grid_sample(anchor, grid, align_corners=False)


def _mlp(inputs: int, hidden: int, outputs: int, bias: bool = True) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden, bias), nn.ReLU(inplace=True), nn.Linear(hidden, outputs, bias))


class _Block(nn.Module):
    """A DiT block that also mixes each cell with its neighbours. Cells attend to cells and agents at once."""

    def __init__(self, width: int, attention_heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, attention_heads) if attention_heads else None
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.modulation = nn.Linear(width, 2 * width)
        # No biases on the grid's layers: adding them takes as long as the products do, and the shift serves instead.
        self.mlp = _mlp(width, 2 * width, width, bias=False)

    def forward(self, cells: Tensor, agents: Tensor, context: Tensor) -> Tensor:
        """Cells are (envs, H, W, width)."""
        if self.attention is not None:
            tokens = functional.layer_norm(cells, cells.shape[-1:]).flatten(1, 2)
            cells = cells + attend(self.attention, tokens, torch.cat([tokens, agents], 1)).view_as(cells)
        mixed = cells + self.neighbours(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        shift, scale = self.modulation(context)[:, None, None].chunk(2, -1)
        return cells + self.mlp(torch.addcmul(shift, functional.layer_norm(mixed, cells.shape[-1:]), 1 + scale))


class FlowPredictor(Predictor):
    """Outputs the end of the flow, from which its velocity follows; so one pass already gives a latent."""

    architecture = "flow"
    mean: Tensor
    spread: Tensor
    agent_units: Tensor
    ego_units: Tensor

    def __init__(self, sizes: FlowSizes) -> None:
        super().__init__()
        self.sizes = sizes
        (channels, rows, columns), width = sizes.latent_shape, sizes.width
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))
        self.register_buffer("agent_units", torch.tensor(AGENT_UNITS), persistent=False)
        self.register_buffer("ego_units", torch.tensor(EGO_UNITS), persistent=False)
        self.read_patches = nn.Linear(4 * raster.CHANNELS, width * 3 // 4)  # of 2×2 pixels
        self.read_picture = nn.Conv2d(width * 3 // 4, width, 4, stride=2, padding=1)
        self.read_latents = nn.Linear(3 * channels + 1, width, bias=False)
        self.read_agents = nn.Sequential(_mlp(cond.AGENT_FEATURES, width, width), nn.LayerNorm(width))
        self.read_context = _mlp(cond.EGO_FEATURES + 1 + channels, width, width)
        self.positions = nn.Parameter(0.1 * torch.randn(rows, columns, width))
        self.blocks = nn.ModuleList(
            _Block(
                width,
                sizes.attention_heads
                if block % sizes.attention_every == min(1, sizes.blocks - 1, sizes.attention_every - 1)
                else 0,
            )
            for block in range(sizes.blocks)
        )
        self.write = nn.Linear(width, 2 * channels)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def standardise(self, latent: Tensor) -> Tensor:
        return (latent - self.mean) / self.spread

    def restore(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.mean, standard, self.spread)

    def forward(self, noisy: Tensor, time: Tensor, anchor: Tensor, conditions: Conditions) -> Tensor:
        """Where the flow through `noisy` at `time` (envs,) ends. Latents are standardised. (envs, C, H, W)"""
        moved = warp(torch.cat([anchor, torch.ones_like(anchor[:, :1])], 1), conditions.ego, self.sizes.latent_reach_m)
        moved = moved.permute(0, 2, 3, 1)
        latents = torch.cat([moved, anchor.permute(0, 2, 3, 1), noisy.permute(0, 2, 3, 1)], -1)
        patches = conditions.picture.unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).transpose(2, 3).flatten(3)
        picture = self.read_picture(self.read_patches(patches).relu_().permute(0, 3, 1, 2))
        if picture.shape[2:] != anchor.shape[2:]:
            picture = functional.interpolate(picture, anchor.shape[2:], mode="bilinear")
        cells = self.read_latents(latents) + picture.permute(0, 2, 3, 1) + self.positions
        agents = self.read_agents(conditions.agents / self.agent_units)
        context = self.read_context(torch.cat([conditions.ego / self.ego_units, time[:, None], anchor.mean((2, 3))], 1))
        for block in self.blocks:
            cells = block(cells, agents, context)
        fresh, kept = self.write(cells).chunk(2, -1)
        return torch.addcmul(fresh, kept.sigmoid(), moved[..., :-1]).permute(0, 3, 1, 2)

    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        anchor, latent, passes = self.standardise(anchor), noise, self.sizes.passes
        for step in range(passes):
            end = self(latent, anchor.new_full((len(anchor),), step / passes), anchor, conditions)
            latent = latent.lerp(end, 1 / (passes - step))
        return self.restore(latent)
