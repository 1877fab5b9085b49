"""TransFuser's plan, box and segmentation heads, at any width. The defaults are the published sizes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.inference.backends import replayable
from flowsim_gym.planners.base import Planner, Tensors

GRID, STATUS, CLASSES, BOX_REACH_M = 8, 8, 7, 32.0


@dataclass(frozen=True)
class HeadSizes:
    latent_channels: int = 512
    width: int = 256
    hidden: int = 1024
    layers: int = 3
    attention_heads: int = 8
    boxes: int = 30
    poses: int = 8
    map_channels: int = 64
    map_features: int = 64  # rows and columns at which the segmentation is computed
    map_rows: int = 128
    map_columns: int = 256


def attend(attention: nn.MultiheadAttention, queries: Tensor, memory: Tensor) -> Tensor:
    """Compute `attention(queries, memory, memory)`, batch first, without the module's copies and checks."""
    weight, bias, width = attention.in_proj_weight, attention.in_proj_bias, attention.embed_dim
    query = functional.linear(queries, weight[:width], bias[:width]).unflatten(2, (attention.num_heads, -1))
    pairs = functional.linear(memory, weight[width:], bias[width:]).unflatten(2, (2, attention.num_heads, -1))
    mixed = functional.scaled_dot_product_attention(query.transpose(1, 2), *pairs.permute(2, 0, 3, 1, 4))
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


class TransFuserHeads(nn.Module):
    """One plan query and some box queries attend to the 8×8 latent and the status."""

    def __init__(self, sizes: HeadSizes) -> None:
        super().__init__()
        width, channels = sizes.width, sizes.map_channels
        self.project_latent = nn.Linear(sizes.latent_channels, width)
        self.project_status = nn.Linear(STATUS, width)
        self.positions = nn.Parameter(torch.randn(GRID * GRID + 1, width))
        self.queries = nn.Parameter(torch.randn(1 + sizes.boxes, width))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, sizes.attention_heads, sizes.hidden, dropout=0.0, batch_first=True)
            for _ in range(sizes.layers)
        )
        self.plan_head = nn.Sequential(
            nn.Linear(width, sizes.hidden), nn.ReLU(), nn.Linear(sizes.hidden, sizes.poses * 3)
        )
        self.box_head = nn.Sequential(nn.Linear(width, sizes.hidden), nn.ReLU(), nn.Linear(sizes.hidden, 5))
        self.box_score = nn.Linear(width, 1)
        self.segment = nn.Sequential(
            *(nn.Conv2d(sizes.latent_channels, channels, 1), nn.ReLU(), nn.Upsample(scale_factor=2, mode="bilinear")),
            *(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU(), nn.Upsample(sizes.map_features, mode="bilinear")),
            *(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU()),
            nn.Conv2d(channels, CLASSES, 1),
            nn.Upsample((sizes.map_rows, sizes.map_columns), mode="bilinear"),
        )

    def forward(self, latent: Tensor, status: Tensor, boxes: bool = True) -> Tensors:
        """Return the plan, and the boxes if asked for. The segmentation comes from `segment(latent)`."""
        cells = self.project_latent(latent.flatten(2).mT)
        memory = torch.cat([cells, self.project_status(status)[:, None]], 1) + self.positions
        tokens = self.queries[None]  # the same for the whole batch until they have met the memory
        layer: nn.TransformerDecoderLayer
        for layer in self.layers:  # type: ignore[assignment]
            wanted = tokens[:, :1] if layer is self.layers[-1] and not boxes else tokens
            tokens = layer.norm1(wanted + attend(layer.self_attn, wanted, tokens)).expand(len(memory), -1, -1)
            tokens = layer.norm2(tokens + attend(layer.multihead_attn, tokens, memory))
            tokens = layer.norm3(tokens + layer.linear2(layer.linear1(tokens).relu()))
        with torch.autocast(latent.device.type, enabled=False):  # at 40 m, bfloat16 has steps of 0.25 m
            plan = self.plan_head(tokens[:, 0].float()).unflatten(1, (-1, 3))
        outputs = {"plan": torch.cat([plan[..., :2], math.pi * plan[..., 2:].tanh()], -1)}
        if boxes:
            box = self.box_head(tokens[:, 1:])
            outputs["boxes"] = torch.cat(
                [BOX_REACH_M * box[..., :2].tanh(), math.pi * box[..., 2:3].tanh(), box[..., 3:]], -1
            )
            outputs["box_logits"] = self.box_score(tokens[:, 1:])[..., 0]
        return outputs


class TransFuserPlanner(Planner):
    """The base of planners that end in `TransFuserHeads`."""

    heads: TransFuserHeads

    def decode(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        return self.heads(latent, status) | {"segmentation": self.heads.segment(latent)}, state

    @replayable
    def plan(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensors]:
        return self.heads(latent, status, boxes=False)["plan"], state
