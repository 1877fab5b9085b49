"""Open-loop evaluation as NAVSIM does it: one plan at each anchor, from its real latent."""

import csv
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.evaluation.models import describe_models
from flowsim_gym.evaluation.score import score_plans
from flowsim_gym.files import check_free, write_new
from flowsim_gym.planners.base import Planner, placed_on, plan_afresh
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.loading import DEFAULT_PLANNER, load_planner
from flowsim_gym.progress import progress
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import SCORED_FRAMES, WINDOW_ANCHORS, cut_window
from flowsim_gym.sim.baselines import constant_velocity_plans, log_plans
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.scoring.scorer import SCORES
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.mixed import refuse_mixture
from flowsim_gym.storage.shard import token_names
from flowsim_gym.storage.store import Store
from flowsim_gym.viz.lettering import escaped
from flowsim_gym.world.opening import Scenes, open_scenes

BASELINES = {"log": log_plans, "constant-velocity": constant_velocity_plans}
PUBLISHED_HUMAN_PDMS = {"navtest": 0.948}
ADJACENT_S = 0.55  # NAVSIM takes an earlier anchor as the previous frame up to this far back
CALL_ANCHORS = 512


class Sheet(NamedTuple):
    """The CSV of one of NAVSIM's versions."""

    last_row: str
    columns: dict[str, str]  # its names for ours


SHEETS = {
    "pdms": Sheet(
        "average",
        {
            "v1_nc": "no_at_fault_collisions",
            "v1_dac": "drivable_area_compliance",
            "v1_ep": "ego_progress",
            "v1_ttc": "time_to_collision_within_bound",
            "v1_comfort": "comfort",
            "v1_ddc": "driving_direction_compliance",
            "pdms": "score",
        },
    ),
    "epdms": Sheet(
        "average_all_frames",
        {
            "v2_nc": "no_at_fault_collisions",
            "v2_dac": "drivable_area_compliance",
            "v2_ddc": "driving_direction_compliance",
            "v2_tlc": "traffic_light_compliance",
            "v2_ep": "ego_progress",
            "v2_ttc": "time_to_collision_within_bound",
            "v2_lk": "lane_keeping",
            "v2_hc": "history_comfort",
            "v2_ec": "two_frame_extended_comfort",
            "epdms": "score",
        },
    ),
}

Driver = Callable[[Simulator, int, np.ndarray], Tensor]  # also given the scene, and the frames that the egos are at


@torch.no_grad()
def score(
    scenes: Scenes,
    planner: str | os.PathLike[str] | Planner = DEFAULT_PLANNER,
    driver: str = "planner",
    csv_path: Path | None = None,
    metric: str = "pdms",
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Report the mean scores over a store's anchors, which for NAVSIM are its tokens. The CSV has `metric` for each."""
    for what, name, known in [("driver", driver, ["planner", *BASELINES]), ("metric", metric, list(SHEETS))]:
        if name not in known:
            raise unknown(what, name, known)
    store, where = open_scenes(scenes), choose_device(device)
    refuse_mixture(store, "A score counts each anchor once, so weights have no meaning for it.")
    if csv_path:
        check_free(csv_path)
    left = np.concatenate([np.arange(frames)[::-1] for frames in store.summary.frames])
    listed = store.summary.named if store.tokens else store.summary.anchors & (left >= SCORED_FRAMES)
    scored = listed & (left >= SCORED_FRAMES)
    report: dict[str, Any] = {"scenes": store.label, "origin": store.origin, "driver": driver}
    if driver == "planner":
        loaded = placed_on(load_planner(planner), where)
        drive, encoded = _planner_driver(store, loaded, where)
        scored, report = scored & encoded, report | {"planner": loaded.name, "source": "stored latents"}
        used = np.arange(len(store)).repeat(store.summary.frames)[scored]
        report |= describe_models([("planner", loaded)], store, used)
    else:
        drive = lambda simulator, *_: BASELINES[driver](simulator)  # noqa: E731
    if not scored.any():
        raise InputError(f"No anchor of {store.label} has a latent and 5 s of log after it, so none can be scored.")

    scores = _score_all(store, drive, scored, where)
    lost = [token for skip in store.skipped for token in skip.anchors]
    names = token_names(store.summary) + lost or _frame_names(store, listed)
    values = {key: np.full(len(names), np.nan) for key in SCORES}
    for key in SCORES:
        values[key][np.flatnonzero(scored[listed])] = scores[key]
    means = {key: float(np.nanmean(each)) if np.isfinite(each).any() else None for key, each in values.items()}
    expected = max(store.recipe.get("tokens") or 0, len(names))
    report |= {"traffic": "log", "scored": int(scored.sum()), "not_scored": expected - int(scored.sum())}
    report |= {name: means[name] for name in SHEETS}
    if driver == "log" and store.recipe.get("filter") in PUBLISHED_HUMAN_PDMS:
        report["published_pdms"] = PUBLISHED_HUMAN_PDMS[store.recipe["filter"]]
    if csv_path:
        text = _csv(SHEETS[metric], names, values, means, not report["not_scored"])
        write_new(csv_path, text.encode("ascii" if text.isascii() else "utf-8-sig"))  # Excel needs the mark for accents
        report["csv"] = str(csv_path)
    by_name = [{theirs: means[ours] for ours, theirs in sheet.columns.items()} for sheet in SHEETS.values()]
    parts = [name for name in by_name[1] | by_name[0] if name != "score"]
    return report | {"sub_scores": [{"name": n, "v1": by_name[0].get(n), "v2": by_name[1].get(n)} for n in parts]}


def _planner_driver(store: Store, planner: Planner, device: torch.device) -> tuple[Driver, np.ndarray]:
    """Return a driver that plans from stored latents, and which of the store's frames have one."""
    if store.edited:
        raise InputError(f"{store.label} has edits, which its real latents do not show. Use `flowsim drive`.")
    latents = open_latents(store, planner, device)

    def drive(simulator: Simulator, scene: int, frames: np.ndarray) -> Tensor:
        stored = latents.read(scene, frames[0], frames[-1] + 1)[frames - frames[0]]
        latent = torch.from_numpy(stored).to(simulator.device).float()
        plans = plan_afresh(planner, latent, simulator.state.status)
        if plans.shape[1:] != (planner.poses, 3) or not plans.isfinite().all():
            raise InputError(
                f"Planner {planner.name} must make finite plans of {planner.poses} poses, and made NaN, infinity or "
                f"the shape {tuple(plans.shape[1:])}. Check its weights and its `poses`."
            )
        return plans

    return drive, np.concatenate(latents.encoded)


def _score_all(store: Store, drive: Driver, scored: np.ndarray, device: torch.device) -> dict[str, np.ndarray]:
    places, batches, follows = [], [], []
    with progress("Planning", "anchor", total=int(scored.sum())) as bar:
        for index, mask in enumerate(store.by_scene(scored)):
            if not len(frames := np.flatnonzero(mask)):
                continue
            scene = store[index]
            for group in np.split(frames, np.flatnonzero(np.diff(frames // WINDOW_ANCHORS)) + 1):
                window = cut_window(scene, group[0], group[-1] + SCORED_FRAMES + 1)
                simulator = Simulator(SceneBatch(device, [window]), len(group))
                simulator.start(simulator.state.slot, torch.from_numpy(group - group[0]).to(device))
                batches.append(drive(simulator, index, group).float())
                bar.update(len(group))
            after_s = np.diff(frames * c.FRAME_S + scene.ego[frames, c.LATE_S].astype(float), prepend=-np.inf)
            places += [(index, frame) for frame in frames.tolist()]
            follows += (after_s <= ADJACENT_S).tolist()
    plans = torch.cat(batches).cpu().numpy()
    previous = np.where(np.array(follows)[:, None, None], np.roll(plans, 1, 0), np.nan)
    calls = [slice(first, first + CALL_ANCHORS) for first in range(0, len(plans), CALL_ANCHORS)]
    parts = [
        score_plans(store, places[call], plans[call], previous_plans=previous[call], device=device)
        for call in progress("Scoring", "batch", calls)
    ]
    return {key: np.concatenate([part[key] for part in parts]) for key in SCORES}


def _frame_names(store: Store, listed: np.ndarray) -> list[str]:
    scenes = zip(store.names, store.by_scene(listed), strict=True)
    return [f"{name}:{frame}" for name, mask in scenes for frame in np.flatnonzero(mask)]


def _csv(
    sheet: Sheet, names: list[str], values: dict[str, np.ndarray], means: dict[str, float | None], whole: bool
) -> str:
    """Return NAVSIM's CSV, row numbers first. Text is quoted, so that a token such as 12e345 stays text."""
    table, text = np.column_stack([values[key] for key in sheet.columns]), io.StringIO()
    writer, valid = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC), np.isfinite(table[:, -1]).tolist()
    writer.writerow(["", "token", "valid", *sheet.columns.values()])
    for number, (name, row) in enumerate(zip(names, table.tolist(), strict=True)):
        writer.writerow([number, _as_text(name), valid[number], *(None if np.isnan(x) else x for x in row)])
    writer.writerow([len(names), sheet.last_row, whole, *(means[key] for key in sheet.columns)])
    return text.getvalue()


def _as_text(name: str) -> str:
    """Put an apostrophe wherever a spreadsheet could begin a formula; some split rows at semicolons, quoted or not."""
    return re.sub(r'(^|;)(?=[ "]*[-=+@])', r"\1'", escaped(name))
