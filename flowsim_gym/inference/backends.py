"""Runs frozen networks quickly: in parts that suit the device, in bfloat16, and through a back end."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from flowsim_gym.inference.budget import rows_that_fit
from flowsim_gym.inference.cuda_graphs import CudaGraphs
from flowsim_gym.inference.eager import Eager

PRECISIONS = ("auto", "float32", "bfloat16")
ROWS_PER_THREAD = 32  # with more, a network's working memory falls out of a CPU's cache
KEPT_SHAPES = 4


def replayable[Method: Callable[..., Any]](method: Method) -> Method:
    """Mark a planner's `plan` or a predictor's `predict` as fit for bfloat16 and for a CUDA graph.

    It must treat each row alone, keep nothing, use no memory or generator, and never read a tensor on the host.
    """
    method.replayable = True  # type: ignore[attr-defined]
    return method


def is_replayable(method: Callable[..., Any]) -> bool:
    return getattr(method, "replayable", False)


def choose_precision(wanted: str, device: torch.device) -> str:
    """Resolve "auto". A CPU gets float32, since bfloat16 gains little there and makes results depend on the batch."""
    if wanted != "auto":
        return wanted
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native else "float32"


def count_parts(rows: int, values_per_row: int, device: torch.device) -> int:
    """Return into how many parts a batch is best split."""
    wanted = ROWS_PER_THREAD * max(torch.get_num_threads(), 2) if device.type == "cpu" else rows
    return math.ceil(rows / rows_that_fit(values_per_row, device, wanted))


class Backend(Protocol):
    """One way to run a frozen network. `Inference` takes any object that has this method."""

    def compile(self, module: nn.Module, example: tuple[Tensor, ...]) -> Callable[..., Tensor]:
        """Return a function that gives `module`'s result for inputs of the example's shapes, on any device.

        The caller copies each result, so the function may reuse its memory.
        """


class Inference:
    """Calls a replayable `function` of batches, which runs a `network` on `device`, through a back end.

    Its inputs may be elsewhere. Its result is a new float32 tensor where they are.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        network: nn.Module,
        device: torch.device,
        precision: str,
        backend: Backend | None = None,
    ) -> None:
        self._module, self._device = _FrozenCall(function, network, device, precision), device
        self._backend = backend or (CudaGraphs(device) if device.type == "cuda" else Eager(device))
        self._compiled: dict[tuple[torch.Size, ...], Callable[..., Tensor]] = {}
        _keep_freed_memory()

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows, values = len(inputs[0]), sum(tensor.numel() for tensor in inputs)
        if (parts := count_parts(rows, values // rows, self._device)) > 1:
            return torch.cat([self(*part) for part in zip(*(each.tensor_split(parts) for each in inputs), strict=True)])
        if (shapes := tuple(tensor.shape for tensor in inputs)) not in self._compiled:
            if len(self._compiled) >= KEPT_SHAPES:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[shapes] = self._backend.compile(self._module, inputs)
        result = self._compiled[shapes](*inputs)
        return result.to(inputs[0].device, torch.float32, copy=True, memory_format=torch.contiguous_format)


class _FrozenCall(nn.Module):
    """A function and its network as one module. It runs in its own precision, even inside a user's autocast."""

    def __init__(self, function: Callable[..., Tensor], network: nn.Module, device: torch.device, precision: str):
        super().__init__()
        self.function, self.network, self.device, self.precision = function, network, device, precision

    def forward(self, *inputs: Tensor) -> Tensor:
        enabled = self.precision == "bfloat16"
        with torch.inference_mode(), torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False):
            return self.function(*inputs)


@lru_cache(1)
def _keep_freed_memory() -> None:
    """Make glibc keep large freed blocks. Until it has seen one this big, each step faults them in again."""
    torch.empty(31_000_000, dtype=torch.uint8)
