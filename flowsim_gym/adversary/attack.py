"""`flowsim attack`: searches a store a group of scenes at a time, and writes what it keeps as a store."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from torch import nn

from flowsim_gym.adversary.cases import Case, confirmed, store_of
from flowsim_gym.adversary.escape import AFTERMATH
from flowsim_gym.adversary.page import attack_page, varied
from flowsim_gym.adversary.search import FEWEST, Budget, GroupSearch
from flowsim_gym.adversary.trials import Trials
from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.recorded_models import record_model
from flowsim_gym.env.settings import NAMES, Settings, horizon_steps
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.episodes import envs_that_fit
from flowsim_gym.evaluation.film import film
from flowsim_gym.evaluation.models import describe_models, models_of
from flowsim_gym.evaluation.pages import caveat_of
from flowsim_gym.files import check_free, dump_header, write_atomically
from flowsim_gym.planners.base import fingerprint_of
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.progress import progress
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.storage.attack_record import RECORD_KEY
from flowsim_gym.storage.edited import save_view
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.mixed import refuse_mixture
from flowsim_gym.storage.store import Store, is_store, read_header
from flowsim_gym.training.checkpoint import Checkpoint, checkpoint_path, sole_run
from flowsim_gym.viz.page import check_page, write_page
from flowsim_gym.viz.video import check_video
from flowsim_gym.world.opening import open_scenes

VERSION, CASES = 1, "attack.json"
ENVS = {"cpu": 256, "cuda": 4096}
LEAST_STEPS = AFTERMATH + 4
LEAST_DRIVEN_M = 8.0  # an ego that stands cannot be at fault
FIRST_WAVE = 8  # groups of scenes, and a power of two; see `_wave`


class SceneResult(TypedDict):
    failed_before: bool  # the planner fails there unattacked, so it is not searched
    keepable_before: bool  # and that failure is one that the expert avoids
    rollouts: int
    seconds: float
    case: Case | None


def attack(
    settings: Settings,
    out: Path,
    budget: Budget,
    video: Path | None = None,
    filmed: int = 6,
    dist: DistributedContext = SINGLE_PROCESS,
    html: Path | None = None,
) -> dict[str, Any]:
    """Write the kept scenes to the store `out`, and return the report. `out.resume` holds what is found till then.

    Several processes search a group of scenes each. Only the main one writes, and its report names what it wrote.
    """
    fewest, most = horizon_steps(settings.horizon_s)
    if settings.source in ("sensor", "copy", "warp"):
        raise InputError(
            "An attack works on predicted latents: real data has no true ones off the log, and copied or warped ones "
            "would hide the adversary from the planner. Give a predictor as the source."
        )
    if settings.traffic not in ("reactive", "log"):
        raise InputError("A store of crashes cannot record a traffic model. Give the traffic 'reactive' or 'log'.")
    if not LEAST_STEPS <= fewest == most:
        raise InputError(f"An attack needs one horizon of {LEAST_STEPS * c.FRAME_S} s or more. Give a longer one.")
    with ExitStack() as held:
        if dist.is_main:
            held.enter_context(sole_run(out.parent / f".{out.name}.lock", f"Another attack is writing {out} now."))
            if not _is_own_unfinished(out):
                check_free(out)
        if video and dist.is_main:
            check_video(video)
        if html and dist.is_main:
            check_page(html)
        return _search_and_write(settings, out, budget, video, filmed, dist, html)


def _is_own_unfinished(out: Path) -> bool:
    """Return whether whatever is at `out` can be the beginning of the store of an attack that was killed."""
    if not checkpoint_path(out).exists() or not out.is_dir():
        return False
    return RECORD_KEY in read_header(out)["recipe"] if is_store(out) else not any(out.glob("[!.]*"))


def _search_and_write(
    settings: Settings,
    out: Path,
    budget: Budget,
    video: Path | None,
    filmed: int,
    dist: DistributedContext,
    html: Path | None,
) -> dict[str, Any]:
    """Do the work of `attack`, once its arguments are checked and `out` is its own."""
    models = {key: record_model(getattr(settings, key), NAMES[key]) for key in ("planner", "source")}
    engine, settings = _open_engine(settings, budget)
    trials, store = Trials(engine, budget.seed), engine.store
    setup = {"store" if key == "scenes" else key: value for key, value in engine.describe().items()}
    setup |= {"horizon_s": settings.horizon_s} | asdict(budget) | ({"search": "none"} if settings.adversary else {})
    networks = (engine.planner, getattr(engine.source, "predictor", None), trials.adversaries.policy)
    weights = [fingerprint_of(network) for network in networks if isinstance(network, nn.Module)]
    job = setup | {"store": store.identity, "weights": weights, "device": None}
    dist.agree(engine.network_device, job)
    scenes = _search(trials, settings, budget, Checkpoint(out, job, dist), dist)

    cases = [scene["case"] for scene in scenes if scene["case"]]
    report = _report(setup, scenes, cases) | describe_models(models_of(engine), store, _searched(trials, budget))
    if not dist.is_main:
        return report
    of_crashes, shown = None, varied(cases)[:filmed]
    written: dict[str, Any] = {"out": str(out) if cases else None}
    if cases:
        view = store_of(store, cases, settings, budget.seed)
        view.recipe[RECORD_KEY]["models"] = models
        kept = save_view(out, view)
        write_atomically(out / CASES, dump_header("attack", VERSION, report=report, cases=cases).encode())
        of_crashes = replace(settings, scenes=kept, adversary=None, adversaries=None)
    if video and of_crashes:
        film(of_crashes, video, shown, budget.seed, drivers=("planner", "expert"))
        written["video"] = str(video)
    if html:
        write_page(html, attack_page(report | written, cases, caveat_of(engine), of_crashes, shown))
        written["report"] = str(html)
    checkpoint_path(out).unlink(missing_ok=True)
    return report | written


def _open_engine(settings: Settings, budget: Budget) -> tuple[Engine, Settings]:
    """Return an engine with one adversary slot, which the search fills, and its settings with their parts opened."""
    store, planner = open_scenes(settings.scenes), load_planner(settings.planner)
    refuse_mixture(store, "An attack saves its crashes as edits of one store.")
    wanted = min(ENVS[choose_device(settings.device).type], 4 * FEWEST * min(budget.scenes or len(store), len(store)))
    settings = replace(settings, scenes=store, planner=planner, adversaries=1, attacked_share=0)
    engine = build_engine(settings, max(envs_that_fit(planner, settings.device, wanted), budget.starts, FEWEST))
    return engine, replace(settings, planner=engine.planner)


def _search(
    trials: Trials, settings: Settings, budget: Budget, checkpoint: Checkpoint, dist: DistributedContext
) -> list[SceneResult]:
    """Search the scenes a group at a time, and save the results after each."""
    engine, anchors = trials.engine, trials.engine.anchors.select(trials.steps)
    found: list[SceneResult] = checkpoint.load() or []
    scenes = _searched(trials, budget)
    size = max(min(engine.num_envs // max(budget.starts, FEWEST), engine.pool_windows // budget.starts), 1)
    with progress("Attacking", "scene", initial=len(found), total=len(scenes)) as bar:
        while len(found) < len(scenes):
            first, end = (size * groups for groups in _wave(len(found) // size))
            counts = Counter(row["case"]["kind"] for row in found[:first] if row["case"])
            group = [anchors[anchors["scene"] == scene] for scene in scenes[len(found) + dist.rank * size : end][:size]]
            found += (
                done := list(
                    chain(*dist.gather(_search_group(trials, settings, budget, group, counts) if group else []))
                )
            )
            checkpoint.save(found)
            bar.update(len(done))
            bar.set_postfix(kept=sum(bool(row["case"]) for row in found))
    return found


def _searched(trials: Trials, budget: Budget) -> np.ndarray:
    """Return the numbers of the scenes to search."""
    engine = trials.engine
    return _spread(np.unique(engine.anchors.select(trials.steps)["scene"]), budget.scenes or len(engine.store))


def _wave(group: int) -> tuple[int, int]:
    """Return the first group of this group's wave, and of the next. Each wave is as long as all before it.

    A search prefers the kinds of crash that earlier waves have few of. It knows nothing of its own wave's other groups,
    so any number of processes can share a wave and find the same.
    """
    return (0, FIRST_WAVE) if group < FIRST_WAVE else (2 ** (group.bit_length() - 1), 2 ** group.bit_length())


def _search_group(
    trials: Trials, settings: Settings, budget: Budget, group: list[np.ndarray], counts: Counter[str]
) -> list[SceneResult]:
    """Search some scenes together, given each one's anchors, and confirm the crashes as stored scenes."""
    began, engine, store = time.perf_counter(), trials.engine, trials.engine.store
    starts = engine.hold(np.concatenate([_starts(store, anchors, trials.steps, budget.starts) for anchors in group]))
    (together := GroupSearch(trials, budget, starts, counts)).run()
    cases = [_in_scene(store, each.case, engine.dataset.spans[each.window]) for each in together.searches if each.case]
    kept = {case["scene"]: case for case in cases and confirmed(store, cases, settings, budget.seed)}
    seconds = (time.perf_counter() - began) / len(group)
    return [
        SceneResult(
            failed_before=each.failed_before,
            keepable_before=each.keepable_before,
            rollouts=each.rollouts,
            seconds=seconds,
            case=kept.get(store.names[each.scene]),
        )
        for each in together.searches
    ]


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` of the values, evenly spread."""
    count = min(count, len(values))
    return values[((np.arange(count) + 0.5) * len(values) / count).astype(int)]


def _starts(store: Store, anchors: np.ndarray, steps: int, count: int) -> np.ndarray:
    """Return some of one scene's anchors, from among those after which the logged ego moves if there are any."""
    along_m, anchors = store[anchors["scene"][0]].ego[:, c.ROUTE_M], np.sort(anchors, order="log_frame")
    moves = along_m[anchors["log_frame"] + steps - AFTERMATH] - along_m[anchors["log_frame"]] > LEAST_DRIVEN_M
    return _spread(anchors[moves] if moves.any() else anchors, count)


def _in_scene(store: Store, case: Case, span: np.ndarray) -> Case:
    """Return the case with its agent's number in the scene, in place of its row in the window of this span."""
    scene, start, stop = span.tolist()
    return case | {"agent": int(SceneEdit(store, scene).agents_of_window(start, stop)[case["agent"]])}


def _report(setup: dict[str, Any], scenes: list[SceneResult], cases: list[Case]) -> dict[str, Any]:
    attacked = [scene for scene in scenes if not scene["failed_before"]]
    by_kind = {
        kind: [case for case in cases if case["kind"] == kind]
        for kind, _ in Counter(case["kind"] for case in cases).most_common()
    }
    limits = sorted({*(2**power for power in range(4, setup["rollouts"].bit_length())), setup["rollouts"]})
    return setup | {
        "scenes": len(scenes),
        "failures_without_attack": len(scenes) - len(attacked),
        "keepable_without_attack": sum(scene["keepable_before"] for scene in scenes),
        "attacked": len(attacked),
        "kept": len(cases),
        "kept_share": len(cases) / len(attacked) if attacked else None,
        "kept_within_rollouts": {str(limit): sum(case["rollouts"] <= limit for case in cases) for limit in limits},
        "rollouts_per_scene": float(np.mean([scene["rollouts"] for scene in scenes])),
        "seconds_per_scene": float(np.mean([scene["seconds"] for scene in scenes])),
        "kinds": [_kind_row(kind, own, len(cases)) for kind, own in by_kind.items()],
    }


def _kind_row(kind: str, cases: list[Any], total: int) -> dict[str, Any]:
    def mean(key: str) -> float | None:
        return None if cases[0][key] is None else float(np.mean([case[key] for case in cases]))

    row = {"kind": kind, "kept": len(cases), "kept_share": len(cases) / total, "impact_mps": mean("impact_mps")}
    return row | {"failure_rate": mean("failure_rate"), "detected_share": mean("detected")}
