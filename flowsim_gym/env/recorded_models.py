"""Records which planner and source an attack used, and finds the same ones again."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.planners.factory import names_a_factory
from flowsim_gym.storage.attack_record import RecordedModel


def record_model(model: Any, names: Collection[str]) -> RecordedModel:
    """Describe a planner or a source as the user gave it: one of `names`, an address or an object."""
    if not isinstance(model, str | os.PathLike):
        return {"name": f"a {type(model).__name__} in Python", "sha256": None}
    if model not in names and (digest := _digest_of_weights(path := Path(model).expanduser().absolute())):
        return {"name": str(path), "sha256": digest}
    return {"name": os.fspath(model), "sha256": None}


def recall_model(record: RecordedModel, key: str, names: Collection[str], store: str) -> str:
    """Return the name or the path to load. It is never one of code, since a store may come from anyone."""
    name, digest = record["name"], record["sha256"]
    if name in names or (digest and digest == _digest_of_weights(Path(name))):
        return name
    why = "which has since been moved or changed" if digest else "which is loaded only when you ask for it"
    raise InputError(
        f"The crashes in {store} were found with the {key} {name!r}, {why}. "
        f"Give that or another as --{key}, or in Python as {key}=."
    )


def _digest_of_weights(path: Path) -> str | None:
    if path.suffix not in (".safetensors", ".ckpt") or names_a_factory(str(path)) or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
