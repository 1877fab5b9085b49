"""Run by UniAD's Python, in its checkout: seeds a model, and records what UniAD's own code makes of two keyframes.

    python uniad_reference.py NUSCENES OUT

Nothing of flowsim_gym is used. The inputs come from UniAD's converter, data set class and test pipeline.
"""

import contextlib
import copy
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

sys.path.insert(0, "")
import mmcv
import mmcv.ops.multi_scale_deform_attn as attention
from mmdet3d.core import LiDARInstance3DBoxes
from mmdet3d.datasets.pipelines import Compose
from mmdet3d.models import build_model
from nuscenes.can_bus.can_bus_api import NuScenesCanBus
from nuscenes.nuscenes import NuScenes
from projects.mmdet3d_plugin.datasets import nuscenes_e2e_dataset as data_set
from pyquaternion import Quaternion
from uniad_backbone import remember_features

sys.path.insert(0, "tools")
from data_converter.uniad_nuscenes_converter import _fill_trainval_infos

TRACKS, OCCUPIED_SHARE = 24, 0.03
COMMANDS = (2, 1)  # straight on, then left
ORIGIN = np.array([600.0, 1647.0, 0.0])  # near the scene, because UniAD subtracts positions in float32


def as_cuda(value, shapes, locations, weights, attend=attention.multi_scale_deformable_attn_pytorch):
    """The map head fails on a CPU. These are the strides of mmcv's ms_deformable_im2col_gpu_kernel."""
    (_, queries, heads, _, points), levels = weights.shape, len(shapes)
    index = torch.arange(queries * heads)[:, None] * levels * points + torch.arange(levels * points)
    index = index.view(1, queries, heads, levels, points)
    return attend(
        value, shapes, torch.stack([locations.take(2 * index + xy) for xy in (0, 1)], -1), weights.take(index)
    )


def read_frames(root, config):
    """Labels and maps, which only UniAD's metrics read, are mocked."""
    nusc = NuScenes("v1.0-mini", root, verbose=False)
    scene = next(scene for scene in nusc.scene if scene["name"] == "scene-0103")
    first = nusc.get("sample", scene["first_sample_token"])
    keyframes = mock.Mock(wraps=nusc, sample=[first, nusc.get("sample", first["next"])])
    with mock.patch("mmcv.check_file_exist"):
        infos, _ = _fill_trainval_infos(keyframes, NuScenesCanBus(root), {scene["token"]}, set(), True, 0)
    own = mock.MagicMock(data_infos=infos, lane_infos=None, map_num_classes=1, occ_only_total_frames=7)
    own.occ_get_temporal_indices.return_value = [], []
    ones = np.ones((2, 200, 200), np.uint8)
    with mock.patch.multiple(data_set, preprocess_map=lambda *_: [ones] * 4, obtain_map_info=lambda *_, **__: ones):
        frames = [data_set.NuScenesE2EDataset.get_data_info(own, index) for index in (0, 1)]
    steps = [dict(config.test_pipeline[0], img_root=""), *config.test_pipeline[1:3]]
    pipeline = Compose([*steps, dict(type="DefaultFormatBundle3D", class_names=[], with_gt=False, with_label=False)])
    return infos, [pipeline(frame) for frame in frames]


def seeded_model(config, out):
    """UniAD starts many layers at zero, which would hide them, and its ResNet has no statistics yet."""
    torch.manual_seed(0)
    paths = np.random.default_rng(0).normal(0, 1, (4, 6, 12, 2)).cumsum(2)
    (out / "anchors.pkl").write_bytes(pickle.dumps({"anchors_all": list(paths)}))
    config.model.motion_head.anchor_info_path, config.model.train_cfg = str(out / "anchors.pkl"), None
    model = build_model(config.model)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(0, 0.1 * weight[0].numel() ** -0.5)
        elif name.endswith("bn3.weight"):
            weight.fill_(0.2)
        elif name.endswith(("level_embeds", "cams_embeds")):  # allocated, but not filled
            weight.normal_()
    model.img_backbone.bn1.running_var.fill_(50.0**2)
    model.eval()
    return model


def forward(model, frame, command):
    labels = torch.zeros(1, 7, 200, 200, dtype=torch.long)
    metas = {key: copy.deepcopy(frame[key]) for key in ("can_bus", "lidar2img", "img_shape", "scene_token")}
    metas.update(box_type_3d=LiDARInstance3DBoxes, sample_idx=frame["sample_idx"], pts_filename=frame["pts_filename"])
    maps, own = [], model.seg_head.get_bboxes
    with mock.patch.object(model.seg_head, "get_bboxes", lambda *a, **k: maps.append(own(*a, **k)) or maps[0]):
        (result,) = model(
            return_loss=False,
            img=[frame["img"].data[None]],
            img_metas=[[metas]],
            l2g_t=torch.tensor(frame["l2g_t"])[None],
            l2g_r_mat=torch.tensor(frame["l2g_r_mat"])[None],
            timestamp=[torch.tensor([frame["timestamp"]], dtype=torch.float64)],
            command=[torch.tensor([command])],
            gt_lane_labels=[frame["gt_lane_labels"][None]],
            gt_lane_masks=[frame["gt_lane_masks"][None]],
            gt_segmentation=[labels],
            gt_instance=[labels],
            gt_occ_img_is_valid=[torch.ones(1, 9)],
        )
    likeliest = result["traj"][torch.arange(len(result["traj"])), result["traj_scores"].argmax(1)]
    return {
        "bev": model.prev_bev[:, 0].clone(),
        "plan": result["planning"]["result_planning"]["sdc_traj"][0],
        "boxes": result["boxes_3d"].tensor,
        "scores": result["scores_3d"],
        "ids": result["track_ids"],
        "motion": likeliest[:-1, :, :2],
        "occupied": result["occ"]["seg_out"].sum(),
        "lanes": maps[0][0]["lane"].any(0),
        "drivable": maps[0][0]["drivable"],
    }


def levelled(frame, info):
    """The frame as if road and lidar were level, and the lidar where it is on average. The env's world is flat."""
    heading = Quaternion(info["ego2global_rotation"]).rotation_matrix[:2, 0]
    cos, sin = heading / np.hypot(*heading)
    position = np.array([*info["ego2global_translation"][:2], 0]) + 0.965 * np.array([cos, sin, 0])
    return dict(frame, l2g_t=position - ORIGIN, l2g_r_mat=np.array([[sin, -cos, 0], [cos, sin, 0], [0, 0, 1]]))


def calibrate(model, run):
    """Shifts biases, so that some tracks start and last, and so that a few cells are occupied."""

    def outputs_of(*layers):
        outputs = []

        def keep(layer, inputs, output):
            outputs.append(output[0])
            if len(outputs) == len(layers):
                raise InterruptedError

        with contextlib.ExitStack() as hooks, contextlib.suppress(InterruptedError):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            run()
        return outputs

    scoring, occupancy = model.pts_bbox_head.cls_branches[-1][-1], model.occ_head
    scoring.weight *= 0.05
    (logits,) = outputs_of(scoring)
    best = (logits - logits.mean(0)).amax(1).topk(TRACKS + 1).values
    scoring.bias += torch.tensor(model.track_base.score_thresh).logit() - best[-2:].mean() - logits.mean(0)

    cells, queries = outputs_of(occupancy.dense_decoder, occupancy.query_to_occ_feat)
    least = torch.tensor(occupancy.test_seg_thresh / model.track_base.score_thresh).logit()
    margins = (torch.einsum("tqc,tchw->qthw", queries, cells).amax(0) - least) / cells.sum(1)
    occupancy.query_to_occ_feat.layers[-1].bias -= margins.quantile(1 - OCCUPIED_SHARE)


@torch.no_grad()
def main(root, out):
    config = mmcv.Config.fromfile("projects/configs/stage2_e2e/base_e2e.py")
    infos, frames = read_frames(root, config)
    model, bevs = seeded_model(config, out), {}
    own_bevs, attention.multi_scale_deformable_attn_pytorch = model.get_bevs, as_cuda
    remember_features(model, out)

    def once_a_frame(images, metas, prev_bev):
        if metas[0]["sample_idx"] not in bevs:
            bevs[metas[0]["sample_idx"]] = own_bevs(images, metas, prev_bev=prev_bev)
        return tuple(part.clone() for part in bevs[metas[0]["sample_idx"]])

    def drive(frames):
        """UniAD means a scene's first frame to show no motion, but takes it from wherever the last scene ended."""
        can_bus, model.test_track_instances = frames[0]["can_bus"], None
        model.prev_frame_info.update(prev_pos=can_bus[:3], prev_angle=can_bus[-1])
        for frame, command in zip(frames, COMMANDS):
            poses = {key: np.float32(frame[key]) for key in ("l2g_t", "l2g_r_mat")}
            yield forward(model, dict(frame, **poses), command)

    model.get_bevs = once_a_frame
    calibrate(model, lambda: next(drive(frames)))
    torch.save({"meta": {}, "state_dict": model.state_dict()}, out / "seeded.pth")

    runs = {"real": drive(frames), "level": drive(list(map(levelled, frames, infos)))}
    torch.save({name: list(run) for name, run in runs.items()}, out / "reference.pt")


main(sys.argv[1], Path(sys.argv[2]))
