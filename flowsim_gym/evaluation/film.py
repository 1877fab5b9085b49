"""Films episodes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.picture import draw_env
from flowsim_gym.env.settings import Settings
from flowsim_gym.env.state import RUNNING
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.episodes import DRIVERS, begin
from flowsim_gym.files import check_free
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.viz.video import write_video

SPEED_UP = 2


def check_video(path: Path) -> None:
    if path.suffix.lower() != ".mp4":
        raise InputError(f"The video is an MP4, so its name must end in .mp4, unlike {path}.")
    check_free(path)


def film(
    settings: Settings,
    path: Path,
    numbers: Sequence[int],
    seed: int,
    plans: Sequence[np.ndarray] | None = None,
    drivers: Sequence[str] = ("planner",),
) -> None:
    """Write a video of the episodes with these numbers, at twice real time, once with each of the `drivers`.

    With the `plans` that each was played with, it ends as it did then, whatever the batch did to the planner's noise.
    """
    engine, pictures = Engine(settings, 1), []
    for turn, number in enumerate(progress("Filming", "episode", numbers)):
        for driver in drivers:
            begin(engine, [number], seed)
            recorded = iter(() if plans is None else torch.from_numpy(plans[turn][:, None]).to(engine.device))
            label = driver if len(drivers) > 1 else ""
            while engine.state.end == RUNNING:
                own = DRIVERS[driver](engine)  # which also moves the planner's memory on
                pictures.append(draw_env(engine, 0, plan := next(recorded, own), label))
                engine.step(plan)
            pictures += [draw_env(engine, 0, None, label)] * 3  # hold the ending
    write_video(path, pictures, SPEED_UP / FRAME_S)
