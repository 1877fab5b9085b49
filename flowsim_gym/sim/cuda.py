"""The binding to numba-cuda, which is imported only when a GPU is used."""

import math
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from numba import cuda

from flowsim_gym.sim.compiling import jit_cached

BLOCK = 64

# A batch of under 8,192 envs is small for a GPU, and is no mistake.
warnings.filterwarnings("ignore", "(?s).*Grid size .* under-utilization")


def works() -> bool:
    return cuda.is_available()


@cache
def kernel_of(body: Callable[..., None]) -> Any:
    """Return a CUDA kernel that runs `body` with one thread for each item."""

    def kernel(items: int, arguments: tuple[Any, ...]) -> None:
        item = cuda.grid(1)
        if item < items:
            body(item, *arguments)

    return jit_cached(cuda.jit, kernel, body, "cuda")


@lru_cache(4096)
def _view(address: int, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Return device memory as an array.

    Making one takes longer than most kernels, and torch keeps reusing its addresses.
    """
    kind = torch.empty(0, dtype=dtype).numpy().dtype
    layout = {"shape": tuple(shape), "strides": tuple(step * kind.itemsize for step in strides), "typestr": kind.str}
    if torch.empty_strided(shape, strides, device="meta").is_contiguous():
        layout["strides"] = None  # type: ignore[assignment]
    return cuda.from_cuda_array_interface(layout | {"data": (address, False), "version": 2}, sync=False)


def launch(
    body: Callable[..., None], items: int, device: torch.device, convert: Callable[..., tuple[Any, ...]]
) -> None:
    """Launch `body` for each item on torch's present stream. `convert(to_array)` gives the arguments."""
    with cuda.gpus[device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
        arrays = convert(lambda tensor: _view(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype))
        kernel_of(body)[math.ceil(items / BLOCK), BLOCK, stream](items, arrays)
