"""Weights on disk: safetensors with a versioned header, for planners and predictors alike."""

import copy
import os
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.files import PACKAGE, check_free, checksum, dump_header, parse_header, write_new
from flowsim_gym.planners.base import Planner, Tensors
from flowsim_gym.planners.compact import CompactPlanner
from flowsim_gym.planners.compact_dense import CompactDense
from flowsim_gym.planners.compact_sparse import CompactSparse
from flowsim_gym.planners.factory import names_a_factory, run_factory
from flowsim_gym.planners.lightning import HUB, HUB_PLANNERS, download, is_checkpoint, read_state_dict
from flowsim_gym.planners.transfuser.planner import TransFuser
from flowsim_gym.planners.worker.recipe import read_recipe

VERSION = 2
WEIGHTS = PACKAGE / "weights"
DEFAULT_PLANNER = "compact-sparse"
SHIPPED_PLANNERS = (DEFAULT_PLANNER, "compact-dense")
CUSTOM = "custom"
TUNED_PLANNER = "compact-sparse-rl"
NAMED_PLANNERS = (*SHIPPED_PLANNERS, TUNED_PLANNER, *HUB_PLANNERS)
ARCHITECTURES: dict[str, type[CompactPlanner]] = {kind.architecture: kind for kind in (CompactSparse, CompactDense)}
# What the header of each kind of file holds, besides a checksum of its weights.
FIELDS: dict[str, dict[str, Any]] = {
    "planner": {"architecture": str},
    "predictor": {"fingerprint": str | None, "gaps_s": list, "max_distance_m": Real},
    "adversary": {"widths": list},
}


def save_weights(
    path: str | os.PathLike[str], kind: str, weights: Tensors, logs: dict[str, list[str]] | None = None, **fields: Any
) -> None:
    """Write a model, but never over an existing file. `logs` names those that trained it, by their origin, if known."""
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()
    }
    header = dump_header(kind, VERSION, **fields, logs=logs, weights=_checksum(tensors))
    write_new(Path(path).expanduser(), safetensors.torch.save(tensors, {"flowsim": header}))


def read_weights(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors that `save_weights` wrote."""
    if not path.is_file():
        raise MissingError(f"There is no {kind} file at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            header = parse_header((file.metadata() or {}).get("flowsim", ""), kind, VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut short, damaged or not a {kind} ({error}). Check the path, or get the file again."
        ) from error
    if header.get("weights") != _checksum(tensors):
        raise InputError(f"{path} is damaged: the checksum of its weights differs. Get the file again.")
    header.setdefault("logs", None)  # version 1 does not say
    for field, expected in (FIELDS[kind] | {"training": dict, "logs": dict | None}).items():
        if not isinstance(header.get(field, ...), expected):
            raise InputError(f"{path} is not a valid {kind}: its {field} is missing or of a wrong type. Save it again.")
    return header, tensors


def put_weights(module: nn.Module, tensors: Tensors, path: str | os.PathLike[str]) -> None:
    """Load a file's tensors, if they are just those that the module needs."""
    own = module.state_dict()
    if odd := _differing(own, tensors):
        raise InputError(f"{path} has {len(odd)} tensors that do not fit its header, such as {odd[0]}. Save it again.")
    # A planner of the user's own may keep a mask of infinities.
    _check_finite({name: tensor for name, tensor in tensors.items() if own[name].isfinite().all()}, path)
    module.load_state_dict(tensors)


def _differing(own: Tensors, given: Tensors) -> list[str]:
    forms = [{(name, each.shape, each.is_floating_point()) for name, each in both.items()} for both in (own, given)]
    return sorted({name for name, *_ in forms[0] ^ forms[1]})


def _check_finite(tensors: Tensors, path: str | os.PathLike[str]) -> None:
    for name in (name for name, tensor in tensors.items() if not tensor.isfinite().all()):
        raise InputError(f"{path} holds NaN or infinity in {name}, so its training diverged. Train it again.")


def _checksum(tensors: Tensors) -> int:
    """Of their bytes, since NumPy has no bfloat16."""
    return checksum(
        {
            f"{name} {each.dtype} {list(each.shape)}": each.flatten().view(torch.uint8).numpy()
            for name, each in tensors.items()
        }
    )


def names_a_file(name: object) -> bool:
    """Whether an argument that takes a name or a path was given a path."""
    if isinstance(name, str):
        return bool(Path(name).suffix) or len(Path(name).parts) > 1 or Path(name).is_file()
    return isinstance(name, os.PathLike)


def architecture_of(planner: Planner) -> str:
    return planner.architecture if type(planner) in (TransFuser, *ARCHITECTURES.values()) else CUSTOM  # type: ignore[return-value]


def save_planner(planner: Planner, path: str | os.PathLike[str], /, **training: Any) -> None:
    """Write a planner's weights. One of a class that is not ours loads only through `load_planner`'s `weights`."""
    check_free(Path(path).expanduser())
    weights = planner.official_weights() if type(planner) is TransFuser else planner.state_dict()
    save_weights(path, "planner", weights, architecture=architecture_of(planner), training=training)


def load_planner(
    planner: str | os.PathLike[str] | Planner = DEFAULT_PLANNER, weights: str | os.PathLike[str] | None = None
) -> Planner:
    """A planner by name, a checkpoint by path or hub address, FILE.py:FUNCTION, or a worker's TOML file; frozen.

    A `Planner` is returned as it is, or as a copy with the fine-tuned `weights` that were saved of it.
    """
    if weights is not None:
        loaded, (header, tensors) = (
            copy.deepcopy(load_planner(planner)),
            read_weights(Path(weights).expanduser(), "planner"),
        )
        if _differing(loaded.state_dict(), tensors):
            cure = "Give the planner that it was tuned from" if header["architecture"] == CUSTOM else "Load it alone"
            raise InputError(f"The weights in {weights} are not those of planner {loaded.name}. {cure}.")
        put_weights(loaded, tensors, weights)
        loaded.name = str(weights)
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
        loaded = read_recipe(Path(address).expanduser())
    else:
        loaded = _read_planner(download(address) if address.startswith(HUB) else Path(address).expanduser())
    loaded.name = str(planner)
    return loaded.eval().requires_grad_(False)


def _read_planner(path: Path) -> Planner:
    if path.is_file() and is_checkpoint(path):
        architecture, tensors = TransFuser.architecture, read_state_dict(path)
    else:
        header, tensors = read_weights(path, "planner")
        architecture = header["architecture"]
    if architecture == TransFuser.architecture:
        _check_finite(tensors, path)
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
