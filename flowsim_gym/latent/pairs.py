"""Training pairs: a target frame and an anchor from the same log, streamed through a pool."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.pool import TURN_STEPS, Pool
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import window_spans
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.latents import Latents


class Batch(NamedTuple):
    simulator: Simulator  # at the target frames, until the next batch is drawn
    anchor: Anchor
    target: Tensor  # packed latents


class Pairs:
    """The batch of a step depends on the seed and the step alone. Anchors are more often near in time than far.

    A frame is never its own anchor, which would teach copying. A predictor is not told the gap, so to it a gap of 0
    is a short move through a world that stands still. `swap_share` of the pairs get the anchor's latent of another.

    Every process of a team draws the whole batch, and reads only its own `rows` of it.
    """

    def __init__(
        self,
        pool: Pool,
        logs: Sequence[str] | np.ndarray,
        gaps_s: tuple[float, float],
        batch: int,
        seed: int,
        swap_share: float = 0.0,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.pool, self.dist, self.size, self.rows = pool, dist, batch, dist.shard(batch, "pairs in a batch")
        self.share = (self.rows.stop - self.rows.start) / batch
        self._seed, self._step, self._swap_share, self._spans_zero = seed, -2, swap_share, gaps_s[0] <= 0
        self._simulator = Simulator(pool.scene_batch, self.rows.stop - self.rows.start)
        frames = np.arange(np.ptp(pool.dataset.spans[:, 1:], axis=1).max())
        self._encoded = np.zeros((len(pool.dataset.spans), len(frames)), bool)
        for mask, (scene, start, stop) in zip(self._encoded, pool.dataset.spans, strict=True):
            mask[: stop - start] = pool.dataset.latents.encoded[scene][start:stop]
        allowed = _allowed(len(frames), gaps_s)
        self._odds = allowed / (1.0 + np.abs(frames[:, None] - frames))
        self._targets = self._encoded & (self._encoded @ allowed.T)
        log_of = np.array(pool.dataset.store.logs)
        self.windows = np.flatnonzero(self._targets.any(1) & np.isin(log_of, logs)[pool.dataset.spans[:, 0]])
        self.logs = list(dict.fromkeys(log_of[pool.dataset.spans[self.windows, 0]].tolist()))  # those that have a pair
        # Half a pool stays until each of its frames has been a target about once.
        self._turn_steps = max(pool.capacity // 2 * len(frames) // batch, TURN_STEPS)

    def batch(self, step: int) -> Batch:
        if step == self._step + 1:
            self.pool.tick()
        else:
            self.pool.stock(self.windows, self._seed, self._turn_steps, step)
        self._step, rng = step, np.random.default_rng([self._seed, step])
        drawable = np.array(list(self.pool.drawable.items()))
        odds = self._targets[drawable[:, 0]].sum(1)
        window, slot = rng.choice(drawable, self.size, p=odds / odds.sum()).T
        target = _draw(rng, self._targets[window])
        anchor = _draw(rng, self._odds[target] * self._encoded[window])
        lender = np.arange(self.size) - (rng.random(self.size) < self._swap_share)
        own = np.stack([slot, target, anchor, slot[lender], anchor[lender]])[:, self.rows].copy()
        slots, targets, anchors, *lent = torch.from_numpy(own).to(self.pool.device)
        self._simulator.start(slots, targets)
        return Batch(self._simulator, Anchor(self.pool.latent_at(*lent), anchors), self.pool.latent_at(slots, targets))

    def noise(self, draw: Callable[..., Tensor], *shape: int) -> Tensor:
        """Random numbers for these rows, the same however the batch is shared. (rows, *shape)"""
        return draw(self.size, *shape, device=self.pool.device)[self.rows]

    def reach(self, windows: int = 1024) -> tuple[tuple[float, float], float]:
        """The least and the most gap in seconds, and the greatest distance in metres, over a sample of windows."""
        gaps, farthest_m = {0} if self._spans_zero else set(), 0.0
        for window in np.random.default_rng(self._seed).permutation(self.windows)[:windows]:
            scene, start, _ = self.pool.dataset.spans[window]
            target, anchor = np.nonzero(self._odds * np.outer(self._encoded[window], self._encoded[window]))
            places = self.pool.dataset.store[scene].ego[start:, :2]
            farthest_m = max(farthest_m, np.linalg.norm(places[target] - places[anchor], axis=1).max())
            gaps |= set(np.unique(target - anchor).tolist())
        return (min(gaps) * FRAME_S, max(gaps) * FRAME_S), float(farthest_m)


def paired_logs(latents: Latents, gaps_s: tuple[float, float]) -> list[str]:
    """The logs that have a pair, in the store's order."""
    paired = (
        any(
            mask[start:stop] @ _allowed(stop - start, gaps_s) @ mask[start:stop]
            for start, stop in window_spans(len(mask))
        )
        for mask in latents.encoded
    )
    return list(dict.fromkeys(compress(latents.store.logs, paired)))


@cache
def _allowed(frames: int, gaps_s: tuple[float, float]) -> np.ndarray:
    """By target and anchor. (frames, frames), bool"""
    gaps = np.arange(frames)[:, None] - np.arange(frames)
    return (gaps != 0) & (gaps_s[0] <= gaps * FRAME_S) & (gaps * FRAME_S <= gaps_s[1])


def _draw(rng: np.random.Generator, odds: np.ndarray) -> np.ndarray:
    """A column for each row."""
    return rng.multinomial(1, odds / odds.sum(1, keepdims=True)).argmax(1)
