"""The back end that runs a module as it is, one operation at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Eager:
    device: torch.device

    def compile(self, module: nn.Module, example: tuple[Tensor, ...]) -> Callable[..., Tensor]:
        return lambda *inputs: module(*(tensor.to(self.device) for tensor in inputs))
