"""The file that holds a run of scenes: each array's values end to end, with a table of their shapes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.roadmap import RoadMap
from flowsim_gym.scenes.scene import Courses, Overlay, Recording, Scene
from flowsim_gym.scenes.window import cut_window, window_spans

PARTS: dict[str, Any] = {"road": RoadMap, "overlay": Overlay, "recording": Recording, "courses": Courses}
SCENE_ARRAYS = [field.name for field in fields(Scene) if field.name not in ("name", *PARTS)]
EMPTY_TYPES = {"F32": np.float32, "I32": np.int32, "I64": np.int64, "U8": np.uint8}  # safetensors has no empty slices


class Index(NamedTuple):
    """What is known of some scenes without reading them. Frames run through all the scenes in turn."""

    frames: np.ndarray  # (scenes,), how many each has
    anchors: np.ndarray  # (frames,), bool
    named: np.ndarray  # (frames,), bool
    tokens: np.ndarray  # (named frames, 32), uint8
    edited: np.ndarray  # (scenes,), bool
    window_bytes: np.ndarray  # (scenes, fields of Window), the most that each takes in any window


class Skipped(NamedTuple):
    """Something that a reader left out, and why."""

    log: str
    reason: str
    anchors: Sequence[str] = ()  # their tokens, as far as they are known
    whole: bool = True  # whether nothing of the log is left


@contextmanager
def open_arrays(path: Path) -> Iterator[Any]:
    """A memory-mapped file of a store."""
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        cure = "Restore it from a copy, or delete it and run the command that made it again."
        raise InputError(f"{path} is missing or damaged ({error}). {cure}") from error


def index_of(scenes: Sequence[Scene]) -> Index:
    return join_indices(
        [
            Index(
                frames=np.array([len(scene.ego)], np.int64),
                anchors=scene.anchors,
                named=scene.named,
                tokens=scene.recording.tokens[scene.recording.tokens.any(1)],
                edited=np.array([len(scene.overlay.frames) > 0]),
                window_bytes=np.array(
                    [[array.nbytes for array in cut_window(scene, *span)] for span in window_spans(len(scene.ego))],
                    np.int64,
                ).max(0, keepdims=True),
            )
            for scene in scenes
        ]
    )


def join_indices(indices: Sequence[Index]) -> Index:
    return Index(*map(np.concatenate, zip(*indices, strict=True)))


def index_arrays(index: Index) -> dict[str, np.ndarray]:
    return {f"index.{key}": array for key, array in index._asdict().items()}


def pack_scenes(scenes: Sequence[Scene], skipped: Sequence[Skipped] = ()) -> bytes:
    """The content of a shard. It leaves out the parts that are empty in all its scenes."""
    groups = [SCENE_ARRAYS, *([f"{part}.{key}" for key in kind._fields] for part, kind in PARTS.items())]
    packed = {}
    for key in (key for keys in groups if any(attrgetter(k)(s).size for k in keys for s in scenes) for key in keys):
        arrays = list(map(attrgetter(key), scenes))
        packed[key] = np.concatenate([array.ravel() for array in arrays])
        packed[f"{key}.shapes"] = np.array([array.shape for array in arrays], np.int64)
        if not np.isfinite(packed[key]).all():
            name = next(scene.name for scene, array in zip(scenes, arrays, strict=True) if not np.isfinite(array).all())
            raise InputError(f"Scene {name!r} has NaN or infinite values in its {key}. Repair or remove it.")
    contents = json.dumps([[scene.name for scene in scenes], skipped])
    return safetensors.numpy.save(packed | (index_arrays(index_of(scenes)) if scenes else {}), {"contents": contents})


def read_scene(path: Path, position: int, name: str) -> Scene:
    """One scene of a shard; the rest of the file is not read."""
    with open_arrays(path) as file:

        def read(key: str) -> Any:
            shapes = file.get_tensor(f"{key}.shapes")
            start, size = int(shapes[:position].prod(1).sum()), int(shapes[position].prod())
            values = file.get_slice(key)
            values = values[start : start + size] if size else np.zeros(0, EMPTY_TYPES[values.get_dtype()])
            return values.reshape(shapes[position])

        held = PARTS.keys() & {key.partition(".")[0] for key in file.keys()}  # noqa: SIM118
        parts = {part: PARTS[part](*(read(f"{part}.{key}") for key in PARTS[part]._fields)) for part in held}
        return Scene(name, **parts, **{key: read(key) for key in SCENE_ARRAYS})


def read_contents(path: Path) -> tuple[list[str], list[Skipped]]:
    """The names of a shard's scenes, and what was left out of it."""
    with open_arrays(path) as file:
        names, skipped = json.loads(file.metadata()["contents"])
    return names, [Skipped(*row) for row in skipped]


def read_index(path: Path) -> Index:
    """Of a shard, or of a whole store."""
    with open_arrays(path) as file:
        return Index(*(file.get_tensor(f"index.{key}") for key in Index._fields))
