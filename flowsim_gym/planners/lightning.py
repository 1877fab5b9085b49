"""Checkpoints as NAVSIM's training writes them and its agents read them."""

import io
import os
import pickle
import zipfile
from pathlib import Path

import torch

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.files import check_free, free_path, require, write_new
from flowsim_gym.planners.base import Planner, Tensors

HUB = "hf://"
HUB_PLANNERS = {
    name: f"{HUB}autonomousvision/navsim_baselines/{name}/{name}_seed_0.ckpt" for name in ("transfuser", "ltf")
}
ZIP_MAGIC, OLD_MAGIC = b"PK\3\4", torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def download(address: str) -> Path:
    """Download the file at hf://OWNER/REPOSITORY/FILE, unless the hub's cache has it, and return its path."""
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


def is_checkpoint(path: Path) -> bool:
    """Return whether a file begins as torch.save writes, or as it did before torch 1.6, even if it is cut short."""
    return _first_bytes(path).startswith(ZIP_MAGIC) or OLD_MAGIC in _first_bytes(path)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def read_state_dict(path: Path) -> Tensors:
    """Read a checkpoint's weights without running its code. The file is mapped, so its optimiser takes no memory."""
    _check_format(path)
    _check_archive(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        weights = saved.get("state_dict", saved)
        if not all(isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in weights.items()):
            raise TypeError("its state_dict holds more than tensors")
    except pickle.UnpicklingError as error:
        named = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)) or "objects of its own"
        raise InputError(
            f"{path} names code ({named}), which was not run. If you trust the file, load it yourself and save "
            "{'state_dict': checkpoint['state_dict']} alone."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} is damaged or is not a Lightning checkpoint, or another with a state_dict ({error!r:.200}). "
            "Check the path."
        ) from error
    return weights


def _check_format(path: Path) -> None:
    """Refuse a file that is no checkpoint, or is in torch's old format, whose first pickle is a magic number."""
    if not is_checkpoint(path):
        raise InputError(f"{path} is damaged or is not a checkpoint. Check the path, or get the file again.")
    if not _first_bytes(path).startswith(ZIP_MAGIC):
        new = free_path(path.with_stem(f"{path.stem}-new"))
        raise InputError(
            f"{path} is in the format that torch used before 1.6, which today's torch cannot read without running any "
            "code that the file holds. If you trust the file, save it again in Python, and use the new file: "
            f"torch.save(torch.load({str(path)!r}, map_location='cpu', weights_only=False), {str(new)!r})"
        )


def _check_archive(path: Path) -> None:
    """Compare the checksum of each part of the archive. torch writes them, unless told not to, but never reads them."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(part.CRC for part in archive.infolist()) and (part := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {part} differs")
    except Exception as error:  # a damaged archive can raise anything
        raise InputError(f"{path} is cut short or damaged ({error!s:.200}). Get the file again.") from error


def export_planner(planner: Planner, path: str | os.PathLike[str]) -> None:
    """Write a checkpoint that the planner's original code loads unchanged."""
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in planner.official_weights().items()}
    check_free(out := Path(path).expanduser())
    torch.save({"state_dict": weights}, file := io.BytesIO())
    write_new(out, file.getvalue())
