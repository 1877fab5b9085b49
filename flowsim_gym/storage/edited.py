"""Stores of edited scenes: in memory, on their parent's latents, and saved."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.latents import COPIED_BYTES, Latents, encoders
from flowsim_gym.storage.shard import VERSION, index_of, pack_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import write_scenes


class EditedStore(Store):
    """Edited scenes of one store, in memory, on that store's latents. Later changes to the edits do not reach it."""

    edited = in_memory = True
    parent: Store

    def __init__(self, edits: SceneEdit | Iterable[SceneEdit]) -> None:
        self.indices: list[int] = []
        self._scenes: list[Scene] = []
        wrong = InputError("Give at least one SceneEdit, and all of scenes of one store.")
        for edit in edits if isinstance(edits, Iterable) else [edits]:  # one at a time, since an edit is large
            if not isinstance(edit, SceneEdit) or (self.indices and edit.store.path != self.parent.path):
                raise wrong
            self.parent = edit.store
            self.indices.append(edit.index)
            self._scenes.append(edit.scene())
        if not self.indices:
            raise wrong
        self.identity = _digest(self._scenes, VERSION)  # packing also checks them
        self.names = [scene.name for scene in self._scenes]
        if len(set(self.names)) < len(self.names):
            raise InputError("Two edits have the same name. Give each SceneEdit its own `name`.")
        self.path, self.origin, self.split = self.parent.path, self.parent.origin, self.parent.split
        self.label = f"{self.parent.label}, edited"
        recipe = {"edits": self.identity, "filter": self.parent.recipe.get("filter")}
        self.recipe, self.sensor_folder, self.skipped = recipe, self.parent.sensor_folder, []
        self._own_splits = [scene.split for scene in self._scenes]
        self.summary = index_of(self._scenes)

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        return self._scenes[index]


class EditedLatents(Latents):
    """The parent store's latents, by the edited store's scenes."""

    def __init__(self, store: EditedStore, parent: Latents) -> None:
        self.store, self.folder, self._indices, self._parent = store, parent.folder, store.indices, parent
        self.fingerprint = parent.fingerprint

    @cached_property
    def encoded(self) -> list[np.ndarray]:
        return [self._parent.encoded[index] for index in self._indices]

    @cached_property
    def longest_gap(self) -> int:
        return self._parent.longest_gap

    def read(self, scene: int, start: int, stop: int) -> np.ndarray:
        return self._parent.read(self._indices[scene], start, stop)

    def copy(self, scene: int, frames: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """These frames' latents, as `Latents.write` takes them, a few at a time."""
        count = int(COPIED_BYTES / self.read(scene, 0, 1).nbytes) + 1
        for part in np.split(frames, np.flatnonzero(np.diff(frames // count)) + 1):
            yield part, self.read(scene, part[0], part[-1] + 1)[part - part[0]]


def _digest(scenes: list[Scene], version: int) -> str:
    return hashlib.sha256(pack_scenes(scenes, version=version)).hexdigest()


def save_edits(path: str | os.PathLike[str], edits: SceneEdit | Iterable[SceneEdit]) -> Store:
    """Write edited scenes as an ordinary store, with all the latents that their logs have."""
    return save_view(path, EditedStore(edits))


def save_view(path: str | os.PathLike[str], view: EditedStore) -> Store:
    def recipe(version: int) -> dict[str, Any]:
        return view.recipe if version == VERSION else view.recipe | {"edits": _digest(list(view), version)}

    header = {key: getattr(view, key) for key in ("origin", "split", "sensor_folder")}
    store = write_scenes(path, list(view), recipe, **header)
    for fingerprint, planner in encoders(view.parent).items():
        latents = EditedLatents(view, Latents(view.parent, fingerprint))
        shape = latents.read(0, 0, 0).shape[1:]
        kept: dict[str, Any] = {"parent_gap": latents.longest_gap, "signature": latents.signature}
        Latents(store, fingerprint).write(latents.copy, shape, planner, latents.encoded, **kept)
    return store
