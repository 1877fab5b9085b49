"""What the HTML reports share."""

from collections.abc import Iterable
from typing import Any

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.picture import PHOTOGRAPH_TITLE, View
from flowsim_gym.viz.page import Still

SETUP = ("origin", "planner", "source", "protocol", "traffic", "adversary", "horizon_s", "seed")
LISTED = 1000  # rows of a page's table of episodes
LISTED_WORST = 10  # rows of a printed one


def setup_of(report: dict[str, Any], scenes: str, *more: str) -> dict[str, Any]:
    return {"scenes": scenes} | {key: report[key] for key in (*SETUP, *more) if key in report}


def caveat_of(engine: Engine) -> str:
    """Say what is synthetic, if anything."""
    generated = [member.origin == "generated" for member in engine.store.members]
    parts = {
        f"{'The' if all(generated) else 'Some of the'} scenes are generated, not recorded.": any(generated),
        "The planner sees a simulated sensor, not cameras or lidar.": engine.planner.reads_builtin_sensor,
    }
    said = [part for part, holds in parts.items() if holds]
    return " ".join([*said, "These are not NAVSIM or nuScenes results."]) if said else ""


def scene_track(views: Iterable[View]) -> list[Still]:
    return [Still(view.scene, view.note, view.ending, view.failed) for view in views]


def both_tracks(title: str, views: Iterable[View]) -> dict[str, list[Still]]:
    """Show the scene and what the planner makes of it, after the anchor's photograph if the store has photographs."""
    views = list(views)
    photographs = [Still(*view.photograph) for view in views if view.photograph]
    decoded = [Still(view.decoded, f"{view.latent} latent") for view in views]
    tracks = {title: scene_track(views), f"{title}: decoded": decoded}
    return ({f"{title}: {PHOTOGRAPH_TITLE}": photographs} if photographs else {}) | tracks
