"""The HTML report of `flowsim drive`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.picture import ENDINGS
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.episodes import Episodes
from flowsim_gym.evaluation.film import episode_views
from flowsim_gym.evaluation.pages import both_tracks, caveat_of, scene_track, setup_of
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.viz import plots
from flowsim_gym.viz.page import Clip, Page, Reel
from flowsim_gym.viz.tables import cell

FACTS = ("seed", "frame", "return")
NOTES = {
    "comparison": "Both planners played the same episodes. The change is the first one's figure less the other's; "
    "for a rate, in percentage points.",
    "worst": "The failures, which are at-fault collisions and leaving the road, and then the lowest returns. "
    "Scenes take turns.",
}


def drive_page(
    report: dict[str, Any],
    settings: Settings,
    played: Episodes,
    expert: Episodes,
    rival: tuple[Settings, Episodes] | None,
    shown: list[int],
) -> Page:
    """Lay out the report. `shown` has the numbers of the first episodes of the report's `worst`."""
    engine, ours = build_engine(settings, 1), report["planner"] if report["driver"] == "planner" else report["driver"]
    runs = {ours: played} | ({f"against {report['against']}": rival[1]} if rival else {}) | {"the expert": expert}

    def clips() -> Iterator[Clip]:
        other = rival and build_engine(rival[0], 1)
        for number, row in zip(progress("Filming", "episode", shown), report["worst"], strict=False):
            tracks = both_tracks(ours, episode_views(engine, number, report["seed"], plans=played.plans[number]))
            if other and rival:
                views = episode_views(other, number, report["seed"], plans=rival[1].plans[number])
                tracks[f"against {report['against']}"] = scene_track(views)
            title = f"{ENDINGS[row['end']]} · {row['scene']}"
            yield Clip(title, {key: row[key] for key in FACTS}, tracks, len(played.plans[number]))

    headlines = {
        f"Failures in {report['episodes']:,} episodes": cell(report, "failure_rate"),
        "Reached the horizon": cell(report, "success_rate"),
        "Ran a red light": cell(report, "red_light_rate"),
        "Progress": f"{report['progress_m']:.1f}\xa0m (the expert's is {report['expert_progress_m']:.1f})",
    }
    if rival:
        headlines["Failures that only the other has"] = cell(report, "failures_fixed")
        headlines["Failures that only this one has"] = cell(report, "failures_added")
    by_end = {"no failure": ~played.failed, "failure": played.failed}
    progress_m = {name: (expert.progress_m[among], played.progress_m[among]) for name, among in by_end.items()}
    early_ends = {
        name: {end: n for end, n in run.count_ends(engine.store).items() if end != "horizon" and n is not None}
        for name, run in runs.items()
    }
    figures = {
        "Episodes that ended early": plots.bars(early_ends, "Episodes"),
        "When they failed": plots.steps(
            {name: _failed_by(run) for name, run in runs.items()}, "Seconds since the start", "Failed so far, %"
        ),
        "Progress in each episode": plots.dots(progress_m, "The expert's, m", "The driver's, m", diagonal=True),
    }
    about = "Each plays at twice real time: the scene, beside what the planner's heads decode from its latent."
    return Page(
        "drive",
        f"{ours} in closed loop on {report['scenes']}",
        setup_of(report, report["scenes"], "driver", "against", "against_source"),
        caveat_of(engine),
        headlines,
        [Reel("The worst episodes", about, clips())],
        figures,
        report,
        NOTES,
    )


def _failed_by(run: Episodes) -> tuple[np.ndarray, np.ndarray]:
    steps = np.array([len(plans) for plans in run.plans])
    return FRAME_S * np.arange(steps.max() + 1), 100 * np.bincount(steps, run.failed).cumsum() / len(steps)
