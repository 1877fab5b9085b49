"""UniAD's live tracks, which it keeps on the model, as a state of fixed size that the env can reset and fork."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flowsim_gym.planners.base import ODOMETRY, Tensors
from flowsim_gym.planners.uniad.frames import lidar_motion

# UniAD writes its other fields anew at each frame, before it reads them.
KEPT = ("query", "ref_pts", "pred_boxes", "disappear_time", "mem_bank", "mem_padding_mask", "save_period")
SCENE = "episode"


def no_tracks(model: Any, capacity: int) -> Tensors:
    """Return the state of one episode that has no tracks yet, not batched."""
    empty = model._generate_empty_tracks()
    state = {name: empty.get(name).new_zeros(capacity, *empty.get(name).shape[1:]) for name in KEPT}
    return {**state, "tracks": empty.obj_idxes.new_zeros(()), ODOMETRY: empty.scores.new_zeros(4)}


def put_tracks(model: Any, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """Restore the model's tracks from `state`, and return the present lidar's rotation, translation and time."""
    empty, count, odometry = model._generate_empty_tracks(), int(state["tracks"]), state[ODOMETRY]
    live = empty[empty.obj_idxes.new_zeros(count)]
    for name in KEPT:
        live.set(name, state[name][:count].clone())
    live.obj_idxes, model.track_base.max_obj_id = torch.arange(count, device=odometry.device), count
    model.test_track_instances, model.scene_token, model.prev_bev = empty.cat([empty, live]), SCENE, None
    (model.l2g_r_mat, model.l2g_t), model.timestamp = lidar_motion(0 * odometry), 0 * odometry[3:]
    return (*lidar_motion(odometry), odometry[3:])


def take_tracks(model: Any, capacity: int) -> Tensors:
    """Return the model's tracks as a state. If there are too many, the least sure are dropped."""
    state, tracks = no_tracks(model, capacity), model.test_track_instances
    live = tracks[tracks.obj_idxes >= 0]
    live = live[live.scores.topk(min(capacity, len(live))).indices.sort().values]
    for name in KEPT:
        state[name][: len(live)] = live.get(name)
    state["tracks"] += len(live)
    return state
