"""One process's part of the envs that several processes train on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flowsim_gym.distributed import DistributedContext


class EnvShard:
    """Envs that get the episodes and the random numbers that they would as `rows` of one process's `total`.

    Envs are dealt out in runs of `together`.
    """

    def __init__(self, dist: DistributedContext, total: int, together: int = 1) -> None:
        runs = dist.shard(total // together, "envs" if together == 1 else "groups of envs")
        self.dist, self.total, self.rows = dist, total, slice(runs.start * together, runs.stop * together)
        self.envs, self.generator = self.rows.stop - self.rows.start, torch.Generator()

    def reset(self, envs: Any, seed: int) -> Any:
        """Seed and reset a vector env. All processes must then step as often, which keeps their pools alike."""
        self.generator.manual_seed(seed)
        envs.reset(seed=seed)  # the first env's seed also orders the pool and draws its hazards
        envs.engine.offset_seeds(self.rows.start)
        self._rates = envs.engine.failure_rates.rates
        self._merged = self._rates.clone()
        return envs.reset()

    def draw(self, draw: Callable[..., Tensor], *shape: int) -> Tensor:
        """Draw this shard's rows from `torch.rand` or `torch.randn`, on the CPU. (envs, *shape)"""
        return draw(self.total, *shape, generator=self.generator)[self.rows]

    def places(self, kept: Tensor) -> tuple[Tensor, int]:
        """Return where the samples `kept` (steps, envs) come among those of all processes, and how many those are."""
        everyone = torch.cat(self.dist.gather(kept := kept.cpu()), 1)
        return everyone.flatten().cumsum(0).view_as(everyone)[:, self.rows][kept] - 1, int(everyone.sum())

    def merge_failure_rates(self) -> None:
        """Tell each process what the others' episodes have shown since the last call."""
        self._merged = (self._merged + self.dist.sum(self._rates - self._merged)).clamp(0, 1)
        self._rates.copy_(self._merged)
