"""Messages between two processes: JSON through a pair of pipes, and tensors through memory that both map.

Nothing is pickled, because the two sides differ in their versions of Python, numpy and torch. They take turns, so one
block of memory serves both directions.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

TENSOR, ALIGNMENT = "__tensor__", 64


class Channel:
    def __init__(self, incoming: int, outgoing: int, memory: int) -> None:
        """Take over the file descriptors of the two pipes and of the shared memory."""
        self._incoming, self._outgoing = Connection(incoming, writable=False), Connection(outgoing, readable=False)
        self._file, self._bytes = open(memory, "r+b", 0), np.zeros(0, np.uint8)  # noqa: SIM115

    def send(self, message: Any, device: torch.device | str = "cpu") -> None:
        """Send JSON's types and tensors. The other side receives the tensors on `device`."""
        places: list[tuple[Tensor, list[Any]]] = []
        end = 0

        def describe(value: Any) -> Any:
            nonlocal end
            if isinstance(value, Tensor):
                places.append((value.detach(), [str(value.dtype).split(".")[1], list(value.shape), end]))
                end += -(-value.numel() * _carrier(places[-1][1][0]).itemsize // ALIGNMENT) * ALIGNMENT
                return {TENSOR: places[-1][1]}
            if isinstance(value, (np.ndarray, np.generic)):
                return value.tolist()
            if isinstance(value, os.PathLike):
                return os.fspath(value)
            raise TypeError(f"A {type(value).__name__} cannot pass to or from a worker. Use tensors, or JSON's types.")

        text = json.dumps(message, default=describe)
        if end > os.fstat(self._file.fileno()).st_size:
            self._file.truncate(end)
        self._map(end)
        for tensor, place in places:
            self._view(*place).copy_(tensor)
        self._outgoing.send_bytes(f"{end} {device} {text}".encode())

    def ready(self, timeout_s: float) -> bool:
        """Wait this long at most, and return whether a message has come or the other side has ended."""
        return self._incoming.poll(timeout_s)

    def receive(self) -> Any:
        """Wait for a message and return it, or raise EOFError if the other side has ended."""
        size, device, text = self._incoming.recv_bytes().decode().split(" ", 2)
        self._map(int(size))

        def restore(value: dict[str, Any]) -> Any:
            if TENSOR not in value:
                return value
            return self._view(*value[TENSOR]).to(device, getattr(torch, value[TENSOR][0]), copy=True)

        return json.loads(text, object_hook=restore)

    def release_memory(self) -> None:
        """Free the shared memory, which is safe only between exchanges. The next message takes what it needs."""
        self._file.truncate(0)

    def close(self) -> None:
        for end in (self._incoming, self._outgoing, self._file):
            end.close()

    def _map(self, size: int) -> None:
        if size > len(self._bytes):
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)

    def _view(self, dtype: str, shape: list[int], start: int) -> Tensor:
        stop = start + math.prod(shape) * _carrier(dtype).itemsize
        return torch.from_numpy(self._bytes[start:stop].view(_carrier(dtype)).reshape(shape))


def _carrier(dtype: str) -> np.dtype[Any]:
    return np.dtype("float32" if dtype == "bfloat16" else dtype)  # which numpy lacks
