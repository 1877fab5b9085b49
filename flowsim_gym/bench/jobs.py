"""Everything but stepping. Each job is given the env's settings, a scratch folder and its seconds."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.training import train_predictor
from flowsim_gym.planners.base import latent_space
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.readers.av2 import convert_av2
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import SCORED_FRAMES
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.world.generator import generate, generate_scenes
from flowsim_gym.world.opening import open_scenes

SCENES = 16  # in each store that a job writes
PLANS, SCORED_ANCHORS = 64, {"cpu": 64, "cuda": 2048}
ANCHOR_FRAME = 3

Row = dict[str, Any]


def _rate(work: Work, unit: str, settings: Settings, seconds: float) -> Row:
    return {"per_s": race({unit: work}, seconds, choose_device(settings.device))[unit], "of": unit}


def _lacking(why: str) -> Row:
    return {"per_s": None, "of": f"not timed: {why}"}


def _on_an_env(method: str, settings: Settings, folder: Path, seconds: float) -> Row:
    env = gymnasium.make(ENV_ID, **vars(replace(settings, render_mode="rgb_array")))
    env.reset(seed=0)
    return _rate(lambda: getattr(env, method)() is not None, "calls, on one env", settings, seconds)


def _score(settings: Settings, folder: Path, seconds: float) -> Row:
    """Random plans at anchors whose references it has met before, and the official scorer on some of the same."""
    store, device = open_scenes(settings.scenes), choose_device(settings.device)
    scenes = np.flatnonzero(store.summary.frames[:256] > ANCHOR_FRAME + SCORED_FRAMES)
    if not len(scenes):
        return _lacking("its logs are too short")
    anchors = np.resize([(scene, ANCHOR_FRAME) for scene in scenes], (SCORED_ANCHORS[device.type], 2))
    velocities = np.random.default_rng(0).uniform([0, -1, 0], [14, 1, 0], (len(anchors), PLANS, 1, 3))
    plans = (velocities * FRAME_S * np.arange(1, 9)[:, None]).astype(np.float32)
    placed = torch.from_numpy(plans).to(device)
    works = {"ours": lambda: score_plans(store, anchors, placed)["pdms"].numel()}
    if find_spec("navsim") and find_spec("nuplan"):
        from flowsim_gym.bench.official import official_scorer

        some = [
            partial(official_scorer(store[scene], ANCHOR_FRAME), plans[row]) for row, scene in enumerate(scenes[:8])
        ]
        turns = itertools.cycle(some)
        works["official"] = lambda: len(next(turns)())
    rates = race(works, seconds, device)
    peer = rates.get("official")
    return {
        "per_s": rates["ours"],
        "of": "plans",
        "official_per_s": peer,
        "times_official": peer and rates["ours"] / peer,
    }


def _generate(settings: Settings, folder: Path, seconds: float) -> Row:
    seeds = itertools.count()
    return _rate(lambda: len(generate(folder / str(seed := next(seeds)), SCENES, seed)), "scenes", settings, seconds)


def _convert(settings: Settings, folder: Path, seconds: float) -> Row:
    if not find_spec("pyarrow"):
        return _lacking("it needs the `av2` extra")
    for scene in generate_scenes(0, range(SCENES)):
        write_scenario(scene, folder / "download")
    stores = (folder / str(number) for number in itertools.count())
    unit = "generated scenes in Argoverse 2's files"
    return _rate(lambda: len(convert_av2(folder / "download", next(stores))), unit, settings, seconds)


def _encode(settings: Settings, folder: Path, seconds: float) -> Row:
    planner, device = load_planner(settings.planner), choose_device(settings.device)
    if not planner.reads_builtin_sensor:
        return _lacking("the planner needs sensor files")
    count = min(max(2**20 // latent_space(planner).size, 1), SCENES)
    store = copy_scenes(open_scenes(settings.scenes), count, folder)

    def encode() -> int:
        latents = encode_store(store, planner, device)
        for file in latents.folder.iterdir():
            file.unlink()
        return int(store.summary.frames.sum())

    return _rate(encode, "frames", settings, seconds)


class _Enough(Exception):
    pass


def _train(settings: Settings, folder: Path, seconds: float) -> Row:
    """The preset's steps, from the end of the first on."""
    planner, device = load_planner(settings.planner), choose_device(settings.device)
    chosen = training_settings(planner, precision=settings.precision, pool_mb=settings.pool_mb, allow_test_split=True)
    times: dict[int, float] = {}  # by step: Muon's step ends in Adam's, which may call the hook too

    def note(optimiser: Any, *_: Any) -> None:
        step = int(optimiser.state[optimiser.param_groups[-1]["params"][0]]["step"])
        if times.setdefault(step, now(device)) - times[1] > seconds:
            raise _Enough

    with register_optimizer_step_post_hook(note), suppress(_Enough):
        train_predictor(open_scenes(settings.scenes), planner, folder / "predictor.safetensors", chosen, device)
    return {"per_s": chosen.batch * (len(times) - 1) / (max(times.values()) - times[1]), "of": "pairs of frames"}


def _attack(settings: Settings, folder: Path, seconds: float) -> Row:
    """Its own count of the search's time, on more scenes for more seconds."""
    if settings.source in ("sensor", "copy", "warp"):
        return _lacking("it needs a predictor")
    settings = replace(settings, horizon_s=4.0)
    attack(settings, folder / "first", Budget(rollouts=8, scenes=1))  # which may compile
    report = attack(settings, folder / "timed", Budget(scenes=math.ceil(4 * seconds)))
    return {"per_s": report["rollouts_per_scene"] / report["seconds_per_scene"], "of": "rollouts of 4 s"}


JOBS: dict[str, Callable[[Settings, Path, float], Row]] = {
    "reset": partial(_on_an_env, "reset"),
    "render": partial(_on_an_env, "render"),
    "score": _score,
    "generate": _generate,
    "convert": _convert,
    "encode": _encode,
    "train": _train,
    "attack": _attack,
}
