"""Loads planners by name, path or address, and saves them."""

import copy
import os
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.files import check_free
from flowsim_gym.planners.base import Planner, Tensors
from flowsim_gym.planners.compact import CompactPlanner
from flowsim_gym.planners.compact_dense import CompactDense
from flowsim_gym.planners.compact_sparse import CompactSparse
from flowsim_gym.planners.factory import names_a_factory, run_factory
from flowsim_gym.planners.lightning import HUB, HUB_PLANNERS, download, is_checkpoint, read_state_dict
from flowsim_gym.planners.transfuser.planner import TransFuser
from flowsim_gym.planners.worker.config import read_worker_config
from flowsim_gym.weights.format import (
    WEIGHTS,
    check_finite,
    differing_tensors,
    names_a_file,
    put_weights,
    read_weights,
    save_weights,
)

DEFAULT_PLANNER = "compact-sparse"
SHIPPED_PLANNERS = (DEFAULT_PLANNER, "compact-dense")
CUSTOM = "custom"
TUNED_PLANNER = "compact-sparse-rl"
NAMED_PLANNERS = (*SHIPPED_PLANNERS, TUNED_PLANNER, *HUB_PLANNERS)
ARCHITECTURES: dict[str, type[CompactPlanner]] = {kind.architecture: kind for kind in (CompactSparse, CompactDense)}


def architecture_of(planner: Planner) -> str:
    return planner.architecture if type(planner) in (TransFuser, *ARCHITECTURES.values()) else CUSTOM  # type: ignore[return-value]


def save_planner(planner: Planner, path: str | os.PathLike[str], /, **training: Any) -> None:
    """Write a planner's weights. For a class of your own, read them back with `load_planner(planner, weights=path)`."""
    check_free(Path(path).expanduser())
    weights = planner.official_weights() if type(planner) is TransFuser else planner.state_dict()
    save_weights(
        path, "planner", weights, planner.training_logs, architecture=architecture_of(planner), training=training
    )


def load_planner(
    planner: str | os.PathLike[str] | Planner = DEFAULT_PLANNER, weights: str | os.PathLike[str] | None = None
) -> Planner:
    """Load a frozen planner from a name, a checkpoint's path or hub address, FILE.py:FUNCTION or a worker's TOML file.

    A `Planner` is returned as it is. With `weights`, a file from `save_planner`, the result is a copy that has them.
    """
    if weights is not None:
        loaded = copy.deepcopy(load_planner(planner))
        header, tensors = read_weights(Path(weights).expanduser(), "planner")
        if differing_tensors(loaded.state_dict(), tensors):
            cure = "Give the planner that it was tuned from" if header["architecture"] == CUSTOM else "Load it alone"
            raise InputError(f"The weights in {weights} are not those of planner {loaded.name}. {cure}.")
        put_weights(loaded, tensors, weights)
        loaded.name, loaded.training_logs = str(weights), header["logs"]
        return loaded
    if isinstance(planner, Planner):
        return planner
    if planner not in NAMED_PLANNERS and not names_a_file(planner):
        raise InputError(f"{unknown('planner', planner, NAMED_PLANNERS)} Or give a checkpoint's path, or a Planner.")
    address = HUB_PLANNERS.get(planner, planner) if isinstance(planner, str) else os.fspath(planner)
    if planner in (*SHIPPED_PLANNERS, TUNED_PLANNER):
        loaded = _read_planner(WEIGHTS / f"{planner}.safetensors")
    elif names_a_factory(address):
        loaded = run_factory(address)
    elif address.endswith(".py"):
        raise InputError(f"Name the function or class in {address} that makes the planner, as {address}:FUNCTION.")
    elif address.lower().endswith(".toml"):
        loaded = read_worker_config(Path(address).expanduser())
    else:
        loaded = _read_planner(download(address) if address.startswith(HUB) else Path(address).expanduser())
    loaded.name = str(planner)
    return loaded.eval().requires_grad_(False)


def _read_planner(path: Path) -> Planner:
    if path.is_file() and is_checkpoint(path):
        architecture, logs, tensors = TransFuser.architecture, None, read_state_dict(path)
    else:
        header, tensors = read_weights(path, "planner")
        architecture, logs = header["architecture"], header["logs"]
    loaded = _build_planner(architecture, tensors, path)
    loaded.training_logs = logs
    return loaded


def _build_planner(architecture: str, tensors: Tensors, path: Path) -> Planner:
    if architecture == TransFuser.architecture:
        check_finite(tensors, path)
        try:
            return TransFuser(tensors)
        except InputError as error:
            raise InputError(f"{path} is not a checkpoint of TransFuser or Latent TransFuser. {error}") from error
    if architecture == CUSTOM:
        raise InputError(
            f"{path} holds the weights of a planner whose code is your own. Make that planner, and pass it to "
            f"flowsim_gym.load_planner(planner, weights={str(path)!r}), as in a FILE.py:FUNCTION."
        )
    if architecture not in ARCHITECTURES:
        raise InputError(f"{path} holds a {architecture!r} planner, which this release lacks. Upgrade it.")
    loaded = ARCHITECTURES[architecture]()
    put_weights(loaded, tensors, path)
    return loaded
