"""Makes a scene of a logged drive that has no route of its own, on the part of a map around it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import shapely

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.atlas import Excerpt, region_around
from flowsim_gym.scenes.courses import stop_line
from flowsim_gym.scenes.logged import Boxes, logged_agents, logged_ego
from flowsim_gym.scenes.matching import route_under
from flowsim_gym.scenes.polyline import direction
from flowsim_gym.scenes.roadmap import Lane, build_map, closed, open_ground
from flowsim_gym.scenes.route import build_route
from flowsim_gym.scenes.scene import ROUTE_REACH_M, Recording, Scene, assemble_scene
from flowsim_gym.scenes.timing import fit_motion
from flowsim_gym.scenes.vehicle import PACIFICA, ZOE, Vehicle

HEADWAY_M = 1.0  # the least distance between the poses that make the route of a scene without a map
SEAM_M = 0.1  # some cities' drivable area comes in hundreds of pieces

type MapExcerpt = Callable[[np.ndarray, np.ndarray], Excerpt]


class Drive(NamedTuple):
    """A log as it was recorded."""

    time_us: np.ndarray  # (frames,)
    poses: np.ndarray  # (frames, 3), of the rear axle in the map's frame
    motion: np.ndarray  # (frames, 4): vx, vy, ax, ay
    boxes: Boxes
    recording: Recording
    vehicle: Vehicle = PACIFICA
    lights: Mapping[int, np.ndarray] = {}  # by the map's number of the lane beyond each, its states (frames,)
    ego_heights: np.ndarray | None = None  # (frames, 3): z, pitch and roll, or NaN where unknown
    split: str | None = None  # the log's own, where its source says


def rates_of(time_us: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Return the speed, the acceleration and the yaw rate that three or more poses show. (3, frames)"""
    time_s = (time_us - time_us[0]) / 1e6
    speed = (np.gradient(poses[:, :2], time_s, axis=0, edge_order=2) * direction(poses[:, c.HEADING])).sum(1)
    return np.array([speed, np.gradient(speed, time_s), np.gradient(np.unwrap(poses[:, c.HEADING]), time_s)])


def fitted_rates(times_s: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Return what `rates_of` does, for poses at any rate and with noise. (3, frames)"""
    first, second = fit_motion(times_s, np.column_stack([poses[:, :2], np.unwrap(poses[:, c.HEADING])]))
    ahead = direction(poses[:, c.HEADING])
    return np.array([(first[:, :2] * ahead).sum(1), (second[:, :2] * ahead).sum(1), first[:, c.HEADING]])


def motion_of(rates: np.ndarray) -> np.ndarray:
    """Turn speed, acceleration and yaw rate into `Drive.motion`, with no side slip. (frames, 4)"""
    speed, acceleration, yaw_rate = rates
    return np.column_stack([speed, np.zeros_like(speed), acceleration, speed * yaw_rate])


def scene_of(name: str, drive: Drive, excerpt: MapExcerpt | None) -> Scene:
    """Return the scene of a drive at 2 Hz. `excerpt` is a map's, as `Atlas.excerpt`, or None if there is no map."""
    origin = origin_of(drive)
    ego = logged_ego(drive.time_us, drive.poses, drive.motion, origin, drive.vehicle)
    ego[:, c.BODY] = drive.vehicle == ZOE
    bodies, tracks, _, box_heights = logged_agents(drive.boxes, slice(0, len(ego)), origin)
    return assemble_scene(
        name,
        origin=origin,
        ego=ego,
        bodies=bodies,
        tracks=tracks,
        recording=drive.recording,
        vehicle=drive.vehicle,
        split=drive.split,
        ego_heights=drive.ego_heights,
        box_heights=box_heights,
        **surroundings(ego, origin, drive.lights, excerpt),
    )


def origin_of(drive: Drive) -> np.ndarray:
    """Return the point of the map from which the drive's scene measures. (2,)"""
    return drive.poses[0, :2].round()


def surroundings(
    ego: np.ndarray, origin: np.ndarray, lights: Mapping[int, np.ndarray], excerpt: MapExcerpt | None
) -> dict[str, Any]:
    """Return the road, the route and the lights around a `Scene.ego`, as arguments of `assemble_scene`."""
    if excerpt is None:
        route, _ = route_under(_headway(ego[:, :3]), [])
        # Nothing is known of the speed limit, so whatever speed the logged driver reached is allowed.
        if (fastest_mps := ego[:, c.SPEED].max()) > c.UNPOSTED_LIMIT_MPS:
            route = build_route(route[:, :2].astype(float), fastest_mps)
            route[:, c.POSTED] = 0
        road, ground = open_ground(route)
        return {"route": route, "route_lanes": {0}, "road": road, "drivable": ground, "has_map": False}
    area = excerpt(region := region_around(ego[:, :2] + origin), origin)
    bounds = shapely.box(*shapely.total_bounds(region) - [*origin, *origin])  # one area can span a whole city
    drivable = closed(shapely.union_all(shapely.intersection(area.areas, bounds)), SEAM_M)
    if drivable.is_empty:
        raise InputError("It is nowhere near the roads of its map. Check that the map is the log's own.")
    route, route_lanes = route_under(ego[:, :3], area.lanes)
    road = build_map(area.lanes or [_corridor(route)], drivable, area.crossings, area.intersections)
    if not area.lanes:  # planners must not see the corridor's centre line, which is where the human went
        road = road.without_lanes()._replace(marks=road.marks[road.marks[:, c.LINE] != c.LANE_CENTRE])
        route_lanes = {0}
    lit = {area.number_of[lane]: states for lane, states in lights.items() if lane in area.number_of}
    return {
        "route": route,
        "route_lanes": route_lanes,
        "road": road,
        "drivable": drivable,
        "lights": np.reshape([[*stop_line(area.lanes[lane].centre), lane] for lane in lit], (-1, 4)),
        "light_states": np.array(list(lit.values())) if lit else np.zeros((0, len(ego))),
    }


def _headway(poses: np.ndarray) -> np.ndarray:
    """Return the poses that are each well ahead of the one before, so that a waiting ego ties no knot in its route."""
    kept = [poses[0]]
    for pose in poses[1:]:
        step = pose[:2] - kept[-1][:2]
        if np.hypot(*step) > HEADWAY_M and (step @ direction(pose[c.HEADING]) > 0 or np.hypot(*step) > 4 * HEADWAY_M):
            kept.append(pose)
    return np.array(kept)


def _corridor(route: np.ndarray) -> Lane:
    """Return a wide lane along the route. With no lane, NAVSIM's rules would count all motion as against traffic."""
    return Lane(route[:, :2], shapely.LineString(route[:, :2]).simplify(0.5).buffer(ROUTE_REACH_M, quad_segs=2))
