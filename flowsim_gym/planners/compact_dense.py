"""compact-dense: a spatial BEV latent of the built-in sensor, with UniAD's kinds of head."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.inference.backends import replayable
from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.compact import CompactPlanner, Residual, convolution
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim.raster import REACH_M
from flowsim_gym.world import sensor

CHANNELS, GRID, POSES = 16, 32, 6
CANDIDATES, BOXES, SAME_BOX_M = 128, 32, 1.5
# What each cell says of the road user nearest to it. An outline shows its axis, but not which end is the front.
FIELDS = {"logit": 1, "offset": 2, "axis": 2, "front": 2, "log_size": 2, "motion": 2 * POSES}


class PlanHead(nn.Module):
    """Reads the BEV at ever coarser scales. The status gates it, because speed and command decide what matters."""

    status_units: Tensor
    step_units: Tensor

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.register_buffer("status_units", torch.tensor([1, 1, 1, 1, 0.25, 0, 0.4, 0.4]), persistent=False)
        self.register_buffer("step_units", torch.tensor([1.0, 0.4, 0.04]), persistent=False)
        self.read_status = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2 * 64 + width))
        self.fine = nn.Conv2d(CHANNELS, 32, 4, 2, 1, bias=False)
        self.fine_positions = nn.Parameter(0.1 * torch.randn(GRID // 2, GRID // 2, 32))
        self.coarse = nn.Conv2d(32, 64, 4, 2, 1, bias=False)
        self.coarse_positions = nn.Parameter(0.1 * torch.randn(GRID // 4, GRID // 4, 64))
        self.mix = nn.Sequential(Residual(convolution(64, 64, 3)), convolution(64, 64, 2, stride=2))
        self.gather = nn.Linear(64 * (GRID // 8) ** 2, width)
        self.think = nn.Sequential(
            *(
                Residual(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
                for _ in range(2)
            )
        )
        self.write = nn.Linear(width, 3 * POSES)

    def forward(self, latent: Tensor, status: Tensor) -> Tensor:
        shift, scale, wish = self.read_status(status * self.status_units).tensor_split([64, 128], 1)
        cells = (self.fine(latent) + self.fine_positions.permute(2, 0, 1)).relu_()
        cells = self.coarse(cells) + self.coarse_positions.permute(2, 0, 1)
        cells = self.mix(torch.addcmul(shift[..., None, None], cells, 1 + scale[..., None, None]).relu_())
        steps = self.write(self.think(self.gather(cells.permute(0, 2, 3, 1).flatten(1)) + wish)).view(-1, POSES, 3)
        coasting = functional.pad(status[:, None, 4:5] * FRAME_S, (0, 2))
        return (steps * self.step_units + coasting).cumsum(1)


class PerceptionHeads(nn.Module):
    """Detects road users, forecasts their motion and segments the map, from one shared trunk."""

    centres: Tensor

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        along = (torch.arange(GRID) + 0.5) * 2 * REACH_M / GRID - REACH_M
        self.register_buffer("centres", torch.cartesian_prod(along, along), persistent=False)
        self.trunk = nn.Sequential(convolution(CHANNELS, width, 3), Residual(convolution(width, width, 3)))
        self.agents = nn.Sequential(nn.Linear(width, 64), nn.ReLU(inplace=True), nn.Linear(64, sum(FIELDS.values())))
        self.road = nn.Sequential(nn.Conv2d(width, 8, 3, padding=2, dilation=2), nn.PixelShuffle(2))

    def fields(self, latent: Tensor) -> tuple[Tensors, Tensor]:
        """Return each of FIELDS (batch, cells, n), and the logits of lanes and drivable area (batch, 2, 64, 64)."""
        features = self.trunk(latent)
        values = self.agents(features.flatten(2).mT).split(list(FIELDS.values()), -1)
        return dict(zip(FIELDS, values, strict=True)), self.road(features)

    def forward(self, latent: Tensor) -> Tensors:
        fields, road = self.fields(latent)
        fields["centre"] = self.centres + fields["offset"]
        logits, cells = fields["logit"].topk(CANDIDATES, 1)
        centres = fields["centre"].take_along_dim(cells, 1)
        repeated = (torch.cdist(centres, centres) < SAME_BOX_M).tril(-1).any(-1, keepdim=True)
        logits, kept = logits.masked_fill(repeated, -20).topk(BOXES, 1)
        box = {name: values.take_along_dim(cells.gather(1, kept), 1) for name, values in fields.items()}
        axis = box["axis"][..., 1].atan2(box["axis"][..., 0]) / 2
        backwards = axis.cos() * box["front"][..., 0] + axis.sin() * box["front"][..., 1] < 0
        heading = axis - backwards * axis.sign() * math.pi
        return {
            "boxes": torch.cat([box["centre"], heading[..., None], box["log_size"].exp()], -1),
            "box_logits": logits[..., 0],
            "motion": box["centre"][:, :, None] + box["motion"].unflatten(-1, (POSES, 2)).cumsum(2),
            "lanes": road[:, 0],
            "drivable": road[:, 1],
        }


class CompactDense(CompactPlanner):
    architecture = "compact-dense"
    latent_shape = (CHANNELS, GRID, GRID)
    poses = POSES

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(sensor.CHANNELS, 32, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, CHANNELS, 3, padding=1, bias=False),
            nn.BatchNorm2d(CHANNELS, affine=False),
        )
        self.plan_head, self.perception = PlanHead(), PerceptionHeads()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def decode(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        return self.perception(latent) | {"plan": self.plan_head(latent, status)}, state

    @replayable
    def plan(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensors]:
        return self.plan_head(latent, status), state
