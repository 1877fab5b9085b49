"""The window in which one listed frame is scored. NAVSIM finds a route, a centre line and box sizes for each."""

from dataclasses import replace

import numpy as np
import shapely

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.roadmap import RoadMap
from flowsim_gym.scenes.route import build_route
from flowsim_gym.scenes.scene import Courses, Scene, track_starts, with_arc_lengths
from flowsim_gym.scenes.window import SCORED_FRAMES, Window, cut_window

SCORED_HISTORY = 4  # frames: three for comfort, and one more for the previous plan's


def stop_line(centre: np.ndarray) -> list[float]:
    """Return the pose at which a lane begins."""
    ahead = centre[(centre != centre[0]).any(1).argmax()] - centre[0]
    return [*centre[0], np.arctan2(ahead[1], ahead[0])]


def course_of(courses: Courses, frame: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a frame's centre line as rows of `Courses.centres`, and the lanes of its route, repaired and as logged."""
    _, lane, role = courses.lanes[courses.lanes[:, 0] == courses.of_frame[frame]].T
    line = np.vstack([_centre(courses, number) for number in lane[role == c.ON_LINE]])
    return line, lane[role == c.ON_ROUTE], lane[role == c.AS_LOGGED]


def scoring_window(scene: Scene, frame: int) -> Window:
    """Cut the window from SCORED_HISTORY frames before `frame`, or the log's start, to 5 s after it, without marks."""
    start, stop, courses = max(frame - SCORED_HISTORY, 0), frame + SCORED_FRAMES + 1, scene.courses
    scene = replace(scene, road=scene.road._replace(marks=scene.road.marks[:0]))
    if not len(courses.of_frame):
        return cut_window(scene, start, stop)
    bodies = scene.bodies.copy()
    bodies[:, :2] = courses.sizes[track_starts(bodies) + np.clip(frame, *bodies[:, [c.FIRST, c.LAST]].astype(int).T)]
    window = cut_window(replace(scene, bodies=bodies), start, stop)

    line, on_route, as_logged = course_of(courses, frame)
    window.ego[:, c.ROUTE_M] = shapely.LineString(line[:, :2]).project(shapely.points(window.ego[:, :2]))
    reds = courses.reds[(courses.reds[:, 0] >= start) & (courses.reds[:, 0] < stop)]
    reds = reds[np.isin(reds[:, 1], np.append(on_route, as_logged))]
    lit, light = np.unique(reds[:, 1], return_inverse=True)
    states = np.zeros((len(lit), stop - start), np.uint8)
    states[light, reds[:, 0] - start] = c.RED
    # The progress reference stops for the repaired route's lights, and compliance is judged on the logged route's.
    lights = [[*stop_line(_centre(courses, lane)[:, :2]), lane if lane in as_logged else -1] for lane in lit]
    road = RoadMap(window.marks, window.edges, window.polygons, window.links).routed(on_route)
    return window._replace(
        edges=road.edges,
        polygons=road.polygons,
        route=build_route(line[:, :2].astype(float), line[0, 3]),  # the reference keeps its first lane's limit
        centre_line=with_arc_lengths(line[:, :2]),
        lights=np.array(lights, np.float32).reshape(-1, 4),
        light_states=states,
    )


def _centre(courses: Courses, lane: int) -> np.ndarray:
    return courses.centres[courses.centres[:, 2] == lane]
