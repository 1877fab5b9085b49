"""Scenes from a user's own logs and maps. docs/data.md shows how."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.atlas import Atlas
from flowsim_gym.scenes.cameras import cameras_in
from flowsim_gym.scenes.drives import Drive, motion_of, rates_of, scene_of
from flowsim_gym.scenes.edits import finite_numbers
from flowsim_gym.scenes.limits import MAX_EGO_MPS, check_frames
from flowsim_gym.scenes.logged import Boxes
from flowsim_gym.scenes.polyline import arc_lengths, wrap
from flowsim_gym.scenes.roadmap import Lane
from flowsim_gym.scenes.scene import KINDS, NOT_RECORDED, Scene
from flowsim_gym.scenes.sensors import pack_sensors, unpack_sensors
from flowsim_gym.scenes.shard import pack_scenes
from flowsim_gym.scenes.store import Store
from flowsim_gym.scenes.validity import among, check_scene
from flowsim_gym.scenes.vehicle import make_vehicle
from flowsim_gym.scenes.writing import write_store

COLUMNS = ("frame", "track", "kind", "x", "y", "heading", "length", "width")
COLOURS = {"green": c.GREEN, "amber": c.AMBER, "red": c.RED}
SHORTEST_MAP_M = 10.0
FASTEST_TURN = np.pi / 2  # of the ego in one frame; more means that its headings are not radians


def make_map(
    lanes: Iterable[Lane],
    drivable: Iterable[shapely.Geometry] | None = None,
    intersections: Iterable[shapely.Geometry] = (),
    crosswalks: Iterable[shapely.Geometry] = (),
) -> Atlas:
    """A map of any size for `make_scene`, in metres. Areas are Shapely polygons; by default the lanes are the road."""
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
    sensor_files: Mapping[str, Sequence[str | os.PathLike[str]]] | None = None,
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
            those of the centre, and frame is the row of `ego`, counted from 0.
        city: What `make_map` returned, or None. Without a map, the route is the driven path, and leaving the road is
            not judged.
        times_s: The time of each frame, at any rate and from any start. By default it is the ego's column t, and
            without that the frames are 0.5 s apart. The simulator's frames are interpolated at every 0.5 s.
        lights: For each lane that begins at a traffic light, "green", "amber" or "red" at each frame.
        sensor_files: For each sensor, its file at each frame, or None where it has none, within the store's
            `sensor_folder`.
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
        cameras_in(rig or {})
        if times_s is not None:
            raise NotImplementedError
        poses = finite_numbers(ego, "ego")
        if poses.ndim != 2 or poses.shape[1] != 3 or len(poses) < 3:
            raise InputError(f"ego must be x, y and heading at 3 or more frames, as (frames, 3), not {poses.shape}.")
        check_frames(frames := len(poses))
        if np.abs(wrap(np.diff(poses[:, c.HEADING]))).max() > FASTEST_TURN:
            raise InputError("The ego turns by over 90° in one frame. Give its headings in radians.")
        time_us = np.arange(frames) * c.FRAME_S * 1e6
        rates, moved_m = rates_of(time_us, poses), np.hypot(*np.diff(poses[:, :2], axis=0).T).sum()
        if moved_m > 20 + 2 * abs(rates[0]).sum() * c.FRAME_S:
            raise InputError("The ego moves sideways. Give its headings in radians, anticlockwise from the x axis.")
        recording = NOT_RECORDED
        if sensor_files or rig:
            files = {key: [Path(file).as_posix() for file in each] for key, each in (sensor_files or {}).items()}
            _check_lengths("sensor_files", files, frames)
            recording = recording._replace(sensors=pack_sensors(files, rig or {}))
        states = _light_states(lights or {}, len(city.lanes) if city else 0, frames)
        drive = Drive(time_us, poses, motion_of(rates), _boxes(boxes, frames), recording, vehicle, states, split=split)
        scene = scene_of(name, drive, city.excerpt if city else None)
    except InputError as error:
        raise InputError(f"Scene {name!r}: {error}") from None
    check_scene(scene)
    return scene


def save_scenes(
    path: str | os.PathLike[str],
    scenes: Iterable[Scene],
    *,
    split: str,
    sensor_folder: str | os.PathLike[str] | None = None,
) -> Store:
    """Write scenes as a store. Training refuses one whose `split` is "test". It never replaces other scenes."""
    scenes, digest = list(scenes), hashlib.sha256()
    for scene in scenes:
        if bool(unpack_sensors(scene.recording.sensors)["files"]) != bool(sensor_folder):
            raise InputError(
                f"Scene {scene.name!r} has {'no sensor_files' if sensor_folder else 'no sensor_folder'}. "
                "Give sensor_files to every scene and a sensor_folder to the store, or neither."
            )
        digest.update(pack_scenes([scene]))
    return write_store(
        path,
        [scene.name for scene in scenes],
        lambda at: [scenes[index] for index in at],
        origin="own",
        split=split,
        recipe={"content": digest.hexdigest()},
        sensor_folder=sensor_folder and str(Path(sensor_folder).expanduser().absolute()),
    )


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


def _check_lengths(what: str, columns: Mapping[Any, Any], length: int) -> None:
    for key, column in columns.items():
        if (shape := np.asarray(column, object).shape) != (length,):
            raise InputError(f"{what}[{key!r}] must have {length} values, but has the shape {shape}.")


def _light_states(lights: Mapping[int, Sequence[str]], lanes: int, frames: int) -> dict[int, np.ndarray]:
    _check_lengths("lights", lights, frames)
    for lane in (lane for lane in lights if lane not in range(lanes)):
        raise InputError(f"lights names the lane {lane!r}. Give lanes' places in the map's list, from 0.")
    return {lane: _coded("colour", colours, COLOURS) for lane, colours in lights.items()}


def _coded(what: str, names: Iterable[str], codes: Mapping[str, int]) -> np.ndarray:
    try:
        return np.array([codes[str(name)] for name in names], int)
    except KeyError as error:
        raise unknown(what, error.args[0], codes) from None


def _boxes(table: Any, frames: int) -> Boxes:
    table = dict.fromkeys(COLUMNS, ()) if table is None else table
    wanted = COLUMNS + ("vx", "vy") * ("vx" in table or "vy" in table)
    if lacking := [key for key in wanted if key not in table]:
        raise InputError(f"boxes lacks the columns {', '.join(lacking)}. Give a dict of columns, or a DataFrame.")
    columns = {key: np.asarray(table[key], object) for key in wanted}
    _check_lengths("boxes", columns, columns["frame"].size)
    kind = _coded("kind", columns.pop("kind"), {name: int(body[c.KIND]) for name, body in KINDS.items()})
    ids = columns.pop("track")
    if any(each is None or each != each for each in ids):
        raise InputError("A box has no track. Give each road user an id that stays the same from frame to frame.")
    track = np.unique(list(map(str, ids)), return_inverse=True)[1]
    frame, x, y, heading, length, width, *velocity = (finite_numbers(v, f"boxes[{k!r}]") for k, v in columns.items())
    if not among(frame, frames):
        raise InputError(f"The boxes' frames must be whole numbers from 0 to {frames - 1}, as the ego has {frames}.")
    if (np.abs(heading) > 2.01 * np.pi).any():
        raise InputError("A box has a heading of over a full turn. Give radians, from -2π to 2π.")
    state = np.column_stack([x, y, heading, *(velocity or np.zeros((2, len(x))))])
    if not velocity:
        order = np.lexsort([frame, track])
        for rows in np.split(order, np.flatnonzero(np.diff(track[order])) + 1):
            if len(rows) > 1 and np.diff(frame[rows]).all() and kind[rows[0]] != c.STATIC:
                state[rows, c.VX :] = np.gradient(state[rows, :2], frame[rows] * c.FRAME_S, axis=0)
    boxes = frame.astype(int), track, kind, np.column_stack([length, width]), state
    return Boxes(*(column[frame.argsort(kind="stable")] for column in boxes))
