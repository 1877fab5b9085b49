"""What UniAD's encoder is told of a nuScenes keyframe besides its images."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowsim_gym.scenes.sensors import CAMERAS, LIDAR, SensorLog


def projections(log: SensorLog, frame: int) -> np.ndarray:
    """Return the matrix from the lidar's frame to each camera's pixels, at the moment that camera fired. (6, 4, 4)"""
    poses = log.reading(frame)["ego_pose"]
    placed = {name: _matrix(poses[name]) @ _matrix(log.rig[name]) for name in (*CAMERAS, LIDAR)}
    lenses = np.tile(np.eye(4), (len(CAMERAS), 1, 1))
    lenses[:, :3, :3] = [log.rig[name]["camera_intrinsic"] for name in CAMERAS]
    return lenses @ np.linalg.inv([placed[name] for name in CAMERAS]) @ placed[LIDAR]


def can_bus(log: SensorLog, frame: int) -> np.ndarray:
    """Return UniAD's CAN bus vector: position, quaternion, acceleration, turn rates, velocity and yaw. (18,)

    The yaw stands twice, in radians and then in degrees.
    """
    reading = log.reading(frame)
    pose, signals = reading["ego_pose"][LIDAR], reading["can_bus"] or [0.0] * 18
    rotation = _matrix(pose)
    yaw = math.atan2(rotation[1, 0], rotation[0, 0]) % math.tau
    return np.array([*pose["translation"], *pose["rotation"], *signals[7:16], yaw, math.degrees(yaw)])


def _matrix(pose: dict[str, Any]) -> np.ndarray:
    real, *axis = np.array(pose["rotation"]) / np.linalg.norm(pose["rotation"])
    cross, matrix = np.cross(np.eye(3), axis), np.eye(4)
    matrix[:3, :3] += 2 * cross @ (real * np.eye(3) + cross)
    matrix[:3, 3] = pose["translation"]
    return matrix
