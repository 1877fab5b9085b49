"""A loss on the latent that weighs its cells, and mixes of its channels, by how much they move the plan.

It stands in for a loss through the frozen heads, whose gradients cost more and are too noisy to help.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from flowsim_gym.team import ALONE, Team

TINY = 1e-12


class Salience:
    def __init__(self, gradients: Iterable[Tensor], team: Team = ALONE) -> None:
        """From batches of the plan's gradients (samples, C, H, W), in random directions; each process gives its own."""
        by_cell, by_channel, batches = torch.zeros(()), torch.zeros(()), 0
        for gradient in gradients:
            # The few samples that are near a decision have huge gradients, so all are scaled alike.
            gradient = gradient / gradient.flatten(1).norm(dim=1).clamp(min=TINY)[:, None, None, None]
            by_cell = by_cell + gradient.norm(dim=1).sum(0)
            by_channel, batches = by_channel + torch.einsum("nahw,nbhw->ab", gradient, gradient), batches + 1
        by_cell, by_channel = team.sum(by_cell), team.sum(by_channel)
        # The root keeps the far cells in training. They show the bends that the near ones meet only off the log.
        cells = by_cell.sqrt()
        variances, mixes = torch.linalg.eigh(by_channel / batches)
        strengths = variances.clamp(min=0).sqrt()
        self.cells = cells / cells.mean().clamp(min=TINY)
        self.mixes = mixes * strengths / strengths.mean().clamp(min=TINY)

    def loss(self, error: Tensor) -> Tensor:
        return ((error.permute(0, 2, 3, 1) @ self.mixes).abs().mean((0, 3)) * self.cells).mean()
