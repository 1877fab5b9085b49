"""Small scenes to order, on a straight road along x with two lanes forwards (y = 0 and 3.5) and one back (y = 7)."""

import numpy as np
import shapely
import torch

from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.roadmap import Lane, build_map
from flowsim_gym.scenes.route import build_route
from flowsim_gym.scenes.scene import assemble_scene
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.writing import write_store

CPU = torch.device("cpu")
JOINT_X = 100.0  # where each forward lane runs on into its successor
SIZES = {c.VEHICLE: (4.5, 2.0), c.CYCLIST: (2.0, 0.7), c.PEDESTRIAN: (0.7, 0.7), c.STATIC: (0.5, 0.5)}


def agent(x, y=0.0, vx=0.0, vy=0.0, kind=c.VEHICLE, first=0):
    """At constant velocity; x and y are where it is, or would be, at frame 0."""
    return x, y, vx, vy, kind, first


def road_scene(*agents, speed=10.0, x=0.0, y=0.0, heading=0.0, frames=25, red_at=None, length=400.0, name="road"):
    def lane(start, end, y, *successors):
        centre = np.array([[start, y], [end, y]], float)
        return Lane(centre, shapely.LineString(centre).buffer(1.75, cap_style="flat"), 12.0, list(successors))

    lanes = [lane(-100, JOINT_X, 0, 1), lane(JOINT_X, length, 0), lane(-100, JOINT_X, 3.5, 3)]
    lanes += [lane(JOINT_X, length, 3.5), lane(length, -100, 7)]
    drivable = shapely.box(-100, -2.5, length, 9.5)
    time_s = np.arange(frames) * c.FRAME_S
    ego = np.tile([x, y, heading, speed, 0.0, 0.0], (frames, 1))
    ego[:, :2] += speed * time_s[:, None] * [np.cos(heading), np.sin(heading)]
    bodies, tracks = [np.zeros((0, 5))], [np.zeros((0, 6))]
    for ax, ay, vx, vy, kind, first in agents:
        bodies.append([*SIZES[kind], kind, first, frames - 1])
        tracks.append([[ax + vx * t, ay + vy * t, np.arctan2(vy, vx), vx, vy, 1] for t in time_s[first:]])
    lights = (
        {} if red_at is None else {"lights": np.array([[red_at, 0, 0, 1]]), "light_states": np.full((1, frames), c.RED)}
    )
    return assemble_scene(
        name,
        ego=ego,
        bodies=np.vstack(bodies),
        tracks=np.vstack(tracks),
        route=build_route(np.array([[-100.0, 0], [length, 0]]), 12.0),
        route_lanes=range(4),
        road=build_map(lanes, drivable),
        drivable=drivable,
        **lights,
    )


def simulate(*scenes, reactive=False, frame=0, adversary_slots=0):
    scene_batch = SceneBatch(CPU, [cut_window(scene, 0, len(scene.ego)) for scene in scenes])
    simulator = Simulator(scene_batch, len(scenes), reactive=reactive, adversary_slots=adversary_slots)
    simulator.start(torch.arange(len(scenes)), torch.full((len(scenes),), frame))
    return simulator


def straight(speed, aside_m=0.0):
    """A plan at constant speed that ends `aside_m` to the left. (8, 3)"""
    plan = np.zeros((8, 3), np.float32)
    plan[:, 0], plan[:, 1] = speed * c.FRAME_S * np.arange(1, 9), np.linspace(aside_m / 8, aside_m, 8)
    plan[:, 2] = np.arctan2(aside_m, abs(speed) * 4)
    return plan


def store_of(path, scenes, planner=None):
    names = [scene.name for scene in scenes]
    store = write_store(path, names, lambda indices: [scenes[i] for i in indices], origin="test", split="", recipe={})
    return encode_store(store, planner, CPU).store if planner else store
