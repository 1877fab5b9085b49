"""What reactive traffic adds to an env step, and how the time to score grows with the agents and the map.

python benchmarks/simulator_costs.py [STORE]
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from flowsim_gym import open_scenes, score_plans
from flowsim_gym.scenes import columns as c
from flowsim_gym.storage.writing import write_store

SCENES, PLANS, FRAME = 15, 64, 4


def median_seconds(calls, rounds):
    """Calls take turns, so that all meet the same load on the machine."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: np.median(values) for name, values in times.items()}


def stepper(store, traffic):
    envs = gym.make_vec("FlowSim-NavSim-v0", 64, scenes=store, traffic=traffic, device="cpu")
    last = [envs.reset(seed=0)[0]]
    return lambda: last.append(envs.step(envs.plan(last.pop()))[0])


def simulator_stepper(store, traffic):
    """Eight steps of the simulator alone, with the ego braking, which is when traffic has most to react to."""
    envs = gym.make_vec("FlowSim-NavSim-v0", 64, scenes=store, traffic=traffic, device="cpu")
    envs.reset(seed=0)
    simulator, plans = envs.engine.simulator, torch.zeros(64, 8, 3)
    slot, frame = simulator.state.slot.clone(), simulator.state.frame.clone()

    def run():
        simulator.start(slot, frame)
        for _ in range(8):
            simulator.step(plans)

    return run


def more_agents(scene):
    """Each agent ten times over, spread by a few metres, so that the copies are as near to the ego as the first."""
    shifts = np.pad(np.random.default_rng(0).normal(0, 3, (10, 1, 2)), [(0, 0), (0, 0), (0, 4)])
    return replace(scene, bodies=np.tile(scene.bodies, (10, 1)), tracks=np.vstack(scene.tracks + shifts).astype("f4"))


def more_map(scene):
    """Each polygon ten times over, in place, so that none can be culled."""
    return replace(scene, road=scene.road._replace(polygons=scene.road.polygons.repeat(10, 0)))


def main():
    store = open_scenes(sys.argv[1] if len(sys.argv) > 1 else "builtin:test")
    report = {}
    for name, make in [("env", stepper), ("simulator", simulator_stepper)]:
        seconds = median_seconds({traffic: make(store, traffic) for traffic in ("log", "reactive")}, 300)
        report[f"reactive_over_log_{name}_step"] = round(seconds["reactive"] / seconds["log"], 2)

    rng, names, anchors = np.random.default_rng(0), store.names[:SCENES], [(n, FRAME) for n in range(SCENES)]
    plans = np.zeros((SCENES, PLANS, 8, 3))
    plans[..., :2] = rng.uniform([0, -1], [14, 1], (SCENES, PLANS, 1, 2)) * c.FRAME_S * np.arange(1, 9)[:, None]
    with tempfile.TemporaryDirectory() as folder:
        for change in (more_agents, more_map):
            scenes = [change(store[n]) for n in range(SCENES)]
            larger = write_store(
                f"{folder}/{change.__name__}", names, lambda _, s=scenes: s, origin="", split="", recipe={}
            )
            calls = {
                key: partial(score_plans, each, anchors, plans, device="cpu")
                for key, each in enumerate([store, larger])
            }
            seconds = median_seconds(calls, 9)
            report[f"scoring_time_with_10x_{change.__name__[5:]}"] = round(seconds[1] / seconds[0], 1)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
