"""Scenes from a user's own logs and maps. docs/data.md shows how."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from flowsim_gym.errors import InputError
from flowsim_gym.progress import say
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.anchors import why_no_anchors
from flowsim_gym.scenes.atlas import Atlas
from flowsim_gym.scenes.cameras import Camera, cameras_in
from flowsim_gym.scenes.drives import Drive, fitted_rates, motion_of, rates_of, scene_of
from flowsim_gym.scenes.full_rate import scene_at_any_rate
from flowsim_gym.scenes.limits import MAX_EGO_MPS, finite_numbers
from flowsim_gym.scenes.polyline import arc_lengths, interpolate, wrap
from flowsim_gym.scenes.roadmap import Lane
from flowsim_gym.scenes.scene import NOT_RECORDED, Recording, Scene
from flowsim_gym.scenes.sensors import NO_FILE, pack_sensors
from flowsim_gym.scenes.tables import EgoLog, coded, read_boxes, read_by_frame, read_ego
from flowsim_gym.scenes.timing import on_ticks, tick_times
from flowsim_gym.scenes.validity import among, check_scene
from flowsim_gym.scenes.vehicle import make_vehicle

COLOURS = {"green": c.GREEN, "amber": c.AMBER, "red": c.RED}
SHORTEST_MAP_M = 10.0
FASTEST_TURN = np.pi / 2  # of the ego in 0.5 s; more means that its headings are not radians


def make_map(
    lanes: Iterable[Lane],
    drivable: Iterable[shapely.Geometry] | None = None,
    intersections: Iterable[shapely.Geometry] = (),
    crosswalks: Iterable[shapely.Geometry] = (),
) -> Atlas:
    """Make a map of any size for `make_scene`, in metres.

    Areas are Shapely polygons. By default the drivable area is that of the lanes.
    """
    lanes = list(lanes)
    checked = [_lane(lane, f"lane {number}", len(lanes)) for number, lane in enumerate(lanes)]
    if checked and sum(arc_lengths(lane.centre)[-1] for lane in checked) < SHORTEST_MAP_M:
        raise InputError(f"The lanes are under {SHORTEST_MAP_M:g} m long in all. Give metres, not degrees of latitude.")
    road = [lane.outline for lane in checked] if drivable is None else _areas(drivable, "drivable")
    return Atlas(checked, road, _areas(intersections, "intersections"), _areas(crosswalks, "crosswalks"))


def make_scene(
    name: str,
    ego: Any,
    boxes: Any,
    city: Atlas | None,
    *,
    times_s: Any = None,
    lights: Mapping[int, Sequence[str]] | None = None,
    sensor_files: Mapping[str, Sequence[str | os.PathLike[str] | None]] | None = None,
    rig: Mapping[str, Any] | None = None,
    split: str | None = None,
    ego_length_m: float | None = None,
    ego_width_m: float | None = None,
    wheelbase_m: float | None = None,
    axle_to_centre_m: float | None = None,
) -> Scene:
    """Make a scene of one log, given in the map's frame of reference, in metres, seconds and radians.

    Args:
        name: Any text that no other scene of the store has.
        ego: The pose of the ground under the rear axle at each frame. Either x, y and heading as (frames, 3), or a
            dict of columns or a DataFrame with x, y and heading, and optionally z, pitch, roll and the time t.
        boxes: A dict of columns or a DataFrame, with a row for each box at each frame, or None. The columns are frame,
            track, kind, x, y, heading, length and width, and optionally vx, vy, z and height. x, y and z are
            those of the centre, and frame is the row of `ego` from 0, or its `frame` if it has that column.
        city: What `make_map` returned, or None. Without a map, the route is the driven path, and leaving the road is
            not judged.
        times_s: The time of each frame, at any rate and from any start. By default it is the ego's column t, and
            without that the frames are 0.5 s apart. The simulator's frames are interpolated at every 0.5 s.
        lights: For each lane that begins at a traffic light, "green", "amber" or "red" at each frame.
        sensor_files: For each sensor, its file at each frame, or None where it has none, within the store's
            `sensor_folder`. This and `lights` may be DataFrames too.
        rig: Whatever a planner needs to know of each sensor, in JSON's types or as arrays. An entry with width, height,
            intrinsics and ego_from_camera is a calibrated camera. A rig needs no sensor files.
        split: This log's own split, such as "train" or "test". By default it is that of its store.
        ego_length_m: The length of the ego's box. By default the ego is nuPlan's Pacifica, 5.176 m long.
        ego_width_m: The width of the ego's box; by default 2.297 m.
        wheelbase_m: The distance between the axles; by default 60% of the length.
        axle_to_centre_m: How far the centre of the box is ahead of the rear axle; by default 47% of the wheelbase.
    """
    try:
        vehicle = make_vehicle(ego_length_m, ego_width_m, wheelbase_m, axle_to_centre_m)
        if city is not None and not isinstance(city, Atlas):
            raise InputError(f"city must be what make_map returned, or None, not a {type(city).__name__}.")
        log = read_ego(ego, times_s)
        frames, time_us, at_2_hz = len(log.poses), log.times_s * 1e6, on_ticks(log.times_s)
        rates = rates_of(time_us, log.poses) if at_2_hz else fitted_rates(log.times_s, log.poses)
        _check_headings(log, rates[0])
        drive = Drive(
            time_us=time_us,
            poses=log.poses,
            motion=motion_of(rates),
            boxes=read_boxes(boxes, log, vehicle),
            recording=_recording(read_by_frame("sensor_files", sensor_files, frames), {} if rig is None else rig),
            vehicle=vehicle,
            lights=_light_states(read_by_frame("lights", lights, frames), len(city.lanes) if city else 0),
            ego_heights=log.heights,
            split=split,
        )
        scene = (scene_of if at_2_hz else scene_at_any_rate)(name, drive, city.excerpt if city else None)
    except InputError as error:
        raise InputError(f"Scene {name!r}: {error}") from None
    check_scene(scene)
    if not scene.anchors.any():
        say(f"No episode can start in scene {name!r}. {why_no_anchors(scene)}")
    return scene


def _lane(lane: Lane, what: str, lanes: int) -> Lane:
    centre = finite_numbers(lane.centre, f"The centre of {what}")
    if centre.ndim != 2 or centre.shape[1] != 2 or not (centre != centre[:1]).any():
        raise InputError(f"The centre of {what} must be two or more different points, as (points, 2).")
    limit_mps = finite_numbers(lane.limit_mps, f"The limit of {what}")
    if limit_mps.ndim or not 0 <= limit_mps <= MAX_EGO_MPS:
        raise InputError(f"The limit of {what} must be in m/s, or 0 if it has none.")
    links = [finite_numbers(others, f"The links of {what}") for others in (lane.successors, lane.neighbours)]
    if not all(others.ndim == 1 and among(others, lanes) for others in links):
        raise InputError(f"The successors and neighbours of {what} must be lists of places among the lanes, from 0.")
    outline = _areas([lane.outline], f"The outline of {what}")[0]
    return Lane(centre, outline, float(limit_mps), *(others.astype(int).tolist() for others in links))


def _areas(shapes: Iterable[shapely.Geometry], what: str) -> list[shapely.Geometry]:
    shapes = [shapes] if isinstance(shapes, shapely.Geometry) else list(shapes)
    if not all(isinstance(shape, shapely.Polygon | shapely.MultiPolygon) for shape in shapes):
        raise InputError(f"{what} takes Shapely polygons.")
    finite_numbers(shapely.get_coordinates(shapes), what)
    return [shapely.make_valid(shapely.force_2d(shape)) for shape in shapes]


def _check_headings(log: EgoLog, speed: np.ndarray) -> None:
    steps_s = np.diff(log.times_s)
    if (np.abs(wrap(np.diff(log.poses[:, c.HEADING]))) > FASTEST_TURN * np.maximum(steps_s / c.FRAME_S, 1)).any():
        raise InputError("The ego turns by over 90° in one frame. Give its headings in radians.")
    # The distance is measured at 2 Hz, because at a high rate the noise of a waiting ego adds up.
    moved_m = arc_lengths(interpolate(tick_times(log.times_s), log.times_s, log.poses[:, :2]))[-1]
    if moved_m > 20 + 2 * np.abs(speed) @ np.gradient(log.times_s):
        raise InputError("The ego moves sideways. Give its headings in radians, anticlockwise from the x axis.")


def _recording(sensor_files: Mapping[str, np.ndarray], rig: Mapping[str, Any]) -> Recording:
    if not isinstance(rig, Mapping):
        raise InputError(f"rig must be a dict with an entry for each sensor, not a {type(rig).__name__}.")
    if not sensor_files and not rig:
        return NOT_RECORDED
    try:
        files = {
            sensor: [NO_FILE if file is None else Path(file).as_posix() for file in each]
            for sensor, each in sensor_files.items()
        }
        rig = {sensor: entry._asdict() if isinstance(entry, Camera) else entry for sensor, entry in rig.items()}
        sensors = pack_sensors(files, rig)
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"sensor_files must hold paths or None, and rig must be a dict of JSON's types and arrays ({error})."
        ) from None
    cameras_in(rig)  # which checks them
    return NOT_RECORDED._replace(sensors=sensors)


def _light_states(lights: Mapping[int, np.ndarray], lanes: int) -> dict[int, np.ndarray]:
    for lane in (lane for lane in lights if lane not in range(lanes)):
        raise InputError(f"lights names the lane {lane!r}. Give a map, and lanes' places in its list, from 0.")
    return {lane: coded("colour", colours, COLOURS) for lane, colours in lights.items()}
