"""A worker, described in a TOML file whose keys are `WorkerPlanner`'s arguments."""

import os
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.files import read_toml
from flowsim_gym.planners.factory import names_a_factory
from flowsim_gym.planners.worker.planner import WorkerPlanner, expanded

TEXTS = dict.fromkeys(("python", "planner", "folder", "checkpoint", "device"), (str, "text in quotes"))
KINDS = TEXTS | {
    "arguments": (dict, "a table"),
    "environment": (dict, "a table"),
    "timeout_s": (int | float, "a number"),
}


def read_recipe(path: Path) -> WorkerPlanner:
    """Paths count from the file."""
    recipe: dict[str, Any] = {"folder": "."} | read_toml(path)
    if not {"python", "planner"} <= recipe.keys():
        raise InputError(
            f"{path} is not a worker's file, which names `python` and `planner`. An env's file is `config`."
        )
    for key, value in recipe.items():
        if key not in KINDS:
            raise InputError(f"{path}: {unknown('key', key, KINDS)} The planner's own go under [arguments].")
        if not isinstance(value, KINDS[key][0]):  # type: ignore[arg-type]
            raise InputError(f"{path}: {key} must be {KINDS[key][1]}, not {value!r}.")
    paths = {"python": os.sep in recipe["python"], "planner": names_a_factory(recipe["planner"])}
    for key in ("python", "planner", "folder", "checkpoint"):
        if key in recipe and paths.get(key, True):
            recipe[key] = str(path.absolute().parent / expanded(recipe[key]))
    return WorkerPlanner(**recipe)
