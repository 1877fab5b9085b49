"""Opens whatever a user may give as `scenes`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.storage.edited import EditedStore
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.mixed import MixedStore
from flowsim_gym.storage.store import Store
from flowsim_gym.world.builtin import builtin_store
from flowsim_gym.world.generator import BUILTIN

type Scenes = str | os.PathLike[str] | Store | SceneEdit | Sequence[Scenes] | Mapping[Any, float]


def open_scenes(scenes: Scenes) -> Store:
    """Return a store, given its path, a built-in name, or some edits. A built-in one is generated on first use.

    A dict of stores and their weights is a mixture, and so is the text "a=3,b=1". A list, or "a,b", is an even one.
    """
    if isinstance(scenes, Store):
        return scenes
    if isinstance(scenes, SceneEdit):
        return EditedStore([scenes])
    if isinstance(scenes, Mapping):
        return MixedStore((open_scenes(member), weight) for member, weight in scenes.items())
    if isinstance(scenes, list | tuple):
        if any(isinstance(member, SceneEdit) for member in scenes):
            return EditedStore(scenes)
        return MixedStore((open_scenes(member), 1) for member in scenes)
    if isinstance(scenes, str) and names_a_mixture(scenes):
        try:
            return open_scenes(parse_mixture(scenes))
        except MissingError as error:
            raise MissingError(f"{scenes!r} is not a store, so it was read as a mixture. {error}") from error
    if not isinstance(scenes, str | os.PathLike) or (str(scenes).startswith("builtin:") and scenes not in BUILTIN):
        raise InputError(f"Unknown scenes {scenes!r}. Give the path of a store, or one of {', '.join(BUILTIN)}.")
    return builtin_store(str(scenes)) if scenes in BUILTIN else Store(scenes)


def names_a_mixture(scenes: object, folder: str | os.PathLike[str] = "") -> bool:
    """Return whether this is text with a comma that is not itself a path. Paths count from `folder`."""
    return isinstance(scenes, str) and "," in scenes and not _exists(scenes, folder)


def parse_mixture(text: str, folder: str | os.PathLike[str] = "") -> dict[str, Any]:
    """Return the stores and weights in a text such as "a=3,b". `MixedStore` checks the weights."""
    weights: dict[str, Any] = {}
    for part in map(str.strip, text.split(",")):
        name, _, weight = map(str.strip, part.rpartition("="))
        if "=" not in part or _exists(part, folder):
            name, weight = part, "1"
        if not name or name in weights:
            raise InputError(f"The mixture {text!r} has an empty or a repeated name. Write it as in a=3,b=1 or a,b.")
        weights[name] = weight
        with suppress(ValueError):
            weights[name] = float(weight)
    return weights


def _exists(path: str, folder: str | os.PathLike[str]) -> bool:
    return os.path.lexists(os.path.join(folder, os.path.expanduser(path)))  # noqa: PTH111, PTH118, as these never raise
