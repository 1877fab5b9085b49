"""Films episodes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.picture import View, draw_view, view_env
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.episodes import DRIVERS, begin
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim.rollout import rollout
from flowsim_gym.viz.video import write_video

SPEED_UP = 2
HELD = 4  # pictures of each ending


def in_turns(numbers: Iterable[int], groups: Sequence[Hashable] | np.ndarray) -> list[int]:
    """Order by the first of each group, then the second of each, and so on, for variety."""
    turns: dict[Hashable, Iterator[int]] = defaultdict(count)
    return sorted(numbers, key=lambda number: next(turns[groups[number]]))


def episode_views(
    engine: Engine, number: int, seed: int, driver: str = "planner", plans: np.ndarray | None = None
) -> list[View]:
    """Play an episode in an engine of one env, and return a view of every moment.

    With the `plans` that it was played with, it ends as it did then, whatever the batch did to the planner's noise.
    """
    views, recorded = [], iter(() if plans is None else torch.from_numpy(plans[:, None]).to(engine.device))

    def policy(engine: Engine) -> torch.Tensor:
        plan = next(recorded, DRIVERS[driver](engine))  # asking the driver also moves the planner's memory on
        views.append(view_env(engine, 0, plan))
        return plan

    begin(engine, [number], seed)
    *_, last = rollout(engine, policy)
    return [*views, view_env(engine, 0, torch.zeros_like(last.plans))]  # nobody plans from the end


def film(
    settings: Settings,
    path: Path,
    numbers: Sequence[int],
    seed: int,
    plans: Sequence[np.ndarray] | None = None,
    drivers: Sequence[str] = ("planner",),
) -> None:
    """Write a video of the episodes with these numbers, at twice real time, once with each of the `drivers`."""
    engine = build_engine(settings, 1)

    def pictures() -> Iterator[np.ndarray]:
        for turn, number in enumerate(progress("Filming", "episode", numbers)):
            for driver in drivers:
                for view in episode_views(engine, number, seed, driver, None if plans is None else plans[turn]):
                    picture = draw_view(engine, 0, view, f"The {driver} drives" if len(drivers) > 1 else "")
                    yield from [picture] * (HELD if view.ending else 1)

    write_video(path, pictures(), SPEED_UP / FRAME_S)
