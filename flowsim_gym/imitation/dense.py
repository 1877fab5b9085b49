"""What compact-dense learns besides the plan: boxes, their motion, lanes and the drivable area."""

import torch
from torch import Tensor
from torch.nn import functional

from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.compact_dense import POSES, CompactDense
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world import labels

PERCEIVED = 16  # samples of each batch that train the perception heads, which are the costly ones
LABELLED_BOXES = 64
# A cell within the first distance of a box's centre must report it, and one beyond the second must not.
MUST_M, MAY_M = 1.45, 2.3


class DenseLesson:
    def __init__(self) -> None:
        self.planner = CompactDense()
        self.planner.perception.agents[-1].get_parameter("bias").data[0] = -4.0  # most cells are empty

    def __call__(self, latent: Tensor, sim: Simulator) -> tuple[Tensor, Tensors]:
        """Return the plans, and the losses of the other heads."""
        heads, envs = self.planner.perception, min(PERCEIVED, sim.envs)
        fields, road = heads.fields(latent[:envs])
        boxes, real, agents = labels.true_boxes(sim, LABELLED_BOXES)
        motion, logged = labels.true_motion(sim, agents, POSES)
        apart_m = torch.cdist(heads.centres.expand(envs, -1, -1), boxes[:envs, :, :2])
        apart_m, nearest = apart_m.where(real[:envs, None], torch.inf).min(-1)
        present, judged = apart_m < MUST_M, (apart_m < MUST_M) | (apart_m > MAY_M)
        env, cell = (apart_m < MAY_M).nonzero().T
        box, steps, logged = (truth[env, nearest[env, cell]] for truth in (boxes, motion, logged))
        wanted = {
            "offset": box[:, :2] - heads.centres[cell],
            "axis": torch.stack([(2 * box[:, 2]).cos(), (2 * box[:, 2]).sin()], 1),
            "front": torch.stack([box[:, 2].cos(), box[:, 2].sin()], 1),
            "log_size": box[:, 3:].log(),
        }
        shape = torch.cat([fields[name][env, cell] - values for name, values in wanted.items()], 1).abs()
        astray = (fields["motion"][env, cell].view_as(steps) - steps).abs().sum(-1) * logged
        score = functional.binary_cross_entropy_with_logits(
            fields["logit"][..., 0], present.float(), judged.float(), reduction="sum"
        )
        classes, count = labels.true_segmentation(sim, envs, map_only=True), max(len(env), 1)
        painted = torch.stack([classes == labels.CENTRE_LINE, classes != labels.BACKGROUND], 1).float()
        return self.planner.plan_head(latent, sim.state.status.clone()), {
            "boxes": (score + 0.4 * shape.sum()) / count,
            "motion": 0.05 * astray.sum() / count,
            "map": 4 * functional.binary_cross_entropy_with_logits(road, painted),
        }
