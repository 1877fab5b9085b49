"""The calibration that places a planner's `Views` in a scene."""

from collections.abc import Sequence

import numpy as np

from flowsim_gym.errors import MismatchError
from flowsim_gym.scenes.cameras import Camera, cameras_of
from flowsim_gym.scenes.scene import Scene


def calibration(scene: Scene, names: Sequence[str]) -> np.ndarray:
    """Return two 3 × 4 matrices for each of the named cameras. (cameras, 2, 3, 4), float32

    With (u, v) a place in shares of the image's width and height, and d a depth along the camera's axis, the first
    takes a point (x, y, z, 1) in the ego's frame to (u d, v d, d). The second takes (u d, v d, d, 1) back to (x, y, z).
    """
    cameras = cameras_of(scene) if names else {}
    if lacking := [name for name in names if name not in cameras]:
        has = f"only that of {', '.join(map(repr, cameras))}" if cameras else "none"
        raise MismatchError(
            f"The planner's Views need the calibration of camera {lacking[0]!r}, and scene {scene.name!r} has {has}. "
            "Name the store's cameras in the latent_spec, or convert the logs again with their calibration, "
            "which make_scene takes as `rig`."
        )
    return np.reshape([_matrices(cameras[name]) for name in names], (-1, 2, 3, 4)).astype(np.float32)


def _matrices(camera: Camera) -> np.ndarray:
    image_from_camera = np.eye(4)
    image_from_camera[:3, :3] = camera.intrinsics / [[camera.width], [camera.height], [1]]
    ego_from_image = camera.ego_from_camera @ np.linalg.inv(image_from_camera)
    return np.stack([np.linalg.inv(ego_from_image)[:3], ego_from_image[:3]])
