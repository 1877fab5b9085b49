"""Everything that `flowsim agreement` measures, as one report."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.settings import Settings, horizon_steps
from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.evaluation.agreement.batch import EvalSet
from flowsim_gym.evaluation.agreement.closed_loop import closed_loop
from flowsim_gym.evaluation.agreement.foreign import ForeignLatents
from flowsim_gym.evaluation.agreement.off_log import SHIFT_STEPS, off_log
from flowsim_gym.evaluation.agreement.on_log import BASELINES, on_log, revisit
from flowsim_gym.evaluation.agreement.page import agreement_page
from flowsim_gym.evaluation.episodes import envs_that_fit
from flowsim_gym.evaluation.models import describe_models, models_of, predictors_of
from flowsim_gym.latent.predictor import Predictor
from flowsim_gym.latent.sources import SOURCES, check_same_latents, open_source
from flowsim_gym.planners.base import Planner
from flowsim_gym.planners.loading import DEFAULT_PLANNER, load_planner
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.viz.page import check_page, write_page
from flowsim_gym.world.opening import Scenes

HORIZONS_S = (0.5, 1.0, 1.5, 2.0, 2.5, 4.0)  # those of the paper's tables
LARGEST_BATCH = 125

type SourceName = str | os.PathLike[str] | Predictor


@torch.no_grad()
def agreement(
    scenes: Scenes,
    planner: str | os.PathLike[str] | Planner = DEFAULT_PLANNER,
    sources: SourceName | Sequence[SourceName] = "flowsim",
    *,
    horizons_s: Sequence[float] = HORIZONS_S,
    anchors: int = 1000,
    episodes: int = 1000,
    episode_s: float | None = None,
    only_on_log: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    html: str | os.PathLike[str] | None = None,
    filmed: int = 6,
) -> dict[str, Any]:
    """Measure how well the frozen heads agree on each source's latents and on the real ones.

    A source is any of the env's, or a folder of latents. Where the built-in sensor serves the planner, the first
    that is not a folder is also measured off the log, and in `episodes` closed-loop episodes. `html` names a page
    to write, which also plays the `filmed` worst cases.
    """
    if html:
        check_page(html := Path(html).expanduser())
    names = [sources] if isinstance(sources, str | os.PathLike | Predictor) else list(dict.fromkeys(sources))
    if anchors < 2 or episodes < 0 or seed < 0 or not names or not horizons_s:
        raise InputError("Give a source, a horizon, 2 or more anchors, 0 or more episodes and a seed of 0 or more.")
    horizons, planner = sorted({horizon_steps(horizon)[0] for horizon in horizons_s}), load_planner(planner)
    folders: list[Any] = [name for name in names if _is_folder(name)]
    live = [name for name in names if name not in folders]
    settings = Settings(scenes, planner, live[0] if live else "copy", device=device, precision=precision)
    settings = settings if episode_s is None else replace(settings, horizon_s=episode_s)
    engine = build_engine(settings, max(envs_that_fit(planner, device, LARGEST_BATCH), 4))
    settings, within = replace(settings, scenes=engine.store, planner=engine.planner), EvalSet(engine, seed)
    if engine.store.edited:
        raise InputError(
            f"{engine.store.label} has edited scenes, of which no real latents exist. Give the store of their logs."
        )
    predictors = [name for name in live if name not in (*BASELINES, "sensor")]
    opened = [open_source(name, planner, engine.network_device, engine.heads.precision) for name in predictors]
    if len({source.name for source in opened}) < len(opened):
        raise InputError("Two predictors have the same name. Give each its own `name`.")
    for source in opened:
        check_same_latents(source, engine.dataset.latents, planner)
    foreign = [ForeignLatents(folder, engine.store, engine.space) for folder in folders]
    sensed = bool(live) and planner.reads_builtin_sensor and not only_on_log
    if sensed and (room := engine.anchors.all["room"].max(initial=0)) < 2 * SHIFT_STEPS:
        raise InputError(
            f"Leaving the log needs {2 * SHIFT_STEPS * FRAME_S:g} s of it, but {engine.store.label} has at most "
            f"{room * FRAME_S:g} s. Add --only-on-log."
        )
    if sensed and episodes:
        engine.anchors.select(horizon_steps(settings.horizon_s)[0])  # refuse now, and not after the rest

    report: dict[str, Any] = engine.describe() | {"source": (engine.source if live else foreign[0]).name, "seed": seed}
    report |= describe_models(models_of(engine) + predictors_of(opened), engine.store)
    report["trained_for"] = [
        {"source": source.name, "gaps_s": source.gaps_s, "max_distance_m": source.max_distance_m}
        for source in opened
        if math.isfinite(sum(source.gaps_s) + source.max_distance_m)
    ] or None
    if on_gpu := engine.network_device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(engine.network_device)
    report |= {"batch": engine.num_envs} | on_log(within, report["source"], opened, foreign, horizons, anchors)
    report["gpu_memory_gb"] = torch.cuda.max_memory_allocated(engine.network_device) / 1e9 if on_gpu else None
    pair = None
    if sensed:
        report |= _beside_the_log(off_log(within, anchors), report)
    else:
        report |= {"protocol": "by row", "traffic": "log"}
    if sensed and episodes:
        figures, pair = closed_loop(settings, planner, episodes, seed)
        report |= figures
    if html:
        follow = partial(revisit, within, report["source"], opened, foreign, horizons)
        write_page(Path(html), agreement_page(report, engine, settings, follow, pair, filmed))
        report["report"] = str(html)
    return report


def _beside_the_log(off: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    wanted = (report["source"], "anchored", SHIFT_STEPS * FRAME_S)
    on_log_m = {(row["source"], row["protocol"], row["horizon_s"]): row["plan_ade_m"] for row in report["on_log"]}
    for row in off["off_log"]:
        row["times_on_log"] = row["plan_ade_m"] and on_log_m.get(wanted) and row["plan_ade_m"] / on_log_m[wanted]
    return off


def _is_folder(name: SourceName) -> bool:
    if isinstance(name, Predictor) or name in SOURCES:
        return False
    if not Path(name).expanduser().exists():
        raise MissingError(
            f"{unknown('source', str(name), SOURCES)} Or give a predictor's path, or a folder of latents."
        )
    return Path(name).expanduser().is_dir()
