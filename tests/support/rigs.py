"""A made-up camera rig."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from flowsim_gym import save_scenes
from flowsim_gym.scenes.sensors import pack_sensors

FACING_AHEAD = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # a camera's right, down and ahead, in the ego's frame


def camera(yaw_deg=0.0, pitch_deg=0.0, at=(1.5, 0.0, 1.6)):
    mount = np.eye(4)
    mount[:3, :3] = Rotation.from_euler("ZY", [yaw_deg, pitch_deg], degrees=True).as_matrix() @ FACING_AHEAD
    mount[:3, 3] = at
    intrinsics = np.array([[400, 0, 330], [0, 380, 170], [0, 0, 1]])
    return {"width": 640, "height": 360, "intrinsics": intrinsics, "ego_from_camera": mount}


RIG = {"front": camera(), "left": camera(55)}


def with_rig(scene, rig=RIG):
    return replace(scene, recording=scene.recording._replace(sensors=pack_sensors({}, rig)))


def rigged_copy(store, path, count):
    """The first scenes of a store, with calibration and without latents."""
    return save_scenes(path, [with_rig(store[index]) for index in range(count)], split="train")
