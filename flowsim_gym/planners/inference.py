"""Runs frozen networks quickly: in parts that suit the device, in bfloat16, and as CUDA graphs."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

PRECISIONS = ("auto", "float32", "bfloat16")
MOST_VALUES = {"cpu": 2**24, "cuda": 2**29}  # of the inputs that a network is given at once
ROWS_PER_THREAD = 32  # with more, a network's working memory falls out of a CPU's cache
MOST_GRAPHED_VALUES = 2**24  # with more, the GPU is busy for longer than Python takes to launch its work
KEPT_GRAPHS = 4

Method = TypeVar("Method", bound=Callable[..., Any])


def replayable(method: Method) -> Method:
    """Mark a planner's `plan` or a predictor's `predict` as fit for bfloat16 and for a CUDA graph.

    It must treat each row alone, keep nothing, use no memory or generator, and never read a tensor on the host.
    """
    method.replayable = True  # type: ignore[attr-defined]
    return method


def is_replayable(method: Callable[..., Any]) -> bool:
    return getattr(method, "replayable", False)


def choose_precision(wanted: str, device: torch.device) -> str:
    """On a CPU, bfloat16 gains little, and would make results depend on the batch."""
    if wanted != "auto":
        return wanted
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native else "float32"


def count_parts(rows: int, values_per_row: int, device: torch.device) -> int:
    """Into how many a batch is best split."""
    most = max(MOST_VALUES[device.type] // max(values_per_row, 1), 1)
    if device.type == "cpu":
        most = min(most, ROWS_PER_THREAD * max(torch.get_num_threads(), 2))
    return math.ceil(rows / most)


class Inference:
    """A replayable `function` of batches that runs a `network` on `device`.

    Its inputs may be elsewhere. Its result is a new float32 tensor where they are.
    """

    def __init__(
        self, function: Callable[..., Tensor], network: nn.Module, device: torch.device, precision: str
    ) -> None:
        self._function, self._device, self._bfloat16 = function, device, precision == "bfloat16"
        self._weights = list(chain(network.parameters(), network.buffers()))
        self._graphed, self._graphs = device.type == "cuda", {}  # type: bool, dict[Any, _Graph]
        _keep_freed_memory()

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows, values = len(inputs[0]), sum(tensor.numel() for tensor in inputs)
        if (parts := count_parts(rows, values // rows, self._device)) > 1:
            return torch.cat([self(*part) for part in zip(*(each.tensor_split(parts) for each in inputs), strict=True)])
        if self._graphed and values <= MOST_GRAPHED_VALUES:
            result = self._graph_for(inputs)(inputs)
        else:
            result = self._run(*(tensor.to(self._device) for tensor in inputs))
        return result.to(inputs[0].device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _run(self, *inputs: Tensor) -> Tensor:
        with torch.inference_mode():
            if not self._bfloat16:
                return self._function(*inputs)
            with torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False):
                return self._function(*inputs)

    def _graph_for(self, inputs: tuple[Tensor, ...]) -> "_Graph":
        """A graph holds addresses, so weights that have moved need another."""
        key = *(tensor.shape for tensor in inputs), *map(Tensor.data_ptr, self._weights)
        if key not in self._graphs:
            if len(self._graphs) >= KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = _Graph(self._run, inputs, self._device)
        return self._graphs[key]


class _Graph:
    """One call, recorded on buffers of its own. Each replay overwrites the result."""

    @torch.inference_mode(False)
    def __init__(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...], device: torch.device) -> None:
        self._inputs = buffers = [tensor.detach().to(device, copy=True) for tensor in inputs]
        self._replay, self._result = record(lambda: function(*buffers), device)

    def __call__(self, inputs: tuple[Tensor, ...]) -> Tensor:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor.detach())
        self._replay()
        return self._result


def record(call: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
    """A function that repeats the GPU's work for `call`, and the tensor in which that leaves its result."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # cuBLAS and cuDNN set themselves up in their first calls, which cannot be recorded
                call()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = call()
    return graph.replay, result


@lru_cache(1)
def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, to fault in again at every step, until it has seen one this big."""
    torch.empty(31_000_000, dtype=torch.uint8)
