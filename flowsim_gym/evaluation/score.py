"""`score_plans`: NAVSIM's scores for plans at logged frames."""

import os
from collections.abc import Sequence
from functools import lru_cache
from operator import index
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.courses import SCORED_HISTORY, scoring_window
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.window import HISTORY_FRAMES, SCORED_FRAMES, WINDOW_ANCHORS, Window, cut_window, window_spans
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.scoring.proposals import PROPOSALS
from flowsim_gym.sim.scoring.scorer import SCORES, Previous, Scorer
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.store import HEADER, Store
from flowsim_gym.world.opening import Scenes, names_a_mixture, open_scenes

KEPT_WINDOWS = 1024  # the most recently used stay on the device between calls
CHUNK_PLANS = {"cpu": 2048, "cuda": 262_144}  # each takes 10 kB of working memory
CHUNK_ANCHORS = {"cpu": 128, "cuda": KEPT_WINDOWS}


def score_plans(
    store: Scenes,
    anchors: Sequence[str | tuple[str | int, int]] | np.ndarray | Tensor,
    plans: Any,
    *,
    previous_plans: Any = None,
    human_filter: bool = True,
    reference_progress_m: Any = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Return the PDMS, the EPDMS and their sub-scores of plans at logged frames; docs/scoring.md lists the keys.

    Args:
        store: A store, its path, or a built-in name. It needs no latents.
        anchors: Pairs of a scene (name or index) and a frame, or the data set's tokens.
        plans: (anchors, poses, 3), or (anchors, plans, poses, 3). Scores have the leading axes, and are tensors on the
            plans' device if the plans are a tensor.
        previous_plans: Those made one frame earlier, for extended comfort. All NaN where there was none.
        human_filter: Whether v2.2's sub-scores forgive what the logged driver also fails.
        reference_progress_m: Replaces the expert's progress. (anchors,), or (anchors, 2) for v1.1 and v2.2.
        device: Where to compute. By default where the plans are if they are a tensor, else CUDA where it works.
    """
    where = choose_device(plans.device if device is None and isinstance(plans, Tensor) else device)
    library = _library(store, where)
    places = library.locate(anchors)
    given = _as_tensor(plans, "plans", where)
    if given.ndim not in (3, 4) or given.shape[0] != len(places) or given.shape[-1] != 3 or not given.numel():
        raise InputError(
            f"For {len(places)} anchors, plans must have shape ({len(places)}, poses, 3) or "
            f"({len(places)}, plans, poses, 3), and not be empty; they have {tuple(given.shape)}."
        )
    batch, previous, reference_m = given.reshape(len(places), -1, *given.shape[-2:]), None, None
    _refuse_unless(batch.isfinite().flatten(2).all(2), "plans hold NaN or infinity")
    if previous_plans is not None:
        previous = _as_tensor(previous_plans, "previous_plans", where)
        if previous.shape != given.shape:
            raise InputError(
                f"previous_plans must have the plans' shape {tuple(given.shape)}, not {tuple(previous.shape)}."
            )
        previous = previous.reshape(batch.shape)
        absent, logged = previous.isnan().flatten(2).all(2), previous.new_tensor(places[:, 2] > 0).bool()[:, None]
        _refuse_unless(absent | previous.isfinite().flatten(2).all(2), "previous_plans hold infinity or some NaN")
        _refuse_unless(absent | logged, "previous_plans must be NaN at a log's first frame, but are not")
    if reference_progress_m is not None:
        reference_m = _as_tensor(reference_progress_m, "reference_progress_m", where).double()
        if reference_m.shape not in [(len(places),), (len(places), 2)] or not reference_m.isfinite().all():
            raise InputError(f"reference_progress_m must be finite, with shape ({len(places)},) or ({len(places)}, 2).")
        reference_m = reference_m.reshape(len(places), -1).expand(-1, 2)

    width = min(batch.shape[1], CHUNK_PLANS[where.type])
    height = max(min(CHUNK_PLANS[where.type] // (width + PROPOSALS), CHUNK_ANCHORS[where.type]), 1)
    values = batch.new_empty((len(SCORES), *batch.shape[:2]), dtype=torch.float64)
    order = np.lexsort(places.T[::-1])  # in the store's order, so that each window is read once
    for first in range(0, len(places), height):
        rows = torch.from_numpy(order[first : first + height]).to(where)
        for left in range(0, batch.shape[1], width):
            part = rows, slice(left, left + width)
            found = library.score(
                places[order[first : first + height]],
                batch[part],
                None if previous is None else previous[part],
                bool(human_filter),
                None if reference_m is None else reference_m[rows],
            )
            values[:, rows, part[1]] = found
    values = values.reshape(-1, *given.shape[:-2])
    return dict(
        zip(SCORES, values.to(plans.device) if isinstance(plans, Tensor) else values.cpu().numpy(), strict=True)
    )


class _Library:
    """Keeps a store's most recently used windows on a device, with the expert's progress where it is known."""

    @torch.inference_mode(False)
    def __init__(self, store: Store, device: torch.device) -> None:
        self.store, self.device, self._lock = store, device, Lock()
        self._frames = store.summary.frames
        self._first_frames = self._frames.cumsum() - self._frames
        self._references_m = torch.full((self._frames.sum(), 2), torch.nan, dtype=torch.float64, device=device)
        self._scene_batch = SceneBatch(device, [cut_window(store[0], 0, 1)])
        self._slot_of: dict[tuple[int, int], int] = {}  # by scene and window, the most recently used last
        self._scorer_for = lru_cache(4)(lambda envs: Scorer(Simulator(self._scene_batch, envs)))

    def locate(self, anchors: Any) -> np.ndarray:
        """Return each anchor's scene, window, frame within the window, and frame within the store. (anchors, 4)

        A frame that the data set names has a window of its own, whose number is -1 less that frame.
        """
        pairs = anchors.tolist() if isinstance(anchors, Tensor | np.ndarray) else anchors
        try:
            pairs = [self.store.find_token(pair) if isinstance(pair, str) else pair for pair in pairs]
            places = np.array([(self.store.find(scene), index(frame)) for scene, frame in pairs], int).reshape(-1, 2)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                "anchors must be a list of tokens, or of (scene, frame) pairs with whole numbers as frames."
            ) from error
        scene, frame = places.T
        for bad in np.flatnonzero((frame < 0) | (frame + SCORED_FRAMES >= self._frames[scene]))[:1]:
            raise InputError(
                f"Frame {frame[bad]} of scene {self.store.names[scene[bad]]!r} cannot be scored: that needs 5 s of log "
                f"after it, and the scene has {self._frames[scene[bad]]} frames. Choose an earlier frame, from 0 on."
            )
        in_store, window = self._first_frames[scene] + frame, frame // WINDOW_ANCHORS
        named = self.store.summary.named[in_store]
        start = np.where(named, frame - SCORED_HISTORY, window * WINDOW_ANCHORS - HISTORY_FRAMES).clip(0)
        return np.column_stack([scene, np.where(named, -1 - frame, window), frame - start, in_store])

    def score(
        self, places: np.ndarray, plans: Tensor, previous: Tensor | None, human_filter: bool, reference_m: Tensor | None
    ) -> Tensor:
        with self._lock:
            scorer = self._scorer_for(len(places))
            slot, frame, place = torch.tensor([self._slots(places), *places[:, 2:].T.tolist()], device=self.device)
            everyone, tracked = torch.ones_like(slot, dtype=torch.bool), None
            if previous is not None:
                _start(scorer.simulator, slot, (frame - 1).clamp(min=0))
                tracked = Previous(scorer.track(previous.nan_to_num(0), everyone), ~previous[..., 0, 0].isnan())
            _start(scorer.simulator, slot, frame)
            against_m = self._references_m[place] if reference_m is None else reference_m.contiguous()
            scores, _ = scorer.score(plans, everyone, everyone & human_filter, against_m, tracked)
            if reference_m is None:
                self._references_m[place] = against_m
            return scores

    def _slots(self, places: np.ndarray) -> list[int]:
        keys, slot_of = [(scene, window) for scene, window in places[:, :2].tolist()], self._slot_of
        for key in slot_of.keys() & keys:
            slot_of[key] = slot_of.pop(key)
        if missing := sorted(set(keys) - slot_of.keys()):
            read_scene = lru_cache(1)(self.store.__getitem__)
            windows = [_window(read_scene(scene), number) for scene, number in missing]
            for key in missing:
                slot_of[key] = len(slot_of) if len(slot_of) < KEPT_WINDOWS else slot_of.pop(next(iter(slot_of)))
            self._scene_batch.put([slot_of[key] for key in missing], windows)
        return [slot_of[key] for key in keys]


def _window(scene: Scene, number: int) -> Window:
    return (
        scoring_window(scene, -1 - number) if number < 0 else cut_window(scene, *window_spans(len(scene.ego))[number])
    )


def _start(simulator: Simulator, slot: Tensor, frame: Tensor) -> None:
    """Start at the anchors with the wheels straight, as NAVSIM starts every plan."""
    simulator.start(slot, frame)
    simulator.state.ego[:, c.STEERING] = simulator.state.past[..., c.STEERING] = 0


def _library(store: Scenes, device: torch.device) -> _Library:
    if isinstance(store, str | os.PathLike) and not names_a_mixture(store):
        return _library_at(os.fspath(store), device, _written_at(store))
    return _library_of(open_scenes(store), device)


def _written_at(store: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return what tells a store from one that has since taken its path."""
    header = Path(store).expanduser() / HEADER
    return (header.stat().st_ino, header.stat().st_mtime_ns) if header.exists() else None


@lru_cache(2)
def _library_at(store: str, device: torch.device, written_at: object) -> _Library:
    return _Library(open_scenes(store), device)


_library_of = lru_cache(2)(_Library)


def _as_tensor(value: Any, what: str, device: torch.device) -> Tensor:
    try:
        return (value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float32))).to(
            device, torch.float32
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be an array of numbers ({error}).") from error


def _refuse_unless(good: Tensor, complaint: str) -> None:
    if not good.all():
        anchor, plan = (~good).nonzero()[0].tolist()
        raise InputError(f"The {complaint}, first at anchor {anchor}, plan {plan}. Correct or leave out those plans.")
