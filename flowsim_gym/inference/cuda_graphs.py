"""The back end that records a module's work on the GPU once, and replays it with a single launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from flowsim_gym.inference.eager import Eager

MOST_GRAPHED_VALUES = 2**24  # with more, the GPU is busy for longer than Python takes to launch its work
STREAMS = 32  # torch has this many for a GPU, and hands them out in turn

_recorded_on: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # the stream of each living graph


class CudaGraphs(Eager):
    """Records a graph for a small batch. A large one gains nothing from that, so it runs eagerly."""

    def compile(self, module: nn.Module, example: tuple[Tensor, ...]) -> Callable[..., Tensor]:
        if sum(tensor.numel() for tensor in example) > MOST_GRAPHED_VALUES:
            return super().compile(module, example)
        return _Graph(module, example, self.device)


class _Graph:
    """One call of a module, recorded on buffers of its own. Each replay overwrites the last result."""

    @torch.inference_mode(False)
    def __init__(self, module: nn.Module, example: tuple[Tensor, ...], device: torch.device) -> None:
        self._module, self._device = module, device
        self._inputs = [tensor.detach().to(device, copy=True) for tensor in example]
        self._record()

    def __call__(self, *inputs: Tensor) -> Tensor:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor.detach())
        if _addresses(self._module) != self._addresses:  # a graph cannot follow weights that move or are replaced
            self._record()
        self._replay()
        return self._result

    @torch.inference_mode(False)
    def _record(self) -> None:
        self._replay, self._result = record(partial(self._module, *self._inputs), self._device)
        self._addresses = _addresses(self._module)


def _addresses(network: nn.Module) -> list[int]:
    """Return where its parameters and buffers are, in a fraction of the time that `parameters()` takes."""
    modules, addresses = [network], []
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        weights = *module._parameters.values(), *module._buffers.values()
        addresses += [weight.data_ptr() for weight in weights if weight is not None]
    return addresses


def record(call: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], Any], Tensor]:
    """Return a function that repeats the GPU's work for `call`, and the tensor that gets its result."""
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
    """Pause garbage collection, since destroying a discarded graph spoils a recording (pytorch#161037)."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
