"""Weights on disk: safetensors with a versioned header, for planners and predictors alike."""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.files import PACKAGE, dump_header, parse_header, write_atomically
from flowsim_gym.planners.base import Planner
from flowsim_gym.planners.compact import CompactPlanner
from flowsim_gym.planners.compact_dense import CompactDense
from flowsim_gym.planners.compact_sparse import CompactSparse

VERSION = 1
WEIGHTS = PACKAGE / "weights"
DEFAULT_PLANNER = "compact-sparse"
SHIPPED_PLANNERS = (DEFAULT_PLANNER, "compact-dense")
ARCHITECTURES: dict[str, type[CompactPlanner]] = {kind.architecture: kind for kind in (CompactSparse, CompactDense)}


def save_weights(path: str | os.PathLike[str], kind: str, module: nn.Module, **fields: Any) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()}
    write_atomically(Path(path), safetensors.torch.save(tensors, {"flowsim": dump_header(kind, VERSION, **fields)}))


def read_weights(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors that `save_weights` wrote."""
    if not path.is_file():
        raise MissingError(f"There is no {kind} file at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            header = parse_header((file.metadata() or {}).get("flowsim", ""), kind, VERSION, path)
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or is not a flowsim {kind} ({error}). Check the path.") from error


def names_a_file(name: object) -> bool:
    """Whether an argument that takes a name or a path was given a path."""
    if isinstance(name, str):
        return bool(Path(name).suffix) or len(Path(name).parts) > 1 or Path(name).is_file()
    return isinstance(name, os.PathLike)


def save_planner(planner: CompactPlanner, path: str | os.PathLike[str], **training: Any) -> None:
    save_weights(path, "planner", planner, architecture=planner.architecture, training=training)


def load_planner(planner: str | os.PathLike[str] | Planner = DEFAULT_PLANNER) -> Planner:
    """A shipped planner by name, or a checkpoint by path, frozen. A `Planner` is returned as it is."""
    if isinstance(planner, Planner):
        return planner
    if planner in SHIPPED_PLANNERS:
        path = WEIGHTS / f"{planner}.safetensors"
    elif names_a_file(planner):
        path = Path(planner).expanduser()
    else:
        raise InputError(f"{unknown('planner', planner, SHIPPED_PLANNERS)} Or give a checkpoint's path, or a Planner.")
    header, tensors = read_weights(path, "planner")
    if header["architecture"] not in ARCHITECTURES:
        raise InputError(f"{path} holds a {header['architecture']!r} planner, which this release lacks. Upgrade it.")
    loaded = ARCHITECTURES[header["architecture"]]()
    loaded.load_state_dict(tensors)
    loaded.name = str(planner)
    return loaded.eval().requires_grad_(False)
