"""Closed-loop evaluation of a planner, alone or paired with another on the same episodes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.ends import END_NAMES, ENDED_AT_HORIZON
from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.evaluation.drive_page import drive_page
from flowsim_gym.evaluation.episodes import DRIVERS, Episodes, batch_for, play, seeds_of
from flowsim_gym.evaluation.film import film, in_turns
from flowsim_gym.evaluation.models import describe_models, models_of
from flowsim_gym.evaluation.pages import LISTED, LISTED_WORST
from flowsim_gym.evaluation.tally import estimate, estimate_change
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.storage.attack_record import attack_record
from flowsim_gym.storage.store import Store
from flowsim_gym.viz.page import check_page, write_page
from flowsim_gym.viz.video import check_video
from flowsim_gym.world.opening import open_scenes

KEPT_PACE = 0.85  # of the expert's progress


def drive(
    settings: Settings,
    episodes: int | None = None,
    seed: int | None = None,
    driver: str = "planner",
    against: Settings | None = None,
    video: Path | None = None,
    filmed: int = 6,
    scored: bool = True,
    dist: DistributedContext = SINGLE_PROCESS,
    html: Path | None = None,
) -> dict[str, Any]:
    """Report how a driver fares, with the expert on the same episodes as the measure of progress.

    The planner of `against` plays them too. The video and the `html` report show the `filmed` worst.
    `scored` adds the plans' PDMS.
    By default it plays 1,000 episodes from seed 0, or each failure in a store from `attack` as it happened.
    """
    if driver not in DRIVERS:
        raise unknown("driver", driver, DRIVERS)
    store = open_scenes(settings.scenes)
    attack = attack_record(store)
    episodes = episodes if episodes is not None else len(store) if attack else 1000
    seed = seed if seed is not None else attack["seed"] if attack else 0
    if episodes < 1 or seed < 0:
        raise InputError(f"Give 1 or more episodes and a seed of 0 or more, not {episodes} and {seed}.")
    video, html = (video, html) if dist.is_main else (None, None)
    if html:
        check_page(html)
    if video:
        check_video(video)
    planner = load_planner(settings.planner)
    envs = batch_for(episodes, planner, settings.device)
    engine = build_engine(replace(settings, scenes=store, planner=planner), envs)
    opened = replace(settings, scenes=store, planner=engine.planner)
    rival = against and build_engine(against, envs)
    if rival and not np.array_equal(rival.anchors.all, engine.anchors.all):
        raise InputError(
            "The two planners have latents of different frames, so their episodes would differ. Encode both."
        )
    report = engine.describe()
    report |= {
        "driver": driver,
        "reward": settings.reward if isinstance(settings.reward, str) else "custom",
        "horizon_s": settings.horizon_s,
        "seed": seed,
        "episodes": episodes,
    }
    played = play(engine, DRIVERS[driver], episodes, seed, scored=scored, dist=dist)
    models = models_of(engine) + (models_of(rival) if rival else [])
    report |= describe_models(models, store, played.scene)
    del engine  # each holds a batch of windows
    expert = play(
        build_engine(replace(opened, source="copy"), envs), DRIVERS["expert"], episodes, seed, "Expert", dist=dist
    )

    report |= {"scenes_driven": len(np.unique(played.scene)), "ends": played.count_ends(store)}
    mapped = bool(store.mapped[played.scene].any())
    measures = _measures(played, expert, mapped)
    for name, values in measures.items():
        report[name], report[f"{name}_95"] = estimate(values, played.scene)
    report["expert_progress_m"] = float(expert.progress_m.mean())
    if rival:
        other = play(rival, DRIVERS["planner"], episodes, seed, "The other planner", scored=scored, dist=dist)
        report |= {"against": rival.planner.name, "against_source": rival.source.name}
        report["against_ends"] = other.count_ends(store)
        report |= _compare(measures, _measures(other, expert, mapped), played.scene)
    worst = _worst_first(played, other.failed if rival else played.failed)
    if video:
        film(opened, video, worst[:filmed], seed, [played.plans[n] for n in worst[:filmed]])
        report["video"] = str(video)
    listed = max(LISTED_WORST, filmed, min(played.failed.sum(), LISTED))
    rows = [_row(played, number, seed, store) for number in worst[:listed]]
    if html:
        rivalry = (replace(against, planner=rival.planner), other) if rival and against else None
        write_page(html, drive_page(report | {"worst": rows}, opened, played, expert, rivalry, worst[:filmed]))
        report["report"] = str(html)
    return report | {"worst": rows[:LISTED_WORST]}


def _worst_first(played: Episodes, other_failed: np.ndarray) -> list[int]:
    """Order by its own failures, shared ones, and the rest. Within each, scenes take turns, the lowest return first."""
    order, tiers = played.total_reward.argsort(kind="stable"), np.where(played.failed, other_failed, 2)
    return [number for tier in range(3) for number in in_turns(order[tiers[order] == tier].tolist(), played.scene)]


def _measures(played: Episodes, expert: Episodes, mapped: bool) -> dict[str, np.ndarray]:
    success = played.end == ENDED_AT_HORIZON
    return {
        "failure_rate": played.failed,
        "other_early_end_rate": ~played.failed & ~success,
        "success_rate": success,
        "success_at_pace_rate": success & (played.progress_m >= KEPT_PACE * expert.progress_m),
        "red_light_rate": played.ran_red if mapped else np.full(len(success), np.nan),  # lights are part of a map
        "progress_m": played.progress_m,
        "comfort": played.comfort,
        "pdms": played.pdms,
        "return": played.total_reward,
    }


def _compare(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], scenes: np.ndarray) -> dict[str, Any]:
    rows = []
    for name in ours:
        means = [estimate(each[name], scenes)[0] for each in (ours, theirs)]
        change, interval = estimate_change(ours[name], theirs[name], scenes)
        rows.append(
            {"measure": name, "planner": means[0], "against": means[1], "change": change, "change_95": interval}
        )
    failed, failed_before = ours["failure_rate"], theirs["failure_rate"]
    counts = {"failures_fixed": failed_before & ~failed, "failures_added": failed & ~failed_before}
    return {name: int(flags.sum()) for name, flags in counts.items()} | {"comparison": rows}


def _row(played: Episodes, episode: int, seed: int, store: Store) -> dict[str, Any]:
    return {
        "seed": seeds_of(store, [episode], seed)[0],
        "scene": store.names[played.scene[episode]],
        "frame": int(played.first_frame[episode]),
        "end": END_NAMES[played.end[episode]],
        "return": float(played.total_reward[episode]),
    }
