"""Times the env through the interfaces that users call, beside its own networks and a peer."""

import os
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
import torch

from flowsim_gym.env.engine import Engine
from flowsim_gym.env.single import FlowSimEnv
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.score import score_plans
from flowsim_gym.evaluation.stopwatch import Stopwatch
from flowsim_gym.latent.sources import Predicted
from flowsim_gym.progress import progress
from flowsim_gym.sb3 import make_vec_env
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import SCORED_FRAMES

ENV_ID = "FlowSim-NavSim-v0"
WARM_UP_STEPS = 20
SCORED_ANCHORS = {"cpu": 64, "cuda": 2048}


def bench(batches: Sequence[int] = (64, 512), seconds: float = 5.0, **keywords: Any) -> dict[str, Any]:
    """Steps per second with the planner planning, resets and rewards included. `keywords` go to the env."""
    if not 0 < seconds <= 3600:
        raise InputError(f"Give a time for each case of over 0 and at most 3600 seconds, not {seconds}.")
    cases = [(None, False), *((envs, tensors) for envs in batches for tensors in (False, True))]
    rows: list[dict[str, Any]] = []
    for envs, tensors in progress("Timing", "case", cases):
        env = (
            gymnasium.make_vec(ENV_ID, envs, tensors=tensors, **keywords)
            if envs is not None
            else gymnasium.make(ENV_ID, **keywords)
        )
        interface = "single" if envs is None else "vector, tensors" if tensors else "vector, NumPy"
        rows.append({"interface": interface, "envs": envs or 1, **_time_env(env, seconds)})
        if envs is not None and not tensors:
            rows.append(
                {"interface": "stable-baselines3", "envs": envs, "steps_per_s": _time_sb3(envs, seconds, keywords)}
            )
        described = env.unwrapped.engine.describe()  # type: ignore[union-attr]
    scoring = _time_scoring(env.unwrapped.engine, seconds)  # type: ignore[union-attr]
    peer = _time_highway(seconds) if find_spec("highway_env") else None
    for row in rows:
        row["times_highway"] = peer and row["steps_per_s"] / peer
    return described | {
        "cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "scored_plans_per_s": scoring,
        "highway_steps_per_s": peer,
        "cases": rows,
    }


def _time_env(env: Any, seconds: float) -> dict[str, float]:
    face, engine = env.unwrapped, env.unwrapped.engine
    observation, _ = env.reset(seed=0)
    done: Any = torch.zeros(engine.envs, dtype=torch.bool, device=engine.device)

    def step() -> Any:
        """Returns how many envs drove; one that spends the call on its reset does not count."""
        nonlocal observation, done
        drove = engine.envs - done.sum()
        observation, _, terminated, truncated, _ = env.step(face.plan(observation))
        if not isinstance(face, FlowSimEnv):
            done = terminated | truncated
        elif terminated or truncated:
            observation, _ = env.reset()
        return drove

    stopwatch = Stopwatch(engine.device)
    for _ in range(WARM_UP_STEPS):
        step()
    steps_per_s = _rate(step, seconds, stopwatch.now)
    # A second run, because on a GPU the stopwatch itself makes the host wait.
    stopwatch.watch(engine.planner, "plan")
    stopwatch.watch(
        *((engine.source.predictor, "predict") if isinstance(engine.source, Predicted) else (engine.planner, "encode"))
    )
    start = stopwatch.now()
    _rate(step, seconds / 2, stopwatch.now)
    return {"steps_per_s": steps_per_s, "network_share": stopwatch.seconds / (stopwatch.now() - start)}


def _time_sb3(envs: int, seconds: float, keywords: dict[str, Any]) -> float:
    venv: Any = make_vec_env(ENV_ID, envs, seed=0, **keywords)
    observations = [venv.reset()]

    def step() -> int:
        observations.append(venv.step(venv.plan(observations.pop()))[0])
        return envs

    for _ in range(WARM_UP_STEPS):
        step()
    return _rate(step, seconds, Stopwatch(venv.engine.device).now)


def _time_scoring(engine: Engine, seconds: float) -> float | None:
    """`score_plans` on 64 random plans at each of many anchors, whose references it has met before."""
    store, generator = engine.store, torch.Generator().manual_seed(0)
    scenes = [scene for scene, mask in enumerate(store.anchors[:256]) if len(mask) > SCORED_FRAMES + 3]
    if not scenes:
        return None
    anchors = np.resize([(scene, 3) for scene in scenes], (SCORED_ANCHORS[engine.device.type], 2))
    velocity = torch.rand(len(anchors), 64, 1, 3, generator=generator) * torch.tensor([14, 2, 0]) - torch.tensor(
        [0, 1, 0]
    )
    plans = (velocity * FRAME_S * torch.arange(1, 9)[:, None]).to(engine.device)

    def score() -> int:
        return score_plans(store, anchors, plans)["pdms"].numel()

    score()
    return _rate(score, seconds, Stopwatch(engine.device).now)


def _time_highway(seconds: float) -> float:
    """highway-fast-v0 as it comes, but with our 0.5 s step, holding its lane and speed."""
    env = gymnasium.make("highway_env:highway-fast-v0", config={"policy_frequency": round(1 / FRAME_S)})
    env.reset(seed=0)

    def step() -> int:
        _, _, terminated, truncated, _ = env.step(1)
        if terminated or truncated:
            env.reset()
        return 1

    return _rate(step, seconds, time.perf_counter)


def _rate(step: Callable[[], Any], seconds: float, now: Callable[[], float]) -> float:
    start, steps = now(), 0
    while time.perf_counter() - start < seconds:
        steps = steps + step()
    return int(steps) / (now() - start)
