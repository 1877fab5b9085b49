"""Pinhole cameras, and how they are mounted on the ego."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.sensors import unpack_rig

MAX_PIXELS = 32_768  # along either side of an image
MAX_MOUNT_M = 50.0  # from the rear axle
ROTATION_TOLERANCE = 0.02  # allows for calibrations that were rounded to two decimals


class Camera(NamedTuple):
    """A pinhole camera without distortion.

    The camera's x axis points right, y down and z ahead. The ego's x axis points ahead, y left and z up, from the
    ground under its rear axle. A point p in the camera's frame is seen at the pixel (intrinsics @ p)[:2] / p[2].
    """

    width: int  # of its images, in pixels
    height: int
    intrinsics: np.ndarray  # (3, 3), float64
    ego_from_camera: np.ndarray  # (4, 4), float64: takes points from the camera's frame to the ego's, in metres


def read_camera(entry: Any, name: str = "camera") -> Camera:
    """Return the checked camera that a dict of width, height, intrinsics and ego_from_camera describes.

    Other keys are ignored, and a `Camera` is accepted too. `name` is what errors call the camera.
    """
    entry = entry._asdict() if isinstance(entry, Camera) else entry
    if lacking := [key for key in Camera._fields if not isinstance(entry, Mapping) or key not in entry]:
        raise InputError(f"Camera {name!r} lacks {', '.join(lacking)}. Give a dict of {', '.join(Camera._fields)}.")

    def numbers(key: str, shape: tuple[int, ...], expected: str) -> np.ndarray:
        try:
            array = np.array(entry[key], float)
        except (TypeError, ValueError, OverflowError):
            array = np.array(np.nan)
        if array.shape != shape or not np.isfinite(array).all():
            raise InputError(f"The {key} of camera {name!r} must be {expected}, not {entry[key]!r:.200}.")
        return array

    width, height = (float(numbers(key, (), "a number of pixels")) for key in ("width", "height"))
    intrinsics = numbers("intrinsics", (3, 3), "3 rows of 3 finite numbers")
    mount = numbers("ego_from_camera", (4, 4), "4 rows of 4 finite numbers")
    if not all(side.is_integer() and 1 <= side <= MAX_PIXELS for side in (width, height)):
        raise InputError(
            f"Camera {name!r} is {width:g} by {height:g} pixels. Give whole numbers from 1 to {MAX_PIXELS:,}."
        )
    if np.abs(intrinsics[2] - [0, 0, 1]).max() > 1e-6 or min(intrinsics[0, 0], intrinsics[1, 1]) <= 0:
        raise InputError(
            f"The intrinsics of camera {name!r} must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] in pixels, "
            "with fx and fy above 0. Check that they are not transposed."
        )
    rotation = mount[:3, :3].clip(-2, 2)
    rigid = np.abs(rotation @ rotation.T - np.eye(3)).max() <= ROTATION_TOLERANCE and np.linalg.det(rotation) > 0
    if not rigid or np.abs(mount[3] - [0, 0, 0, 1]).max() > 1e-6:
        raise InputError(
            f"The ego_from_camera of camera {name!r} must be a rotation beside a translation, above the row "
            "[0, 0, 0, 1]. Check that it is not transposed, scaled or mirrored."
        )
    if np.abs(mount[:3, 3]).max() > MAX_MOUNT_M:
        raise InputError(
            f"Camera {name!r} is over {MAX_MOUNT_M:g} m from the rear axle. Give ego_from_camera in metres."
        )
    return Camera(int(width), int(height), intrinsics, mount)


def cameras_in(rig: Mapping[str, Any]) -> dict[str, Camera]:
    """Return the entries of a rig that have all four keys of a camera, checked. Other entries are left out."""
    return {
        name: read_camera(entry, name)
        for name, entry in rig.items()
        if isinstance(entry, Camera) or (isinstance(entry, Mapping) and entry.keys() >= set(Camera._fields))
    }


def cameras_of(scene: Scene) -> dict[str, Camera]:
    """Return the calibrated cameras of a scene's rig, by name. The dict is empty if it has none.

    An entry that has a camera's keys but not its conventions is left out, since version 1 stored rigs unchecked.
    """
    cameras = {}
    for name, entry in unpack_rig(scene.recording.sensors).items():
        with suppress(InputError):
            cameras[name] = read_camera(entry, name)
    return cameras
