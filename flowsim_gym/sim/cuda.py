"""The binding to numba-cuda, which is imported only when a GPU is used."""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numba import cuda

BLOCK = 64

# A batch of under 8,192 envs is small for a GPU, and is no mistake.
warnings.filterwarnings("ignore", "(?s).*Grid size .* under-utilization")


def works() -> bool:
    return cuda.is_available()


@cache
def kernel_of(body: Callable[..., None]) -> Any:
    """`body` with one CUDA thread per item."""

    def kernel(items: int, arguments: tuple[Any, ...]) -> None:
        item = cuda.grid(1)
        if item < items:
            body(item, *arguments)

    return cuda.jit(kernel)


def launch(
    body: Callable[..., None], items: int, device: torch.device, convert: Callable[..., tuple[Any, ...]]
) -> None:
    """On torch's present stream. `convert(to_array)` gives the arguments."""
    with cuda.gpus[device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
        arrays = convert(lambda tensor: cuda.as_cuda_array(tensor, sync=False))
        kernel_of(body)[math.ceil(items / BLOCK), BLOCK, stream](items, arrays)
