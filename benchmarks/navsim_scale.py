"""Converting and encoding NAVSIM's formats beside the official code, and stepping a store of navtrain's size.

python benchmarks/navsim_scale.py FOLDER

FOLDER needs 14 GB. The Argoverse scenarios and the official code take part where the tests would find them.
"""

import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from threading import Thread

import gymnasium as gym
import numpy as np
import psutil
import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.openscene import CAMERAS, log_frames, write_argoverse, write_filter, write_log, write_sensors
from support.paths import CPU, SHARED
from support.seeded import write_checkpoint
from support.town import town_drive, town_map

from flowsim_gym import Planner, load_planner, open_scenes
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.readers.navsim.convert import convert_navsim
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.shard import pack_scenes
from flowsim_gym.storage.writing import write_shards

# navtrain has 1,192 logs and, going by their names, 670,000 frames. These are logs by their number of frames.
LOGS = {170: 500, 350: 400, 1000: 260, 5800: 32}
RUN, EVERY = 8, 48  # anchors come in runs, and are 16% of the frames
TOWN_SIZE, ENVS, STEPS, OFFICIAL_ANCHORS = 12, 64, 600, 12


class LatentsAlone(Planner):
    """TransFuser's latent without a model, whose memory is not what is being measured."""

    latent_shape, fingerprint = (512, 8, 8), "benchmark"
    encode = decode = None


def write_town(root):
    city, tokens = town_map(TOWN_SIZE), []
    city.write(root / "maps")
    for frames in LOGS:
        log = log_frames(town_drive(f"{frames:05d}", TOWN_SIZE, frames), city, 40, 150)
        write_log(root, log)
        tokens += [frame["token"] for n, frame in enumerate(log) if n % EVERY >= EVERY - RUN]
    return write_filter(root / "split.yaml", tokens=tokens)


def time_converting(root, chosen, out):
    """In one process, reading the map included. NAVSIM reads its map before the clock starts."""
    start = time.perf_counter()
    store = convert_navsim(root, out, chosen, workers=1)
    report = {"anchors": len(store.tokens), "ms_per_anchor": 1000 * (time.perf_counter() - start) / len(store.tokens)}
    if find_spec("navsim"):
        from support.official_data import Official

        official = Official(root, chosen)
        first, *tokens = np.random.default_rng(0).choice(list(store.tokens), OFFICIAL_ANCHORS + 1, replace=False)
        official.cache(first)
        report["official_ms_per_anchor"] = ms_each(lambda: list(map(official.cache, tokens)), tokens)
        report["times_faster"] = report["official_ms_per_anchor"] / report["ms_per_anchor"]
    return report


def time_encoding(root, frames, folder):
    """TransFuser with seeded weights, from files to latents. The official agent plans too, which adds under 1%."""
    frames, checkpoint = frames[3:8], write_checkpoint("transfuser", folder / "transfuser.ckpt")
    for frame in frames:
        write_sensors(root, frame, cameras=CAMERAS)
    chosen = write_filter(folder / "one.yaml", [frames[0]["log_name"]])
    store, planner = convert_navsim(root, folder / "encoded", chosen), load_planner(checkpoint)
    log = SensorLog(store[0], Path(store.sensor_folder))
    with torch.no_grad():
        planner.encode({name: values[None] for name, values in planner.read_sensors(log, 3).items()})
    report = {
        "encoder": planner.fingerprint,
        "read_ms": ms_each(lambda: [planner.read_sensors(log, 3 + n) for n in range(len(frames))], frames),
    }
    report["encode_ms"] = ms_each(lambda: encode_store(store, planner, CPU), frames)
    if find_spec("navsim"):
        from support.official_data import Official, official_agent

        agent = official_agent(checkpoint, False)
        loader = Official(root, chosen, log.folder, agent.get_sensor_config()).loader
        agent.compute_trajectory(loader.get_agent_input_from_token(loader.tokens[0]))
        inputs = map(loader.get_agent_input_from_token, loader.tokens)
        report["official_ms"] = ms_each(lambda: list(map(agent.compute_trajectory, inputs)), frames)
    return report


def ms_each(work, items):
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start) / len(items)


def write_large(small, path):
    """Each of the town's logs many times over, with latents for the anchors and their three frames of history."""
    scenes = list(small)
    kinds = np.random.default_rng(0).permutation(np.repeat(range(len(LOGS)), list(LOGS.values())))

    def make_shards(wanted):
        return ((n, pack_scenes([replace(scenes[kinds[n]], name=f"{n:04d}")])) for n in wanted)

    store = write_shards(path, range(len(kinds)), make_shards, origin="navsim", split="trainval", recipe={})
    named = store.by_scene(store.summary.named)
    offered = [np.any([np.roll(mask, -back) for back in range(4)], 0) for mask in named]
    shape = LatentsAlone.latent_shape
    Latents(store, LatentsAlone.fingerprint).write(
        lambda _, frames: [(frames, np.ones((len(frames), *shape), np.float32))], shape, "benchmark", offered
    )


def time_stepping(path, envs):
    """In a process of its own. Memory counts from when the kernels are loaded."""

    def make(count, **keywords):
        return gym.make_vec("FlowSim-NavSim-v0", count, scenes=path, planner=LatentsAlone(), source="copy", **keywords)

    def watch():
        while True:
            held.append(psutil.Process().memory_info().rss)
            time.sleep(0.005)

    start = time.perf_counter()
    store = open_scenes(path)
    report = {"anchors": int(store.summary.named.sum()), "open_store_s": time.perf_counter() - start}
    start = time.perf_counter()
    small = make(1, pool_mb=1, device="cpu")
    report["make_env_s"] = time.perf_counter() - start
    small.reset(seed=0)
    small.step(small.log_plan())
    del small
    held = [psutil.Process().memory_info().rss]
    Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    (batch := make(envs, device="cpu")).reset(seed=0)
    report["first_reset_s"], start = time.perf_counter() - start, time.perf_counter()
    for _ in range(STEPS):
        batch.step(batch.log_plan())
    report["steps_per_s"] = STEPS * envs / (time.perf_counter() - start)
    return report | {"envs": envs, "pool_windows": batch.engine.pool_windows, "peak_gb": (max(held) - held[0]) / 1e9}


def main():
    folder, report = Path(sys.argv[1]), {}
    if not (folder / "small").exists():
        if (SHARED / "data/av2").is_dir():
            logs = write_argoverse(SHARED / "data/av2", folder / "argoverse")
            report["encoding"] = time_encoding(folder / "argoverse", next(iter(logs.values())), folder)
            report["argoverse"] = time_converting(
                folder / "argoverse", write_filter(folder / "all.yaml"), folder / "av2"
            )
        report["town"] = time_converting(folder / "town", write_town(folder / "town"), folder / "small")
    if not (folder / "large").exists():
        write_large(open_scenes(folder / "small"), folder / "large")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        report["large"] = process.submit(time_stepping, folder / "large", ENVS).result()
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
