"""Films the planner driving built-in scenes."""

from pathlib import Path

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.picture import draw_env
from flowsim_gym.env.settings import Settings
from flowsim_gym.env.state import RUNNING
from flowsim_gym.evaluation.drive import DRIVERS
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.viz.video import write_video

SPEED_UP = 2


def film(settings: Settings, path: Path, episodes: int, seed: int) -> None:
    """Write a video of the first episodes that `drive` plays with this seed, at twice real time."""
    engine, pictures = Engine(settings, 1), []
    for episode in progress("Filming", "episode", range(episodes)):
        engine.reset([seed + episode])
        while engine.state.end == RUNNING:
            pictures.append(draw_env(engine, 0))
            engine.step(DRIVERS["planner"](engine))
        pictures += [draw_env(engine, 0)] * 3  # hold the ending
    write_video(path, pictures, SPEED_UP / FRAME_S)
