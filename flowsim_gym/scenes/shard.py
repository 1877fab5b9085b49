"""The file that holds a run of scenes: each array's values end to end, with a table of their shapes."""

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
from flowsim_gym.files import checksum, dump_header, parse_header
from flowsim_gym.scenes.roadmap import RoadMap
from flowsim_gym.scenes.scene import TOKEN_BYTES, Courses, Overlay, Recording, Scene
from flowsim_gym.scenes.validity import check_scene
from flowsim_gym.scenes.window import cut_window, window_spans

VERSION = 1  # of a store and all its parts but the latents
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
    checksums: np.ndarray  # (scenes,), of each one's arrays in its shard


class Skipped(NamedTuple):
    """Something that a reader left out, and why."""

    log: str
    reason: str
    anchors: Sequence[str] = ()  # their tokens, as far as they are known
    whole: bool = True  # whether nothing of the log is left


class Contents(NamedTuple):
    """What a shard says of itself."""

    names: list[str]
    skipped: list[Skipped]
    summary: Index | None  # if it has any scenes


def damaged(path: Path, sign: object = "its checksum differs") -> InputError:
    """The error for a file of a store."""
    cure = "Restore it from a copy, or delete it and run the command that made it again."
    return InputError(f"{path} is missing or damaged ({sign}). {cure}")


@contextmanager
def open_arrays(path: Path) -> Iterator[Any]:
    """A memory-mapped file of a store. Whatever is read from it is unchecked until its checksum is compared."""
    try:
        with safe_open(path, "np") as file:
            yield file
    except InputError:
        raise
    except (SafetensorError, FileNotFoundError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise damaged(path, error) from error


def index_of(scenes: Sequence[Scene]) -> Index:
    keys = _stored_keys(scenes)
    return join_indices(
        [
            Index(
                frames=np.array([len(scene.ego)], np.int64),
                anchors=scene.anchors,
                named=scene.named,
                tokens=scene.recording.tokens[scene.recording.tokens[:, 0] > 0],
                edited=np.array([len(scene.overlay.frames) > 0]),
                window_bytes=np.array(
                    [[array.nbytes for array in cut_window(scene, *span)] for span in window_spans(len(scene.ego))],
                    np.int64,
                ).max(0, keepdims=True),
                checksums=np.array([checksum({key: attrgetter(key)(scene) for key in keys})], np.int64),
            )
            for scene in scenes
        ]
    )


def join_indices(indices: Sequence[Index]) -> Index:
    return Index(*map(np.concatenate, zip(*indices, strict=True)))


def token_names(index: Index) -> list[str]:
    """Of its named frames, in order."""
    return list(map(bytes.decode, index.tokens.view(f"S{TOKEN_BYTES}")[:, 0]))


def index_arrays(index: Index) -> dict[str, np.ndarray]:
    return {f"index.{key}": array for key, array in index._asdict().items()}


def pack_scenes(scenes: Sequence[Scene], skipped: Sequence[Skipped] = ()) -> bytes:
    """The content of a shard."""
    for scene in scenes:
        check_scene(scene)
    packed, index = {}, index_arrays(index_of(scenes)) if scenes else {}
    for key in _stored_keys(scenes):
        arrays = list(map(attrgetter(key), scenes))
        packed[key] = np.concatenate([array.ravel() for array in arrays], casting="no")
        packed[f"{key}.shapes"] = np.array([array.shape for array in arrays], np.int64)
    names = [scene.name for scene in scenes]
    header = dump_header("shard", VERSION, scenes=names, skipped=skipped, index=checksum(index))
    return safetensors.numpy.save(packed | index, {"flowsim": header})


def read_scene(path: Path, position: int, name: str, expected: int, verified: dict[str, int]) -> Scene:
    """One scene of a shard, which must have the `expected` checksum. The rest of the file is not read.

    Scenes are read again and again, so those that are `verified` are compared anew only once their file changes.
    """
    with open_arrays(path) as file:
        changed_at = path.stat().st_mtime_ns

        def read(key: str) -> Any:
            shapes = file.get_tensor(f"{key}.shapes")
            start, size = int(shapes[:position].prod(1).sum()), int(shapes[position].prod())
            values = file.get_slice(key)
            if not 0 <= start <= start + size <= values.get_shape()[0]:
                raise ValueError(f"its {key} has too few values")
            values = values[start : start + size] if size else np.zeros(0, EMPTY_TYPES[values.get_dtype()])
            return values.reshape(shapes[position])

        held = PARTS.keys() & {key.partition(".")[0] for key in file.keys()}  # noqa: SIM118
        arrays = {key: read(key) for key in SCENE_ARRAYS + [key for part in held for key in _keys_of(part)]}
    if verified.get(name) != changed_at and checksum(arrays) != expected:
        raise damaged(path, f"the checksum of scene {name!r} differs")
    verified[name] = changed_at
    parts = {part: PARTS[part](*map(arrays.pop, _keys_of(part))) for part in held}
    return Scene(name, **parts, **arrays)


def read_contents(path: Path) -> Contents:
    with open_arrays(path) as file:
        text = file.metadata()["flowsim"]
    try:
        header = parse_header(text, "shard", VERSION, path)
    except InputError as error:
        raise damaged(path, "its header is") from error
    index = read_index(path, header["index"]) if header["scenes"] else None
    return Contents(header["scenes"], [Skipped(*row) for row in header["skipped"]], index)


def read_index(path: Path, expected: int) -> Index:
    """Of a shard, or of a whole store."""
    with open_arrays(path) as file:
        index = Index(*(file.get_tensor(f"index.{key}") for key in Index._fields))
    if checksum(index_arrays(index)) != expected:
        raise damaged(path)
    return index


def _stored_keys(scenes: Sequence[Scene]) -> list[str]:
    """A shard leaves out the parts that are empty in all its scenes."""
    groups = [SCENE_ARRAYS, *map(_keys_of, PARTS)]
    return [key for keys in groups if any(attrgetter(k)(s).size for k in keys for s in scenes) for key in keys]


def _keys_of(part: str) -> list[str]:
    return [f"{part}.{key}" for key in PARTS[part]._fields]
