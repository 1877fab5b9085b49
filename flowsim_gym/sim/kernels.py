"""Runs one scalar Python function per batch item, compiled by Numba for CPU threads or CUDA, on tensors' memory."""

import re
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numba
import torch
from numba.extending import register_jitable

from flowsim_gym.digests import watch
from flowsim_gym.errors import InputError
from flowsim_gym.sim.compiling import jit_cached
from flowsim_gym.sim.threads import run_parts

type Array = Any  # inside a kernel: a NumPy array or a CUDA device array

ITEMS_PER_THREAD = 8  # with fewer, waking a thread costs more than it saves
# Kernels allocate nothing, and counting references to their arrays would take longer than their arithmetic.
OPTIONS = {"_nrt": False, "error_model": "numpy"}


def scalar[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`. It stays a plain Python function, and must allocate nothing."""
    watch(function)
    return register_jitable(no_cfunc_wrapper=True, **OPTIONS)(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Do as `scalar` does, for a small function of arrays in a hot loop, where passing them would cost more than the
    work.
    """
    watch(function)
    return register_jitable(no_cfunc_wrapper=True, forceinline=True, **OPTIONS)(function)


def brief[Function: Callable[..., Any]](function: Function) -> Function:
    """Do as `scalar` does, for a kernel that takes about a microsecond an item, which is seldom worth a thread."""
    function.items_per_thread = 512  # type: ignore[attr-defined]
    return scalar(function)


class Lasting:
    """Wraps an argument of many launches, so that its tensors are turned into arrays only once."""

    def __init__(self, value: Any) -> None:
        self.value, self.arrays = value, None


def launch(body: Callable[..., None], items: int, device: torch.device, *arguments: Any) -> None:
    """Call `body(item, *arguments)` for each item. Tensors, alone or in named tuples, arrive as arrays."""
    if device.type == "cuda":
        from flowsim_gym.sim import cuda

        cuda.launch(body, items, device, partial(_convert, arguments))
    else:
        _launch_cpu(body, items, arguments)


def _launch_cpu(body: Callable[..., None], items: int, arguments: tuple[Any, ...]) -> None:
    loop, arrays = cpu_loop(body), _convert(arguments, torch.Tensor.numpy)
    if not loop.overloads:
        loop(0, 0, 1, arrays)  # compiles on this thread, where Ctrl-C can stop it
    parts = max(1, min(torch.get_num_threads(), items // getattr(body, "items_per_thread", ITEMS_PER_THREAD)))
    run_parts(lambda part: loop(part, items, parts, arrays), parts)


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Return the device asked for, or CUDA where it works and else the CPU."""
    if device is None:
        device = "cuda" if _cuda_works() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise InputError(f"Unknown device {str(device)!r}. Choose 'cpu', 'cuda' or 'cuda:N'.")
    if str(device).startswith("cuda") and not _cuda_works():
        raise InputError(
            "CUDA is not usable here. It needs a GPU, a CUDA build of torch and the package's `cuda` extra; "
            "or choose the device 'cpu'."
        )
    if (torch.device(device).index or 0) >= max(torch.cuda.device_count(), 1):
        raise InputError(f"There is no {device}; this machine has {torch.cuda.device_count()} GPUs, counted from 0.")
    return torch.empty(0, device=device).device


@cache
def cpu_loop(body: Callable[..., None]) -> Any:
    """Return `body` in a compiled loop that releases the GIL, cached on disk."""

    def loop(first: int, items: int, stride: int, arguments: tuple[Any, ...]) -> None:
        for item in range(first, items, stride):
            body(item, *arguments)

    return jit_cached(partial(numba.njit, nogil=True, no_cfunc_wrapper=True, **OPTIONS), loop, body, "cpu")


def _cuda_works() -> bool:
    if not torch.cuda.is_available() or not find_spec("numba_cuda"):
        return False
    from flowsim_gym.sim import cuda

    return cuda.works()


def _convert(value: Any, to_array: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return to_array(value)
    if isinstance(value, Lasting):
        value.arrays = value.arrays or _convert(value.value, to_array)
        return value.arrays
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_convert(item, to_array) for item in value])
    return value
