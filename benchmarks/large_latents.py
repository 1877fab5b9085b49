"""Latents of UniAD's size: what a worker adds to a step, and the memory of encoding and of training on them.

python benchmarks/large_latents.py FOLDER

FOLDER needs 10 GB. The planner is a stand-in that does next to no work; the predictor is the full-size one.
"""

import json
import resource
import shutil
import sys
import time
from pathlib import Path

import torch

import flowsim_gym

SHAPE, CPU = (256, 200, 200), torch.device("cpu")


class Idle(flowsim_gym.Planner):
    latent_shape, latent_reach_m, poses, fingerprint, has_gradient = SHAPE, 51.2, 6, "idle", False
    sensor_range_m = latent_reach_m
    reads_builtin_sensor = True

    def encode(self, sensors):
        return torch.nn.functional.interpolate(sensors["bev"], SHAPE[1:])[:, torch.arange(SHAPE[0]) % 12]

    def initial_state(self, batch, device):
        return {"tracks": torch.zeros(batch, 300, 1555)}  # as large as UniAD's

    def decode(self, latent, status, state, generator):
        return {"plan": latent[:, :6, 0, :3].clone()}, state


def worker():
    import psutil

    planner = flowsim_gym.WorkerPlanner(sys.executable, f"{__file__}:Idle")
    given = torch.randn(1, *SHAPE), torch.zeros(1, 8), planner.initial_state(1, CPU), torch.Generator()
    planner.plan(*given)
    both, times_s = [psutil.Process(), *psutil.Process().children()], []
    cpu_s = -sum(sum(each.cpu_times()[:2]) for each in both)
    for _ in range(50):
        start = time.perf_counter()
        planner.plan(*given)
        times_s.append(time.perf_counter() - start)
    cpu_s += sum(sum(each.cpu_times()[:2]) for each in both)
    return {"median_ms": 1000 * sorted(times_s)[25], "cpu_ms": 1000 * cpu_s / 50}


def encode(folder, scenes):
    from flowsim_gym.planners.encoding import encode_store
    from flowsim_gym.world.generator import generate

    latents = encode_store(generate(folder, scenes, 0), Idle(), CPU)
    return {"store_gb": sum(file.stat().st_size for file in latents.folder.iterdir()) / 1e9, "peak_gb": peak_gb()}


def train(folder, batch, steps):
    from flowsim_gym.latent.recipes import training_settings
    from flowsim_gym.latent.training import train_predictor
    from flowsim_gym.training.run import Run

    peaks_gb, advance = [], Run.advance
    Run.advance = lambda *given: (advance(*given), peaks_gb.append(round(peak_gb(), 2)))
    settings = training_settings(Idle(), batch=batch, steps=steps, validation_share=0.0)
    report = train_predictor(flowsim_gym.open_scenes(folder), Idle(), folder / f"{batch}.safetensors", settings, CPU)
    return {"batch": batch, "parameters": report["parameters"], "peak_gb_after_each_step": peaks_gb}


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def alone(job, *arguments):
    """In a process of its own, so that the peak is the job's."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(json.dumps({job.__name__: pool.submit(job, *arguments).result()}), flush=True)


if __name__ == "__main__":
    alone(worker)
    for count, runs in {2: [(2, 3), (8, 2)], 12: [(2, 12)]}.items():
        store = Path(sys.argv[1], f"{count} scenes")
        alone(encode, store, count)
        for run in runs:
            alone(train, store, *run)
        shutil.rmtree(store)
