"""The HTML report of `flowsim agreement`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.picture import decoded_panel, scene_panel
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.agreement.on_log import Moment
from flowsim_gym.evaluation.episodes import Episodes
from flowsim_gym.evaluation.film import episode_views
from flowsim_gym.evaluation.pages import both_tracks, caveat_of, setup_of
from flowsim_gym.progress import progress
from flowsim_gym.scenes import columns as c
from flowsim_gym.viz.agreement import agreement_plots
from flowsim_gym.viz.page import Clip, Page, Reel, Still
from flowsim_gym.viz.tables import cell

NOTES = {
    "trained_for": "The gaps between frames, and the greatest distance, that each predictor met in training.",
    "on_log": "What the heads decode from each source's latent, against what they decode from the real one, by the "
    "time since the anchor. Warp and copy are baselines that predict nothing.",
    "change_when_shuffled": "How each metric changes when the predictor gets another sample's anchor or conditions.",
    "worst_on_log": "The frames at which the first source's plan is farthest from the real latent's.",
    "off_log": "Plan error after the ego or the agents are moved, beside that of a copied latent and of sensor noise.",
    "follows": "Where a change moves the true latent's plan by over 1 m, how often the predicted plan is nearer to "
    "that plan than to the anchor's.",
    "changed_future": "How far the plan moves when only the log's future changes. Above 0, the future leaks.",
    "detected": "How often the heads report a vehicle that was removed, or one that was inserted.",
    "closed_loop": "The planner's failures on each kind of latent, and how many it also has on true ones.",
    "policies": "The planner and nine spoilt versions of it, which should rank alike on both kinds of latent.",
}


def agreement_page(
    report: dict[str, Any],
    engine: Engine,
    settings: Settings,
    revisit: Callable[[str, int], Iterator[Moment]],
    pair: tuple[Episodes, Episodes] | None,
    filmed: int,
) -> Page:
    """Lay out the report. `revisit` follows a log from a frame; `pair` has episodes on predicted and true latents."""
    reels = [
        Reel(
            "The largest errors on the log",
            "The logged scene at each horizon, and what the heads decode from the real latent and from the source's.",
            (_on_log(engine, row, revisit, report["source"]) for row in report["worst_on_log"][:filmed]),
        )
    ]
    if pair:
        about = "The planner fails on only one of predicted and true latents. Each plays at twice real time."
        reels.insert(
            0, Reel("Episodes that end differently", about, _differing(settings, *pair, report["seed"], filmed))
        )
    return Page(
        "agreement",
        f"Agreement of {report['source']} for {report['planner']} on {report['scenes']}",
        setup_of(report, report["scenes"]),
        caveat_of(engine),
        _headlines(report),
        reels,
        agreement_plots(report),
        report,
        NOTES,
    )


def _headlines(report: dict[str, Any]) -> dict[str, str]:
    headlines, longest_s = {}, max(row["horizon_s"] for row in report["on_log"])
    for source in (report["source"], "warp", "copy"):
        for row in [row for row in report["on_log"] if (row["source"], row["horizon_s"]) == (source, longest_s)][:1]:
            headlines[f"Plan ADE after {longest_s:g} s: {source}"] = f"{cell(row, 'plan_ade_m')} m"
    for row in report.get("policies", [])[:1]:
        headlines |= {
            f"Failures on {name} latents": cell(row, f"{name}_failure_rate") for name in ("predicted", "true")
        }
    return headlines


def _on_log(engine: Engine, row: dict[str, Any], revisit: Callable[[str, int], Iterator[Moment]], name: str) -> Clip:
    tracks: list[list[Still]] = [[], [], []]
    opening, mapped = 0, bool(engine.store.mapped[engine.store.find(row["scene"])])
    for steps, simulator, real, other in revisit(row["scene"], row["frame"]):
        opening += steps * c.FRAME_S < row["after_s"]
        error_m = float((real["plan"] - other["plan"])[0, :, :2].norm(dim=1).mean())
        tracks[0].append(Still(scene_panel(simulator, 0, None, mapped), f"{steps * c.FRAME_S:.1f} s after the anchor"))
        tracks[1].append(Still(decoded_panel(engine, real, simulator, 0)))
        tracks[2].append(Still(decoded_panel(engine, other, simulator, 0), f"plan error {error_m:.2f} m"))
    titles = ("The log", "Decoded from the real latent", f"Decoded from {name}")
    facts = {key: value for key, value in row.items() if key != "scene"}
    return Clip(row["scene"], facts, dict(zip(titles, tracks, strict=True)), opening)


def _differing(settings: Settings, predicted: Episodes, true: Episodes, seed: int, most: int) -> Iterator[Clip]:
    if not len(numbers := (predicted.failed != true.failed).nonzero()[0][:most]):
        return
    runs = {
        "On predicted latents": (engine := build_engine(settings, 1), predicted),
        "On true latents": (build_engine(replace(settings, source="sensor"), 1), true),
    }
    for number in progress("Filming", "episode", numbers.tolist()):
        tracks: dict[str, list[Still]] = {}
        for title, (own, run) in runs.items():
            tracks |= both_tracks(title, episode_views(own, number, seed, plans=run.plans[number]))
        facts = {"seed": seed + number, "frame": int(true.first_frame[number])}
        yield Clip(engine.store.names[true.scene[number]], facts, tracks, min(map(len, tracks.values())) - 1)
