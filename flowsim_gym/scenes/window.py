"""Windows: the stretches of a log that episodes play in, as dense arrays."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import arc_lengths
from flowsim_gym.scenes.route import RUN_ON_M
from flowsim_gym.scenes.scene import MAP_REACH_M, Scene, track_rows

MAX_STEPS = 40  # the longest episode
WINDOW_ANCHORS = 40  # window k serves the anchors from frame 40 k on
HISTORY_FRAMES = 8


class Window(NamedTuple):
    """Frames count from the window's first. Arrays on the host; tensors with a leading slot axis in a bank."""

    seed: Any  # (1,), fixes how the scene looks to the sensors
    ego: Any  # (frames, 7)
    bodies: Any  # (agents, 5)
    tracks: Any  # (agents, frames, 6)
    lights: Any  # (lights, 3)
    light_states: Any  # (lights, frames)
    route: Any  # (metres, 5)
    marks: Any  # (marks, 6)
    edges: Any  # (edges, 4)
    polygons: Any  # (polygons, 8)
    links: Any  # (links, 2)


def window_spans(frames: int) -> list[tuple[int, int]]:
    """The first frame and the end of each window of a log."""
    starts = range(0, frames, WINDOW_ANCHORS)
    return [(max(start - HISTORY_FRAMES, 0), min(start + WINDOW_ANCHORS + MAX_STEPS, frames)) for start in starts]


def cut_window(scene: Scene, start: int, stop: int) -> Window:
    """Frames `start` to `stop` of a scene, with the agents, route and map that they need."""
    agent, frame = track_rows(scene.bodies)
    inside = (frame >= start) & (frame < stop)
    kept, agent = np.unique(agent[inside], return_inverse=True)
    bodies = scene.bodies[kept]
    bodies[:, c.FIRST :] = bodies[:, c.FIRST :].clip(start, stop - 1) - start
    tracks = np.zeros((len(kept), stop - start, 6), np.float32)
    tracks[agent, frame[inside] - start, : c.PATH_M] = scene.tracks[inside]
    tracks[..., c.PATH_M] = arc_lengths(tracks[..., :2])  # only differences between FIRST and LAST are read

    ego, route, road = scene.ego[start:stop].copy(), scene.route, scene.road
    if stop - start < len(scene.ego):
        behind = max(int(ego[:, c.ROUTE_M].min() - MAP_REACH_M), 0)
        route = route[behind : int(ego[:, c.ROUTE_M].max() + RUN_ON_M)]
        ego[:, c.ROUTE_M] -= behind
        road = road.near(route[::15, :2], MAP_REACH_M)
    seed = np.array([zlib.crc32(scene.name.encode())], np.int64)
    return Window(seed, ego, bodies, tracks, scene.lights, scene.light_states[:, start:stop], route, *road)
