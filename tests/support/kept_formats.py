"""Stores and models as earlier releases wrote them. After raising a format's version, add an archive.

To do that, run `python -m support.kept_formats` in tests/.
The archives in formats/ are never changed or removed. Their weights repeat, so that they pack into a few kilobytes.
"""

import json
import tarfile
import tempfile
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch

from flowsim_gym import SceneEdit, load_planner, make_scene, save_edits, save_planner, save_scenes, score_plans
from flowsim_gym.env.adversary_policy import AdversaryPolicy, load_adversary
from flowsim_gym.latent import scene_conditions as cond
from flowsim_gym.latent.checkpoints import load_predictor, save_predictor
from flowsim_gym.latent.learned import ARCHITECTURES as PREDICTORS
from flowsim_gym.latent.learned import LearnedPredictor
from flowsim_gym.latent.network import Sizes
from flowsim_gym.planners import loading as checkpoints
from flowsim_gym.planners.base import fresh_start
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.latent_spec import Grid, LatentSpace
from flowsim_gym.readers.navsim.convert import convert_navsim
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import cameras_of
from flowsim_gym.scenes.heights import box_heights, world_from_ego
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.sim import raster
from flowsim_gym.sim.adversary_view import FEATURES
from flowsim_gym.storage import latents, shard
from flowsim_gym.storage.store import Store
from flowsim_gym.weights import format as weights
from flowsim_gym.world import sensor
from flowsim_gym.world.generator import generate
from support.conditions import Conditions
from support.openscene import log_frames, write_log
from support.roads import CPU, straight
from support.town import town_drive, town_map
from support.toys import Dawdler

FOLDER = Path(__file__).with_name("formats")
NEWEST = FOLDER / f"store-{shard.VERSION}-latents-{latents.VERSION}-weights-{weights.VERSION}.tar.xz"
ARRAYS = [
    *["origin", "look", "ego", "anchors", "bodies", "tracks", "lights", "light_states", "route", "centre_line"],
    *["road.marks", "road.edges", "road.polygons", "road.links", "overlay.bodies", "overlay.tracks", "overlay.hidden"],
    *["overlay.originals", "overlay.frames", "overlay.spoiled", "overlay.scripted", "recording.commands"],
    *["courses.of_frame", "courses.lanes", "courses.centres", "courses.reds", "courses.sizes"],
    *["vehicle", "guarded_lanes", "viewpoints", "road.lanes", "road.centres", "road.neighbours"],
]


def pattern(*shape, start=0):
    """Values from -1 to 1 that look random, and are the same on every machine."""
    steps = torch.arange(int(np.prod(shape))) + start
    return (steps**2 % 251 / 128 - 1).reshape(shape)


def sketch(values):
    """A few numbers that change with any of the values, or with their order."""
    values = np.asarray(values, float)
    return [*values.shape, values.sum() / max(values.size, 1), (values * pattern(*values.shape).numpy()).sum() / 100]


@torch.no_grad()
def read(folder):
    """What this release makes of an archive's files."""
    found, planner = {}, load_planner(folder / "compact-sparse.planner")
    for store in map(Store, [folder / "edited", folder / "recorded"]):
        scene, name = store[0], store.path.name
        found |= {f"{name} {key}": sketch(attrgetter(key)(scene)) for key in ARRAYS}
        found[f"{name} header"] = repr([store.names, store.origin, store.split, store.tokens])
        found[f"{name} columns"] = sketch([*scene.ego[:, c.SPEED], *scene.bodies[:, c.KIND], *scene.tracks[:, c.VX]])
        plans = [[straight(speed, aside) for speed in (0, 6, 14) for aside in (0, 9)]]
        found[f"{name} scores"] = score_plans(store, [(0, 3)], plans, reference_progress_m=[30])["pdms"][0].tolist()
    found["sensor"] = SensorLog(scene, Path("sensors")).path("CAM_F0", 3).as_posix()
    if (folder / "timed").exists():
        found |= read_timed(Store(folder / "timed"))
    stored = open_latents(Store(folder / "edited"), planner)
    found |= {"latents": sketch(stored.read(0, 0, 33)), "encoded": sketch(stored.encoded[0])}
    for file in folder.glob("compact-*.planner"):
        planner = load_planner(file)
        latent = planner.encode({"bev": pattern(1, sensor.CHANNELS, sensor.PIXELS, sensor.PIXELS)})
        plan = planner.plan(latent, pattern(1, 8), *fresh_start(planner, latent))[0]
        found |= {file.name: sketch(latent) + plan.ravel().tolist(), f"{file.name} encoder": planner.fingerprint}
    found["tuned"] = [load_planner(Dawdler(), weights=folder / "own.planner").speed.item()]
    for file in folder.glob("*.predictor"):
        picture, agents = pattern(1, 16, 16, raster.CHANNELS).abs(), pattern(1, 4, cond.AGENT_FEATURES)
        predictor, given = load_predictor(file), Conditions(picture, agents, pattern(1, cond.EGO_FEATURES))
        found[file.name] = sketch(predictor.predict(pattern(1, 32, 8, 8), given, pattern(1, 32, 8, 8, start=9)))
        found[f"{file.name} range"] = [*predictor.gaps_s, predictor.max_distance_m]
    return found | {"adversary": load_adversary(folder / "adversary", CPU)(pattern(1, FEATURES))[0].tolist()}


def read_timed(store):
    """What this release makes of a log with its own times, heights and a camera. Version 1 has none."""
    scene, phases = store[0], store.all_frames
    found = {"timed header": repr([store.splits, store.mapped.tolist(), phases.names, phases.identity])}
    found["timed pose"] = world_from_ego(scene, 1).ravel().tolist() + scene.vehicle.tolist()
    found["timed camera"] = sketch(cameras_of(scene)["front"].ego_from_camera)
    found["timed latents"] = sketch(latents.Latents(phases, "kept").read(1, 0, 3))
    for each in [scene, *phases]:
        found[each.name] = [*sketch(each.ego), *sketch(each.tracks), *sketch(box_heights(each))]
        found[f"{each.name} files"] = repr(SensorLog(each, Path()).files)
    return found


def write_timed(path):
    time_s, frames = np.arange(12) * 0.21, np.arange(12)
    ego = {"t": time_s, "x": 5 * time_s, "y": 0 * time_s, "heading": 0 * time_s, "z": time_s, "pitch": time_s / 50}
    car = {"track": "car", "kind": "vehicle", "y": 4, "heading": 0, "length": 4, "width": 2, "height": 1.4}
    boxes = {key: [value] * 12 for key, value in car.items()} | {"frame": frames, "x": 7 * time_s, "z": 1 + time_s}
    mount = [[0, 0, 1, 1.5], [-1, 0, 0, 0], [0, -1, 0, 1.6], [0, 0, 0, 1]]
    rig = {"front": {"width": 64, "height": 32, "intrinsics": np.diag([50, 50, 1]), "ego_from_camera": mount}}
    files = {"front": [f"{frame}.jpg" for frame in frames]}
    scene = make_scene("timed", ego, boxes, None, sensor_files=files, rig=rig, split="val", ego_length_m=4.2)
    phases = save_scenes(path, [scene], split="train", sensor_folder="/sensors").all_frames
    latents.Latents(phases, "kept").write(lambda _, at: [(at, pattern(len(at), 2, 2, 2).numpy())], (2, 2, 2), "kept")


def patterned(module):
    for start, weight in enumerate(module.parameters()):
        weight.data = pattern(*weight.shape, start=start) * (weight[0].numel() ** -0.5 if weight.ndim else 1)
    return module


def write(folder, scratch):
    for name, kind in checkpoints.ARCHITECTURES.items():
        save_planner(patterned(kind()), folder / f"{name}.planner", steps=0)
    save_planner(patterned(Dawdler()), folder / "own.planner")
    fingerprint = load_planner(folder / "compact-sparse.planner").fingerprint
    for name in PREDICTORS:
        sizes = Sizes(name, width=8, blocks=1, grid_pixels=16, map_pixels=8)
        predictor = patterned(LearnedPredictor(LatentSpace(Grid(32, 8, 8)), cond.Layout(16, agents=4), [sizes]))
        predictor.fingerprint, predictor.gaps_s, predictor.max_distance_m = fingerprint, (-8.0, 8.0), 100.0
        save_predictor(predictor, folder / f"{name}.predictor", steps=0)
    adversary = patterned(AdversaryPolicy(*([torch.nn.Linear(FEATURES, n)] for n in (2, 1))))
    weights.save_weights(folder / "adversary", "adversary", adversary.state_dict(), widths=[[2], [1]], training={})

    def encode(_, frames):
        yield frames, pattern(len(frames), 32, 8, 8).numpy()

    parent = generate(scratch / "generated", 1, seed=2)
    latents.Latents(parent, fingerprint).write(encode, (32, 8, 8), "kept", [np.arange(33) % 3 < 2])
    save_edits(folder / "edited", SceneEdit(parent, 0).move(0, left_m=1).remove(1).add(parent[0].ego[9, :3]))
    (city := town_map(2)).write(scratch / "maps")
    write_log(scratch, log_frames(town_drive("town", 2, 15, crowd=4), city))
    convert_navsim(scratch, folder / "recorded", maps=scratch / "maps")
    write_timed(folder / "timed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(kept := Path(temporary, "kept"), Path(temporary))
        (kept / "expected.json").write_text(json.dumps(read(kept)))
        with tarfile.open(NEWEST, "x:xz") as archive:
            archive.add(kept, ".")
