"""Keeps compiled kernels on disk, for all the processes of a user."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from flowsim_gym.files import cache_folder, source_digest
from flowsim_gym.progress import waiting


def jit_cached(jit: Callable[..., Any], outer: Callable[..., None], body: Callable[..., None], target: str) -> Any:
    """`jit(outer)`, which calls `body`, cached in our cache folder unless `$NUMBA_CACHE_DIR` names another."""
    # Numba's cache watches only the file of the outermost function, so its name has to change with what it calls.
    digest = source_digest("scenes", "sim", Path(inspect.getfile(body)).parent)
    outer.__qualname__ = f"{body.__name__}_{target}_{digest}"
    users_choice = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = users_choice or str(cache_folder() / "kernels")
    try:
        kernel = jit(outer, cache=True)
    finally:
        numba.config.CACHE_DIR = users_choice
    if hasattr(kernel, "compile"):  # not so in the CUDA simulator
        kernel.compile = partial(_in_turn, kernel.compile, Path(kernel.stats.cache_path), outer.__qualname__, body)
    return kernel


def _in_turn(compile_: Callable[[Any], Any], folder: Path, name: str, body: Callable[..., None], signature: Any) -> Any:
    """One process compiles, and the others load its result. Numba's cache is not safe against racing writers."""
    cached = any(folder.glob(f"*.{name}-*.nbc"))
    notice = nullcontext() if cached else waiting(f"Compiling {body.__name__} (first use only)")
    with notice, FileLock(folder / f"{name}.lock"), _heeding_ctrl_c():
        return compile_(signature)


@contextmanager
def _heeding_ctrl_c() -> Iterator[None]:
    """A Ctrl-C that lands in one of LLVM's callbacks is swallowed, and Numba then fails with an error of its own."""
    usual, swallowed = sys.unraisablehook, []
    sys.unraisablehook = lambda lost: swallowed.append(lost) if lost.exc_type is KeyboardInterrupt else usual(lost)
    try:
        yield
    finally:
        sys.unraisablehook = usual
        if swallowed:
            raise KeyboardInterrupt from None
