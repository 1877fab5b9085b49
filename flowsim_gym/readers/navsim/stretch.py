"""Makes a scene of a stretch of a log that lacks no frame."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import shapely

from flowsim_gym.errors import InputError
from flowsim_gym.readers.navsim.city import City
from flowsim_gym.readers.navsim.logs import Log
from flowsim_gym.readers.navsim.routes import Course
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.atlas import Excerpt, region_around
from flowsim_gym.scenes.courses import stop_line
from flowsim_gym.scenes.logged import logged_agents, logged_ego
from flowsim_gym.scenes.matching import route_under
from flowsim_gym.scenes.roadmap import build_map, closed
from flowsim_gym.scenes.scene import TOKEN_BYTES, Courses, Recording, Scene, assemble_scene
from flowsim_gym.scenes.sensors import pack_sensors

# Polygons that touch leave hairline gaps, which rounding to float32 would widen. Real gaps stay, as in NAVSIM.
HAIRLINE_M, KERBLESS_SEAM_M = 2e-5, 0.5


def build_scene(
    name: str, log: Log, frames: slice, courses: Mapping[int, Course], city: City, split: str | None
) -> Scene:
    """Make a scene of these frames. `courses` has a course for each listed frame, by its number in the log."""
    poses, origin = log.poses[frames], log.poses[frames.start, :2].round()
    ego = logged_ego(log.time_us[frames], poses, log.motion[frames], origin)
    bodies, tracks, sizes, box_heights = logged_agents(log.boxes, frames, origin)
    area = city.excerpt(region_around(poses), origin, (lane for course in courses.values() for lane in course.line))
    drivable = closed(shapely.union_all(area.areas), HAIRLINE_M)
    if drivable.is_empty or not area.lanes:
        raise InputError(f"It is nowhere near the roads of {log.location}. Check that the maps are nuPlan's.")

    routes = {ids: _route_lanes(ids, city, area) for ids in set(log.routes[frames])}
    logged = [routes[ids] for ids in log.routes[frames]]
    route, route_lanes = route_under(ego[:, :3], area.lanes, preferred=logged[-1])
    red = _red_connectors(log.reds[frames], city, area)
    lights, light_states, guarded_lanes = _lights(red, logged, route_lanes, city, area)
    tokens = np.where(np.isin(np.arange(len(log.tokens)), list(courses)), log.tokens, b"")[frames]
    return assemble_scene(
        name,
        origin=origin,
        ego=ego,
        bodies=bodies,
        tracks=tracks,
        route=route,
        route_lanes=route_lanes,
        road=build_map(area.lanes, drivable, area.crossings, area.intersections, KERBLESS_SEAM_M),
        drivable=drivable,
        lights=lights,
        light_states=light_states,
        recording=Recording(
            tokens=tokens.astype(f"S{TOKEN_BYTES}")[:, None].view(np.uint8),
            commands=log.commands[frames],
            sensors=pack_sensors({sensor: files[frames] for sensor, files in log.files.items()}, log.rig),
        ),
        courses=_courses([courses.get(frame) for frame in range(frames.start, frames.stop)], red, sizes, area),
        guarded_lanes=guarded_lanes,
        split=split,
        ego_heights=log.heights[frames],
        box_heights=box_heights,
    )


def _route_lanes(ids: Collection[str], city: City, area: Excerpt) -> set[int]:
    blocks = [city.blocks[city.block_named[name]] for name in ids if name in city.block_named]
    return {area.number_of[lane] for block in blocks for lane in block.lanes if lane in area.number_of}


def _red_connectors(reds: list[list[str]], city: City, area: Excerpt) -> dict[int, np.ndarray]:
    """Return, for each lane connector that is ever red, whether it is red at each frame."""
    red: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(reds), bool))
    for frame, names in enumerate(reds):
        for lane in map(city.connector_named.get, names):
            if lane in area.number_of:
                red[area.number_of[lane]][frame] = True
    return dict(red)


def _lights(
    red: dict[int, np.ndarray], logged: list[set[int]], driven: set[int], city: City, area: Excerpt
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Put one light at the end of each lane, where nuPlan has one for each way on from there.

    It is red if every way that counts is: those on that frame's route, or else those driven, or else all.
    The result is the lights, their states, and pairs of a light and a way that it guards.
    """
    in_city, lights, states, guarded = list(area.number_of), list[list[float]](), [], []
    for lane in sorted({city.entered_from[in_city[way]] for way in red if in_city[way] in city.entered_from}):
        ways = [area.number_of[way] for way in city.lanes[lane].successors if way in area.number_of]
        usual = [way for way in ways if way in driven] or ways
        counted = np.array([[way in route for way in ways] for route in logged])
        counted[~counted.any(1)] = np.isin(ways, usual)
        is_red = np.column_stack([red.get(way, np.zeros(len(logged), bool)) for way in ways])
        guarded += [(len(lights), way) for way in ways]
        lights.append([*stop_line(area.lanes[usual[0]].centre), usual[0]])
        states.append(c.RED * (is_red | ~counted).all(1))
    return np.reshape(lights, (-1, 4)), np.reshape(states, (-1, len(logged))), np.reshape(guarded, (-1, 2))


def _courses(by_frame: list[Course | None], red: dict[int, np.ndarray], sizes: np.ndarray, area: Excerpt) -> Courses:
    numbers = {course: n for n, course in enumerate(dict.fromkeys(filter(None, by_frame)))}
    rows = [
        (number, area.number_of[lane], role)
        for course, number in numbers.items()
        for role, lanes in enumerate(course)
        for lane in lanes
        if lane in area.number_of
    ]
    drawn = [(n, area.lanes[n]) for n in sorted({lane for _, lane, role in rows if role == c.ON_LINE} | red.keys())]
    centres = [np.hstack([lane.centre, np.tile([n, lane.limit_mps], (len(lane.centre), 1))]) for n, lane in drawn]
    reds = [(frame, lane) for lane, frames in red.items() for frame in np.flatnonzero(frames).tolist()]
    return Courses(
        of_frame=np.array([numbers[course] if course else -1 for course in by_frame], np.int32),
        lanes=np.array(rows, np.int32),
        centres=np.vstack(centres).astype(np.float32),
        reds=np.array(reds, np.int32).reshape(-1, 2),
        sizes=sizes.astype(np.float32),
    )
