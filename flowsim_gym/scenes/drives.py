"""Makes a scene of a logged drive that has no route of its own, on the part of a map around it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import shapely

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.atlas import Excerpt, region_around
from flowsim_gym.scenes.courses import stop_line
from flowsim_gym.scenes.logged import Boxes, logged_agents, logged_ego
from flowsim_gym.scenes.matching import route_under
from flowsim_gym.scenes.polyline import direction
from flowsim_gym.scenes.roadmap import Lane, build_map, closed
from flowsim_gym.scenes.scene import ROUTE_REACH_M, Recording, Scene, assemble_scene

SEAM_M = 0.1  # some cities' drivable area comes in hundreds of pieces


class Drive(NamedTuple):
    time_us: np.ndarray  # (frames,)
    poses: np.ndarray  # (frames, 3), of the rear axle in the map's frame
    motion: np.ndarray  # (frames, 4): vx, vy, ax, ay
    boxes: Boxes
    recording: Recording
    body: int = c.PACIFICA
    lights: Mapping[int, np.ndarray] = {}  # by the map's number of the lane beyond each, its states (frames,)


def rates_of(time_us: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Speed, acceleration and yaw rate, from three or more poses. (3, frames)"""
    time_s = (time_us - time_us[0]) / 1e6
    speed = (np.gradient(poses[:, :2], time_s, axis=0, edge_order=2) * direction(poses[:, c.HEADING])).sum(1)
    return np.array([speed, np.gradient(speed, time_s), np.gradient(np.unwrap(poses[:, c.HEADING]), time_s)])


def motion_of(rates: np.ndarray) -> np.ndarray:
    """`Drive.motion`, without side slip."""
    speed, acceleration, yaw_rate = rates
    return np.column_stack([speed, np.zeros_like(speed), acceleration, speed * yaw_rate])


def scene_of(name: str, drive: Drive, excerpt: Callable[[np.ndarray, np.ndarray], Excerpt]) -> Scene:
    """`excerpt` is a map's, as `Atlas.excerpt`."""
    origin, region = drive.poses[0, :2].round(), region_around(drive.poses)
    ego = logged_ego(drive.time_us, drive.poses, drive.motion, origin)
    ego[:, c.BODY] = drive.body
    bodies, tracks, _ = logged_agents(drive.boxes, slice(0, len(ego)), origin)
    area = excerpt(region, origin)
    bounds = shapely.box(*shapely.total_bounds(region) - [*origin, *origin])  # one area can span a whole city
    drivable = closed(shapely.union_all(shapely.intersection(area.areas, bounds)), SEAM_M)
    if drivable.is_empty:
        raise InputError("It is nowhere near the roads of its map. Check that the map is the log's own.")
    route, route_lanes = route_under(ego[:, :3], area.lanes)
    road = build_map(area.lanes or [_corridor(route)], drivable, area.crossings, area.intersections)
    if not area.lanes:  # planners must not see the corridor's centre line, which is where the human went
        road, route_lanes = road._replace(marks=road.marks[road.marks[:, c.LINE] != c.LANE_CENTRE]), {0}
    lit = {area.number_of[lane]: states for lane, states in drive.lights.items() if lane in area.number_of}
    return assemble_scene(
        name,
        origin=origin,
        ego=ego,
        bodies=bodies,
        tracks=tracks,
        route=route,
        route_lanes=route_lanes,
        road=road,
        drivable=drivable,
        lights=np.reshape([[*stop_line(area.lanes[lane].centre), lane] for lane in lit], (-1, 4)),
        light_states=np.reshape(list(lit.values()), (-1, len(ego))),
        recording=drive.recording,
    )


def _corridor(route: np.ndarray) -> Lane:
    """Stands in for lanes, without which NAVSIM's rules would count all motion as against the traffic."""
    return Lane(route[:, :2], shapely.LineString(route[:, :2]).simplify(0.5).buffer(ROUTE_REACH_M, quad_segs=2))
