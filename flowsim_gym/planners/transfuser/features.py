"""TransFuser's inputs, from sensor files."""

from pathlib import Path

import numpy as np
from PIL import Image

from flowsim_gym.errors import InputError

IMAGE_SIZE = 1920, 1080
TRIMMED_ROWS = 28
TRIMMED_COLUMNS = {"CAM_L0": 416, "CAM_F0": 0, "CAM_R0": 416}  # from each side of each camera, left to right
REACH_M, CELLS, FULL_CELL_POINTS = 32.0, 256, 5
GROUND_M, SKY_M = 0.2, 100.0


def camera_feature(images: dict[str, np.ndarray]) -> np.ndarray:
    """Stitch (1080, 1920, 3) images into a panorama at a quarter of their size. (256, 1024, 3), uint8

    NAVSIM shrinks with OpenCV's bilinear filter, which at this factor takes the middle four of each 4×4 pixels.
    """
    parts = []
    for camera, side in TRIMMED_COLUMNS.items():
        image = images[camera][TRIMMED_ROWS:-TRIMMED_ROWS, side : IMAGE_SIZE[0] - side]
        rows = np.add(image[1::4], image[2::4], dtype=np.uint16)
        parts.append((rows[:, 1::4] + rows[:, 2::4] + 2) >> 2)
    return np.hstack(parts).astype(np.uint8)


def lidar_feature(points: np.ndarray) -> np.ndarray:
    """Count the points (points, 3) above the ground in each top-down cell, from 0 to 1 for full. (1, 256, 256)"""
    x, y, z = points.T
    kept = (z > GROUND_M) & (z < SKY_M) & (np.abs(x) <= REACH_M) & (np.abs(y) <= REACH_M)
    row, column = (np.floor(axis[kept] * (CELLS / 2 / REACH_M)).astype(int) + CELLS // 2 for axis in (x, y))
    counts = np.bincount(row.clip(max=CELLS - 1) * CELLS + column.clip(max=CELLS - 1), minlength=CELLS**2)
    return (counts.clip(max=FULL_CELL_POINTS) / FULL_CELL_POINTS).astype(np.float32).reshape(1, CELLS, CELLS)


def read_image(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if (image.size, image.mode) != (IMAGE_SIZE, "RGB"):
                raise ValueError(f"it is {image.width}×{image.height} {image.mode}, not 1920×1080 RGB")
            return np.asarray(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise _damaged(path, error) from error


def read_points(path: Path) -> np.ndarray:
    """Read the x, y and z of a PCD file's points. (points, 3), float32"""
    from pypcd4 import PointCloud

    try:
        cloud = PointCloud.from_path(path)
        if len(cloud.pc_data) != cloud.metadata.points:
            raise ValueError(f"it has {len(cloud.pc_data)} of its {cloud.metadata.points} points")
        return np.array([cloud.pc_data[axis] for axis in "xyz"], np.float32).T
    except (OSError, ValueError, RuntimeError, LookupError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} cannot be read ({str(error)[:200]}). Download it again, or delete it to leave that frame out, "
        "and run the command again; finished logs are kept."
    )
