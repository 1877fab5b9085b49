"""Seeded rollouts through the public interface, whose results a change that should keep behaviour must not move.

After a change that is meant to move them, record them anew with `python -m support.golden` in tests/, and say in the
changelog what moved.
"""

import json
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import flowsim_gym
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.world.generator import generate

RECORD = Path(__file__).with_name("golden.json")
SPARSE, DENSE, STEPS = "FlowSim-NavSim-v0", "FlowSim-NuScenes-v0", 12
SINGLE = {
    "sparse": (SPARSE, {}),
    "dense": (DENSE, {}),
    "true latents": (SPARSE, {"source": "sensor", "traffic": "log"}),
    "autoregressive": (SPARSE, {"protocol": "autoregressive", "reward": "epdms"}),
    "warped": (DENSE, {"source": "warp", "protocol": "anchored", "horizon_s": 2}),
}
BATCHED = {
    "next step": {"horizon_s": (1, 3)},
    "streaming": {"pool_mb": 3, "horizon_s": 2, "autoreset_mode": "SameStep"},
    "hazards": {"hazards": 20, "favour_failures": 5, "horizon_s": (2, 4)},
    "attacked": {"adversary": lambda views: views[:, :2].tanh(), "adversaries": 2, "attacked_share": 0.7},
}


def trace(observation, reward, info):
    """The numbers of one step that are compared. (envs, 14)"""
    latent = np.asarray(observation["latent"]).reshape(np.size(reward), -1)
    facts = [info[key] for key in ("frame", "progress_m", "anchor_distance_m")]
    return np.column_stack([reward, *facts, latent.mean(1), latent.std(1), observation["status"].reshape(-1, 8)])


def single(store, name, keywords):
    env, steps = gym.make(name, scenes=store, device="cpu", **keywords), []
    observation, info = env.reset(seed=1)
    for _ in range(STEPS):
        observation, reward, *_, info = env.step(env.unwrapped.plan(observation))
        steps.append(trace(observation, reward, info))
        if info["end"]:
            observation, info = env.reset()
    return np.array(steps)


def batched(store, keywords):
    envs, steps = gym.make_vec(SPARSE, 4, scenes=store, device="cpu", **keywords), []
    observation, _ = envs.reset(seed=2)
    for number in range(STEPS):
        observation, reward, *_, info = envs.step(envs.plan(observation))
        steps.append(trace(observation, reward, info))
        if number == 2:
            observation, _ = envs.fork([0, 0, 2, 3], seed=5)
    return np.array(steps)


def game(store):
    envs, steps = flowsim_gym.parallel_vector_env(3, ego="planner", scenes=store, device="cpu"), []
    envs.reset(seed=3)
    for _ in range(STEPS):
        views, rewards, *_ = envs.step({"adversary_0": np.tile([0.5, 0.1], (3, 1))})
        steps.append(np.column_stack([rewards["adversary_0"], views["adversary_0"].mean(1)]))
    return np.array(steps)


def rollouts(store):
    """Return each rollout's numbers, by name, on the `store` fixture's scenes."""
    found = {name: single(store, *task) for name, task in SINGLE.items()}
    return found | {name: batched(store, keywords) for name, keywords in BATCHED.items()} | {"game": game(store)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scenes = generate(folder, 32, seed=7)
        for planner in ("compact-sparse", "compact-dense"):
            encode_store(scenes, flowsim_gym.load_planner(planner), torch.device("cpu"))
        recorded = {name: values.round(3).tolist() for name, values in rollouts(scenes).items()}
    RECORD.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
