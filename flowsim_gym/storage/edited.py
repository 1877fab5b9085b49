"""Stores of edited scenes: in memory, on their parent's latents, and saved."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.latents import Latents, encoders
from flowsim_gym.storage.shard import VERSION, index_of, pack_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.view import StoreView, ViewLatents
from flowsim_gym.storage.writing import write_scenes


class EditedStore(StoreView):
    """Edited scenes of one store, in memory, on that store's latents. Later changes to the edits do not reach it."""

    edited = True
    parent: Store

    def __init__(self, edits: SceneEdit | Iterable[SceneEdit]) -> None:
        sources: list[tuple[int, int]] = []
        self._scenes: list[Scene] = []
        wrong = InputError("Give at least one SceneEdit, and all of scenes of one store.")
        for edit in edits if isinstance(edits, Iterable) else [edits]:  # one at a time, since an edit is large
            if not isinstance(edit, SceneEdit) or (sources and edit.store.path != self.parent.path):
                raise wrong
            self.parent = edit.store
            sources.append((0, edit.index))
            self._scenes.append(edit.scene())
        if not sources:
            raise wrong
        super().__init__([self.parent], sources)
        self.identity = _digest(self._scenes, VERSION)  # packing also checks them
        self.names = [scene.name for scene in self._scenes]
        if len(set(self.names)) < len(self.names):
            raise InputError("Two edits have the same name. Give each SceneEdit its own `name`.")
        self.label = f"{self.parent.label}, edited"
        self.recipe = {"edits": self.identity, "filter": self.parent.recipe.get("filter"), "logs": self.logs}
        self.summary = index_of(self._scenes)

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        return self._scenes[index]


def _digest(scenes: list[Scene], version: int) -> str:
    return hashlib.sha256(pack_scenes(scenes, version=version)).hexdigest()


def save_edits(path: str | os.PathLike[str], edits: SceneEdit | Iterable[SceneEdit]) -> Store:
    """Write edited scenes as an ordinary store, with all the latents that their logs have."""
    return save_view(path, EditedStore(edits))


def save_view(path: str | os.PathLike[str], view: EditedStore) -> Store:
    """Write an edited store to disk, and copy its latents from its parent."""

    def recipe(version: int) -> dict[str, Any]:
        if version == VERSION:
            return view.recipe
        without_logs = {key: value for key, value in view.recipe.items() if key != "logs"}
        return without_logs | {"edits": _digest(list(view), version)}

    header = {key: getattr(view, key) for key in ("origin", "split", "sensor_folder")}
    store = write_scenes(path, list(view), recipe, **header)
    for fingerprint, planner in encoders(view.parent).items():
        original = Latents(view.parent, fingerprint)
        latents, shape = ViewLatents(view, [original]), original.read(0, 0, 0).shape[1:]
        kept: dict[str, Any] = {"parent_gap": original.longest_gap, "signature": original.signature}
        Latents(store, fingerprint).write(latents.copy, shape, planner, latents.encoded, **kept)
    return store
