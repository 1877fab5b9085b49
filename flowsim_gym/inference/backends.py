"""Runs frozen networks quickly: in parts that suit the device, in bfloat16, and as CUDA graphs."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from flowsim_gym.inference.budget import rows_that_fit

PRECISIONS = ("auto", "float32", "bfloat16")
ROWS_PER_THREAD = 32  # with more, a network's working memory falls out of a CPU's cache
MOST_GRAPHED_VALUES = 2**24  # with more, the GPU is busy for longer than Python takes to launch its work
KEPT_GRAPHS = 4
STREAMS = 32  # torch has this many for a GPU, and hands them out in turn


_recorded_on: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # the stream of each living graph


def replayable[Method: Callable[..., Any]](method: Method) -> Method:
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
    """Return into how many parts a batch is best split."""
    wanted = ROWS_PER_THREAD * max(torch.get_num_threads(), 2) if device.type == "cpu" else rows
    return math.ceil(rows / rows_that_fit(values_per_row, device, wanted))


class Inference:
    """A replayable `function` of batches that runs a `network` on `device`.

    Its inputs may be elsewhere. Its result is a new float32 tensor where they are.
    """

    def __init__(
        self, function: Callable[..., Tensor], network: nn.Module, device: torch.device, precision: str
    ) -> None:
        self._function, self._device, self._bfloat16 = function, device, precision == "bfloat16"
        self._network = network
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
        """In its own precision, even inside a user's autocast."""
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._bfloat16, cache_enabled=False)
        with torch.inference_mode(), autocast:
            return self._function(*inputs)

    def _graph_for(self, inputs: tuple[Tensor, ...]) -> "_Graph":
        """A graph holds addresses, so weights that have moved or been replaced need another."""
        key = *(tensor.shape for tensor in inputs), *_addresses(self._network)
        if key not in self._graphs:
            if len(self._graphs) >= KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = _Graph(self._run, inputs, self._device)
        return self._graphs[key]


def _addresses(network: nn.Module) -> list[int]:
    """Of its parameters and buffers, found in a fraction of the time that `parameters()` and `buffers()` take."""
    modules, addresses = [network], []
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        weights = *module._parameters.values(), *module._buffers.values()
        addresses += [weight.data_ptr() for weight in weights if weight is not None]
    return addresses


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


def record(call: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], Any], Tensor]:
    """A function that repeats the GPU's work for `call`, and the tensor in which that leaves its result."""
    with torch.cuda.device(device):
        # Graphs of one stream share cuBLAS's workspace, which the first of them to go frees (pytorch#193402).
        taken, streams = list(_recorded_on.values()), (torch.cuda.Stream() for _ in range(STREAMS))
        if (stream := next((each for each in streams if each not in taken), None)) is None:
            result = call().clone()
            return lambda: result.copy_(call()), result
        graph = torch.cuda.CUDAGraph()
        _recorded_on[graph] = stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # cuBLAS and cuDNN set themselves up in their first calls, which cannot be recorded
                call()
        torch.cuda.current_stream().wait_stream(stream)
        with _without_collecting(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = call()
    return graph.replay, result


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Destroying a discarded env's graph would spoil the recording (pytorch#161037)."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@lru_cache(1)
def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, to fault in again at every step, until it has seen one this big."""
    torch.empty(31_000_000, dtype=torch.uint8)
