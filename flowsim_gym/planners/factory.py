"""Makes a user's planner or traffic model, which is named as FILE.py:FUNCTION. Workers import this module too."""

from __future__ import annotations

import inspect
import runpy
import sys
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.planners.base import Planner


def names_a_factory(address: str) -> bool:
    return address.rpartition(":")[0].endswith(".py")


def run_factory(address: str, kind: type = Planner, /, **arguments: Any) -> Any:
    """Run the file, and return the instance of `kind` that its function makes."""
    file, function = address.rsplit(":", 1)
    if not (path := Path(file).expanduser()).is_file():
        raise MissingError(f"There is no Python file at {path}. Check the path.")
    if (folder := str(path.absolute().parent)) not in sys.path and Path(__file__).parent not in path.parents:
        sys.path.append(folder)  # for the user's modules beside it
    make = runpy.run_path(str(path)).get(function)
    if callable(make):
        try:
            inspect.signature(make).bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"{function}() in {path} does not fit its arguments: {error}. "
                "In a worker's file, its own keys such as `device` go above [arguments]."
            ) from error
    if not callable(make) or not isinstance(made := make(**arguments), kind):
        raise InputError(f"{path} needs a function {function}() that returns a flowsim_gym.{kind.__name__}.")
    return made
