"""Reads a worker's config file, a TOML file whose keys are `WorkerPlanner`'s arguments."""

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


def read_worker_config(path: Path) -> WorkerPlanner:
    """Start the worker that a config file describes. Its paths are relative to the file's folder."""
    config: dict[str, Any] = {"folder": "."} | read_toml(path)
    if not {"python", "planner"} <= config.keys():
        raise InputError(
            f"{path} is not a worker's file, which names `python` and `planner`. An env's file is `config`."
        )
    for key, value in config.items():
        if key not in KINDS:
            raise InputError(f"{path}: {unknown('key', key, KINDS)} The planner's own go under [arguments].")
        if not isinstance(value, KINDS[key][0]):  # type: ignore[arg-type]
            raise InputError(f"{path}: {key} must be {KINDS[key][1]}, not {value!r}.")
    is_path = {"python": os.sep in config["python"], "planner": names_a_factory(config["planner"])}  # or else a name
    for key in ("python", "planner", "folder", "checkpoint"):
        if key in config and is_path.get(key, True):
            config[key] = str(path.absolute().parent / expanded(config[key]))
    return WorkerPlanner(**config)
