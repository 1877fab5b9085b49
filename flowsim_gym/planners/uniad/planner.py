"""UniAD's own model, cut at its BEV. Its forward pass runs unchanged, with an encoder that answers with our latent."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.planners.base import Frame, Planner, Tensors, fingerprint_of
from flowsim_gym.planners.uniad import frames as convert
from flowsim_gym.planners.uniad import keyframes, tracks
from flowsim_gym.planners.uniad.attention import read_levels_as_cuda_does
from flowsim_gym.unpickling import ArraysOnly, ForeignCodeError

if TYPE_CHECKING:
    from flowsim_gym.scenes.sensors import SensorLog

CONFIG, PLUGIN = "projects/configs/stage2_e2e/base_e2e.py", "projects.mmdet3d_plugin"
ENCODER = (
    "img_backbone.",
    "img_neck.",
    *(f"pts_bbox_head.{part}" for part in ("bev_embedding", "positional_encoding")),
    *(f"pts_bbox_head.transformer.{part}" for part in ("encoder.", "level_embeds", "cams_embeds", "can_bus_mlp")),
)
HEADS = ("seg_head", "motion_head", "occ_head", "planning_head")
COMMANDS = (1, 2, 0, 2)  # UniAD's for left, straight, right and unknown
YAWS = ("second", "lidar")
ABSENT_LOGIT, PADDING_PX = -20.0, 32


class UniAD(Planner):
    """Runs UniAD's own code, so the current folder must be UniAD's checkout.

    Args:
        weights: The `state_dict` of a second-stage checkpoint.
        config: Its configuration file.
        anchors: The motion anchors' file, if it is not where the configuration says.
        box_yaw: As in the boxes that it was trained on: "second" for the released info files and checkpoint, and
            "lidar" for info files that UniAD 2.0's converter wrote.
        tracks: The most tracks that an episode's state holds.
    """

    name, reads_previous_latent, has_gradient = "uniad", True, False
    latent_ahead_m = convert.LIDAR_AHEAD_M
    sensors = dict.fromkeys(keyframes.CAMERAS, (0,))

    def __init__(
        self,
        weights: Tensors | None = None,
        config: str = CONFIG,
        anchors: str | None = None,
        box_yaw: str = YAWS[0],
        tracks: int = 300,
    ) -> None:
        super().__init__()
        if weights is None:
            raise InputError("UniAD needs its weights. Give the worker a `checkpoint`, such as uniad_base_e2e.pth.")
        if box_yaw not in YAWS:
            raise unknown("box_yaw", box_yaw, YAWS)
        if not isinstance(tracks, int) or tracks < 1:
            raise InputError(f"tracks must be a whole number of 1 or more, not {tracks!r}.")
        self.model, self._colours = _build(Path(config).expanduser(), anchors, weights)
        self._second_yaw, self._capacity, self._side = box_yaw == "second", tracks, self.model.bev_h
        self.latent_shape = (self.model.embed_dims, self._side, self._side)
        self.latent_reach_m, self.poses = self.model.pc_range[3], self.model.planning_head.planning_steps
        self.sensor_range_m = float(self.latent_reach_m)  # its queries look at the images only where their cells are

    @property
    def fingerprint(self) -> str:
        encoder = {name: weight for name, weight in self.model.state_dict().items() if name.startswith(ENCODER)}
        return fingerprint_of(encoder, f"uniad {sorted(self._colours.items())}")

    def read_sensors(self, log: SensorLog, frame: int) -> Tensors:
        import mmcv

        images = [mmcv.imread(str(log.path(camera, frame)), "unchanged") for camera in keyframes.CAMERAS]
        for camera, image in zip(keyframes.CAMERAS, images):
            if image is None:
                raise InputError(f"{log.path(camera, frame)} is not an image. Download it again.")
        return {
            "images": torch.from_numpy(np.stack(images)),
            "projections": torch.from_numpy(keyframes.projections(log, frame)),
            "can_bus": torch.from_numpy(np.stack([keyframes.can_bus(log, at) for at in (frame - 1, frame)])),
        }

    def encode(self, sensors: Tensors) -> Tensor:
        images, metas, before = self._inputs(sensors)
        metas["can_bus"][[0, 1, 2, -1]] -= before[[0, 1, 2, -1]]
        previous = convert.bev_of(sensors["previous"]) if sensors["has_previous"] else None
        return convert.latent_of(self.model.get_bevs(images, [metas], prev_bev=previous)[0], self._side)

    def decode(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        return self._decode(latent, status, state, maps=True)

    def plan(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensors]:
        outputs, state = self._decode(latent, status, state, maps=False)
        return outputs["plan"], state

    def uncut(self, frames: Sequence[Frame]) -> list[Tensors]:
        """Run the model with its own memory of tracks and the last BEV, giving it poses in the first lidar frame."""
        outputs, self.model.test_track_instances = [], None
        pose = convert.lidar_motion(0 * frames[0].odometry[0])
        for number, frame in enumerate(frames):
            images, metas, before = self._inputs(frame.sensors)
            if not number:
                self.model.prev_frame_info.update(prev_pos=before[:3], prev_angle=before[-1])
            rotation, translation = convert.lidar_motion(frame.odometry[0])
            pose = rotation @ pose[0], translation @ pose[0][0] + pose[1]
            time = torch.stack([each.odometry[:, 3] for each in frames[: number + 1]]).sum(0)
            outputs.append(_stacked([self._forward(images, metas, frame.status[0], (*pose, time), maps=True)]))
        return outputs

    def initial_state(self, batch: int, device: torch.device) -> Tensors:
        state = _stacked([tracks.no_tracks(self.model, self._capacity)] * batch)
        return {name: part.to(device) for name, part in state.items()}

    def _inputs(self, sensors: Tensors) -> tuple[Tensor, dict[str, Any], np.ndarray]:
        """Return the images and their metadata, as UniAD's test pipeline makes them, and the last frame's CAN bus."""
        images = sensors["images"].float().flip(-1) if self._colours["to_rgb"] else sensors["images"].float()
        images = (images - images.new_tensor(self._colours["mean"])) / images.new_tensor(self._colours["std"])
        padding = (0, -images.shape[3] % PADDING_PX, 0, -images.shape[2] % PADDING_PX)
        images = torch.nn.functional.pad(images.permute(0, 1, 4, 2, 3).contiguous(), padding)
        before, now = sensors["can_bus"][0].cpu().numpy()
        metas = {"img_shape": [images.shape[3:]], "lidar2img": sensors["projections"][0].cpu().numpy()}
        # UniAD is trained with no motion at a first frame. Its test loop takes that from where the last scene ended.
        return images, {**metas, "can_bus": now.copy()}, before if sensors["has_previous"] else now

    def _decode(self, latent: Tensor, status: Tensor, state: Tensors, maps: bool) -> tuple[Tensors, Tensors]:
        """Decode row by row, because UniAD takes one episode at a time."""
        places = self.model.pts_bbox_head.positional_encoding(latent.new_zeros(1, self._side, self._side))
        outputs, states = [], []
        for row in range(len(latent)):
            pose = tracks.put_tracks(self.model, {name: part[row] for name, part in state.items()})
            encoded = convert.bev_of(latent[row : row + 1]), places
            with patch.object(self.model, "get_bevs", lambda *_, encoded=encoded, **__: encoded):
                outputs.append(self._forward(latent[:1], {"can_bus": np.zeros(18)}, status[row], pose, maps))
            states.append(tracks.take_tracks(self.model, self._capacity))
        return _stacked(outputs), _stacked(states)

    def _forward(
        self, images: Tensor, metas: dict[str, Any], status: Tensor, pose: tuple[Tensor, Tensor, Tensor], maps: bool
    ) -> Tensors:
        """Run the model's test pass on one frame. It wants labels for its metrics, and would drop the map."""
        from mmdet3d.core import LiDARInstance3DBoxes

        head, found = self.model.seg_head, {}
        metas.update(scene_token=tracks.SCENE, sample_idx="", pts_filename="", box_type_3d=LiDARInstance3DBoxes)
        labels = [status.new_zeros((1, self.model.occ_head.n_future + 1, self._side, self._side), dtype=torch.long)]

        def read_map(bev: Tensor, *_: Any) -> list[Any]:
            queries = head(bev)
            if maps:
                parts = ("outputs_classes", "outputs_coords", "enc_outputs_class", "enc_outputs_coord", "args_tuple")
                (masks,) = head.get_bboxes(*(queries[part] for part in parts), queries["reference"], [metas])
                found["lanes"] = 2.0 * masks["lane"].bool().any(0).flip(-1) - 1
                found["drivable"] = masks["score_list"][-1].flip(-1) - 0.5
            return [{"args_tuple": queries["args_tuple"]}]

        with patch.object(head, "forward_test", read_map):
            (result,) = self.model.forward_test(
                img=[images],
                img_metas=[[metas]],
                l2g_r_mat=pose[0],
                l2g_t=pose[1],
                timestamp=[pose[2]],
                command=[torch.tensor([COMMANDS[int(status[:4].argmax())]], device=status.device)],
                gt_segmentation=labels,
                gt_instance=labels,
                gt_occ_img_is_valid=labels,
            )
        found["plan"] = convert.plan_of(result["planning"]["result_planning"]["sdc_traj"][0])
        return {name: values.to(status.device) for name, values in {**found, **self._agents(result)}.items()}

    def _agents(self, result: dict[str, Any]) -> Tensors:
        """Return the tracks that UniAD reports, the surest first, with their likeliest forecasts, and then padding."""
        boxes, count = result["boxes_3d"].tensor, len(result["scores_3d"])
        offsets = result["traj"][torch.arange(count), result["traj_scores"][:count].argmax(1), :, :2]
        least = torch.tensor(self.model.track_base.filter_score_thresh)
        found = {
            "boxes": convert.boxes_of(boxes, self._second_yaw),
            "box_logits": result["scores_3d"].logit(1e-6) - least.logit(),
            "motion": convert.points_of(boxes[:, None, :2] + offsets),
        }
        spare, fills = self.model.bbox_coder.max_num - count, {"box_logits": ABSENT_LOGIT}
        return {
            name: torch.cat([rows, rows.new_full((spare, *rows.shape[1:]), fills.get(name, 0.0))])
            for name, rows in found.items()
        }


def _build(config: Path, anchors: str | None, weights: Tensors) -> tuple[Any, dict[str, Any]]:
    """Build the model, and return it with the settings that normalise its images."""
    if not Path(*PLUGIN.split(".")).is_dir():
        raise MissingError(f"{Path.cwd()} is not a checkout of UniAD. Give the worker that as its `folder`.")
    try:
        import mmcv
        from mmdet3d.models import build_model

        import_module(PLUGIN)
    except ModuleNotFoundError as error:
        raise MissingError(
            f"The worker's Python lacks {error.name}. Give it the Python in which UniAD's own tools/test.py runs."
        ) from error
    read_levels_as_cuda_does()
    if not config.is_file():
        raise MissingError(f"There is no UniAD configuration at {config.absolute()}. Check `config`.")
    settings = mmcv.Config.fromfile(str(config))
    if lacking := [head for head in HEADS if not settings.model.get(head)]:
        raise InputError(f"{config} has no {lacking[0]}, so it cannot plan. Give a second-stage one, such as {CONFIG}.")
    anchors_file = Path(anchors or settings.model.motion_head.anchor_info_path).expanduser().absolute()
    if not anchors_file.is_file():
        raise MissingError(f"UniAD's motion anchors are not at {anchors_file}. Its docs/DATA_PREP.md has the link.")
    _check_anchors(anchors_file)
    settings.model.motion_head.anchor_info_path, settings.model.train_cfg = str(anchors_file), None
    model = build_model(settings.model)
    model.occ_head.pan_eval = False  # labels the occupancy's instances, which only UniAD's metrics read
    for name, own in model.state_dict().items():
        if not name.startswith("criterion.") and (name not in weights or weights[name].shape != own.shape):
            raise InputError(
                f"The checkpoint has no {name} of shape {tuple(own.shape)}. Give a second-stage checkpoint, such as "
                "uniad_base_e2e.pth, and the `config` that it was trained with."
            )
    model.load_state_dict(weights, strict=False)
    return model, dict(settings.img_norm_cfg)


def _check_anchors(path: Path) -> None:
    """Refuse a file of anchors that names anything but arrays, because UniAD is about to unpickle it."""
    try:
        with path.open("rb") as file:
            ArraysOnly(file).load()
    except ForeignCodeError as error:
        raise InputError(f"{path} names the code {error}, which was not run. Download UniAD's anchors again.") from None


def _stacked(rows: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
