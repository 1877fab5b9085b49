"""The windows that are in play and their latents, on the device."""

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.latent.dataset import Dataset, LoadedWindow
from flowsim_gym.scenes.window import MAX_STEPS, WINDOW_ANCHORS
from flowsim_gym.sim.noise import mix
from flowsim_gym.sim.scene_batch import SceneBatch, grown, put_padded

TURN_STEPS = MAX_STEPS + 24  # longer than any episode, so a half is idle by the time that it is refilled
STEPS_PER_ANCHOR, MOST_COUNTED_ENVS = 4, 256  # see `turn_steps_for`
LOAD_BYTES = 50e6  # are read and placed at a time
HAZARDOUS_HALF = 300  # windows at most, since drawing their hazards takes time at each swap
LARGE_LATENT_BYTES, FEWEST_WINDOWS = 1e6, 8


class Pool:
    """Holds some of a dataset's windows in numbered slots on the device, with their latents.

    `stock` keeps windows resident, so that resets can draw on them without the host. If they all fit in `budget_mb`,
    they stay. Otherwise the pool is double-buffered: envs reset from one half while the next content of the other is
    read in the background. A tick is one step of the envs or of training, and a turn is the fixed number of ticks
    between two swaps. The windows come in a seeded order that covers them all.
    Each half holds windows of every member of a mixture, in proportion to its weight as far as it has enough.
    A dataset with hazards adds new ones at each reading, so its pool always swaps.

    Latents as large as UniAD's stay on disk and are read as needed, unless the budget holds several windows of them.
    """

    def __init__(self, dataset: Dataset, device: torch.device, budget_mb: float) -> None:
        self.dataset, self.device, latent = dataset, device, dataset.latents.read(0, 0, 1)[0]
        self._longest = int(np.ptp(self.dataset.spans[:, 1:], axis=1).max())
        fits = FEWEST_WINDOWS * self._longest * latent.nbytes <= budget_mb * 1e6
        self.resident = fits or latent.nbytes <= LARGE_LATENT_BYTES
        self.scene_batch = SceneBatch(device, [self._load([0], 0)[0][0]])
        self.latents = torch.zeros((0, 0, *latent.shape), dtype=torch.float16, device=device)  # (slots, frames, *shape)
        self.encoded = torch.zeros((0, 0), dtype=torch.bool, device=device)  # (slots, frames)
        self._window_in = {0: 0}  # by slot
        slot_bytes = self._longest * latent.nbytes * self.resident + dataset.store.summary.window_bytes.max(0).sum()
        self.capacity = max(int(budget_mb * 1e6 / slot_bytes), 2 * len(dataset.members))
        self._load_batch = int(LOAD_BYTES / slot_bytes) + 1
        self.drawable: dict[int, int] = {}  # the slot of each window that resets may draw now
        self._reserved = self.swaps = 0
        self._upcoming: Future[list[LoadedWindow]] | None = None

    def stock(self, windows: np.ndarray, seed: int, turn_steps: int = TURN_STEPS, ticks: int = 0) -> None:
        """Start the schedule over `windows`, as it stands after `ticks`."""
        self._ticks, self._turn_steps, self._upcoming = ticks, turn_steps, None
        if len(windows) > self.capacity or self.dataset.hazards:
            half = min(len(windows), HAZARDOUS_HALF) if self.dataset.hazards else self.capacity
            self._reserved, self._seed = 2 * min(half, self.capacity // 2), seed
            self._queues = self._queues_of(np.random.default_rng(seed).permutation(windows))
            self._take_turn(ticks // turn_steps)
        else:
            self.hold(windows)

    def turn_steps_for(self, envs: int) -> int:
        """Return how many steps a half stays: enough for each frame to serve a few, so that reading costs little.

        A GPU's thousands of envs take little longer over a step than hundreds do.
        """
        steps = STEPS_PER_ANCHOR * WINDOW_ANCHORS * (self.capacity // 2) // min(envs, MOST_COUNTED_ENVS)
        return TURN_STEPS if self.dataset.hazards else max(steps, TURN_STEPS)

    def hold(self, windows: np.ndarray) -> None:
        """Make just these windows resident, whatever the budget."""
        if list(self.drawable) != windows.tolist():
            self.drawable, self._reserved = dict(zip(windows.tolist(), range(len(windows)), strict=True)), len(windows)
            self.put(range(len(windows)), windows)

    def resident_anchors(self, anchors: np.ndarray) -> np.ndarray:
        """Return those of some `Anchors` whose windows resets may draw now, with their slots filled in."""
        slot_of = np.full(len(self.dataset.spans), -1)
        slot_of[list(self.drawable)] = list(self.drawable.values())
        anchors = anchors[slot_of[anchors["window"]] >= 0]
        anchors["slot"] = slot_of[anchors["window"]]
        return anchors

    def tick(self) -> bool:
        """Count a step, and say whether `drawable` changed."""
        if self._upcoming is None:
            return False
        self._ticks += 1
        if self._ticks % self._turn_steps == 0:
            self._take_turn(self._ticks // self._turn_steps)
            self.swaps += 1
        return self._ticks % self._turn_steps == 0

    def require(self, windows: Sequence[int], busy: Collection[int] = (), key: int = 0) -> list[int]:
        """Return a slot for each window. Those that are not drawable are read now, into slots that are not `busy`."""
        missing = sorted(set(windows) - self.drawable.keys())
        spare = [slot for slot in range(self._reserved, self._reserved + len(missing) + len(busy)) if slot not in busy]
        if missing:
            self.put(spare[: len(missing)], missing, key=key)
        slot_of = self.drawable | dict(zip(missing, spare, strict=False))
        return [slot_of[window] for window in windows]

    def latent_at(self, slot: Tensor, frame: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the stored latent at each (slot, frame), or at those in `rows`. Undefined for frames not encoded."""
        if rows is not None:
            slot, frame = slot[rows], frame[rows]
        if not self.resident:
            spans = self.dataset.spans[[self._window_in[at] for at in slot.tolist()]].tolist()
            wanted = [(scene, start + at) for (scene, start, _), at in zip(spans, frame.tolist(), strict=True)]
            latents = np.concatenate([self.dataset.latents.read(scene, at, at + 1) for scene, at in wanted])
            return torch.from_numpy(latents).to(self.device).float()
        return self.latents.flatten(0, 1).index_select(0, frame.add(slot, alpha=self.latents.shape[1])).float()

    def put(
        self,
        slots: Sequence[int],
        windows: Sequence[int] | np.ndarray,
        loaded: list[LoadedWindow] | None = None,
        key: int = 0,
    ) -> None:
        """Place windows in slots, reading them now unless they are `loaded` already. `key` seeds hazards."""
        for start in range(0, len(slots), self._load_batch)[::-1]:  # the last slots first, so the batch seldom grows
            part = slice(start, start + self._load_batch)
            self._place(slots[part], loaded[part] if loaded else self._load(windows[part], key))
        self._window_in.update(zip(slots, windows, strict=True))

    def _place(self, slots: Sequence[int], loaded: list[LoadedWindow]) -> None:
        contents, latents, encoded, cameras = zip(*loaded, strict=True)
        self.scene_batch.put(slots, contents)
        if self.dataset.cameras:
            self.scene_batch.cameras = put_padded(self.scene_batch.cameras, slots, cameras)
        frames = self.scene_batch.slots.padded.ego.shape[1]
        self.encoded = put_padded(self.encoded, slots, [np.pad(mask, (0, frames - len(mask))) for mask in encoded])
        if self.resident:
            self.latents = grown(
                self.latents, (max(*slots, self._reserved - 1) + 1, self._longest, *self.latents.shape[2:])
            )
            rows = np.concatenate(
                [slot * self._longest + np.flatnonzero(mask) for slot, mask in zip(slots, encoded, strict=True)]
            )
            values = torch.from_numpy(np.concatenate(latents)).to(self.device)
            self.latents.flatten(0, 1)[torch.from_numpy(rows)] = values

    def _queues_of(self, windows: np.ndarray) -> list[tuple[np.ndarray, int]]:
        """Return each member's windows, in this order, with how many of them a half of the pool holds."""
        scenes = self.dataset.spans[windows, 0]
        members = self.dataset.member_of[scenes]
        counts = Counter(members[self.dataset.interleaved(scenes)[: self._reserved // 2]].tolist())
        return [(windows[members == member], count) for member, count in counts.items()]

    def _windows_at(self, turn: int) -> list[int]:
        runs = [queue.take(turn * count + np.arange(count), mode="wrap") for queue, count in self._queues]
        return np.concatenate(runs).tolist()

    def _take_turn(self, turn: int) -> None:
        half, windows, upcoming = self._reserved // 2, self._windows_at(turn), self._windows_at(turn + 1)
        slots = range(turn % 2 * half, (turn % 2 + 1) * half)
        self.put(slots, windows, self._upcoming.result() if self._upcoming else None, mix(self._seed, turn))
        self.drawable = dict(zip(windows, slots, strict=True))
        reader = ThreadPoolExecutor(1)
        self._upcoming = reader.submit(self._load, upcoming, mix(self._seed, turn + 1))
        reader.shutdown(wait=False)

    def _load(self, windows: Sequence[int] | np.ndarray, key: int) -> list[LoadedWindow]:
        return self.dataset.load(windows, key, with_latents=self.resident)
