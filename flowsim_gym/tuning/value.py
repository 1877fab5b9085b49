"""What a plan is worth to a program that scores plans instead of waiting for their consequences."""

import torch
from torch import Tensor

from flowsim_gym.planners.base import Tensors

COLLISION, FORESIGHT_S = 3.0, 2.0  # a collision costs less the later it comes, since later plans may yet avoid it
WEIGHTS = {"v2_dac": 1.0, "v2_tlc": 0.3, "v2_hc": 0.3, "v2_ttc": 0.1}
SCORED_S = 4.0


def plan_value(scores: Tensors, limit_mps: Tensor, progress_weight: float) -> Tensor:
    """Value plans, given an env's `score_plans` (envs, plans) and its speed limits (envs,). (envs, plans)

    Progress counts by the metre, up to what the limit allows. As a share of what is possible, which is how NAVSIM
    counts it, it would make creeping into a queue worth as much as driving down an empty road.
    """
    lawful_m = scores["progress_m"].minimum(SCORED_S * limit_mps[:, None])
    kept = torch.stack([weight * scores[name] for name, weight in WEIGHTS.items()]).sum(0)
    return kept + progress_weight * lawful_m - COLLISION * (-scores["collision_s"] / FORESIGHT_S).exp()
