"""One whole log at 2 Hz, with its map and route."""

from dataclasses import dataclass

import numpy as np
import shapely

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import box_corners, direction
from flowsim_gym.scenes.roadmap import RoadMap
from flowsim_gym.scenes.route import locate

ROUTE_REACH_M = 10.0  # farther than this from its route, the ego has left the part of the map that is kept
ROUTE_END_M = 6.0  # with less route than this ahead of the rear axle, the ego is at the edge of the map
MAP_REACH_M = 60.0


@dataclass(frozen=True)
class Scene:
    """Float32 arrays in metres from `origin`; `columns` names their columns."""

    name: str
    origin: np.ndarray  # (2,), float64, in the data set's own frame
    ego: np.ndarray  # (frames, 7)
    anchors: np.ndarray  # (frames,), bool: an episode may start here
    bodies: np.ndarray  # (agents, 5)
    tracks: np.ndarray  # (rows, 5), the frames FIRST to LAST of each agent in turn
    lights: np.ndarray  # (lights, 3), the middle of the stop line and the heading of its lane
    light_states: np.ndarray  # (lights, frames), uint8
    route: np.ndarray  # (metres, 5)
    road: RoadMap


def track_rows(bodies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The agent and the frame of each row of `Scene.tracks`. (rows,), (rows,)"""
    first, last = bodies[:, [c.FIRST, c.LAST]].astype(int).T
    counts = last - first + 1
    agent = np.arange(len(bodies)).repeat(counts)
    return agent, np.arange(len(agent)) - (counts.cumsum() - counts - first)[agent]


def ego_boxes(ego: np.ndarray) -> np.ndarray:
    """Corners of the ego's box at rear-axle poses (..., 3 or more). (..., 4, 2)"""
    centres = ego[..., :3].copy()
    centres[..., :2] += c.AXLE_TO_CENTRE_M * direction(ego[..., c.HEADING])
    return box_corners(centres, np.array([c.EGO_LENGTH_M, c.EGO_WIDTH_M]))


def assemble_scene(
    name: str,
    *,
    ego: np.ndarray,
    bodies: np.ndarray,
    tracks: np.ndarray,
    route: np.ndarray,
    road: RoadMap,
    drivable: shapely.Geometry,
    origin: np.ndarray | None = None,
    lights: np.ndarray | None = None,
    light_states: np.ndarray | None = None,
) -> Scene:
    """A scene from a reader's arrays: places the ego (frames, 6) on its route, and finds the anchors."""
    along, aside = locate(route, ego)
    corners = ego_boxes(ego)
    anchors = shapely.contains_xy(drivable, corners[..., 0], corners[..., 1]).all(1)
    anchors &= (aside < ROUTE_REACH_M / 2) & (along < len(route) - 2 * ROUTE_END_M)
    agent, frame = track_rows(bodies)
    near = np.linalg.norm(tracks[:, :2] - ego[frame, :2], axis=1) < c.EGO_LENGTH_M + bodies[agent, :2].sum(1) / 2
    others = shapely.polygons(box_corners(tracks[near, :3], bodies[agent[near], :2]))
    anchors[frame[near][shapely.intersects(shapely.polygons(corners)[frame[near]], others)]] = False
    return Scene(
        name=name,
        origin=np.zeros(2) if origin is None else origin.astype(np.float64),
        ego=np.column_stack([ego, along]).astype(np.float32),
        anchors=anchors,
        bodies=bodies.astype(np.float32),
        tracks=tracks.astype(np.float32),
        lights=np.zeros((0, 3), np.float32) if lights is None else lights.astype(np.float32),
        light_states=np.zeros((0, len(ego)), np.uint8) if light_states is None else light_states.astype(np.uint8),
        route=route,
        road=road.near(route[::15, :2], MAP_REACH_M),
    )
