"""Weights on disk: safetensors with a versioned header, for planners, predictors and adversaries alike."""

import os
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.files import PACKAGE, checksum, dump_header, parse_header, write_new
from flowsim_gym.weights.training_logs import SHIPPED_CHECKSUMS, TrainingLogs, shipped_logs

VERSION = 2
WEIGHTS = PACKAGE / "weights"
# What the header of each kind of file holds, besides a checksum of its weights.
FIELDS: dict[str, dict[str, Any]] = {
    "planner": {"architecture": str},
    "predictor": {"fingerprint": str | None, "gaps_s": list, "max_distance_m": Real},
    "adversary": {"widths": list},
}


def save_weights(
    path: str | os.PathLike[str],
    kind: str,
    weights: dict[str, Tensor],
    logs: TrainingLogs | None = None,
    **fields: Any,
) -> None:
    """Write a model, but never over an existing file. `logs` names those that trained it, by their origin, if known."""
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()
    }
    header = dump_header(kind, VERSION, **fields, logs=logs, weights=_checksum(tensors))
    write_new(Path(path).expanduser(), safetensors.torch.save(tensors, {"flowsim": header}))


def read_weights(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors that `save_weights` wrote."""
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
    if "logs" not in header:  # version 1 does not say
        header["logs"] = shipped_logs() if header["weights"] in SHIPPED_CHECKSUMS else None
    for field, expected in (FIELDS[kind] | {"training": dict, "logs": dict | None}).items():
        if not isinstance(header.get(field, ...), expected):
            raise InputError(f"{path} is not a valid {kind}: its {field} is missing or of a wrong type. Save it again.")
    return header, tensors


def put_weights(module: nn.Module, tensors: dict[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Load a file's tensors, if they are just those that the module needs."""
    own = module.state_dict()
    if odd := differing_tensors(own, tensors):
        raise InputError(f"{path} has {len(odd)} tensors that do not fit its header, such as {odd[0]}. Save it again.")
    # A planner of the user's own may keep a mask of infinities.
    check_finite({name: tensor for name, tensor in tensors.items() if own[name].isfinite().all()}, path)
    module.load_state_dict(tensors)


def differing_tensors(own: dict[str, Tensor], given: dict[str, Tensor]) -> list[str]:
    forms = [{(name, each.shape, each.is_floating_point()) for name, each in both.items()} for both in (own, given)]
    return sorted({name for name, *_ in forms[0] ^ forms[1]})


def check_finite(tensors: dict[str, Tensor], path: str | os.PathLike[str]) -> None:
    for name in (name for name, tensor in tensors.items() if not tensor.isfinite().all()):
        raise InputError(f"{path} holds NaN or infinity in {name}, so its training diverged. Train it again.")


def _checksum(tensors: dict[str, Tensor]) -> int:
    """Return a checksum of the tensors' bytes, not their values, since NumPy has no bfloat16."""
    return checksum(
        {
            f"{name} {each.dtype} {list(each.shape)}": each.flatten().view(torch.uint8).numpy()
            for name, each in tensors.items()
        }
    )


def names_a_file(name: object) -> bool:
    """Return whether an argument that takes a name or a path was given a path."""
    if isinstance(name, str):
        return bool(Path(name).suffix) or len(Path(name).parts) > 1 or Path(name).is_file()
    return isinstance(name, os.PathLike)
