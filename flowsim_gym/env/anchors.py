"""Where episodes may start, and the draw of an anchor and a horizon from a seed."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.latent.pool import Pool
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import HISTORY_FRAMES, MAX_STEPS, WINDOW_ANCHORS
from flowsim_gym.sim.kernels import Array, brief
from flowsim_gym.sim.noise import mix, uniform

# An anchor's columns. FRAME counts within the window; ROOM is how many steps the log and its latents cover from there.
WINDOW, SLOT, FRAME, ROOM = range(4)
# An episode has its horizon in place of the room, then a key for its noise. The last two outlast it: the env's seed,
# and how many episodes the env has begun since it was seeded.
HORIZON, KEY, SEED, COUNT = range(3, 7)
FORGETTING = 0.3  # how far one episode moves its anchor's failure rate


class Choices(NamedTuple):
    """Anchors to draw from, the roomiest first, so that those which allow a horizon are a leading run."""

    anchors: Any  # (anchors, 4)
    allowing: Any  # (MAX_STEPS + 1,), how many allow each horizon
    fewest_steps: int
    most_steps: int
    odds: Any  # (anchors,), summed from the first; or (0,) where all are equally likely


class Anchors:
    """Every encoded frame of a store at which the ego is on the road and touches nothing.

    Episodes end at least `margin` frames before the log does.
    """

    def __init__(self, pool: Pool, margin: int, favour_failures: float = 0.0) -> None:
        self.pool, self.store, self._margin, self._favour = pool, pool.source.store, margin, favour_failures
        # A running mean of how often episodes fail, by the window and the frame at which they began.
        self.failure_rates = torch.zeros(len(pool.spans), HISTORY_FRAMES + WINDOW_ANCHORS, device=pool.device)
        self._in_play = torch.zeros_like(self.failure_rates)
        first_windows = np.searchsorted(pool.spans[:, 0], np.arange(len(self.store)))
        replay, parts = self.store.recipe.get("replay"), []
        most = round(replay["settings"]["horizon_s"] / FRAME_S) if replay else MAX_STEPS  # its scripts end there
        for scene, (first, encoded) in enumerate(zip(first_windows, pool.source.encoded, strict=True)):
            frames = np.flatnonzero(self.store.anchors[scene] & encoded)
            window, covered = first + frames // WINDOW_ANCHORS, pool.source.covered_steps(scene)[frames]
            room = np.minimum(covered, len(encoded) - 1 - margin - frames).clip(0, most)
            parts.append(np.column_stack([window, 0 * window, frames - pool.spans[window, 1], room]))
        rows = np.concatenate(parts)
        self.rows = rows[np.argsort(-rows[:, ROOM], kind="stable")]
        self._scene, self._log_frame = self.locate(self.rows)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's scene, and its frame in that scene's log."""
        scene, first_frame, _ = self.pool.spans[rows[:, WINDOW]].T
        return scene, first_frame + rows[:, FRAME]

    def select(self, fewest_steps: int, scene: str | int | None = None, frame: int | None = None) -> np.ndarray:
        """The rows that allow a horizon, in one scene and at one frame of its log if those are given."""
        rows, where = self.rows, self.store.label
        if scene is not None:
            index = self.store.find(scene)
            inside = self._scene == index
            rows, where = rows[inside], f"scene {self.store.names[index]!r}"
        if frame is not None:
            if scene is None:
                raise InputError("The reset option 'frame' needs the option 'scene' too.")
            if not isinstance(frame, int | np.integer) or frame not in self._log_frame[inside]:
                raise InputError(
                    f"No episode can start at frame {frame!r} of {where}: it is not in the split or not encoded, "
                    "or the ego is in contact or off the road there. "
                    f"Choose from {sorted(self._log_frame[inside].tolist())}."
                )
            rows, where = rows[self._log_frame[inside] == frame], f"frame {frame} of {where}"
        if not len(rows):
            raise InputError(
                f"No episode can start in {where}: at each frame, the ego is in contact or off the road, or there is "
                "no latent. Choose other scenes."
            )
        if rows[0, ROOM] < fewest_steps:
            raise InputError(
                f"A horizon of {fewest_steps * FRAME_S:g} s is too long for {where}, whose log and latents "
                f"cover at most {rows[0, ROOM] * FRAME_S:g} s"
                + (f" besides the {self._margin * FRAME_S:g} s that the reward looks ahead" if self._margin else "")
                + ". Choose a shorter horizon_s."
            )
        return rows[: np.count_nonzero(rows[:, ROOM] >= fewest_steps)]

    def drawable(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are resident in the pool, with their slots."""
        slot_of = np.full(len(self.pool.spans), -1)
        slot_of[list(self.pool.drawable)] = list(self.pool.drawable.values())
        rows = rows[slot_of[rows[:, WINDOW]] >= 0]
        rows[:, SLOT] = slot_of[rows[:, WINDOW]]
        return rows

    def choices(self, rows: np.ndarray, steps: tuple[int, int]) -> Choices:
        allowing = np.bincount(rows[:, ROOM], minlength=MAX_STEPS + 1)[::-1].cumsum()[::-1].copy()
        tensors = (torch.from_numpy(array).to(self.pool.device) for array in (rows, allowing))
        even = self.failure_rates.new_zeros(0, dtype=torch.float64)
        return Choices(next(tensors), next(tensors), steps[0], min(steps[1], int(rows[0, ROOM])), even)

    def favouring(self, choices: Choices) -> Choices:
        """With the odds as they stand now."""
        if not self._favour:
            return choices
        rates = self.failure_rates[choices.anchors[:, WINDOW], choices.anchors[:, FRAME]]
        return choices._replace(odds=(1 + self._favour * rates.double()).cumsum(0))

    def state_dict(self) -> dict[str, Tensor]:
        return {"failure_rates": self.failure_rates}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.failure_rates.copy_(state["failure_rates"])

    def record(self, episodes: Tensor, ended: Tensor, failed: Tensor) -> None:
        """Count the episodes that have just ended. Those in play from one anchor, such as forks, count as one."""
        place = episodes[:, WINDOW], episodes[:, FRAME]
        sharing = self._in_play.index_put_(place, torch.ones_like(ended).float(), accumulate=True)[place]
        self._in_play.index_put_(place, torch.zeros_like(sharing))
        change = FORGETTING * ended * (failed.float() - self.failure_rates[place]) / sharing
        self.failure_rates.index_put_(place, change, accumulate=True)


@brief
def draw_episode(env: int, mask: Array, choices: Choices, episodes: Array) -> None:
    """A horizon, uniformly, and then an anchor that allows it, by its odds."""
    if mask[env]:
        episode = episodes[env]
        key = mix(mix(mix(0, episode[SEED] >> 32), episode[SEED]), episode[COUNT])
        horizon = choices.fewest_steps + mix(key, -1) % (choices.most_steps - choices.fewest_steps + 1)
        row = mix(key, -2) % choices.allowing[horizon]
        if len(choices.odds):
            row, high = 0, choices.allowing[horizon] - 1
            drawn = uniform(key, -2) * choices.odds[high]
            while row < high:
                middle = (row + high) // 2
                row, high = (middle + 1, high) if choices.odds[middle] <= drawn else (row, middle)
        anchor = choices.anchors[row]
        episode[WINDOW], episode[SLOT], episode[FRAME] = anchor[WINDOW], anchor[SLOT], anchor[FRAME]
        episode[HORIZON], episode[KEY] = horizon, key
        episode[COUNT] += 1
