"""Where a scene's real sensor files are, and how its sensors were mounted. Workers import this too."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from flowsim_gym.scenes.scene import Scene

# nuScenes' sensors. A keyframe's time, and so its boxes, are the lidar's.
CAMERAS = ("CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_FRONT_LEFT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT")
LIDAR = "LIDAR_TOP"
NO_FILE = "(not recorded)"  # stands for the file of a frame at which a sensor recorded nothing


def pack_sensors(
    files: Mapping[str, Sequence[str]], rig: Mapping[str, Any], readings: Sequence[Mapping[str, Any]] = ()
) -> np.ndarray:
    """Pack each sensor's file at each frame, its calibration and each frame's readings as `Recording.sensors`."""
    parts: list[dict[str, Any]] = [{"rig": rig}, {"files": files, "readings": readings}]
    texts = [json.dumps(part, default=lambda array: array.tolist()) for part in parts]
    return np.frombuffer(b"".join(zlib.compress(text.encode(), 1) for text in texts), np.uint8)


def _records(packed: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield the JSON of each zlib stream. The rig has the first to itself, except in version 1, which has only one."""
    rest = packed.tobytes()
    while rest:
        stream = zlib.decompressobj()
        yield json.loads(stream.decompress(rest))
        rest = stream.unused_data


def unpack_rig(packed: np.ndarray) -> dict[str, Any]:
    """Return the rig in `Recording.sensors`, without reading the names of the files."""
    return next(_records(packed), {}).get("rig", {})


def unpack_sensors(packed: np.ndarray) -> dict[str, Any]:
    """Return the arguments that `pack_sensors` was given. They are empty for a scene without sensors."""
    whole: dict[str, Any] = {"files": {}, "rig": {}, "readings": []}
    for record in _records(packed):
        whole.update(record)
    return whole


def names_in(folder: Path) -> set[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return set(os.listdir(folder))  # noqa: PTH208
    return set()


class SensorLog:
    """A scene's sensor files and calibration, by the data set's names. A negative frame stands for the first."""

    def __init__(self, scene: Scene, folder: Path) -> None:
        record = unpack_sensors(scene.recording.sensors)
        self.scene, self.folder = scene, folder
        self.files: dict[str, list[str]] = record["files"]  # within the folder
        self.rig: dict[str, dict[str, Any]] = record["rig"]
        self._readings: list[dict[str, Any]] = record["readings"]

    def reading(self, frame: int) -> dict[str, Any]:
        """Return a nuScenes keyframe's time, 3D poses and CAN bus (see docs/nuscenes.md). Other logs give {}."""
        return self._readings[max(frame, 0)] if self._readings else {}

    def path(self, sensor: str, frame: int) -> Path:
        return self.folder / self.files[sensor][max(frame, 0)]

    def present(self, sensor: str, listing: Callable[[Path], set[str]] = names_in) -> np.ndarray:
        """Return whether each frame's file is on disk. Folders are listed, which network disks do faster. (frames,)"""
        places = [file.rpartition("/")[::2] for file in self.files[sensor]]
        listings = {folder: listing(self.folder / folder) for folder in {folder for folder, _ in places}}
        return np.array([name in listings[folder] for folder, name in places])
