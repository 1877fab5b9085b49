"""The file that holds a run of scenes: each array's values end to end, with a table of their shapes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.roadmap import RoadMap
from flowsim_gym.scenes.scene import Overlay, Scene

PARTS: dict[str, Any] = {"road": RoadMap, "overlay": Overlay}
SCENE_ARRAYS = [field.name for field in fields(Scene) if field.name not in ("name", *PARTS)]
KEYS = [*SCENE_ARRAYS, *(f"{part}.{key}" for part, kind in PARTS.items() for key in kind._fields)]
EMPTY_TYPES = {"F32": np.float32, "I32": np.int32, "I64": np.int64, "U8": np.uint8}  # safetensors has no empty slices


@contextmanager
def open_arrays(path: Path) -> Iterator[Any]:
    """A memory-mapped file of a store."""
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        cure = "Restore it from a copy, or delete it and run the command that made it again."
        raise InputError(f"{path} is missing or damaged ({error}). {cure}") from error


def pack_scenes(scenes: Sequence[Scene]) -> bytes:
    """The content of a shard."""
    packed = {}
    for key in KEYS:
        arrays = list(map(attrgetter(key), scenes))
        packed[key] = np.concatenate([array.ravel() for array in arrays])
        packed[f"{key}.shapes"] = np.array([array.shape for array in arrays], np.int64)
        if not np.isfinite(packed[key]).all():
            name = next(scene.name for scene, array in zip(scenes, arrays, strict=True) if not np.isfinite(array).all())
            raise InputError(f"Scene {name!r} has NaN or infinite values in its {key}. Repair or remove it.")
    return safetensors.numpy.save(packed)


def read_scene(path: Path, position: int, name: str) -> Scene:
    """One scene of a shard; the rest of the file is not read."""
    with open_arrays(path) as file:

        def read(key: str) -> Any:
            shapes = file.get_tensor(f"{key}.shapes")
            start, size = int(shapes[:position].prod(1).sum()), int(shapes[position].prod())
            values = file.get_slice(key)
            values = values[start : start + size] if size else np.zeros(0, EMPTY_TYPES[values.get_dtype()])
            return values.reshape(shapes[position])

        parts = {part: kind(*(read(f"{part}.{key}") for key in kind._fields)) for part, kind in PARTS.items()}
        return Scene(name, **parts, **{key: read(key) for key in SCENE_ARRAYS})


def read_anchors(path: Path) -> list[np.ndarray]:
    """`Scene.anchors` of every scene of a shard."""
    with open_arrays(path) as file:
        return np.split(file.get_tensor("anchors"), file.get_tensor("anchors.shapes")[:-1, 0].cumsum())


def has_edits(path: Path) -> bool:
    with open_arrays(path) as file:
        return bool(file.get_tensor("overlay.frames.shapes").any())
