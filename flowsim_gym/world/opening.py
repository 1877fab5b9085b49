"""Opens whatever a user may give as `scenes`."""

import os

from flowsim_gym.errors import InputError
from flowsim_gym.storage.edited import EditedStore
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.store import Store
from flowsim_gym.world.generator import BUILTIN, builtin_store

type Scenes = str | os.PathLike[str] | Store | SceneEdit | list[SceneEdit]


def open_scenes(scenes: Scenes) -> Store:
    """A store, from its path, a built-in name or some edits. A built-in one is generated on first use."""
    if isinstance(scenes, Store):
        return scenes
    if isinstance(scenes, SceneEdit | list):
        return EditedStore(scenes)
    if not isinstance(scenes, str | os.PathLike) or (str(scenes).startswith("builtin:") and scenes not in BUILTIN):
        raise InputError(f"Unknown scenes {scenes!r}. Give the path of a store, or one of {', '.join(BUILTIN)}.")
    return builtin_store(str(scenes)) if scenes in BUILTIN else Store(scenes)
