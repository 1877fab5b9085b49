"""Compares our speed with the official NAVSIM code's, on data that only the tests' helpers can read or write.

pytest does not run this file; docs/performance.md says how to. The official code takes part where it is importable.
"""

import json
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from support.openscene import CAMERAS, log_frames, write_argoverse, write_filter, write_log, write_sensors
from support.paths import CPU, shared
from support.recorded import ANCHOR, Recordings
from support.seeded import write_checkpoint
from support.town import town_drive, town_map

from flowsim_gym import Planner, load_planner, open_scenes, score_plans
from flowsim_gym.bench.jobs import PLANS
from flowsim_gym.bench.timing import race
from flowsim_gym.command_line import new_app, run_app
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.readers.navsim.convert import convert_navsim
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.shard import pack_scenes
from flowsim_gym.storage.writing import write_shards

# navtrain has 1,192 logs and, going by their names, 670,000 frames. These are logs by their number of frames.
LOGS = {170: 500, 350: 400, 1000: 260, 5800: 32}
RUN, EVERY = 8, 48  # anchors come in runs, and are 16% of the frames
TOWN_SIZE, OFFICIAL_ANCHORS = 12, 12

app = new_app(help=__doc__)


class LatentsAlone(Planner):
    """Has TransFuser's latent but no model, whose memory is not what is being measured. It holds its speed."""

    latent_shape, fingerprint = (512, 8, 8), "benchmark"
    encode = None

    def decode(self, latent, status, state, generator):
        return {"plan": status[:, 4, None, None] * torch.arange(1, 9)[:, None] * torch.tensor([0.5, 0, 0])}, state


def write_town(root):
    city, tokens = town_map(TOWN_SIZE), []
    city.write(root / "maps")
    for frames in LOGS:
        log = log_frames(town_drive(f"{frames:05d}", TOWN_SIZE, frames), city, 40, 150)
        write_log(root, log)
        tokens += [frame["token"] for n, frame in enumerate(log) if n % EVERY >= EVERY - RUN]
    return write_filter(root / "split.yaml", tokens=tokens)


def time_converting(root, chosen, out):
    """Convert in one process, reading the map included. NAVSIM reads its map before the clock starts."""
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
    """Time a seeded TransFuser from files to latents. The official agent plans too, which adds under 1%."""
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
    """Write each of the town's logs many times, with latents for the anchors and their three frames of history."""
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


@app.command()
def convert(folder: Path):
    """Time converting and encoding, and write FOLDER/large, a store of navtrain's size. FOLDER needs 14 GB."""
    root = folder / "argoverse"
    logs = write_argoverse(shared("data/av2"), root)
    report = {
        "encoding": time_encoding(root, next(iter(logs.values())), folder),
        "argoverse": time_converting(root, write_filter(folder / "all.yaml"), folder / "av2"),
        "town": time_converting(folder / "town", write_town(folder / "town"), folder / "small"),
    }
    print(json.dumps(report, indent=2))
    write_large(open_scenes(folder / "small"), folder / "large")


@app.command()
def score(folder: Path, seconds: float = 30.0):
    """Time scoring 64 plans in each recorded scene, on one thread. The scenes are written to FOLDER."""
    torch.set_num_threads(1)
    recordings, official = Recordings(folder), {}
    plans = recordings["plans"][:, np.arange(PLANS) % recordings["plans"].shape[1]]
    anchors = [(scene, ANCHOR) for scene in range(len(plans))]
    if find_spec("navsim"):
        from support.official import VERSION, official_scorer

        scorers = list(map(official_scorer, recordings.data))
        for scorer, data in zip(scorers, recordings.data, strict=True):  # it must have been given the real scene
            np.testing.assert_array_equal(scorer(data["plans"]), data[f"{VERSION}_nc"])
        turns = cycle(map(partial, scorers, plans))
        official[f"official_{VERSION}"] = lambda: len(next(turns)()) / PLANS

    def one_by_one(store):
        return len([score_plans(store, [anchor], plans[[anchor[0]]], device="cpu") for anchor in anchors])

    for name, work in {
        "all_scenes_in_one_call": lambda: len(score_plans(recordings.store, anchors, plans, device="cpu")["pdms"]),
        "a_call_for_each_scene": lambda: one_by_one(recordings.store),
        "first_call_at_an_anchor": lambda: one_by_one(open_scenes(folder)),  # a store opened anew has nothing cached
    }.items():
        rates = race({name: work} | official, seconds, CPU)
        print(json.dumps({f"{key}_ms": round(1000 / rate, 2) for key, rate in rates.items()}))


if __name__ == "__main__":
    run_app(app)
