"""Runs the cases, and gathers the report."""

import gc
import io
import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import psutil
import torch

from flowsim_gym.bench.jobs import JOBS, Setup
from flowsim_gym.bench.seeded import SEEDED, seeded_task
from flowsim_gym.bench.stepping import BATCHED, ONE_ENV, bare_networks, predictor_gflop, single
from flowsim_gym.bench.studies import STUDIES
from flowsim_gym.bench.timing import Work
from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.inference.backends import is_replayable
from flowsim_gym.inference.budget import rows_that_fit
from flowsim_gym.planners.base import latent_space
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.world.opening import open_scenes

CASES = (*ONE_ENV, *BATCHED, *JOBS)  # those that run by default
BATCHES = {"cpu": (64, 512), "cuda": (64, 4096)}


def bench(
    settings: Settings, batches: Sequence[int] = (), seconds: float = 2.0, only: Collection[str] = ()
) -> dict[str, Any]:
    """Time the cases in `only`, or else `CASES`. The settings' planner may also be one of `SEEDED`."""
    if not 0 < seconds <= 3600:
        raise InputError(f"Give a time for each case of over 0 and at most 3600 seconds, not {seconds}.")
    for name in set(only) - {*CASES, *STUDIES}:
        raise unknown("case", name, [*CASES, *STUDIES])
    device, store, seeded = choose_device(settings.device), open_scenes(settings.scenes), settings.planner in SEEDED
    with tempfile.TemporaryDirectory(prefix="flowsim-bench-") as scratch:
        folder = Path(scratch)
        if seeded:
            task = seeded_task(str(settings.planner), store, folder / "scenes", settings.pool_mb, device)
            task |= {} if settings.source == "flowsim" else {"source": settings.source}
        else:
            task = {"scenes": store, "planner": load_planner(settings.planner)}
        settings, planner = replace(settings, **task), task["planner"]
        report = _describe(settings) | {"weights": "seeded" if seeded else "trained"} | _hardware(device)

        most = rows_that_fit(latent_space(planner).size, device, max(BATCHES[device.type]))
        batches = batches or sorted({min(envs, most) for envs in BATCHES[device.type]})
        cases = [*((name, 1) for name in ONE_ENV), *((name, envs) for envs in batches for name in BATCHED)]
        trainable = planner.has_gradient and is_replayable(planner.plan)
        cases = [(name, envs) for name, envs in cases if name in (only or CASES) and (trainable or "ppo" not in name)]
        if left_out := set(only) & set(BATCHED) - {name for name, _ in cases}:
            raise InputError(
                f"Case {min(left_out)} needs a planner whose `plan` has a gradient and is replayable. Leave it out."
            )
        setup = Setup(settings, open_scenes(settings.scenes), planner, device, batches[0], seconds, folder)
        for name in progress("Studies", "study", [name for name in STUDIES if name in only]):
            report |= STUDIES[name](setup._replace(folder=folder / name))
        stepping = [_time_steps(name, setup._replace(envs=envs)) for name, envs in progress("Stepping", "case", cases)]
        wanted = [name for name in JOBS if name in (only or CASES)]
        jobs = [_time_job(name, setup._replace(folder=folder / name)) for name in progress("Other jobs", "job", wanted)]
    return report | {"stepping": stepping, "jobs": jobs}


def _describe(settings: Settings) -> dict[str, Any]:
    engine = single(1, **vars(settings)).engine
    return engine.describe() | {
        "predictor_gflop": predictor_gflop(engine),
        "pool_mb": settings.pool_mb,
        "store_over_pool": len(engine.dataset.spans) / engine.pool_windows,
    }


def _hardware(device: torch.device) -> dict[str, Any]:
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpus": os.cpu_count(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def _time_steps(name: str, setup: Setup) -> dict[str, Any]:
    """Time one interface. Its memory is read before the bare networks and the peer add theirs."""
    device, envs, keywords = setup.device, setup.envs, vars(setup.settings).copy()
    del keywords["tensors"]
    gc.collect()
    _memory(device)
    engine, step = (ONE_ENV | BATCHED)[name](envs, **keywords)
    step()
    swaps = engine.pool_swaps
    memory, works = _memory(device), dict[str, Work](env=step)
    if name != "stock-ppo" and (bare := bare_networks(engine)):
        works["bare"] = bare
    if find_spec("highway_env"):
        works["highway"] = _highway()
    rates = setup.race(works)
    own, bare_rate, peer = (rates.get(name) for name in ("env", "bare", "highway"))
    return {
        "interface": name,
        "envs": envs,
        "steps_per_s": own,
        "ms_per_call": 1000 * envs / rates["env"],
        "bare_steps_per_s": bare_rate,
        "time_over_bare": bare_rate and bare_rate / rates["env"],
        "highway_steps_per_s": peer,
        "times_highway": peer and rates["env"] / peer,
        "pool_swaps": engine.pool_swaps - swaps,
    } | memory


def _time_job(name: str, setup: Setup) -> dict[str, Any]:
    with redirect_stderr(io.StringIO()):  # each repeat would show its progress
        return {"job": name} | JOBS[name](setup) | _memory(setup.device)


def _memory(device: torch.device) -> dict[str, float]:
    """Return what the process holds now, and the most that torch has held on the GPU since the last call."""
    memory = {"host_gb": psutil.Process().memory_info().rss / 1e9}
    if device.type == "cuda":
        memory["gpu_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        torch.cuda.reset_peak_memory_stats(device)
    return memory


def _highway() -> Work:
    """Step highway-fast-v0 as it comes, but with our 0.5 s step. The car holds its lane and speed."""
    env = gymnasium.make("highway_env:highway-fast-v0", config={"policy_frequency": round(1 / FRAME_S)})
    env.reset(seed=0)

    def step() -> int:
        _, _, terminated, truncated, _ = env.step(1)
        if terminated or truncated:
            env.reset()
        return 1

    return step
