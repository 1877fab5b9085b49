"""Saves scenes that were made in Python as a store."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.sensors import unpack_sensors
from flowsim_gym.storage.shard import pack_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import write_scenes


def save_scenes(
    path: str | os.PathLike[str],
    scenes: Iterable[Scene],
    *,
    split: str,
    sensor_folder: str | os.PathLike[str] | None = None,
) -> Store:
    """Write scenes as a store. A `split` such as "val" or "test" keeps them from training. Nothing is replaced."""
    scenes = list(scenes)
    for scene in scenes:
        if bool(unpack_sensors(scene.recording.sensors)["files"]) != bool(sensor_folder):
            raise InputError(
                f"Scene {scene.name!r} has {'no sensor_files' if sensor_folder else 'no sensor_folder'}. "
                "Give sensor_files to every scene and a sensor_folder to the store, or neither."
            )

    def recipe(version: int) -> dict[str, Any]:
        digest = hashlib.sha256()
        for scene in scenes:
            digest.update(pack_scenes([scene], version=version))
        return {"content": digest.hexdigest()}

    return write_scenes(
        path,
        scenes,
        recipe,
        origin="own",
        split=split,
        sensor_folder=sensor_folder and str(Path(sensor_folder).expanduser().absolute()),
    )
