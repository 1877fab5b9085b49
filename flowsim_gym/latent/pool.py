"""The windows that are in play and their latents, on the device."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.scenes.latents import Latents
from flowsim_gym.scenes.window import MAX_STEPS, Window, cut_window, window_spans
from flowsim_gym.sim.bank import Bank, put_padded

TURN_STEPS = MAX_STEPS + 24  # longer than any episode, so a half is idle by the time that it is refilled
SYMBOLIC_BYTES = 200_000  # about what a window takes besides its latents
LOAD_BATCH = 256

Loaded = list[tuple[Window, np.ndarray, np.ndarray]]


class Pool:
    """Windows are numbered across the store, and sit in slots.

    `stock` keeps windows resident for resets to draw on without the host. If they all fit in `budget_mb`, they stay.
    Otherwise the pool has two halves: one is drawn from while episodes in the other run out and its next content
    is read in the background. They swap every TURN_STEPS ticks, in an order that the seed fixes and that covers
    every window.
    """

    def __init__(self, latents: Latents, device: torch.device, budget_mb: float, edits: bool = True) -> None:
        self.source, self.device, self._edits = latents, device, edits
        spans = [(scene, *span) for scene, mask in enumerate(latents.encoded) for span in window_spans(len(mask))]
        self.spans = np.array(spans)  # (windows, 3): scene, first frame, end
        window, latent, _ = self._load([0])[0]
        self.bank = Bank(device, [window])
        self.latents = torch.zeros(
            (0, 0, *latent.shape[1:]), dtype=torch.float16, device=device
        )  # (slots, frames, C, H, W)
        self.encoded = torch.zeros((0, 0), dtype=torch.bool, device=device)  # (slots, frames)
        window_bytes = np.ptp(self.spans[:, 1:], axis=1).max() * latent[0].nbytes + SYMBOLIC_BYTES
        self.capacity = max(int(budget_mb * 1e6 / window_bytes), 2)
        self.drawable: dict[int, int] = {}  # the slot of each window that resets may draw now
        self._reserved = 0
        self._upcoming: Future[Loaded] | None = None

    def stock(self, windows: np.ndarray, seed: int) -> None:
        """Start the schedule over `windows` from its beginning."""
        self._ticks, self._upcoming = 0, None
        if len(windows) > self.capacity:
            self._order = np.random.default_rng(seed).permutation(windows)
            self._reserved = self.capacity // 2 * 2
            self._take_turn(0)
        elif list(self.drawable) != windows.tolist():
            self.drawable, self._reserved = dict(zip(windows.tolist(), range(len(windows)), strict=True)), len(windows)
            for start in range(0, len(windows), LOAD_BATCH)[::-1]:  # the last slots first, so the bank seldom grows
                batch = windows[start : start + LOAD_BATCH]
                self._put(range(start, start + len(batch)), self._load(batch))

    def tick(self) -> bool:
        """Count a step, and say whether `drawable` changed."""
        if self._upcoming is None:
            return False
        self._ticks += 1
        if self._ticks % TURN_STEPS == 0:
            self._take_turn(self._ticks // TURN_STEPS)
        return self._ticks % TURN_STEPS == 0

    def require(self, windows: Sequence[int], busy: Collection[int] = ()) -> list[int]:
        """A slot for each window. Those that are not drawable are read now, into spare slots that are not `busy`."""
        missing = sorted(set(windows) - self.drawable.keys())
        spare = [slot for slot in range(self._reserved, self._reserved + len(missing) + len(busy)) if slot not in busy]
        if missing:
            self._put(spare[: len(missing)], self._load(missing))
        slot_of = self.drawable | dict(zip(missing, spare, strict=False))
        return [slot_of[window] for window in windows]

    def latent_at(self, slot: Tensor, frame: Tensor) -> Tensor:
        """(envs, C, H, W), float32"""
        return self.latents.flatten(0, 1).index_select(0, slot * self.latents.shape[1] + frame).float()

    def _take_turn(self, turn: int) -> None:
        half = self._reserved // 2
        windows, upcoming = self._order.take(turn * half + np.arange(2 * half), mode="wrap").reshape(2, half).tolist()
        slots = range(turn % 2 * half, (turn % 2 + 1) * half)
        self._put(slots, self._upcoming.result() if self._upcoming else self._load(windows))
        self.drawable = dict(zip(windows, slots, strict=True))
        reader = ThreadPoolExecutor(1)
        self._upcoming = reader.submit(self._load, upcoming)
        reader.shutdown(wait=False)

    def _load(self, windows: Sequence[int] | np.ndarray) -> Loaded:
        source = self.source
        return [
            (
                cut_window(source.store[scene], start, stop, self._edits),
                source.read(scene, start, stop),
                source.encoded[scene][start:stop],
            )
            for scene, start, stop in self.spans[windows].tolist()
        ]

    def _put(self, slots: Sequence[int], loaded: Loaded) -> None:
        windows, latents, encoded = zip(*loaded, strict=True)
        self.bank.put(slots, windows)
        frames = self.bank.slots.padded.ego.shape[1]
        self.latents = put_padded(self.latents, slots, latents)
        self.encoded = put_padded(self.encoded, slots, [np.pad(mask, (0, frames - len(mask))) for mask in encoded])
