"""The `pose` messages of nuScenes' CAN bus expansion, at 50 Hz."""

import json
from pathlib import Path

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.limits import MAX_NUMBER

SPAN_US = 100_000  # how far a keyframe may be from a message, and half the time over which acceleration is taken
KEYS = ("pos", "orientation", "accel", "rotation_rate", "vel")
ACCEL, YAW_RATE, VELOCITY = 7, 12, 13  # where these are among the numbers of KEYS


def can_bus_file(root: Path, scene: str) -> Path:
    return root / "can_bus" / f"{scene}_pose.json"


class CanBus:
    """One scene's messages. It is false if there are none, as in the scenes that were recorded without."""

    def __init__(self, file: Path) -> None:
        try:
            messages = sorted(json.loads(file.read_bytes()), key=lambda row: row["utime"]) if file.exists() else []
            self._time_us = np.array([row["utime"] for row in messages], np.int64)
            numbers = [[number for key in KEYS for number in row[key]] for row in messages]
            self._values = np.array(numbers, float).reshape(len(messages), 16)
            if not (np.abs(self._values) < MAX_NUMBER).all():
                raise ValueError("it holds NaN, infinity or a huge number")
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise InputError(f"{file} is damaged ({error!r:.200}). Download the CAN bus expansion again.") from error

    def __bool__(self) -> bool:
        return len(self._time_us) > 0

    def covers(self, time_us: np.ndarray) -> np.ndarray:
        return np.abs(time_us[:, None] - self._time_us).min(1) < SPAN_US

    def rates(self, time_us: np.ndarray) -> np.ndarray:
        """Return speed, acceleration and yaw rate. `accel` is not used, as on a slope it has gravity. (3, times)"""

        def at(when_us: np.ndarray, column: int) -> np.ndarray:
            return np.interp(when_us, self._time_us, self._values[:, column])

        before, after = ((time_us + step).clip(*self._time_us[[0, -1]]) for step in (-SPAN_US, SPAN_US))
        acceleration = (at(after, VELOCITY) - at(before, VELOCITY)) * 1e6 / np.maximum(after - before, 1)
        return np.array([at(time_us, VELOCITY), acceleration, at(time_us, YAW_RATE)])

    def vector(self, time_us: int) -> list[float]:
        """Return the 18 numbers of UniAD's info files: the last message's pose, the next one's motion, two zeros."""
        following = int(np.searchsorted(self._time_us, time_us, "right"))
        before, after = self._values[np.clip([following - 1, following], 0, len(self._values) - 1)]
        return [*before[:ACCEL].tolist(), *after[ACCEL:].tolist(), 0.0, 0.0]
