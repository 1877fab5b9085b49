"""Keeps compiled kernels on disk, for all the processes and checkouts of a user."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from flowsim_gym.digests import code_digest
from flowsim_gym.files import cache_folder, is_unused, write_atomically
from flowsim_gym.progress import waiting

PRUNED_SUFFIXES = (".kernel", ".lock", ".nbc", ".nbi")  # the last two are Numba's own, which release 0.1.0 wrote


def jit_cached(jit: Callable[..., Any], outer: Callable[..., None], body: Callable[..., None], target: str) -> Any:
    """Return `jit(outer)`, which calls `body`. It is cached in our cache folder, or in `$NUMBA_CACHE_DIR` if set."""
    name = outer.__qualname__ = f"{body.__name__}_{target}_{code_digest(outer, without=[jit_cached])}"
    users_choice = numba.config.CACHE_DIR
    folder = Path(users_choice, "flowsim-gym") if users_choice else cache_folder() / "kernels"
    numba.config.CACHE_DIR = str(folder)
    try:
        kernel = jit(outer, cache=True)
    finally:
        numba.config.CACHE_DIR = users_choice
    if hasattr(kernel, "compile"):  # not so in the CUDA simulator
        kernel._cache._cache_file = KernelFiles(folder, name, kernel._cache._cache_file._dump)
        kernel.compile = partial(_in_turn, kernel.compile, folder, name, body)
    return kernel


class KernelFiles:
    """Holds one kernel's machine code, in a file with a checksum for each signature and machine.

    It replaces Numba's index and data files. Those belong to one checkout, watch only the source file of the outermost
    function, and are loaded unchecked.
    """

    def __init__(self, folder: Path, name: str, serialise: Callable[[Any], bytes]) -> None:
        self.folder, self.name, self.serialise = folder, name, serialise

    def load(self, key: tuple[Any, ...]) -> Any:
        """Return what was saved under `key`. If it is missing or damaged return None, and Numba compiles it."""
        with suppress(OSError):
            content = (path := self._path(key)).read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                with suppress(OSError):  # it may be another user's file
                    os.utime(path)
                return pickle.loads(content[32:])
        return None

    def save(self, key: tuple[Any, ...], compiled: Any) -> None:
        content = self.serialise(compiled)
        write_atomically(self._path(key), hashlib.sha256(content).digest() + content)
        for path in self.folder.rglob("*"):
            with suppress(OSError):  # another process may be pruning too
                if path.suffix in PRUNED_SUFFIXES and is_unused(path):
                    path.unlink()

    def _path(self, key: tuple[Any, ...]) -> Path:
        signature, *machine, _hashes_of_outer_function = key
        variant = repr([list(map(_layout, signature)), machine, numba.__version__, sys.implementation.cache_tag])
        return self.folder / f"{self.name}-{hashlib.sha256(variant.encode()).hexdigest()[:12]}.kernel"


def _layout(argument_type: Any) -> Any:
    """Describe a Numba type. The name that Numba gives a named tuple leaves out the names and order of its fields."""
    parts = list(map(_layout, getattr(argument_type, "types", ())))
    return (
        str(argument_type),
        getattr(argument_type, "instance_class", None),
        getattr(argument_type, "fields", ()),
        parts,
    )


def _in_turn(compile_: Callable[[Any], Any], folder: Path, name: str, body: Callable[..., None], signature: Any) -> Any:
    """Let one process compile, and the others wait and load its result."""
    cached = any(folder.glob(f"{name}-*.kernel"))
    notice = nullcontext() if cached else waiting(f"Compiling {body.__name__} (first use only)")
    with notice, FileLock(folder / f"{name}.lock"), _heeding_ctrl_c():
        return compile_(signature)


@contextmanager
def _heeding_ctrl_c() -> Iterator[None]:
    """Raise a Ctrl-C that landed in one of LLVM's callbacks.

    It is swallowed there, and Numba then fails with an error of its own.
    """
    usual, swallowed = sys.unraisablehook, []
    sys.unraisablehook = lambda lost: swallowed.append(lost) if lost.exc_type is KeyboardInterrupt else usual(lost)
    try:
        yield
    finally:
        sys.unraisablehook = usual
        if swallowed:
            raise KeyboardInterrupt from None
