"""Training pairs: a target frame and an anchor from the same log, streamed through a pool."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import InputError
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.pool import TURN_STEPS, Pool
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import window_spans
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.store import Store
from flowsim_gym.world.generator import SCENES_PER_LAYOUT

MOST_VALIDATION_LOGS = 256


class Batch(NamedTuple):
    simulator: Simulator  # at the target frames, until the next batch is drawn
    anchor: Anchor
    target: Tensor  # packed latents


class Pairs:
    """Draws batches of pairs from some logs. The batch of a step depends on the seed and the step alone.

    The stores of a mixture give pairs in proportion to their weights. Anchors are more often near in time than far.

    A frame is never its own anchor, which would teach copying. A predictor is not told the gap, so to it a gap of 0
    is a short move through a world that stands still.

    In `swap_share` of the pairs, the anchor's latent is replaced by another pair's, while the conditions stay true.
    That teaches the predictor to trust the conditions over the anchor.

    In a distributed run, every process draws the whole batch, and reads only its own `rows` of it.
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
        self.share = (self.rows.stop - self.rows.start) / batch  # this process's part of the batch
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
        """Draw a window, a target frame and an anchor for each pair, and put the simulator at the targets."""
        if step == self._step + 1:
            self.pool.tick()
        else:
            self.pool.stock(self.windows, self._seed, self._turn_steps, step)
        self._step, rng = step, np.random.default_rng([self._seed, step])
        drawable = np.array(list(self.pool.drawable.items()))
        dataset, targets_in = self.pool.dataset, self._targets[drawable[:, 0]].sum(1)
        members = dataset.member_of[dataset.spans[drawable[:, 0], 0]]
        odds = dataset.weights[members] * targets_in / np.bincount(members, targets_in)[members]
        window, slot = rng.choice(drawable, self.size, p=odds / odds.sum()).T
        target = _draw(rng, self._targets[window])
        anchor = _draw(rng, self._odds[target] * self._encoded[window])
        # Each pair reads its anchor's latent from its own row or, if it is swapped, from the row before.
        latent_row = np.arange(self.size) - (rng.random(self.size) < self._swap_share)
        own = np.stack([slot, target, anchor, slot[latent_row], anchor[latent_row]])[:, self.rows].copy()
        slots, targets, anchors, *lent = torch.from_numpy(own).to(self.pool.device)
        self._simulator.start(slots, targets)
        return Batch(self._simulator, Anchor(self.pool.latent_at(*lent), anchors), self.pool.latent_at(slots, targets))

    def noise(self, draw: Callable[..., Tensor], *shape: int) -> Tensor:
        """Return random numbers for these rows, the same for any number of processes. (rows, *shape)"""
        return draw(self.size, *shape, device=self.pool.device)[self.rows]

    def reach(self, windows: int = 1024) -> tuple[tuple[float, float], float]:
        """Return the least and the most gap in seconds, and the greatest distance in metres, in a sample of windows."""
        gaps, farthest_m = {0} if self._spans_zero else set(), 0.0
        dataset, shuffled = self.pool.dataset, np.random.default_rng(self._seed).permutation(self.windows)
        for window in shuffled[dataset.interleaved(dataset.spans[shuffled, 0])[:windows]]:
            scene, start, _ = dataset.spans[window]
            target, anchor = np.nonzero(self._odds * np.outer(self._encoded[window], self._encoded[window]))
            places = dataset.store[scene].ego[start:, :2]
            farthest_m = max(farthest_m, np.linalg.norm(places[target] - places[anchor], axis=1).max())
            gaps |= set(np.unique(target - anchor).tolist())
        return (min(gaps) * FRAME_S, max(gaps) * FRAME_S), float(farthest_m)


def split_logs(
    latents: Latents, gaps_s: tuple[float, float], validation_share: float, left_out: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Divide the logs that have a pair into those to train on and those to validate on, the same for every seed.

    Generated logs on one layout stay on one side. Each store of a mixture keeps at least one log to train on.
    The logs that are `left_out` are on neither side.
    """
    store = latents.store
    scenes = zip(store.logs, latents.encoded, strict=True)
    usable = np.array([log not in left_out and _has_pair(mask, gaps_s) for log, mask in scenes])
    group_of = {store.logs[scene]: _group(store, scene) for scene in np.flatnonzero(usable).tolist()}
    sizes = Counter(group_of.values())
    groups = np.random.default_rng(0).permutation(list(sizes)).tolist()
    wanted = min(math.ceil(validation_share * len(group_of)), MOST_VALIDATION_LOGS)
    held_out = set(groups[: np.searchsorted(np.cumsum([0, *map(sizes.__getitem__, groups)]), wanted)])
    for number, member in enumerate(store.members):
        if not (own := {group_of[log] for log in compress(store.logs, usable & (store.member_of == number))}):
            raise InputError(
                f"No log in {member.label} has two encoded frames with a gap of {gaps_s[0]:g} to {gaps_s[1]:g} s. "
                "Encode more frames, or allow other gaps."
            )
        if own <= held_out:
            held_out.remove(max(own, key=groups.index))
    validation = [log for log, group in group_of.items() if group in held_out]
    return [log for log, group in group_of.items() if group not in held_out], validation


def _group(store: Store, scene: int) -> str:
    """Return a name for all that must be on one side with a scene: its log, or its layout if it is generated."""
    if store.member_with(scene).origin != "generated":
        return store.logs[scene]
    named = re.fullmatch(r"s(\d+)-(\d+)", store.logs[scene])  # unless it is a renamed edit of version 1
    return f"#layout {named[1]} {int(named[2]) // SCENES_PER_LAYOUT}" if named else "#unknown layout"


def _has_pair(encoded: np.ndarray, gaps_s: tuple[float, float]) -> bool:
    windows = (encoded[start:stop] for start, stop in window_spans(len(encoded)))
    return any(mask @ _allowed(len(mask), gaps_s) @ mask for mask in windows)


@cache
def _allowed(frames: int, gaps_s: tuple[float, float]) -> np.ndarray:
    """Return whether each target frame may be paired with each anchor frame. (frames, frames), bool"""
    gaps = np.arange(frames)[:, None] - np.arange(frames)
    return (gaps != 0) & (gaps_s[0] <= gaps * FRAME_S) & (gaps * FRAME_S <= gaps_s[1])


def _draw(rng: np.random.Generator, odds: np.ndarray) -> np.ndarray:
    """Draw a column for each row, by that row's odds."""
    return rng.multinomial(1, odds / odds.sum(1, keepdims=True)).argmax(1)
