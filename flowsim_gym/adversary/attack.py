"""`flowsim attack`: searches a store a group of scenes at a time, and writes what it keeps as a store."""

import time
from collections import Counter
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from flowsim_gym.adversary.cases import Case, confirmed, store_of
from flowsim_gym.adversary.escape import AFTERMATH
from flowsim_gym.adversary.page import attack_page, varied
from flowsim_gym.adversary.search import FEWEST, Budget, Search
from flowsim_gym.adversary.trials import Trials
from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env import anchors as a
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.replay import note_of
from flowsim_gym.env.settings import NAMES, Settings, horizon_steps
from flowsim_gym.env.unmapped import describe_unmapped
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.episodes import most_envs
from flowsim_gym.evaluation.film import film
from flowsim_gym.evaluation.pages import caveat_of
from flowsim_gym.files import check_free, dump_header, parse_header, write_atomically
from flowsim_gym.planners.base import fingerprint_of
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.progress import progress
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.storage.edited import save_view
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.store import Store
from flowsim_gym.training.run import check_recipe, checkpoint_path
from flowsim_gym.viz.page import check_page, write_page
from flowsim_gym.viz.video import check_video
from flowsim_gym.world.generator import open_scenes

VERSION, CASES = 1, "attack.json"
ENVS = {"cpu": 256, "cuda": 4096}
LEAST_STEPS = AFTERMATH + 4
LEAST_DRIVEN_M = 8.0  # an ego that stands cannot be at fault
FIRST_WAVE = 8  # groups of scenes; a power of two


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

    A team's processes search a group of scenes each. The leader alone writes, and only its report names what it wrote.
    """
    fewest, most = horizon_steps(settings.horizon_s)
    if settings.source in ("sensor", "copy", "warp"):
        raise InputError(
            "An attack works on predicted latents: real data has no true ones off the log, and copied or warped ones "
            "would hide the adversary from the planner. Give a predictor as the source."
        )
    if not LEAST_STEPS <= fewest == most:
        raise InputError(f"An attack needs one horizon of {LEAST_STEPS * c.FRAME_S} s or more. Give a longer one.")
    if not (journal := checkpoint_path(out)).exists() and dist.is_main:
        check_free(out)
    if video and dist.is_main:
        check_video(video)
    if html and dist.is_main:
        check_page(html)
    engine = _open_engine(settings, budget)
    models = {key: note_of(getattr(settings, key), NAMES[key]) for key in ("planner", "source")}
    settings, store = replace(engine.settings, planner=engine.planner), engine.store
    recipe = {"store" if key == "scenes" else key: value for key, value in engine.describe().items()}
    recipe |= describe_unmapped(store) | {"horizon_s": settings.horizon_s} | asdict(budget)
    recipe |= {"search": "none"} if engine.adversary is not None else {}
    networks = (engine.planner, getattr(engine.source, "predictor", None), engine.adversary)
    weights = [fingerprint_of(network) for network in networks if isinstance(network, nn.Module)]
    identities = {"store": store.identity, "weights": weights, "device": None}
    dist.agree(engine.network_device, recipe | identities)
    scenes = _search(engine, budget, journal, recipe | identities, dist)

    cases = [scene["case"] for scene in scenes if scene["case"]]
    report = _report(recipe, scenes, cases)
    if not dist.is_main:
        return report
    replay, shown = None, varied(cases)[:filmed]
    written: dict[str, Any] = {"out": str(out) if cases else None}
    if cases:
        view = store_of(store, cases, settings, budget.seed)
        view.recipe["replay"]["models"] = models
        kept = save_view(out, view)
        write_atomically(out / CASES, dump_header("attack", VERSION, report=report, cases=cases).encode())
        replay = replace(settings, scenes=kept, adversary=None, adversaries=None)
    if video and replay:
        film(replay, video, shown, budget.seed, drivers=("planner", "expert"))
        written["video"] = str(video)
    if html:
        write_page(html, attack_page(report | written, cases, caveat_of(engine), replay, shown))
        written["report"] = str(html)
    journal.unlink(missing_ok=True)
    return report | written


def _open_engine(settings: Settings, budget: Budget) -> Engine:
    """With one seat, which the search fills itself."""
    store, planner = open_scenes(settings.scenes), load_planner(settings.planner)
    most = min(ENVS[choose_device(settings.device).type], most_envs(planner))
    envs = max(min(most, 4 * FEWEST * min(budget.scenes or len(store), len(store))), budget.starts, FEWEST)
    return Engine(replace(settings, scenes=store, planner=planner, adversaries=1, attacked_share=0), envs)


def _search(
    engine: Engine, budget: Budget, journal: Path, recipe: dict[str, Any], dist: DistributedContext
) -> list[dict[str, Any]]:
    """A row for each scene: whether it `failed_before`, its `rollouts` and `seconds`, and its `case` if it has one."""
    trials, found = Trials(engine, budget.seed), dist.on_main(lambda: _read_journal(journal, recipe))
    rows = engine.anchors.select(trials.steps)
    owners = engine.anchors.locate(rows)[0]
    scenes = _spread(np.unique(owners), budget.scenes or len(engine.store))
    size = max(min(engine.envs // max(budget.starts, FEWEST), engine.pool.capacity // budget.starts), 1)
    with progress("Attacking", "scene", initial=len(found), total=len(scenes)) as bar:
        while len(found) < len(scenes):
            first, end = (size * groups for groups in _wave(len(found) // size))
            counts = Counter(row["case"]["kind"] for row in found[:first] if row["case"])
            anchors = [rows[owners == scene] for scene in scenes[len(found) + dist.rank * size : end][:size]]
            own = _search_group(trials, budget, anchors, counts) if anchors else []
            found += (done := list(chain(*dist.gather(own))))
            if dist.is_main:
                write_atomically(journal, dump_header("search", VERSION, recipe=recipe, scenes=found).encode())
            bar.update(len(done))
            bar.set_postfix(kept=sum(bool(row["case"]) for row in found))
    return found


def _wave(group: int) -> tuple[int, int]:
    """The first group of this one's wave, and of the next. Each wave is as long as all before it.

    A search prefers the kinds of crash that earlier waves have few of. It knows nothing of its own wave's other groups,
    so any number of processes can share a wave and find the same.
    """
    return (0, FIRST_WAVE) if group < FIRST_WAVE else (2 ** (group.bit_length() - 1), 2 ** group.bit_length())


def _search_group(
    trials: Trials, budget: Budget, anchors: list[np.ndarray], counts: Counter[str]
) -> list[dict[str, Any]]:
    """Given each scene's anchors."""
    began, engine, store = time.perf_counter(), trials.engine, trials.engine.store
    starts = np.concatenate([_starts(engine, rows, trials.steps, budget.starts) for rows in anchors])
    engine.pool.hold(np.unique(starts[:, a.WINDOW]))
    (search := Search(trials, budget, engine.anchors.drawable(starts), counts)).run()
    cases = [_in_scene(store, hunt.scene, hunt.case) for hunt in search.searches if hunt.case]
    settings = replace(engine.settings, planner=engine.planner)
    kept = {case["scene"]: case for case in cases and confirmed(store, cases, settings, budget.seed)}
    seconds = (time.perf_counter() - began) / len(anchors)
    return [
        {key: getattr(hunt, key) for key in ("failed_before", "keepable_before", "rollouts")}
        | {"seconds": seconds, "case": kept.get(store.names[hunt.scene])}
        for hunt in search.searches
    ]


def _read_journal(path: Path, recipe: dict[str, Any]) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    saved = parse_header(path.read_bytes(), "search", VERSION, path)
    check_recipe(path, saved["recipe"], recipe)
    return saved["scenes"]


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of them, evenly."""
    count = min(count, len(values))
    return values[((np.arange(count) + 0.5) * len(values) / count).astype(int)]


def _starts(engine: Engine, rows: np.ndarray, steps: int, count: int) -> np.ndarray:
    """Some of one scene's anchors, from among those after which the logged ego moves if there are any."""
    (scene, *_), frames = engine.anchors.locate(rows)
    along_m = engine.store[scene].ego[:, c.ROUTE_M]
    rows, frames = rows[frames.argsort()], np.sort(frames)
    moves = along_m[frames + steps - AFTERMATH] - along_m[frames] > LEAST_DRIVEN_M
    return _spread(rows[moves] if moves.any() else rows, count)


def _in_scene(store: Store, scene: int, case: Case) -> Case:
    """With the agent's number in the scene instead of its row in the window."""
    agent = SceneEdit(store, scene).agents_of_window(*case.pop("window"))[case["agent"]]
    return {"scene": store.names[scene]} | case | {"agent": int(agent)}


def _report(recipe: dict[str, Any], scenes: list[dict[str, Any]], cases: list[Case]) -> dict[str, Any]:
    attacked = [scene for scene in scenes if not scene["failed_before"]]
    by_kind = {
        kind: [case for case in cases if case["kind"] == kind]
        for kind, _ in Counter(case["kind"] for case in cases).most_common()
    }
    limits = sorted({*(2**power for power in range(4, recipe["rollouts"].bit_length())), recipe["rollouts"]})
    return recipe | {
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


def _kind_row(kind: str, cases: list[Case], total: int) -> dict[str, Any]:
    def mean(key: str) -> float | None:
        return None if cases[0][key] is None else float(np.mean([case[key] for case in cases]))

    row = {"kind": kind, "kept": len(cases), "kept_share": len(cases) / total, "impact_mps": mean("impact_mps")}
    return row | {"failure_rate": mean("failure_rate"), "detected_share": mean("detected")}
