"""Atomic writes, versioned headers, optional packages and the cache folder."""

import errno
import hashlib
import json
import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from flowsim_gym.errors import DiskFullError, InputError, MissingError

PACKAGE = Path(__file__).parent


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that a reader, or a killed job, sees either all of it or none."""
    with writing_atomically(path) as file:
        file.write(content)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """The same, for content that comes in parts."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFullError(
            f"The disk is full, so {path} was not written. Free some space and run the command again; "
            "what it has written so far is kept."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in a folder. The caller holds its lock."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def check_free(path: Path) -> None:
    """Refuse to replace a file, or to write where we may not, before any work is done."""
    if path.exists():
        raise InputError(f"{path} already exists. Choose another path, or delete it first.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is not writable. Choose another path.")


def free_path(path: Path) -> Path:
    """`path`, or the first of name-2, name-3 and so on that does not exist."""
    candidates = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    return next(candidate for candidate in candidates if not candidate.exists())


def dump_header(kind: str, version: int, **fields: Any) -> str:
    """The JSON that describes a stored thing."""
    return json.dumps({"format": f"flowsim-{kind}", "version": version, **fields})


def parse_header(text: str | bytes, kind: str, version: int, path: Path) -> dict[str, Any]:
    """Read what `dump_header` wrote, refusing other kinds of thing and newer versions."""
    try:
        header = json.loads(text)
        found, found_version = header["format"], int(header["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or is not a flowsim {kind}. Check the path, or make it again.") from error
    if found != f"flowsim-{kind}":
        raise InputError(f"{path} is a {found}, but a flowsim-{kind} is needed here.")
    if found_version > version:
        raise InputError(
            f"{path} has format version {found_version}; this release reads {version}. Upgrade flowsim-gym."
        )
    return header


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise MissingError(f"There is no config file at {path}. Check the path.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it, and save it as UTF-8.") from error


def require(extra: str, job: str, *modules: str) -> None:
    """Refuse a job whose optional packages are not installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise MissingError(f"{job} needs {', '.join(missing)}. Install this package's `{extra}` extra.")


def cache_folder() -> Path:
    """Where kernels and built-in scenes are kept: `$FLOWSIM_CACHE`, else the user's cache folder."""
    try:
        folder = Path(os.environ.get("FLOWSIM_CACHE") or platformdirs.user_cache_dir("flowsim-gym")).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the second where there is no home folder
        raise InputError(
            f"There is nowhere to keep kernels and built-in scenes ({error}). Set FLOWSIM_CACHE to a writable folder."
        ) from error
    return folder


@cache
def source_digest(*packages: str | Path) -> str:
    """A name for the present code of some subpackages, so that nothing cached outlives the code that made it."""
    sources = sorted(path for package in packages for path in (PACKAGE / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
