"""Windows: the stretches of a log that episodes play in, as dense arrays."""

from typing import Any, NamedTuple

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import arc_lengths, within_reach
from flowsim_gym.scenes.roadmap import SCORED_REACH_M, SEEN_REACH_M
from flowsim_gym.scenes.route import RUN_ON_M
from flowsim_gym.scenes.scene import NO_EDITS, Scene, landmarks, track_rows, track_starts

MAX_STEPS = 40  # the longest episode
WINDOW_ANCHORS = 40  # window k serves the anchors from frame 40 k on
HISTORY_FRAMES = 8
SCORED_FRAMES = 10  # a plan is scored against this much of the future


class Window(NamedTuple):
    """A stretch of a scene, whose frames count from its own first.

    The fields are arrays on the host, and tensors with a leading slot axis in a `SceneBatch`.
    """

    look: Any  # (1,)
    ego: Any  # (frames, 11)
    bodies: Any  # (agents, 8)
    tracks: Any  # (agents, frames, 7)
    lights: Any  # (lights, 4)
    light_states: Any  # (lights, frames)
    route: Any  # (metres, 7)
    marks: Any  # (marks, 6)
    edges: Any  # (edges, 4)
    polygons: Any  # (polygons, 8)
    links: Any  # (links, 2)
    centre_line: Any  # (points, 3)
    touched: Any  # (frames,), bool: an edit makes this frame differ from the log
    commands: Any  # (frames,), as logged, or UNSAID
    vehicle: Any  # (4,): the ego's LENGTH, WIDTH, WHEELBASE and AXLE_TO_CENTRE
    viewpoints: Any  # (frames, 3), the ego's pose from which each frame's sensors were recorded


def window_spans(frames: int) -> list[tuple[int, int]]:
    """Return the first frame and the end of each window of a log."""
    length = WINDOW_ANCHORS + MAX_STEPS + SCORED_FRAMES
    return [(max(at - HISTORY_FRAMES, 0), min(at + length, frames)) for at in range(0, frames, WINDOW_ANCHORS)]


def rows_within(bodies: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the agents that exist at some frame from `start` to `stop`."""
    return np.flatnonzero((bodies[:, c.FIRST] < stop) & (bodies[:, c.LAST] >= start))


def cut_window(scene: Scene, start: int, stop: int, edits: bool = True) -> Window:
    """Cut frames `start` to `stop` out of a scene, with the agents, route and map that they need."""
    overlay, logged = scene.overlay if edits else NO_EDITS, len(scene.bodies)
    bodies = np.zeros((logged + len(overlay.bodies), c.SCRIPTED + 1), np.float32)
    bodies[:, : c.ORIGINAL], bodies[overlay.hidden, c.HIDDEN] = np.vstack([scene.bodies, overlay.bodies]), 1
    bodies[logged + overlay.scripted, c.SCRIPTED] = 1
    kept = rows_within(bodies, start, stop)
    first_rows = track_starts(bodies)[kept] + start
    row_of = np.full(len(bodies) + 1, -1)  # the last entry answers for "no original"
    row_of[kept] = np.arange(len(kept))
    bodies[:, c.ORIGINAL] = row_of[np.append(np.arange(logged), overlay.originals)]
    bodies = bodies[kept]
    bodies[:, c.FIRST : c.LAST + 1] = bodies[:, c.FIRST : c.LAST + 1].clip(start, stop - 1) - start
    tracks = np.zeros((len(kept), stop - start, c.PATH_M + 1), np.float32)
    agent, frame = track_rows(bodies)
    rows = np.vstack([scene.tracks, overlay.tracks]) if len(overlay.tracks) else scene.tracks
    tracks[agent, frame, : c.PATH_M] = rows[first_rows[agent] + frame]
    tracks[..., c.PATH_M] = arc_lengths(tracks[..., :2])  # only differences between FIRST and LAST are read

    ego, route, line, road = scene.ego[start:stop].copy(), scene.route, scene.centre_line, scene.road.without_lanes()
    lights, light_states = scene.lights, scene.light_states[:, start:stop]
    if stop - start < len(scene.ego):
        behind, ahead = max(int(ego[:, c.ROUTE_M].min() - SEEN_REACH_M), 0), int(ego[:, c.ROUTE_M].max() + RUN_ON_M)
        first, last = np.searchsorted(line[:, 2], [behind, ahead])
        route, line = route[behind:ahead], line[max(first - 1, 0) : last + 1].copy()
        line[:, 2] -= behind
        ego[:, c.ROUTE_M] -= behind
        road = road.near(points := landmarks(route, ego))
        near = within_reach(points, lights[:, :2], lights[:, :2], SCORED_REACH_M)
        lights, light_states = lights[near], light_states[near]
    touched = np.zeros(len(scene.ego), bool)
    touched[overlay.frames] = True
    said = scene.recording.commands[start:stop]
    commands = said if len(said) else np.full(len(ego), c.UNSAID, np.int32)
    viewpoints = (scene.viewpoints if len(scene.viewpoints) else scene.ego)[start:stop, :3].copy()
    place = route, road.marks, road.edges, road.polygons, road.links, line
    touched, vehicle = touched[start:stop], scene.vehicle
    return Window(scene.look, ego, bodies, tracks, lights, light_states, *place, touched, commands, vehicle, viewpoints)
