"""One nuScenes scene's keyframes as arrays: the ego, the boxes, and the record of its sensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nuscenes import NuScenes
from scipy.spatial.transform import Rotation

from flowsim_gym.errors import InputError
from flowsim_gym.readers.nuscenes.can_bus import CanBus
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import Camera, read_camera
from flowsim_gym.scenes.drives import Drive, motion_of, rates_of
from flowsim_gym.scenes.limits import MAX_NUMBER
from flowsim_gym.scenes.logged import Boxes
from flowsim_gym.scenes.scene import TOKEN_BYTES, Recording
from flowsim_gym.scenes.sensors import CAMERAS, LIDAR, pack_sensors
from flowsim_gym.scenes.vehicle import ZOE

# By how a category's name begins; the first match counts.
KINDS = {
    "vehicle.bicycle": c.CYCLIST,
    "vehicle.motorcycle": c.CYCLIST,
    "vehicle": c.VEHICLE,
    "human": c.PEDESTRIAN,
    "animal": c.PEDESTRIAN,
    "": c.STATIC,
}

LONGEST_GAP_US = 3_000_000  # between keyframes, which are played 0.5 s apart

Row = dict[str, Any]


def samples_of(tables: NuScenes, scene: Row) -> list[Row]:
    """Return a scene's keyframes in order. It stops one after their stated number, in case the links form a loop."""
    samples = [tables.get("sample", scene["first_sample_token"])]
    while samples[-1]["next"] and len(samples) <= scene["nbr_samples"]:
        samples.append(tables.get("sample", samples[-1]["next"]))
    return samples


def read_keyframes(tables: NuScenes, scene: Row, can_bus: CanBus) -> Drive:
    """Return a scene's drive. Its motion is the CAN bus's at the keyframes that it covers, and else the poses'."""
    try:
        samples = samples_of(tables, scene)
        time_us = np.array([sample["timestamp"] for sample in samples], np.int64)
        if len(samples) != scene["nbr_samples"] or len(samples) < 3:
            raise ValueError(f"{len(samples)} keyframes are linked, of {scene['nbr_samples']}")
        if not ((np.diff(time_us) > 0) & (np.diff(time_us) < LONGEST_GAP_US)).all():
            raise ValueError("its keyframes are out of order, or seconds apart")
        shots = [
            {name: tables.get("sample_data", s["data"][name]) for name in (*CAMERAS, LIDAR) if name in s["data"]}
            for s in samples
        ]
        poses, heights = _poses([tables.get("ego_pose", shot[LIDAR]["ego_pose_token"]) for shot in shots])
        boxes, recording = _boxes(tables, samples), _recording(tables, samples, shots, can_bus)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(
            f"Its rows in {tables.table_root} are damaged ({error!r:.200}). Download the metadata again."
        ) from error
    rates = rates_of(time_us, poses)
    if can_bus:
        rates = np.where(can_bus.covers(time_us), can_bus.rates(time_us), rates)
    return Drive(time_us, poses, motion_of(rates), boxes, recording, ZOE, ego_heights=heights)


def _poses(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return x, y and the heading of the x axis on the ground, and then z, pitch and roll. (rows, 3), (rows, 3)"""
    values = np.array([[*row["translation"], *row["rotation"]] for row in rows], float)
    if values.shape[1:] != (7,) or not (np.abs(values) < MAX_NUMBER).all():
        raise ValueError("a pose holds NaN, infinity, a huge number, or too few")
    turns = Rotation.from_quat(values[:, [4, 5, 6, 3]])
    ahead, tilts = turns.apply([1, 0, 0]), turns.as_euler("ZYX")[:, 1:]
    return np.column_stack([values[:, :2], np.arctan2(ahead[:, 1], ahead[:, 0])]), np.hstack([values[:, 2:3], tilts])


def _boxes(tables: NuScenes, samples: list[Row]) -> Boxes:
    """Return a scene's boxes. A cycle that nobody ever rides is static, and static objects have no velocity."""
    rows = [tables.get("sample_annotation", token) for sample in samples for token in sample["anns"]]
    frame = np.arange(len(samples)).repeat([len(sample["anns"]) for sample in samples])
    if not rows:
        return Boxes(frame, frame, frame, np.zeros((0, 2)), np.zeros((0, 5)))
    track = np.unique([row["instance_token"] for row in rows], return_inverse=True)[1]
    kind = np.array([next(k for start, k in KINDS.items() if row["category_name"].startswith(start)) for row in rows])
    riderless = {row["token"] for row in tables.attribute if row["name"] == "cycle.without_rider"}
    kind[~np.isin(track, track[[riderless.isdisjoint(row["attribute_tokens"]) for row in rows]])] = c.STATIC
    velocity = np.nan_to_num([tables.box_velocity(row["token"])[:2] for row in rows]) * (kind != c.STATIC)[:, None]
    width, length, height = np.array([row["size"] for row in rows], float).T
    poses, heights = _poses(rows)
    size, state = np.column_stack([length, width]), np.hstack([poses, velocity])
    return Boxes(frame, track, kind, size, state, np.column_stack([heights[:, 0], height]))


def _recording(tables: NuScenes, samples: list[Row], shots: list[dict[str, Row]], can_bus: CanBus) -> Recording:
    """Return the record of a scene's sensors. `shots` has each keyframe's rows of sample_data, by sensor."""

    def fields(table: str, shot: Row, *more: str) -> Row:
        return {key: tables.get(table, shot[f"{table}_token"])[key] for key in ("translation", "rotation", *more)}

    files = {
        name: [shot[name]["filename"] if name in shot else f"samples/{name}/(not in sample_data)" for shot in shots]
        for name in (*CAMERAS, LIDAR)
    }
    rig = {name: fields("calibrated_sensor", row, "camera_intrinsic") for shot in shots for name, row in shot.items()}
    readings = [
        {
            "timestamp": sample["timestamp"],
            "ego_pose": {name: fields("ego_pose", row, "timestamp") for name, row in shot.items()},
            "can_bus": can_bus.vector(sample["timestamp"]) if can_bus else None,
        }
        for sample, shot in zip(samples, shots, strict=True)
    ]
    _poses([*rig.values(), *(pose for each in readings for pose in each["ego_pose"].values())])  # which checks them
    for name, row in {name: row for shot in shots for name, row in shot.items() if name in CAMERAS}.items():
        rig[name] |= _camera(name, row, rig[name])
    tokens = np.array([sample["token"] for sample in samples], f"S{TOKEN_BYTES}")[:, None].view(np.uint8)
    return Recording(tokens, np.zeros(0, np.int32), pack_sensors(files, rig, readings))


def _camera(name: str, shot: Row, calibration: Row) -> Row:
    """Return the four keys of a `Camera`. nuScenes' frames are ours: its ego's origin is on the ground."""
    mount = np.eye(4)
    mount[:3, :3] = Rotation.from_quat(calibration["rotation"], scalar_first=True).as_matrix()
    mount[:3, 3] = calibration["translation"]
    return read_camera(Camera(shot["width"], shot["height"], calibration["camera_intrinsic"], mount), name)._asdict()
