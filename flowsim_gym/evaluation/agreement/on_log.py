"""Agreement under logged conditions, by horizon and protocol, as the paper measures it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from heapq import nlargest
from itertools import compress, islice, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env.engine import Engine
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.agreement.batch import EvalBatch, EvalSet
from flowsim_gym.evaluation.agreement.foreign import ForeignLatents
from flowsim_gym.evaluation.agreement.metrics import Metrics, compare
from flowsim_gym.evaluation.clock import now
from flowsim_gym.evaluation.pages import LISTED_WORST
from flowsim_gym.evaluation.tally import Tally
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.protocols import Autoregressive
from flowsim_gym.latent.sources import Predicted, Source, noise_keys, open_source
from flowsim_gym.planners.base import Tensors
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim.simulator import Simulator

BASELINES = ("warp", "copy")
Case = tuple[str, str, int]  # source, protocol, and steps since the anchor


class Moment(NamedTuple):
    """One moment of one log, as a batch of one."""

    steps: int  # since the anchor
    simulator: Simulator
    real: Tensors  # what the heads decode from the real latent
    other: Tensors  # and from a source's


def on_log(
    within: EvalSet,
    name: str,
    sources: Sequence[Source],
    foreign: Sequence[ForeignLatents],
    horizons: Sequence[int],
    anchors: int,
) -> dict[str, Any]:
    """Return a row for each source, protocol and horizon; at one horizon, every row is of the same frames.

    What shuffling does is also given sample by sample over all horizons, which tells smaller effects.
    The source called `name` also gets a list of its largest errors.
    """
    engine = within.engine
    rows = engine.anchors.select(max(horizons))
    scenes, frames = rows["scene"], rows["log_frame"]
    rows = rows[np.any([_comparable(engine, foreign, scenes, frames, steps) for steps in horizons], 0)]
    if not len(rows):
        raise InputError(
            f"No frame at these horizons after an anchor of {engine.store.label} has a latent from every source. "
            "Choose other horizons, or add latents."
        )
    tallies: dict[Case, Tally] = defaultdict(Tally)
    changes: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    errors: list[tuple[float, int, int, int]] = []  # plan ADE, steps, scene and anchor
    for batch in within.batches(rows, anchors, "On the log"):
        walk = _Walk(batch, sources, foreign)
        if not tallies:  # first calls compile, which is not to be timed
            walk.go_to(0)
            list(walk.latents(1))
        for steps in range(max(horizons) + 1):
            walk.go_to(steps)
            if steps and steps not in horizons:
                continue
            counted = _comparable(engine, foreign if steps else [], batch.scenes, batch.log_frames, steps)
            real = batch.pool.latent_at(batch.slot, batch.frame + steps)
            reference = batch.decode(real)
            measured: dict[tuple[str, str], Metrics] = {}
            for source, protocol, latent, seconds in walk.latents(steps):
                if not latent.isfinite().all():
                    raise InputError(f"Source {source} made a latent with NaN or infinity. Check its weights.")
                metrics = measured[source, protocol] = compare(batch.decode(latent), reference)
                metrics["latent_l1"] = (latent - real).abs().flatten(1).mean(1).cpu().numpy()
                if protocol.startswith("shuffled"):
                    for metric, values in metrics.items():
                        change = {protocol.replace(" ", "_"): values - measured[source, "anchored"][metric]}
                        changes[metric][protocol].add(batch.scenes, change, counted)
                cost = {"time_ms": np.full(len(counted), 1000 * seconds / len(counted))}
                tallies[source, protocol, steps].add(batch.scenes, metrics | cost, counted)
            for metrics in [each for (source, _), each in measured.items() if source == name and steps][:1]:
                found = zip(metrics["plan_ade_m"].tolist(), repeat(steps), batch.scenes, batch.log_frames)
                errors += compress(found, counted)
    shuffled = [
        {"metric": metric} | {key: value for tally in both.values() for key, value in tally.summary().items()}
        for metric, both in changes.items()
    ]
    by_scene = {error[2]: error for error in sorted(errors)}  # the largest of each
    worst = [
        {"scene": engine.store.names[scene], "frame": int(frame), "after_s": steps * FRAME_S, "plan_ade_m": error_m}
        for error_m, steps, scene, frame in nlargest(LISTED_WORST, by_scene.values())
    ]
    return {"on_log": _table(tallies), "change_when_shuffled": shuffled or None, "worst_on_log": worst}


@torch.no_grad()
def revisit(
    within: EvalSet,
    name: str,
    sources: Sequence[Source],
    foreign: Sequence[ForeignLatents],
    horizons: Sequence[int],
    scene: str,
    frame: int,
) -> Iterator[Moment]:
    """Yield each horizon at which `on_log` measured the source called `name` from one anchor."""
    engine = within.engine
    batch = EvalBatch(within, engine.anchors.select(max(horizons), scene, frame)[:1])
    walk = _Walk(batch, sources, foreign)
    for steps in range(max(horizons) + 1):
        walk.go_to(steps)
        if steps in horizons and _comparable(engine, foreign, batch.scenes, batch.log_frames, steps).all():
            real = batch.pool.latent_at(batch.slot, batch.frame + steps)
            for latent in islice((latent for source, _, latent, _ in walk.latents(steps) if source == name), 1):
                yield Moment(steps, batch.simulator, batch.decode(real), batch.decode(latent))


def _table(tallies: dict[Case, Tally]) -> list[dict[str, Any]]:
    order = list(dict.fromkeys(case[:2] for case in tallies if case[2]))
    cases = sorted(tallies, key=lambda case: order.index(case[:2]) if case[2] else len(order))
    table: list[dict[str, Any]] = [
        dict(source=case[0], protocol=case[1], horizon_s=case[2] * FRAME_S) | tallies[case].summary() for case in cases
    ]
    for row in table:
        del row["time_ms_95"]
        rivals = [r["plan_ade_m"] for r in table if r["source"] in BASELINES and r["horizon_s"] == row["horizon_s"]]
        if row["source"] not in BASELINES and rivals and all(rivals):
            row["times_best_baseline"] = row["plan_ade_m"] / min(rivals)
    return table


def _comparable(
    engine: Engine, foreign: Sequence[ForeignLatents], scenes: np.ndarray, frames: np.ndarray, steps: int
) -> np.ndarray:
    encoded = [
        engine.dataset.latents.encoded[scene][frame + steps] for scene, frame in zip(scenes, frames, strict=True)
    ]
    return np.all([np.array(encoded), *(latents.has(scenes, frames, steps) for latents in foreign)], 0)


class _Walk:
    """Follows the logs from their anchors, with an autoregressive chain for each source."""

    def __init__(self, batch: EvalBatch, sources: Sequence[Source], foreign: Sequence[ForeignLatents]) -> None:
        self._batch, self._sources, self._foreign = batch, sources, foreign
        self._baselines = [open_source(name, batch.engine.planner, batch.engine.device) for name in BASELINES]
        self._anchor = Anchor(batch.pool.latent_at(batch.slot, batch.frame), batch.frame)
        self._chains = {source: (self._anchor.latent, 0.0) for source in sources if _trained_for(source, 1)}

    def go_to(self, steps: int) -> None:
        batch, before = self._batch, {}
        for source, (latent, _) in self._chains.items() if steps else ():
            before[source] = Autoregressive(source).remember(batch.simulator, latent)
        batch.simulator.start(batch.slot, batch.frame + steps)
        for source, anchor in before.items():
            latent, seconds = self._timed(partial(source, batch.simulator, anchor, batch.keys))
            self._chains[source] = latent, self._chains[source][1] + seconds

    def latents(self, steps: int) -> Iterator[tuple[str, str, Tensor, float]]:
        """Yield each source's name and protocol, its latents now, and the seconds that it took to reach them."""
        batch = self._batch
        for source in [*self._sources, *(self._baselines if steps else ())]:
            if _trained_for(source, steps):
                predict = partial(source, batch.simulator, self._anchor, batch.keys)
                # On the log, a frame's nearest anchor is the frame itself.
                yield source.name, "anchored" if steps else "nearest", *self._timed(predict)
            if steps and source in self._chains:
                yield source.name, "autoregressive", *self._chains[source]
        if not steps:
            return
        for latents in self._foreign:
            latent = torch.from_numpy(latents.read(batch.scenes, batch.log_frames, steps))
            yield latents.name, "given", latent.to(batch.engine.device), np.nan
        for source in self._sources[:1]:
            if isinstance(source, Predicted) and _trained_for(source, steps):
                for what, latent in self._shuffled(source).items():
                    yield source.name, f"shuffled {what}", latent, np.nan
        if batch.engine.planner.reads_builtin_sensor:
            yield "sensor", "other noise", *self._timed(batch.sensed)

    def _shuffled(self, source: Predicted) -> dict[str, Tensor]:
        """Predict from the next sample's anchor, and from its conditions."""
        anchor, simulator, predict = self._anchor.latent, self._batch.simulator, source.predict
        conditions = source.conditions(simulator, self._anchor)
        noise = noise_keys(simulator, self._batch.keys)
        return {
            "anchor": predict(anchor.roll(1, 0), conditions, noise),
            "conditions": predict(anchor, conditions._make(part.roll(1, 0) for part in conditions), noise),
        }

    def _timed(self, make: Callable[[], Tensor]) -> tuple[Tensor, float]:
        start = now(device := self._batch.engine.network_device)
        return make(), now(device) - start


def _trained_for(source: Source, steps: int) -> bool:
    return source.gaps_s[0] <= steps * FRAME_S <= source.gaps_s[1]
