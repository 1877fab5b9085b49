"""The HTML report of `flowsim attack`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flowsim_gym.adversary.cases import Case
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.film import episode_views, in_turns
from flowsim_gym.evaluation.pages import LISTED, both_tracks, scene_track, setup_of
from flowsim_gym.progress import progress
from flowsim_gym.viz import plots
from flowsim_gym.viz.page import Clip, Page, Reel
from flowsim_gym.viz.tables import cell

FACTS = ("frame", "failure_s", "impact_mps", "ego_speed_mps", "failure_rate", "detected")
NOTES = {
    "kinds": "By what the adversary was doing at the start. The failure rate is over eight other seeds of noise. "
    "The adversary counts as detected if the heads had a box within 2 m of it, 0.5 to 1 s before the failure.",
    "crashes": f"The hardest first, and at most {LISTED:,}. The store's attack.json has them all, with their scripts.",
}


def varied(cases: list[Case]) -> list[int]:
    """Order the cases' numbers: the hardest crash of each kind, then the second hardest of each, and so on."""
    return in_turns(_hardest_first(cases), [case["kind"] for case in cases])


def attack_page(
    report: dict[str, Any], cases: list[Case], caveat: str, kept: Settings | None, shown: list[int]
) -> Page:
    """Lay out the report. The settings `kept` play the cases again, if there are any."""

    def clips() -> Iterator[Clip]:
        if not kept:
            return
        engine = build_engine(kept, 1)
        for number in progress("Filming", "episode", shown):
            case, tracks = cases[number], both_tracks("The planner", episode_views(engine, number, report["seed"]))
            tracks["The expert"] = scene_track(episode_views(engine, number, report["seed"], "expert"))
            title = f"{case['kind'].replace('_', ' ').capitalize()} · {case['scene']}"
            yield Clip(title, {key: dict(case)[key] for key in FACTS}, tracks, len(tracks["The planner"]) - 1)

    headlines = {
        "Scenes with an avoidable crash": f"{report['kept']} of {report['attacked']} attacked",
        "Failed with no attack": f"{report['failures_without_attack']} of {report['scenes']} scenes",
    }
    if cases:
        headlines["The commonest kind"] = f"{cell(report['kinds'][0], 'kept_share')} {report['kinds'][0]['kind']}"
        headlines["Median speed of impact"] = f"{np.median([case['impact_mps'] for case in cases]):.1f}\xa0m/s"
    about = (
        "The hardest crash of each kind comes first. Each plays at twice real time: the planner, what its heads decode "
        "from its latent, and the expert in the same episode."
    )
    rows = [{key: dict(cases[n])[key] for key in ("scene", "kind", *FACTS, "rollouts")} for n in _hardest_first(cases)]
    return Page(
        "attack",
        f"Attack on {report['planner']} in {report['store']}",
        setup_of(report, report["store"], "search", "rollouts"),
        caveat,
        headlines,
        [Reel("Crashes and escapes", about, clips())],
        _plots(report, cases) if cases else {},
        report | {"crashes": rows[:LISTED]},
        NOTES,
    )


def _hardest_first(cases: list[Case]) -> list[int]:
    return sorted(range(len(cases)), key=lambda number: -cases[number]["impact_mps"])


def _plots(report: dict[str, Any], cases: list[Case]) -> dict[str, plots.Plot]:
    kinds = {row["kind"]: row["kept"] for row in report["kinds"]}
    found = np.bincount([case["rollouts"] for case in cases], minlength=report["rollouts"] + 1).cumsum()
    names = {True: "detected", False: "not detected", None: "no boxes"}
    groups = {name: [case for case in cases if case["detected"] is seen] for seen, name in names.items()}
    impacts = {
        name: ([case["ego_speed_mps"] for case in own], [case["impact_mps"] for case in own])
        for name, own in groups.items()
        if own
    }
    return {
        "Kinds of crash": plots.bars({"kept": kinds}, "Scenes"),
        "What the search costs": plots.steps(
            {"kept": (np.arange(len(found)), 100 * found / report["attacked"])},
            "Rollouts for a scene",
            "Attacked scenes with a crash, %",
        ),
        "Speeds at contact": plots.dots(impacts, "The ego's, m/s", "Relative, m/s"),
    }
