"""Films episodes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.picture import View, draw_view, view_env
from flowsim_gym.env.settings import Settings
from flowsim_gym.env.state import RUNNING
from flowsim_gym.evaluation.episodes import DRIVERS, begin
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.viz.video import write_video

SPEED_UP = 2
HELD = 4  # pictures of each ending


def in_turns(numbers: Iterable[int], groups: Sequence[Hashable] | np.ndarray) -> list[int]:
    """The first of each group, then the second of each, and so on, so that a few episodes show some variety."""
    turns: dict[Hashable, Iterator[int]] = defaultdict(count)
    return sorted(numbers, key=lambda number: next(turns[groups[number]]))


def replay(
    engine: Engine, number: int, seed: int, driver: str = "planner", plans: np.ndarray | None = None
) -> Iterator[View]:
    """Every moment of an episode, in an engine of one env.

    With the `plans` that it was played with, it ends as it did then, whatever the batch did to the planner's noise.
    """
    begin(engine, [number], seed)
    recorded = iter(() if plans is None else torch.from_numpy(plans[:, None]).to(engine.device))
    while engine.state.end == RUNNING:
        own = DRIVERS[driver](engine)  # which also moves the planner's memory on
        yield view_env(engine, 0, plan := next(recorded, own))
        engine.step(plan)
    yield view_env(engine, 0, torch.zeros_like(plan))  # nobody plans from there


def film(
    settings: Settings,
    path: Path,
    numbers: Sequence[int],
    seed: int,
    plans: Sequence[np.ndarray] | None = None,
    drivers: Sequence[str] = ("planner",),
) -> None:
    """Write a video of the episodes with these numbers, at twice real time, once with each of the `drivers`."""
    engine = Engine(settings, 1)

    def pictures() -> Iterator[np.ndarray]:
        for turn, number in enumerate(progress("Filming", "episode", numbers)):
            for driver in drivers:
                for view in replay(engine, number, seed, driver, None if plans is None else plans[turn]):
                    picture = draw_view(engine, 0, view, f"The {driver} drives" if len(drivers) > 1 else "")
                    yield from [picture] * (HELD if view.ending else 1)

    write_video(path, pictures(), SPEED_UP / FRAME_S)
