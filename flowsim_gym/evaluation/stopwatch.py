"""Timing that waits for the device."""

import time
from typing import Any

import torch


class Stopwatch:
    """Adds up the time spent inside the functions that it wraps."""

    def __init__(self, device: torch.device) -> None:
        self.seconds, self._device = 0.0, device

    def now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def watch(self, owner: object, method: str) -> None:
        function = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            start = self.now()
            result = function(*arguments)
            self.seconds += self.now() - start
            return result

        setattr(owner, method, timed)
