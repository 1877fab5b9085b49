"""Atomic writes, versioned headers, checksums, optional packages and the cache folder."""

import errno
import json
import os
import tempfile
import time
import tomllib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
import psutil

from flowsim_gym.errors import DiskFullError, InputError, MissingError

PACKAGE = Path(__file__).parent
KEPT_DAYS = 30  # how long the cache keeps an entry that nothing uses
NUSCENES_DEVKIT = "nuscenes-devkit==1.2.0"  # no extra can hold it, since it pins numpy below 2


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that a reader, or a killed job, sees either all of it or none."""
    with writing_atomically(path) as file:
        file.write(content)


def write_new(path: Path, content: bytes) -> None:
    """Write a result atomically. It never replaces a file, even one that appeared while it was being made."""
    with writing_atomically(path, replace=False) as file:
        file.write(content)


@contextmanager
def writing_atomically(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that becomes `path` once it is whole. What killed writers of this path left behind is deleted."""
    with reporting_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".flowsim-{zlib.crc32(os.fsencode(path.name)):08x}"
    for left in path.parent.glob(f"{stem}.*.partial"):
        if not psutil.pid_exists(int(left.suffixes[0][1:])):
            left.unlink(missing_ok=True)
    partial = path.with_name(f"{stem}.{os.getpid()}.partial")
    try:
        partial.unlink(missing_ok=True)  # a killed writer with our number may have left it linked to its result
        with reporting_full_disk(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if replace:
                partial.replace(path)
            else:
                _claim(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def reporting_full_disk(path: Path) -> Iterator[None]:
    """Raise a `DiskFullError` if the block finds no room to write `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFullError(
            f"The disk is full, so {path} was not written. Free some space and run the command again; "
            "what it has written so far is kept."
        ) from error


def _claim(partial: Path, path: Path) -> None:
    try:
        path.hardlink_to(partial)  # which, unlike renaming, fails if the name is taken
    except OSError:  # it is, or the file system has no links
        check_free(path)
        partial.replace(path)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in a folder. The caller holds its lock."""
    for partial in folder.glob(".flowsim-*.partial"):
        partial.unlink()


def check_free(path: Path) -> None:
    """Refuse to replace a file, or to write where we may not, before any work is done."""
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Choose another path, or delete it first.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is not writable. Choose another path.")


def free_path(path: Path) -> Path:
    """Return `path`, or the first of name-2, name-3 and so on that does not exist."""
    candidates = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def checksum(arrays: Mapping[str, Any]) -> int:
    """Return the CRC-32 of NumPy arrays, with their names, types and shapes."""
    crc = 0
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(array.ravel(), zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), crc))
    return crc


def dump_header(kind: str, version: int, **fields: Any) -> str:
    """Return the JSON that describes a stored thing, with a checksum of its own."""
    header = {"format": f"flowsim-{kind}", "version": version, **fields}
    return json.dumps(header | {"checksum": _header_checksum(header)})


def parse_header(text: str | bytes, kind: str, version: int, path: Path) -> dict[str, Any]:
    """Read what `dump_header` wrote, refusing other kinds of thing, newer versions and any change."""
    damaged = InputError(f"{path} is damaged or is not a flowsim {kind}. Check the path, or make it again.")
    try:
        header = json.loads(text)
        found, newer = header["format"], header["version"] > version
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged from error
    if not newer and header.pop("checksum", None) != _header_checksum(header):
        raise damaged
    if found != f"flowsim-{kind}":
        raise InputError(f"{path} is a {found}, but a flowsim-{kind} is needed here.")
    if newer:
        raise InputError(
            f"{path} has format version {header['version']}; this release reads {version}. Upgrade flowsim-gym."
        )
    return header


def _header_checksum(header: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(header).encode())


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise MissingError(f"There is no config file at {path}. Check the path.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it, and save it as UTF-8.") from error


def require(extra: str, job: str, *modules: str, then: str = "") -> None:
    """Refuse a job whose optional packages are not installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        cure = f"Install this package's `{extra}` extra" + (f", and then run: {then}" if then else ".")
        raise MissingError(f"{job} needs {', '.join(missing)}. {cure}")


def cache_folder() -> Path:
    """Return where kernels and built-in scenes are kept: `$FLOWSIM_CACHE`, else the user's cache folder."""
    try:
        folder = Path(os.environ.get("FLOWSIM_CACHE") or platformdirs.user_cache_dir("flowsim-gym")).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the second where there is no home folder
        raise InputError(
            f"There is nowhere to keep kernels and built-in scenes ({error}). Set FLOWSIM_CACHE to a writable folder."
        ) from error
    return folder


def is_unused(path: Path) -> bool:
    """Return whether a file of the cache is old enough to delete: it has been neither read nor touched."""
    return time.time() - max(path.stat().st_atime, path.stat().st_mtime) > KEPT_DAYS * 24 * 3600
