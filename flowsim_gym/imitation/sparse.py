"""What compact-sparse learns besides the plan: boxes and a segmentation."""

import math

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.compact_sparse import SIZES, CompactSparse
from flowsim_gym.planners.transfuser.heads import BOX_REACH_M, GRID
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world.labels import true_boxes, true_segmentation

SEGMENTED = 12  # samples of each batch that train the segmentation head, which is the costly one
CLASS_WEIGHTS = (0.6, 1.0, 1.0, 1.5, 1.0, 2.5, 6.0)


class SparseLesson:
    def __init__(self) -> None:
        self.planner = CompactSparse()
        self._homes = _ease_learning(self.planner)

    def __call__(self, latent: Tensor, sim: Simulator) -> tuple[Tensor, Tensors]:
        """Return the plans, and the losses of the other heads."""
        heads, (boxes, real, _) = self.planner.heads, true_boxes(sim, SIZES.boxes)
        outputs = heads(latent, sim.state.status.clone())
        segmentation = heads.segment(latent[:SEGMENTED]), true_segmentation(sim, min(SEGMENTED, sim.envs))
        return outputs["plan"], {
            "boxes": _box_loss(outputs["boxes"], outputs["box_logits"], boxes, real, self._homes.to(latent.device)),
            "map": functional.cross_entropy(*segmentation, weight=latent.new_tensor(CLASS_WEIGHTS)),
        }


def _box_loss(boxes: Tensor, logits: Tensor, truth: Tensor, real: Tensor, homes: Tensor) -> Tensor:
    """Return the loss of boxes matched as in DETR. Each query prefers those near its home, which settles it early."""
    missing = boxes.shape[1] - truth.shape[1]  # a store may have fewer agents than there are queries
    truth, real = functional.pad(truth, (0, 0, 0, missing)), functional.pad(real, (0, missing))
    centres = truth[..., :2]
    with torch.no_grad():
        cost = torch.cdist(boxes[..., :2], centres) + torch.cdist(homes.expand(len(boxes), -1, -1), centres)
        costs = ((cost - 4 * logits.sigmoid()[..., None]) * real[:, None]).cpu().numpy()
    match = torch.from_numpy(np.stack([linear_sum_assignment(sample)[1] for sample in costs])).to(boxes.device)
    error, real = boxes - truth.take_along_dim(match[..., None], 1), real.gather(1, match)
    size_and_place = (
        error[..., :2].abs().sum(-1) + 0.3 * error[..., 3:].abs().sum(-1) + 2 * (error[..., 2] / 2).sin().abs()
    )
    return 0.15 * (size_and_place * real).sum() / real.sum().clamp(min=1) + functional.binary_cross_entropy_with_logits(
        logits, real.float()
    )


class _Scaled(nn.Module):
    """Lets a weight be learned in other units. The layer gets `before @ weight @ after`."""

    def __init__(self, before: Tensor | None = None, after: Tensor | None = None) -> None:
        super().__init__()
        self.before, self.after = before, after

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight if self.before is None else self.before.to(weight) @ weight
        return weight if self.after is None else weight @ self.after.to(weight)


def _ease_learning(planner: CompactSparse) -> Tensor:
    """Choose starting weights and units that need few steps; both fold into TransFuser's plain layers afterwards.

    Return the box queries' homes. (boxes, 2)
    """
    heads = planner.heads
    # The plan is learned as steps between poses, and the status in units of its usual size.
    steps_to_poses = torch.kron(torch.ones(SIZES.poses, SIZES.poses).tril(), torch.tensor([2.0, 0.4, 0.04]).diag())
    for name in ("weight", "bias"):
        parametrize.register_parametrization(heads.plan_head[-1], name, _Scaled(before=steps_to_poses))
    status_units = torch.tensor([2, 2, 2, 2, 0.8, 0, 0.7, 0.7]).diag()
    parametrize.register_parametrization(heads.project_status, "weight", _Scaled(after=status_units))

    def waves(points: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        phases = points @ torch.randn(2, SIZES.width // 2, generator=generator) / 12
        return math.sqrt(2) * torch.cat([phases.sin(), phases.cos()], 1)

    # Cells and queries start as waves of their position, and attention starts by comparing them.
    cells = (torch.arange(GRID) + 0.5) * 2 * BOX_REACH_M / GRID - BOX_REACH_M
    homes = torch.cartesian_prod(torch.tensor([-20.0, -6, 8, 22]), torch.tensor([-11.0, -2.5, 2.5, 11]))
    with torch.no_grad():
        heads.positions[:-1] = 0.7 * waves(torch.cartesian_prod(cells, cells))
        heads.queries[1:] = waves(homes)
        heads.queries[0] = 0.7 * (waves(torch.tensor([[8.0, 0.0]]))[0] + heads.positions[-1])
        for layer in heads.layers:
            layer.get_parameter("multihead_attn.in_proj_weight")[: 2 * SIZES.width] = 0.9 * torch.eye(
                SIZES.width
            ).repeat(2, 1)
    return homes
