"""The scene store: a folder of shards, whose header says that it is whole only once it is."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.files import dump_header, parse_header, write_atomically
from flowsim_gym.progress import progress
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.shard import has_edits, pack_scenes, read_anchors, read_scene

VERSION = 1
HEADER = "store.json"
SHARD_SCENES = 128


class Store(Sequence[Scene]):
    """The scenes of a folder, read one at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / HEADER).is_file():
            raise MissingError(
                f"There is no scene store at {self.path}. Check the path, "
                "or make a store with `flowsim generate` or `flowsim convert`."
            )
        header = _read_header(self.path)
        if not header["complete"]:
            raise InputError(f"The store {self.path} is unfinished. Run the command that began it again to resume.")
        self.label = str(path)  # what reports and messages call it
        self.identity = hashlib.sha256(json.dumps(header).encode()).hexdigest()  # the same for a copy
        self.origin: str = header["origin"]  # "generated", or the data set
        self.split: str = header["split"]
        self.names: list[str] = header["scenes"]
        self.shards = _shards(len(self.names), header["shard_scenes"])

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        name = self.names[index]
        shard, position = self.place(index)
        return read_scene(_shard_path(self.path, shard), position, name)

    def describe(self) -> dict[str, Any]:
        return {
            "store": self.label,
            "origin": self.origin,
            "split": self.split,
            "scenes": len(self),
            "frames": sum(map(len, self.anchors)),
            "anchors": sum(int(mask.sum()) for mask in self.anchors),
        }

    def place(self, index: int) -> tuple[int, int]:
        """A scene's shard, and its position there."""
        return divmod(int(index) % len(self), len(self.shards[0]))

    def find(self, scene: str | int) -> int:
        """The index of a scene, given by name or by index."""
        if isinstance(scene, int | np.integer):
            if not 0 <= scene < len(self):
                raise InputError(f"There is no scene {scene} in {self.label}. Give 0 to {len(self) - 1}, or a name.")
            return int(scene)
        if not isinstance(scene, str) or scene not in self._index_of:
            raise unknown("scene", scene, self.names)
        return self._index_of[scene]

    @cached_property
    def anchors(self) -> list[np.ndarray]:
        """For each scene, whether an episode may start at each frame."""
        return [mask for shard in range(len(self.shards)) for mask in read_anchors(_shard_path(self.path, shard))]

    @cached_property
    def edited(self) -> bool:
        """Whether any scene has an overlay."""
        return any(has_edits(_shard_path(self.path, shard)) for shard in range(len(self.shards)))

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


def write_store(
    path: str | os.PathLike[str],
    names: Sequence[str],
    make_scenes: Callable[[range], Sequence[Scene]],
    *,
    origin: str,
    split: str,
    recipe: dict[str, Any],
) -> Store:
    """Write the scenes called `names`, a shard at a time. Run again with the same arguments, it resumes."""
    folder = Path(path).expanduser()
    if not names or len(set(names)) < len(names):
        raise InputError("A store needs at least one scene, and a different name for each. Remove the duplicates.")
    header: dict[str, Any] = {
        "origin": origin,
        "split": split,
        "recipe": recipe,
        "shard_scenes": SHARD_SCENES,
        "scenes": list(names),
    }
    taken = InputError(f"{folder} already holds something else. Choose another path, or delete it first.")
    if folder.is_file() or (not (folder / HEADER).exists() and any(folder.glob("[!.]*"))):
        raise taken
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (folder / HEADER).exists():
            old = _read_header(folder)
            if any(old[key] != value for key, value in header.items() if old["complete"] or key != "scenes"):
                raise taken
            # An unfinished store may go on with other scenes, as after the removal of a damaged source file.
            for shard, start in enumerate(range(0, len(old["scenes"]), SHARD_SCENES)):
                if old["scenes"][start : start + SHARD_SCENES] != header["scenes"][start : start + SHARD_SCENES]:
                    _shard_path(folder, shard).unlink(missing_ok=True)
        shards = enumerate(_shards(len(names), SHARD_SCENES))
        if missing := [(shard, scenes) for shard, scenes in shards if not _shard_path(folder, shard).exists()]:
            write_atomically(folder / HEADER, dump_header("store", VERSION, complete=False, **header).encode())
            with progress("Writing scenes", "scene", total=sum(len(scenes) for _, scenes in missing)) as bar:
                for shard, scenes in missing:
                    write_atomically(_shard_path(folder, shard), pack_scenes(make_scenes(scenes)))
                    bar.update(len(scenes))
        if not _read_header(folder)["complete"]:
            write_atomically(folder / HEADER, dump_header("store", VERSION, complete=True, **header).encode())
    return Store(path)


def _read_header(folder: Path) -> dict[str, Any]:
    return parse_header((folder / HEADER).read_bytes(), "store", VERSION, folder / HEADER)


def _shards(scenes: int, size: int) -> list[range]:
    return [range(start, min(start + size, scenes)) for start in range(0, scenes, size)]


def _shard_path(folder: Path, shard: int) -> Path:
    return folder / "scenes" / f"{shard:05d}.safetensors"
