"""Rates of things that take turns, so that all of them meet the same load on the machine."""

import math
import time
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import torch

from flowsim_gym.evaluation.clock import now

TURN_S = 0.1  # a shared machine's speed changes from one second to the next
WARM_UP_CALLS = 20  # by when episodes have begun to end

type Work = Callable[[], Any]  # returns how much it did, as a number or as a tensor that may stay on its device


def race(works: Mapping[str, Work], seconds: float, device: torch.device) -> dict[str, float]:
    """Return how much each work does in a second. Each runs for about `seconds`, and for at least one call."""
    for work in works.values():
        work()  # which may compile
        start = now(device)
        for _ in range(WARM_UP_CALLS):
            if now(device) - start < seconds:
                work()
    done, spent = dict.fromkeys(works, 0), dict.fromkeys(works, 0.0)
    for turn in range(1, (turns := math.ceil(seconds / TURN_S)) + 1):
        # In any fixed order, one would always start on threads that the peer had let fall asleep.
        for name, work in Random(turn).sample(list(works.items()), len(works)):
            start = now(device) - spent[name]
            while not spent[name] or time.perf_counter() - start < seconds * turn / turns:
                done[name], spent[name] = done[name] + work(), time.perf_counter() - start
            spent[name] = now(device) - start
    return {name: float(done[name]) / spent[name] for name in works}
