"""Checkpoints as NAVSIM's training writes them and its agents read them."""

import io
import os
import pickle
import zipfile
from pathlib import Path

import torch

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.files import check_free, require, write_atomically
from flowsim_gym.planners.base import Planner, Tensors

HUB = "hf://"
HUB_PLANNERS = {
    name: f"{HUB}autonomousvision/navsim_baselines/{name}/{name}_seed_0.ckpt" for name in ("transfuser", "ltf")
}


def download(address: str) -> Path:
    """The file at hf://OWNER/REPOSITORY/FILE, from the hub's cache where it is there."""
    require("navsim", f"Downloading {address}", "huggingface_hub")
    import huggingface_hub

    try:
        owner, repository, file = address.removeprefix(HUB).split("/", 2)
        return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", file))
    except Exception as error:  # the hub's client passes on its HTTP library's own errors
        raise MissingError(
            f"{address} could not be downloaded ({str(error).partition(chr(10))[0]}). Check that it has the form "
            f"{HUB}OWNER/REPOSITORY/FILE and that huggingface.co is in reach, or give the path of a copy."
        ) from error


def read_state_dict(path: Path) -> Tensors:
    """Mapped, not read, so the optimiser's state beside it costs nothing."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        weights = saved.get("state_dict", saved)
        if not all(isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in weights.items()):
            raise TypeError("its state_dict holds more than tensors")
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{path} is damaged or is not a checkpoint, or is in torch's old format and names code, which was "
                "not run. Check the path; if you trust the file, load it yourself and save its state_dict alone."
            ) from error
        named = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)) or "objects of its own"
        raise InputError(
            f"{path} names code ({named}), which was not run. If you trust the file, load it yourself and save "
            "{'state_dict': checkpoint['state_dict']} alone."
        ) from error
    except (RuntimeError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise InputError(
            f"{path} is damaged or is not a Lightning checkpoint, or another with a state_dict ({error!r:.200}). "
            "Check the path."
        ) from error
    return weights


def export_planner(planner: Planner, path: str | os.PathLike[str]) -> None:
    """Write a checkpoint that the planner's home code loads unchanged."""
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in planner.official_weights().items()}
    check_free(out := Path(path).expanduser())
    torch.save({"state_dict": weights}, file := io.BytesIO())
    write_atomically(out, file.getvalue())
