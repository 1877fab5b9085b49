"""Collects samples a batch at a time, and gives their means with confidence intervals."""

from collections import defaultdict
from typing import Any

import numpy as np
from scipy import stats


class Tally:
    def __init__(self) -> None:
        self._scenes: list[np.ndarray] = []
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, scenes: np.ndarray, metrics: dict[str, np.ndarray], counted: np.ndarray) -> None:
        self._scenes.append(scenes[counted])
        for name, values in metrics.items():
            self._values[name].append(values[counted])

    def summary(self) -> dict[str, Any]:
        scenes = np.concatenate(self._scenes)
        summary: dict[str, Any] = {"samples": len(scenes)}
        for name, parts in self._values.items():
            summary[name], summary[f"{name}_95"] = estimate(np.concatenate(parts), scenes)
        return summary


def estimate(values: np.ndarray, scenes: np.ndarray) -> tuple[float | None, list[float] | None]:
    """Return the mean of the values that are not NaN, and its 95% interval, or None where there are too few.

    Samples of one scene are alike, so the standard error takes scenes as the independent draws.
    """
    known = ~np.isnan(values)
    if not known.any():
        return None, None
    values, scene = values[known], np.unique(scenes[known], return_inverse=True)[1]
    mean, count = float(values.mean()), scene.max() + 1
    if count < 2:
        return mean, None
    variance = count / (count - 1) * np.square(np.bincount(scene, values - mean)).sum() / len(values) ** 2
    score = stats.t.ppf(0.975, count - 1)
    middle, margin = mean, score * np.sqrt(variance)
    if values.dtype == bool:  # Wilson's interval, at the number of independent samples that would vary as much
        prior = score**2 / (min(mean * (1 - mean) / variance, len(values)) if variance else count)
        middle, margin = (
            (mean + prior / 2) / (1 + prior),
            np.sqrt(prior * mean * (1 - mean) + prior**2 / 4) / (1 + prior),
        )
    return mean, [float(middle - margin), float(middle + margin)]


def estimate_change(new: np.ndarray, old: np.ndarray, scenes: np.ndarray) -> tuple[float | None, list[float] | None]:
    """Return the mean of paired differences, and its 95% interval."""
    change, interval = estimate(new.astype(float) - old, scenes)
    if interval is None or new.dtype != bool:
        return change, interval
    low, high = interval
    if low == high:  # which proves no exact change: allow for as many odd scenes as could have been missed
        _, unseen = estimate(np.zeros_like(new), scenes)[1] or (0, 0)
        low, high = low - unseen, high + unseen
    return change, [max(low, -1.0), min(high, 1.0)]
