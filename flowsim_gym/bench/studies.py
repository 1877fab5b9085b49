"""The cases that run only when they are named. Each returns figures for the top level of the report."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import torch
from torch.profiler import profile

from flowsim_gym.bench import seeded
from flowsim_gym.bench.jobs import SCENES, Row, Setup, random_plans, scorable_anchors, scoring
from flowsim_gym.bench.stepping import Stepping, vector
from flowsim_gym.bench.timing import WARM_UP_CALLS, Work
from flowsim_gym.planners.worker.planner import WorkerPlanner
from flowsim_gym.scenes.scene import Scene

PROFILED_STEPS, BRAKING_STEPS = 10, 8
# The calls of CUDA's runtime and driver that put work on a stream. Their full names have suffixes, such as Ex or Async.
LAUNCHES = tuple(prefix + call for prefix in ("cuda", "cu") for call in ("Launch", "GraphLaunch", "Memcpy", "Memset"))


def _vector(setup: Setup, **changes: object) -> Stepping:
    return vector(setup.envs, **vars(setup.settings) | changes)


def _launches(setup: Setup) -> Row:
    """Count what the host starts in one step of the vector env with tensors, the planner's call included."""
    step = _vector(setup, tensors=True).step
    for _ in range(WARM_UP_CALLS):
        step()
    with profile(acc_events=True) as profiler:
        for _ in range(PROFILED_STEPS):
            step()
    events = profiler.events()
    operations = sum(event.name.startswith("aten::") and event.cpu_parent is None for event in events)
    launches = Counter(event.name for event in events if event.name.startswith(LAUNCHES))
    return {
        "torch_operations_per_step": operations / PROFILED_STEPS,
        "launches_per_step": launches.total() / PROFILED_STEPS or None,  # None where the profiler saw no GPU
        "launches_per_step_by_call": {name: count / PROFILED_STEPS for name, count in launches.items()},
    }


def _long_run(setup: Setup) -> Row:
    """Step the vector env with nothing beside it, and note the most memory held in each tenth of the time."""
    process, start = psutil.Process(), time.perf_counter()
    before, peaks, steps = process.memory_info().rss, [0] * 10, 0
    engine, step = _vector(setup)
    ready = time.perf_counter()
    while (share := (time.perf_counter() - ready) / setup.seconds) < 1 or not steps:
        steps, tenth = steps + int(step()), min(int(10 * share), 9)
        peaks[tenth] = max(peaks[tenth], process.memory_info().rss)
    return {
        "start_s": ready - start,
        "steps_per_s": steps / (share * setup.seconds),
        "pool_swaps": engine.pool_swaps,
        "before_gb": before / 1e9,
        "memory": [{"tenth": tenth, "peak_gb": peak / 1e9} for tenth, peak in enumerate(peaks, 1) if peak],
    }


def _traffic(setup: Setup) -> Row:
    """Time reactive traffic against the log's, in a whole step and in the simulator alone."""
    kinds = "log", "reactive"
    env = setup.race({kind: _vector(setup, traffic=kind).step for kind in kinds})
    alone = setup.race({kind: _braking(_vector(setup, traffic=kind)) for kind in kinds})
    return {"reactive_over_log": {"env": env["log"] / env["reactive"], "simulator": alone["log"] / alone["reactive"]}}


def _braking(stepping: Stepping) -> Work:
    """Return work in which the ego brakes, which is when traffic has most to react to."""
    engine, simulator = stepping.engine, stepping.engine.simulator
    plans = torch.zeros(engine.num_envs, engine.planner.poses, 3, device=engine.device)

    def run() -> int:
        simulator.start(engine.specs.slot, engine.specs.first_frame)
        for _ in range(BRAKING_STEPS):
            simulator.step(plans)
        return BRAKING_STEPS

    return run


def _scene_size(setup: Setup) -> Row:
    """Time scoring on scenes with ten times their agents, or their polygons, against the scenes as they are."""
    anchors = scorable_anchors(setup.store, SCENES)
    work, ratios = partial(scoring, anchors=anchors, plans=random_plans(len(anchors)), device=setup.device), {}
    for name, change in {"agents": _more_agents, "polygons": _more_polygons}.items():
        larger = seeded.copy_scenes(setup.store, SCENES, setup.folder / name, change)
        rates = setup.race({"plain": work(setup.store), "larger": work(larger)})
        ratios[name] = rates["plain"] / rates["larger"]
    return {"scoring_time_with_ten_times_the": ratios}


def _more_agents(scene: Scene) -> Scene:
    """Repeat each agent ten times within a few metres, so that the copies are as near to the ego as the first."""
    shifts = np.pad(np.random.default_rng(0).normal(0, 3, (10, 1, 2)), [(0, 0), (0, 0), (0, 4)])
    return replace(scene, bodies=np.tile(scene.bodies, (10, 1)), tracks=np.vstack(scene.tracks + shifts).astype("f4"))


def _more_polygons(scene: Scene) -> Scene:
    """Repeat each polygon ten times in place, so that none can be culled."""
    return replace(scene, road=scene.road._replace(polygons=scene.road.polygons.repeat(10, 0)))


def _worker(setup: Setup) -> Row:
    """Time a call to a worker whose planner does next to no work, with a latent and a memory of UniAD's size."""
    planner = WorkerPlanner(sys.executable, f"{seeded.__file__}:FullDenseWithTracks")
    latent, memory = torch.randn(1, *planner.latent_shape), planner.initial_state(1, torch.device("cpu"))
    rates = setup.race({"call": lambda: len(planner.plan(latent, torch.zeros(1, 8), memory, torch.Generator())[0])})
    planner.close()
    return {"worker_ms_per_call": 1000 / rates["call"]}


STUDIES: dict[str, Callable[[Setup], Row]] = {
    "launches": _launches,
    "long-run": _long_run,
    "traffic": _traffic,
    "scene-size": _scene_size,
    "worker": _worker,
}
