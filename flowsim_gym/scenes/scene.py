"""One whole log at 2 Hz, with its map and route."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import shapely

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import arc_lengths, box_corners, direction
from flowsim_gym.scenes.roadmap import RoadMap
from flowsim_gym.scenes.route import locate, with_commands
from flowsim_gym.scenes.vehicle import PACIFICA, Vehicle

ROUTE_REACH_M = 10.0  # farther than this from its route, the ego has left the part of the map that is kept
ROUTE_END_M = 6.0  # with less route than this ahead of the rear axle, the ego is at the edge of the map
# The usual length and width of each kind of agent, and its number.
KINDS = {
    "vehicle": (4.5, 2.0, c.VEHICLE),
    "cyclist": (2.0, 0.7, c.CYCLIST),
    "pedestrian": (0.7, 0.7, c.PEDESTRIAN),
    "static": (0.5, 0.5, c.STATIC),
}


class Overlay(NamedTuple):
    """Edits, kept apart from the log that the stored latents show."""

    bodies: np.ndarray  # (agents, 5), added agents and new versions of logged ones
    tracks: np.ndarray  # (rows, 6)
    originals: np.ndarray  # (agents,), the logged agent that each stands for, or -1
    hidden: np.ndarray  # (hidden,), the logged agents that are removed or replaced
    frames: np.ndarray  # (touched,), those that differ from the log
    spoiled: np.ndarray  # (spoiled,), the log's anchors at which an edited agent touches the ego
    scripted: np.ndarray  # (scripted,), the rows of `bodies` that react to nothing


NO_EDITS = Overlay(np.zeros((0, 5), np.float32), np.zeros((0, 6), np.float32), *np.zeros((5, 0), np.int64))


class Recording(NamedTuple):
    """What a data set with real sensors says of each frame."""

    tokens: np.ndarray  # (frames, 32), uint8: the name of each frame that its split lists; zeros for the others
    commands: np.ndarray  # (frames,), int32
    sensors: np.ndarray  # (bytes,), uint8; `sensors.SensorLog` reads them


class Courses(NamedTuple):
    """What NAVSIM scores each listed frame against. Lanes go by their numbers in the scene's map."""

    of_frame: np.ndarray  # (frames,), int32: a course's number, or -1
    lanes: np.ndarray  # (rows, 3), int32: a course, a lane, and what it is to that course; a line's are in order
    centres: np.ndarray  # (points, 4): x, y, the lane and its posted limit, for the lanes of lines and red lights
    reds: np.ndarray  # (reds, 2), int32: a frame, and a lane whose light is red then
    sizes: np.ndarray  # (rows, 2), the length and width as annotated at each row of `Scene.tracks`, or next


class Heights(NamedTuple):
    """What a log says of the third dimension. An array is empty, or a value NaN, where it says nothing.

    The functions of `heights` read these, and fill in defaults.
    """

    ego: np.ndarray = np.zeros((0, 3), np.float32)  # (frames, 3): z, pitch and roll
    boxes: np.ndarray = np.zeros((0, 2), np.float32)  # the centre's z and the height, at each row of `Scene.tracks`


class FullRate(NamedTuple):
    """Every recorded frame of a log whose frames do not all fall on the simulator's 0.5 s ticks.

    A phase is a sequence of these frames at about 2 Hz; `Store.all_frames` makes a scene of each.
    """

    times_s: np.ndarray = np.zeros(0)  # (recorded,), float64, from the first
    ego: np.ndarray = np.zeros((0, c.EGO_COLUMNS + 3), np.float32)  # as `Scene.ego`, then z, pitch and roll
    bodies: np.ndarray = np.zeros((0, 3), np.float32)  # length, width and kind; those of `Scene.bodies` come first
    box_keys: np.ndarray = np.zeros((0, 2), np.int32)  # each box's agent and recorded frame, sorted
    boxes: np.ndarray = np.zeros((0, 7), np.float32)  # x, y, heading, vx, vy, z and height
    light_states: np.ndarray = np.zeros((0, 0), np.uint8)  # (lights, recorded)
    sensors: np.ndarray = np.zeros(0, np.uint8)  # as `Recording.sensors`, for the recorded frames
    phase_lengths: np.ndarray = np.zeros(0, np.int64)  # (phases,), how many frames each has
    phase_times_s: np.ndarray = np.zeros(0)  # of each phase's frames in turn; recorded times, except within a gap


NO_HEIGHTS, ONLY_TICKS = Heights(), FullRate()
TOKEN_BYTES = 32
NOT_RECORDED = Recording(np.zeros((0, TOKEN_BYTES), np.uint8), np.zeros(0, np.int32), np.zeros(0, np.uint8))
NO_COURSES = Courses(
    of_frame=np.zeros(0, np.int32),
    lanes=np.zeros((0, 3), np.int32),
    centres=np.zeros((0, 4), np.float32),
    reds=np.zeros((0, 2), np.int32),
    sizes=np.zeros((0, 2), np.float32),
)


@dataclass(frozen=True)
class Scene:
    """One log. Its arrays are float32, in metres from `origin`, and the module `columns` names their columns."""

    name: str  # the pieces of one log share the part before a "#"
    origin: np.ndarray  # (2,), float64, in the data set's own frame
    look: np.ndarray  # (1,), the seed of how the scene looks to the built-in sensor
    ego: np.ndarray  # (frames, 11)
    anchors: np.ndarray  # (frames,), bool: an episode may start here
    bodies: np.ndarray  # (agents, 5)
    tracks: np.ndarray  # (rows, 6), the frames FIRST to LAST of each agent in turn
    lights: np.ndarray  # (lights, 4)
    light_states: np.ndarray  # (lights, frames), uint8
    route: np.ndarray  # (metres, 7)
    centre_line: np.ndarray  # (points, 3), the route's own vertices and how far along it each is
    road: RoadMap
    overlay: Overlay = NO_EDITS
    recording: Recording = NOT_RECORDED
    courses: Courses = NO_COURSES
    vehicle: np.ndarray = field(default_factory=PACIFICA.as_array)  # (4,), as in `Vehicle`
    has_map: bool = True  # without one, `road` is open ground with no marks, and the route is the driven path
    split: str | None = None  # the log's own split, where its source says; `Store.splits` has one for every scene
    # Pairs of a light and a lane that it guards, on the route or off it. Version 1 has none.
    guarded_lanes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    # Where each frame's sensor files were recorded: x, y, heading, z, pitch, roll, and the seconds after the frame.
    # It is empty if they were all recorded at the ego's own poses.
    viewpoints: np.ndarray = field(default_factory=lambda: np.zeros((0, 7), np.float32))
    heights: Heights = NO_HEIGHTS
    full_rate: FullRate = ONLY_TICKS

    @property
    def named(self) -> np.ndarray:
        """Whether the data set's split lists each frame. (frames,)"""
        return self.recording.tokens[:, 0] > 0 if len(self.recording.tokens) else np.zeros(len(self.ego), bool)

    def anchors_near(self, times_s: np.ndarray) -> np.ndarray:
        """Return whether the frame nearest to each time is an anchor."""
        return self.anchors[np.rint(times_s / c.FRAME_S).astype(int).clip(0, len(self.ego) - 1)]


def track_rows(bodies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the agent and the frame of each row of `Scene.tracks`. (rows,), (rows,)"""
    first, last = bodies[:, [c.FIRST, c.LAST]].astype(int).T
    counts = last - first + 1
    agent = np.arange(len(bodies)).repeat(counts)
    return agent, np.arange(len(agent)) - (counts.cumsum() - counts - first)[agent]


def track_starts(bodies: np.ndarray) -> np.ndarray:
    """Return the row of `Scene.tracks` that each agent's frame 0 would have. (agents,)"""
    first, last = bodies[:, [c.FIRST, c.LAST]].astype(int).T
    return (last - first + 1).cumsum() - last - 1


def steering_for(speed: np.ndarray, yaw_rate: np.ndarray, vehicle: Vehicle | np.ndarray = PACIFICA) -> np.ndarray:
    """Return the angle of the wheels. It fades out at a standstill, where the yaw rate is all noise."""
    return np.arctan(vehicle[c.WHEELBASE] * yaw_rate * speed / (speed**2 + 0.25))


def with_arc_lengths(line: np.ndarray) -> np.ndarray:
    """Add to each point (points, 2) its distance along the line, as in `Scene.centre_line`. (points, 3)"""
    return np.column_stack([line, arc_lengths(line.astype(float))]).astype(np.float32)


def ego_boxes(ego: np.ndarray, vehicle: Vehicle | np.ndarray = PACIFICA) -> np.ndarray:
    """Return the corners of the ego's box at rear-axle poses (..., 3 or more). (..., 4, 2)"""
    centres = ego[..., :3].copy()
    centres[..., :2] += vehicle[c.AXLE_TO_CENTRE] * direction(ego[..., c.HEADING])
    return box_corners(centres, np.array(vehicle[:2], float))


def landmarks(route: np.ndarray, ego: np.ndarray) -> np.ndarray:
    """Return the points around which the map is kept. (points, 2)"""
    return np.vstack([route[::15, :2], ego[::4, :2]])


def in_contact(
    ego: np.ndarray, bodies: np.ndarray, tracks: np.ndarray, vehicle: Vehicle | np.ndarray = PACIFICA
) -> np.ndarray:
    """Return whether the ego touches an agent at each frame. (frames,)"""
    agent, frame = track_rows(bodies)
    reach_m = vehicle[c.LENGTH] + (vehicle[c.WIDTH] + bodies[agent, :2].sum(1)) / 2
    near = np.linalg.norm(tracks[:, :2] - ego[frame, :2], axis=1) < reach_m
    others = shapely.polygons(box_corners(tracks[near, :3], bodies[agent[near], :2]))
    touching = shapely.intersects(shapely.polygons(ego_boxes(ego[frame[near]], vehicle)), others)
    return np.isin(np.arange(len(ego)), frame[near][touching])


def assemble_scene(
    name: str,
    *,
    ego: np.ndarray,
    bodies: np.ndarray,
    tracks: np.ndarray,
    route: np.ndarray,
    route_lanes: Collection[int],
    road: RoadMap,
    drivable: shapely.Geometry,
    origin: np.ndarray | None = None,
    lights: np.ndarray | None = None,
    light_states: np.ndarray | None = None,
    centre_line: np.ndarray | None = None,
    recording: Recording = NOT_RECORDED,
    courses: Courses = NO_COURSES,
    vehicle: Vehicle = PACIFICA,
    has_map: bool = True,
    split: str | None = None,
    ego_heights: np.ndarray | None = None,
    box_heights: np.ndarray | None = None,
    guarded_lanes: np.ndarray | None = None,
) -> Scene:
    """Make a scene of a reader's arrays, placing the ego on its route and finding the anchors.

    `ego` may stop after STEERING; it then has no side slip, and its frames are on time.
    `ego_heights` (frames, 3) is z, pitch and roll, and `box_heights` (rows, 2) is the centre's z and the height at each
    row of `tracks`; NaN means unknown. `guarded_lanes` (pairs, 2) is needed only where a light guards more lanes than
    the one in its own row.
    """
    if ego.shape[1] < c.EGO_COLUMNS:
        ego = np.pad(ego, [(0, 0), (0, c.EGO_COLUMNS - ego.shape[1])])
        ego[:, c.SIDE_ACCELERATION] = ego[:, c.SPEED] ** 2 * np.tan(ego[:, c.STEERING]) / vehicle.wheelbase_m
    along, aside = locate(route, ego)
    corners = ego_boxes(ego, vehicle)
    anchors = shapely.contains_xy(drivable, corners[..., 0], corners[..., 1]).all(1)
    anchors &= ~in_contact(ego, bodies, tracks, vehicle)
    anchors &= (aside < ROUTE_REACH_M / 2) & (along < len(route) - 2 * ROUTE_END_M)
    if len(recording.tokens):
        anchors &= recording.tokens[:, 0] > 0
    if len(recording.commands):
        route = with_commands(route, along, recording.commands)
    ego = ego.astype(np.float32)
    ego[:, c.ROUTE_M] = along
    lights = np.zeros((0, 4), np.float32) if lights is None else lights.astype(np.float32)
    if guarded_lanes is None:
        guarded_lanes = np.column_stack([np.arange(len(lights)), lights[:, c.GUARDED_LANE]])
    lights[~np.isin(lights[:, c.GUARDED_LANE], list(route_lanes)), c.GUARDED_LANE] = -1
    return Scene(
        name=name,
        origin=np.zeros(2) if origin is None else origin.astype(np.float64),
        look=np.array([zlib.crc32(str(name).encode(errors="replace"))], np.int64),
        ego=ego,
        anchors=anchors,
        bodies=bodies.astype(np.float32),
        tracks=tracks.astype(np.float32),
        lights=lights,
        light_states=np.zeros((0, len(ego)), np.uint8) if light_states is None else light_states.astype(np.uint8),
        route=route,
        centre_line=with_arc_lengths(route[:, :2] if centre_line is None else centre_line),
        road=road.near(landmarks(route, ego)).routed(route_lanes).with_outlined_lanes(),
        recording=recording,
        courses=courses,
        vehicle=vehicle.as_array(),
        has_map=has_map,
        split=split,
        guarded_lanes=guarded_lanes[guarded_lanes[:, 1] >= 0].astype(np.int32),
        heights=known_heights(ego_heights, box_heights),
    )


def known_heights(ego: np.ndarray | None, boxes: np.ndarray | None) -> Heights:
    """Return these arrays as `Scene.heights`, leaving out any in which nothing is known."""
    pairs = zip([ego, boxes], NO_HEIGHTS, strict=True)
    return Heights(*(none if each is None or np.isnan(each).all() else each.astype(np.float32) for each, none in pairs))
