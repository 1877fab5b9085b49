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
from flowsim_gym.scenes.scene import TOKEN_BYTES, Courses, FullRate, Heights, Overlay, Recording, Scene
from flowsim_gym.scenes.validity import check_scene
from flowsim_gym.scenes.window import Window, cut_window, window_spans
from flowsim_gym.storage import version_1

VERSION = 2  # of a store and all its parts but the latents
PARTS: dict[str, Any] = {
    "road": RoadMap,
    "overlay": Overlay,
    "recording": Recording,
    "courses": Courses,
    "heights": Heights,
    "full_rate": FullRate,
}
SCENE_ARRAYS = [field.name for field in fields(Scene) if field.name not in ("name", "split", "has_map", *PARTS)]
# safetensors has no empty slices.
EMPTY_TYPES = {"F32": np.float32, "F64": np.float64, "I32": np.int32, "I64": np.int64, "U8": np.uint8}


class Index(NamedTuple):
    """What is known of some scenes without reading them. Frames run through all the scenes in turn."""

    frames: np.ndarray  # (scenes,), how many each has
    anchors: np.ndarray  # (frames,), bool
    named: np.ndarray  # (frames,), bool
    tokens: np.ndarray  # (named frames, 32), uint8
    edited: np.ndarray  # (scenes,), bool
    window_bytes: np.ndarray  # (scenes, fields of Window), the most that each takes in any window
    checksums: np.ndarray  # (scenes,), of each one's arrays in its shard
    mapped: np.ndarray  # (scenes,), bool: whether each has a map
    phases: np.ndarray  # (scenes,), how many phases each has; 0 if it has no frames between its ticks
    phase_lengths: np.ndarray  # (phases,), how many frames each phase has
    phase_anchors: np.ndarray  # (frames of phases,), bool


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
    splits: Sequence[str | None] = ()  # each scene's own
    version: int = 1  # the oldest that can hold it


def damaged(path: Path, sign: object = "its checksum differs") -> InputError:
    """Return the error for a missing or damaged file of a store."""
    cure = "Restore it from a copy, or delete it and run the command that made it again."
    return InputError(f"{path} is missing or damaged ({sign}). {cure}")


@contextmanager
def open_arrays(path: Path) -> Iterator[Any]:
    """Map a file of a store into memory. Whatever is read from it is unchecked until its checksum is compared."""
    try:
        with safe_open(path, "np") as file:
            yield file
    except InputError:
        raise
    except (SafetensorError, FileNotFoundError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise damaged(path, error) from error


def index_of(scenes: Sequence[Scene], version: int = VERSION) -> Index:
    keys = _stored_keys(scenes, version)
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
                mapped=np.array([scene.has_map], bool),
                phases=np.array([len(scene.full_rate.phase_lengths)], np.int64),
                phase_lengths=scene.full_rate.phase_lengths,
                phase_anchors=scene.anchors_near(scene.full_rate.phase_times_s),
            )
            for scene in scenes
        ]
    )


def join_indices(indices: Sequence[Index]) -> Index:
    return Index(*map(np.concatenate, zip(*indices, strict=True)))


def token_names(index: Index) -> list[str]:
    """Return the data set's names of the frames that an index lists, in order."""
    return list(map(bytes.decode, index.tokens.view(f"S{TOKEN_BYTES}")[:, 0]))


def index_arrays(index: Index, version: int = VERSION) -> dict[str, np.ndarray]:
    """Return an index as a file of this version holds it."""
    if version == 1:
        index = index._replace(window_bytes=index.window_bytes[:, : version_1.WINDOW_FIELDS].copy())
    return dict(zip(_index_keys(version), index, strict=False))


def pack_scenes(scenes: Sequence[Scene], skipped: Sequence[Skipped] = (), version: int = VERSION) -> bytes:
    """Check some scenes, and return the content of a shard that holds them."""
    for scene in scenes:
        check_scene(scene)
    if version == 1:
        scenes = list(map(version_1.with_version_1_sensors, scenes))
    packed, index = {}, index_arrays(index_of(scenes, version), version) if scenes else {}
    for key in _stored_keys(scenes, version):
        arrays = list(map(attrgetter(key), scenes))
        packed[key] = np.concatenate([array.ravel() for array in arrays], casting="no")
        packed[f"{key}.shapes"] = np.array([array.shape for array in arrays], np.int64)
    listed: dict[str, Any] = {"scenes": [scene.name for scene in scenes]}
    if any(splits := [scene.split for scene in scenes]):
        listed["splits"] = splits
    header = dump_header("shard", version, **listed, skipped=skipped, index=checksum(index))
    return safetensors.numpy.save(packed | index, {"flowsim": header})


def read_scene(path: Path, position: int, name: str, expected: int, verified: dict[str, int], **listed: Any) -> Scene:
    """Read one scene of a shard, which must have the `expected` checksum. The rest of the file is not read.

    Scenes are read again and again, so those that are `verified` are compared anew only once their file changes.
    `listed` has the fields of the scene that the store's header and index hold.
    """
    with open_arrays(path) as file:
        changed_at = path.stat().st_mtime_ns

        def read(key: str) -> Any:
            shapes = file.get_tensor(f"{key}.shapes")
            *before, size = shapes[: position + 1].prod(1).tolist()
            start = sum(before)
            values = file.get_slice(key)
            if not 0 <= start <= start + size <= values.get_shape()[0]:
                raise ValueError(f"its {key} has too few values")
            values = values[start : start + size] if size else np.zeros(0, EMPTY_TYPES[values.get_dtype()])
            return values.reshape(shapes[position])

        held = set(file.keys())
        arrays = {key: read(key) for keys in _key_groups() for key in keys if key in held}
    if verified.get(name) != changed_at and checksum(arrays) != expected:
        raise damaged(path, f"the checksum of scene {name!r} differs")
    verified[name] = changed_at
    if "vehicle" not in arrays:
        arrays["vehicle"] = version_1.vehicle_in_version_1(arrays["ego"])
    for part, kind in PARTS.items():
        if found := {key: arrays.pop(f"{part}.{key}") for key in kind._fields if f"{part}.{key}" in arrays}:
            arrays[part] = kind(**found)
    return Scene(name, **listed, **arrays)


def read_contents(path: Path) -> Contents:
    with open_arrays(path) as file:
        text = file.metadata()["flowsim"]
    try:
        header = parse_header(text, "shard", VERSION, path)
    except InputError as error:
        raise damaged(path, "its header is") from error
    index = read_index(path, header["index"], header["version"]) if header["scenes"] else None
    skipped = [Skipped(*row) for row in header["skipped"]]
    return Contents(header["scenes"], skipped, index, own_splits(header), header["version"])


def own_splits(header: dict[str, Any]) -> list[str | None]:
    """Return the split of each scene that the header of a shard or a store lists, or None where it has none."""
    return header.get("splits") or [None] * len(header["scenes"])


def read_index(path: Path, expected: int, version: int) -> Index:
    """Read the index of a shard or of a whole store, whose header has this `version`."""
    with open_arrays(path) as file:
        arrays = {key: file.get_tensor(key) for key in _index_keys(version)}
    if checksum(arrays) != expected:
        raise damaged(path)
    found = {key.removeprefix("index."): array for key, array in arrays.items()}
    if version == 1:
        # The fields that windows have gained count as empty, so that pools hold as many windows as they did.
        gained, scenes = len(Window._fields) - version_1.WINDOW_FIELDS, len(found["frames"])
        found["window_bytes"] = np.pad(found["window_bytes"], [(0, 0), (0, gained)])
        found |= {"mapped": np.ones(scenes, bool), "phases": np.zeros(scenes, np.int64)}
        found |= {"phase_lengths": np.zeros(0, np.int64), "phase_anchors": np.zeros(0, bool)}
    return Index(**found)


def _index_keys(version: int) -> list[str]:
    return [f"index.{key}" for key in Index._fields[: version_1.INDEX_ARRAYS if version == 1 else None]]


def _stored_keys(scenes: Sequence[Scene], version: int) -> list[str]:
    """Return the names of the arrays to store. A shard leaves out the parts that are empty in all its scenes."""
    groups = [keys for keys in _key_groups() if any(attrgetter(key)(scene).size for key in keys for scene in scenes)]
    return [key for keys in groups for key in keys if version > 1 or key not in version_1.LACKS]


def _key_groups() -> list[list[str]]:
    """Return the names of a scene's own arrays, and then those of each of its parts."""
    return [SCENE_ARRAYS, *([f"{part}.{key}" for key in kind._fields] for part, kind in PARTS.items())]
