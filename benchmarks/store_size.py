"""What a larger store, and a long run, do to the vector env's rate and memory.

    python benchmarks/store_size.py FOLDER

The stores are generated in FOLDER, which needs 2 GB. The smallest fits in the pool; the others are 4 and 37 pools.
"""

import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch

from flowsim_gym import load_planner
from flowsim_gym.bench.stepping import vector
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.world.generator import generate

SCENES, ENVS, POOL_MB = (100, 500, 5000), 64, 50
ROUNDS, CALLS, LONG_RUN = 4, 320, 1_000_000  # a round spans two swaps of the pool


def rates(folders):
    """By turns. Each round waits for the pool's reader, so that it pays for its own."""
    runs, steps, seconds = {}, dict.fromkeys(folders, 0), dict.fromkeys(folders, 0.0)
    for turn in range(ROUNDS + 1):
        for scenes, folder in folders.items():
            engine, step = runs[scenes] = runs.get(scenes) or vector(ENVS, scenes=folder, pool_mb=POOL_MB)
            start, done = time.perf_counter(), sum(int(step()) for _ in range(CALLS if turn else 20))
            if engine._pool._upcoming:
                engine._pool._upcoming.result()
            steps[scenes] += done * (turn > 0)
            seconds[scenes] += (time.perf_counter() - start) * (turn > 0)
    return {scenes: round(steps[scenes] / seconds[scenes]) for scenes in folders}


def memory_mb(folder, steps, parts):
    """The most that the process holds in each part of a run."""
    step, process, peaks = vector(ENVS, scenes=folder, pool_mb=POOL_MB).step, psutil.Process(), []
    for _ in range(parts):
        done = peak = 0
        while done < steps / parts:
            done, peak = done + int(step()), max(peak, process.memory_info().rss)
        peaks.append(round(peak / 1e6))
    return peaks


def alone(job, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


if __name__ == "__main__":
    folders = {scenes: Path(sys.argv[1], str(scenes)) for scenes in SCENES}
    for scenes, folder in folders.items():
        encode_store(generate(folder, scenes, 0), load_planner(), torch.device("cpu"))
    print(json.dumps({"steps_per_s": alone(rates, folders)}), flush=True)
    peaks = {scenes: alone(memory_mb, folder, 40_000, 1)[0] for scenes, folder in folders.items()}
    print(json.dumps({"peak_mb": peaks}), flush=True)
    print(json.dumps({"peak_mb_in_each_tenth_of_a_million_steps": alone(memory_mb, folders[SCENES[1]], LONG_RUN, 10)}))
