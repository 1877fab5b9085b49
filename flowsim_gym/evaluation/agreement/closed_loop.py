"""Whether episodes on predicted latents end as they do on true ones, and whether policies rank the same."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from torch import Tensor

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.ends import ENDED_OUT_OF_RANGE
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.episodes import DRIVERS, Driver, Episodes, batch_for, play
from flowsim_gym.evaluation.tally import estimate, estimate_change
from flowsim_gym.planners.base import Planner
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.baselines import constant_velocity_plans

_planner = DRIVERS["planner"]


def _short_sighted(engine: Engine) -> Tensor:
    """Blank the last three eighths of each part's rows or tokens, which in a grid are the farthest ahead."""
    latent = engine.latent.clone()
    for part in engine.space.split(latent).values():
        part[..., part.shape[-2] * 5 // 8 :, :] = 0
    return engine.plan(latent)


def _drowsy(share: float, engine: Engine) -> Tensor:
    return _planner(engine).lerp(constant_velocity_plans(engine.simulator), share)


def _stretched(factor: float, engine: Engine) -> Tensor:
    plans = _planner(engine)
    plans[..., c.X] *= factor
    return plans


def _pulling(angle_rad: float, engine: Engine) -> Tensor:
    plans = _planner(engine)
    plans[..., c.Y] += angle_rad * plans[..., c.X]
    plans[..., c.HEADING] += angle_rad
    return plans


POLICIES: dict[str, Driver] = {
    "planner": _planner,
    "timid": partial(_stretched, 0.9),
    "hasty": partial(_stretched, 1.1),
    "very hasty": partial(_stretched, 1.25),
    "pulls left": partial(_pulling, 0.03),
    "pulls right": partial(_pulling, -0.03),
    "pulls hard left": partial(_pulling, 0.06),
    "drowsy": partial(_drowsy, 0.25),
    "very drowsy": partial(_drowsy, 0.5),
    "short-sighted": _short_sighted,
}


def closed_loop(
    settings: Settings, planner: Planner, episodes: int, seed: int
) -> tuple[dict[str, Any], tuple[Episodes, Episodes]]:
    """Play the same episodes with each policy on both sources, and with the planner with other noise and on copies.

    A source that fails everywhere shares every failure too, so read `same_failures_ratio` beside `overlap_share`.
    With the figures come the planner's episodes on predicted latents and on true ones.
    """
    envs = batch_for(episodes, planner, settings.device)
    engines = {
        name: build_engine(replace(settings, source=source), envs)
        for name, source in {"predicted": settings.source, "true": "sensor"}.items()
    }
    played = {
        policy: {
            name: play(engine, driver, episodes, seed, f"Policy {number} of {len(POLICIES)}, {name} latents")
            for name, engine in engines.items()
        }
        for number, (policy, driver) in enumerate(POLICIES.items(), 1)
    }
    predicted, true = played["planner"].values()
    again = play(engines["true"], _planner, episodes, seed, "Other sensor noise", noise_seed=1)
    copied = play(build_engine(replace(settings, source="copy"), envs), _planner, episodes, seed, "Copy")

    def named(name: str, figures: tuple[Any, Any]) -> dict[str, Any]:
        return dict(zip((name, f"{name}_95"), figures, strict=True))

    def rate(name: str, flags: np.ndarray, among: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        return named(name, estimate(flags[among], true.scene[among]))

    runs = [
        {"latents": name, "failures": int(run.failed.sum()), "also_on_true": int((run.failed & true.failed).sum())}
        | rate("overlap_share", run.failed & true.failed, run.failed | true.failed)
        | named("extra_failure_rate", estimate_change(run.failed, true.failed, true.scene))
        | rate("out_of_range_rate", run.end == ENDED_OUT_OF_RANGE)
        for name, run in {"true": true, "true, other noise": again, "predicted": predicted, "copy": copied}.items()
    ]
    policies = [
        {"policy": policy}
        | rate("predicted_failure_rate", both["predicted"].failed)
        | rate("true_failure_rate", both["true"].failed)
        for policy, both in played.items()
    ]
    rates = np.array([[row[f"{name}_failure_rate"] for row in policies] for name in engines])
    shared, usual = (int((run.failed & true.failed).sum()) for run in (predicted, again))
    return {
        "episodes": episodes,
        "episode_s": settings.horizon_s,
        "same_failures_ratio": shared / usual if usual else None,
        "spearman": float(spearmanr(*rates).statistic) if np.ptp(rates, axis=1).all() else None,
        "closed_loop": runs,
        "policies": policies,
    }, (predicted, true)
