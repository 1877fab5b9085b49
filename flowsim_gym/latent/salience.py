"""A loss on the latent that weighs its cells, and mixes of its channels, by how much they move the plan.

It stands in for a loss through the frozen heads, whose gradients cost more and are too noisy to help.
"""

from typing import Self

import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext

TINY = 1e-12


class Salience:
    """Give it batches of gradients with `add`, and call `finish` before `loss`."""

    def __init__(self) -> None:
        self._by_cell, self._by_channel, self._batches = torch.zeros(()), torch.zeros(()), 0

    def add(self, gradient: Tensor) -> None:
        """Count a batch of the plan's gradients (samples, C, H, W), which are taken in random directions."""
        # The few samples that are near a decision have huge gradients, so all are scaled alike.
        gradient = gradient / gradient.flatten(1).norm(dim=1).clamp(min=TINY)[:, None, None, None]
        self._by_cell = self._by_cell + gradient.norm(dim=1).sum(0)
        self._by_channel = self._by_channel + torch.einsum("nahw,nbhw->ab", gradient, gradient)
        self._batches += 1

    def finish(self, dist: DistributedContext = SINGLE_PROCESS) -> Self:
        """Turn the gradients of all the processes into the weights of the loss."""
        by_cell, by_channel = dist.sum(self._by_cell), dist.sum(self._by_channel)
        # The root keeps the far cells in training. They show the bends that the near ones meet only off the log.
        cells = by_cell.sqrt()
        variances, mixes = torch.linalg.eigh(by_channel / self._batches)
        strengths = variances.clamp(min=0).sqrt()
        self.cells = cells / cells.mean().clamp(min=TINY)
        self.mixes = mixes * strengths / strengths.mean().clamp(min=TINY)
        return self

    def loss(self, error: Tensor) -> Tensor:
        return ((error.permute(0, 2, 3, 1) @ self.mixes).abs().mean((0, 3)) * self.cells).mean()
