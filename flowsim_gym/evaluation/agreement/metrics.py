"""The paper's metrics: what the frozen heads decode from a latent, against what they decode from the real one."""

import numpy as np
import shapely
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from flowsim_gym.planners.base import Tensors
from flowsim_gym.scenes.polyline import box_corners, wrap

Metrics = dict[str, np.ndarray]  # (samples,) each, NaN where a sample has nothing to compare


def plan_distances(plan: Tensor, other: Tensor) -> np.ndarray:
    """Return how far apart two batches of plans are, in metres. (samples, poses)"""
    return (plan - other)[..., :2].norm(dim=-1).float().cpu().numpy()


def compare(outputs: Tensors, reference: Tensors) -> Metrics:
    """Return every metric for which the planner has a head."""
    apart_m = plan_distances(outputs["plan"], reference["plan"])
    metrics = {"plan_ade_m": apart_m.mean(1), "plan_fde_m": apart_m[:, -1]}
    if "segmentation" in outputs:
        ours, theirs = (both["segmentation"].max(1, keepdim=True).indices for both in (outputs, reference))
        classes = torch.arange(outputs["segmentation"].shape[1], device=ours.device)[:, None, None]
        metrics["pixel_agreement"] = (ours == theirs).float().mean((1, 2, 3)).cpu().numpy()
        metrics["miou"] = _iou(ours == classes, theirs == classes).nanmean(1).cpu().numpy()
    for name, metric in {"lanes": "lane_iou", "drivable": "drivable_iou"}.items():
        if name in outputs:
            metrics[metric] = _iou(outputs[name] > 0, reference[name] > 0).cpu().numpy()
    return metrics | (_compare_agents(outputs, reference) if "boxes" in outputs else {})


def _iou(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours & theirs).sum((-2, -1)) / (ours | theirs).sum((-2, -1))


def _compare_agents(outputs: Tensors, reference: Tensors) -> Metrics:
    """Pair the confident boxes so that their centres' total distance is least, however far apart a pair is.

    IoU is the mean over the larger of the two sets, so a missed or invented box counts as 0.
    """
    ours, theirs = (
        {name: both[name].float().cpu().numpy() for name in ("boxes", "box_logits", "motion") if name in both}
        for both in (outputs, reference)
    )
    sure, also_sure = ours["box_logits"] > 0, theirs["box_logits"] > 0
    apart_m = np.linalg.norm(ours["boxes"][:, :, None, :2] - theirs["boxes"][:, None, :, :2], axis=-1)
    pairs = []
    for index, cost in enumerate(apart_m):
        rows, columns = np.flatnonzero(sure[index]), np.flatnonzero(also_sure[index])
        row, column = linear_sum_assignment(cost[rows][:, columns])
        pairs.append([np.full(len(row), index), rows[row], columns[column]])
    sample, our, their = np.hstack(pairs)
    box, other = ours["boxes"][sample, our], theirs["boxes"][sample, their]
    errors = {"box_centre_m": apart_m[sample, our, their], "box_heading_rad": np.abs(wrap(box[:, 2] - other[:, 2]))}
    if "motion" in ours:
        astray_m = np.linalg.norm(ours["motion"][sample, our] - theirs["motion"][sample, their], axis=-1)
        errors |= {"motion_ade_m": astray_m.mean(1), "motion_fde_m": astray_m[:, -1]}
    shapes = [shapely.polygons(box_corners(boxes[:, :3], boxes[:, 3:].clip(0.01))) for boxes in (box, other)]
    shared = shapely.area(shapely.intersection(*shapes))
    overlap = shared / (sum(map(shapely.area, shapes)) - shared)

    def mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.bincount(sample, values, len(sure)) / np.where(counts, counts, np.nan)

    counts = np.stack([sure.sum(1), also_sure.sum(1)])
    return {"box_iou": mean(overlap, counts.max(0))} | {name: mean(e, counts.min(0)) for name, e in errors.items()}
