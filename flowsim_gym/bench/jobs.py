"""The cases that time everything but stepping. Each returns its row of the report."""

import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from flowsim_gym.adversary.attack import attack
from flowsim_gym.adversary.search import Budget
from flowsim_gym.bench.argoverse import write_scenario
from flowsim_gym.bench.seeded import copy_scenes
from flowsim_gym.bench.stepping import ENV_ID
from flowsim_gym.bench.timing import Work, race
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.clock import now
from flowsim_gym.evaluation.score import score_plans
from flowsim_gym.inference.budget import rows_that_fit
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.training import train_predictor
from flowsim_gym.planners.base import Planner, latent_space
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.readers.av2 import convert_av2
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import SCORED_FRAMES
from flowsim_gym.storage.store import Store
from flowsim_gym.world.generator import generate, generate_scenes

SCENES = 16  # in each store that a job writes
PLANS, SCORED_ANCHORS = 64, {"cpu": 64, "cuda": 2048}
ANCHOR_FRAME = 3

Row = dict[str, Any]


class Setup(NamedTuple):
    """What a case is given."""

    settings: Settings
    store: Store
    planner: Planner
    device: torch.device
    envs: int  # the first of the batch sizes
    seconds: float
    folder: Path  # for scratch files

    def race(self, works: Mapping[str, Work]) -> dict[str, float]:
        return race(works, self.seconds, self.device)

    def rate(self, work: Work, unit: str) -> Row:
        return {"per_s": self.race({unit: work})[unit], "of": unit}


def scorable_anchors(store: Store, scenes: int) -> list[tuple[int, int]]:
    """Return a (scene, frame) in each of the store's first scenes that is long enough to be scored."""
    long_enough = store.summary.frames[:scenes] > ANCHOR_FRAME + SCORED_FRAMES
    return [(scene, ANCHOR_FRAME) for scene in np.flatnonzero(long_enough).tolist()]


def random_plans(anchors: int) -> np.ndarray:
    """Return plans of constant velocity. (anchors, PLANS, 8, 3)"""
    velocities = np.random.default_rng(0).uniform([0, -1, 0], [14, 1, 0], (anchors, PLANS, 1, 3))
    return (velocities * FRAME_S * np.arange(1, 9)[:, None]).astype(np.float32)


def scoring(store: Store, anchors: Any, plans: np.ndarray, device: torch.device) -> Work:
    placed = torch.from_numpy(plans).to(device)
    return lambda: score_plans(store, anchors, placed)["pdms"].numel()


def _lacking(why: str) -> Row:
    return {"per_s": None, "of": f"not timed: {why}"}


def _on_an_env(method: str, setup: Setup) -> Row:
    env = gymnasium.make(ENV_ID, **vars(replace(setup.settings, render_mode="rgb_array")))
    env.reset(seed=0)
    return setup.rate(lambda: getattr(env, method)() is not None, "calls, on one env")


def _score(setup: Setup) -> Row:
    """Score random plans at anchors whose references are cached, and some of them with the official scorer."""
    if not (anchors := scorable_anchors(setup.store, 256)):
        return _lacking("its logs are too short")
    plans = random_plans(SCORED_ANCHORS[setup.device.type])
    works = {"ours": scoring(setup.store, np.resize(anchors, (len(plans), 2)), plans, setup.device)}
    if find_spec("navsim") and find_spec("nuplan"):
        from flowsim_gym.bench.official import official_scorer

        scorers = [official_scorer(setup.store[scene], frame) for scene, frame in anchors[:8]]
        turns = itertools.cycle(map(partial, scorers, plans))
        works["official"] = lambda: len(next(turns)())
    rates = setup.race(works)
    ours, peer = rates["ours"], rates.get("official")
    return {"per_s": ours, "of": "plans", "official_per_s": peer, "times_official": peer and ours / peer}


def _generate(setup: Setup) -> Row:
    seeds = itertools.count()
    return setup.rate(lambda: len(generate(setup.folder / str(seed := next(seeds)), SCENES, seed)), "scenes")


def _convert(setup: Setup) -> Row:
    if not find_spec("pyarrow"):
        return _lacking("it needs the `av2` extra")
    for scene in generate_scenes(0, range(SCENES)):
        write_scenario(scene, download := setup.folder / "download")
    stores = (setup.folder / str(number) for number in itertools.count())
    return setup.rate(lambda: len(convert_av2(download, next(stores))), "generated scenes in Argoverse 2's files")


def _encode(setup: Setup) -> Row:
    if not setup.planner.reads_builtin_sensor:
        return _lacking("the planner needs sensor files")
    count = rows_that_fit(latent_space(setup.planner).size, torch.device("cpu"), SCENES)
    store = copy_scenes(setup.store, count, setup.folder)

    def encode() -> int:
        latents = encode_store(store, setup.planner, setup.device)
        for file in latents.folder.iterdir():
            file.unlink()
        return int(store.summary.frames.sum())

    return setup.rate(encode, "frames")


class _Enough(Exception):
    pass


def _train(setup: Setup) -> Row:
    """Time the preset's steps, from the end of the first one on."""
    given: dict[str, Any] = {"precision": setup.settings.precision, "pool_mb": setup.settings.pool_mb}
    chosen = training_settings(setup.planner, allow_test_split=True, **given)
    times: dict[int, float] = {}  # by step: Muon's step ends in Adam's, which may call the hook too

    def note(optimiser: Any, *_: Any) -> None:
        step = int(optimiser.state[optimiser.param_groups[-1]["params"][0]]["step"])
        if times.setdefault(step, now(setup.device)) - times[1] > setup.seconds:
            raise _Enough

    with register_optimizer_step_post_hook(note), suppress(_Enough):
        train_predictor(setup.store, setup.planner, setup.folder / "predictor.safetensors", chosen, setup.device)
    return {"per_s": chosen.batch * (len(times) - 1) / (max(times.values()) - times[1]), "of": "pairs of frames"}


def _attack(setup: Setup) -> Row:
    """Report the attack's own timing of its search. More seconds give it more scenes."""
    if setup.settings.source in ("sensor", "copy", "warp"):
        return _lacking("it needs a predictor")
    settings = replace(setup.settings, horizon_s=4.0)
    attack(settings, setup.folder / "first", Budget(rollouts=8, scenes=1))  # which may compile
    report = attack(settings, setup.folder / "timed", Budget(scenes=math.ceil(4 * setup.seconds)))
    return {"per_s": report["rollouts_per_scene"] / report["seconds_per_scene"], "of": "rollouts of 4 s"}


JOBS: dict[str, Callable[[Setup], Row]] = {
    "reset": partial(_on_an_env, "reset"),
    "render": partial(_on_an_env, "render"),
    "score": _score,
    "generate": _generate,
    "convert": _convert,
    "encode": _encode,
    "train": _train,
    "attack": _attack,
}
