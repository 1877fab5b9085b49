"""Reads Argoverse 2 Motion Forecasting: a parquet file of tracks and a JSON map for each scenario."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from scipy.signal import savgol_filter

from flowsim_gym.errors import FlowSimError, InputError, MissingError
from flowsim_gym.files import require
from flowsim_gym.readers.conversion import checksum_sources
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.limits import MAX_NUMBER, check_drive
from flowsim_gym.scenes.matching import route_under
from flowsim_gym.scenes.polyline import direction, interpolate, wrap
from flowsim_gym.scenes.roadmap import Lane, RoadMap, build_map, closed
from flowsim_gym.scenes.scene import KINDS, Scene, assemble_scene, steering_for
from flowsim_gym.scenes.validity import check_scene
from flowsim_gym.storage.shard import Skipped
from flowsim_gym.storage.splits import SPLIT_FOLDERS
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import write_store

STEP_S, STEPS_PER_FRAME = 0.1, 5
DISTORTED_STEPS = 10  # at each end of a scenario, where the speed that positions imply falls to about half

POSE_COLUMNS = ["position_x", "position_y", "heading", "velocity_x", "velocity_y"]
# The format has no box sizes, so each type gets a length and a width.
BODIES = {
    "vehicle": KINDS["vehicle"],
    "bus": (12.0, 2.9, c.VEHICLE),
    "pedestrian": KINDS["pedestrian"],
    "cyclist": KINDS["cyclist"],
    "motorcyclist": (2.1, 0.8, c.CYCLIST),
    "riderless_bicycle": (1.8, 0.6, c.STATIC),
    "construction": KINDS["static"],
    "static": (1.0, 1.0, c.STATIC),
    "background": (1.0, 1.0, c.STATIC),
    "unknown": (1.0, 1.0, c.STATIC),
}


def convert_av2(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    skip_bad_logs: bool = False,
) -> Store:
    """Write every scenario under `source` to a store. One that cannot be read stops it, unless `skip_bad_logs`."""
    require("av2", "Reading Argoverse 2", "pyarrow")
    folder = Path(source).expanduser()
    files = sorted(folder.rglob("scenario_*.parquet"))
    if not files:
        raise MissingError(
            f"There is no scenario_*.parquet under {folder}. "
            "Give the folder of an Argoverse 2 Motion Forecasting split, or of one scenario."
        )

    def read(file: Path) -> Scene | Skipped:
        try:
            check_scene(scene := read_scenario(file))
        except FlowSimError as error:
            if skip_bad_logs:
                return Skipped(_name(file), str(error))
            raise type(error)(f"{error} Or add --skip-bad-logs to do without it.") from error
        return scene

    names, split = [_name(file) for file in files], split or folder.absolute().name
    sources = checksum_sources({_name(file): [file, _map_file(file)] for file in files})
    return write_store(
        path, names, lambda at: [read(files[n]) for n in at], sources=sources, origin="av2", split=split, recipe={}
    )


def read_scenario(file: Path) -> Scene:
    """Make a scene of a scenario's parquet file and the map beside it."""
    import pyarrow.parquet

    map_file = _map_file(file)
    if not map_file.is_file():
        raise MissingError(f"{map_file} is missing. Download it, and run the command again.")
    with _reading(file):
        parquet = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        table = parquet.read(["track_id", "object_type", "timestep", *POSE_COLUMNS])
        if any(column.null_count for column in table.columns):
            raise ValueError("it has empty cells")
        origin, ego, bodies, tracks = _read_tracks({name: table[name].to_numpy() for name in table.column_names})
    with _reading(map_file):
        lanes, drivable, road = _read_map(json.loads(map_file.read_bytes()), origin)
        route, route_lanes = route_under(ego[:, :3], lanes)
    return assemble_scene(
        _name(file),
        origin=origin,
        ego=ego,
        bodies=bodies,
        tracks=tracks,
        route=route,
        route_lanes=route_lanes,
        road=road,
        drivable=drivable,
        split=_split(file),
    )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Arrow, GEOS and the wrong type in any place each have their own
        why = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise InputError(
            f"{file} is not a valid Argoverse 2 file ({why!s:.300}). Download it again, and run the command again."
        ) from error


def _map_file(file: Path) -> Path:
    return file.with_name(f"log_map_archive_{_name(file)}.json")


def _name(file: Path) -> str:
    return file.stem.removeprefix("scenario_")


def _split(file: Path) -> str | None:
    """Return the split whose folder holds the scenario, if any. A link's target counts before its own place."""
    places = file.resolve(), Path(os.path.abspath(file))  # noqa: PTH100, because the second keeps its links
    folders = (folder.name.lower() for place in places for folder in place.parents[:2])
    return next(filter(SPLIT_FOLDERS.__contains__, folders), None)


def _read_tracks(table: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the origin, the ego, and the agents' bodies and tracks."""
    poses, steps = np.column_stack([table[name] for name in POSE_COLUMNS]).astype(float), table["timestep"]
    if not (np.abs(poses) < MAX_NUMBER).all():
        raise ValueError("it has poses that are NaN, infinite or huge")
    ids, owner = np.unique(table["track_id"].astype(str), return_inverse=True)
    in_order = np.lexsort([steps, owner])
    if ((np.diff(owner[in_order]) == 0) & (np.diff(steps[in_order]) == 0)).any():
        raise ValueError("a track has two rows for one timestep")
    rows_of = dict(zip(ids, np.split(in_order, np.bincount(owner).cumsum()[:-1]), strict=True))
    ego_rows = rows_of.pop("AV", in_order[:0])
    if len(ego_rows) <= 2 * DISTORTED_STEPS + STEPS_PER_FRAME or (np.diff(steps[ego_rows]) != 1).any():
        raise ValueError("the track AV is missing, is too short, or skips a timestep")
    if not np.isin(steps, steps[ego_rows]).all():
        raise ValueError("it has a timestep that the track AV lacks")
    kept = slice(DISTORTED_STEPS, -DISTORTED_STEPS, STEPS_PER_FRAME)
    frame_steps, origin = steps[ego_rows][kept], poses[ego_rows[DISTORTED_STEPS], :2].round()
    poses[:, :2] -= origin
    check_drive(poses[ego_rows][kept])

    bodies, tracks = [np.zeros((0, 5))], [np.zeros((0, 6))]
    for rows in rows_of.values():
        frames = np.flatnonzero((frame_steps >= steps[rows[0]]) & (frame_steps <= steps[rows[-1]]))
        if len(frames):
            poses[rows, c.HEADING] = np.unwrap(poses[rows, c.HEADING])
            bodies.append(np.array([*BODIES[table["object_type"][rows[0]]], frames[0], frames[-1]]))
            track = interpolate(frame_steps[frames], steps[rows], poses[rows])
            tracks.append(np.column_stack([track, np.isin(frame_steps[frames], steps[rows])]))
    return origin, _ego_states(poses[ego_rows])[kept], np.vstack(bodies), np.vstack(tracks)


def _ego_states(poses: np.ndarray) -> np.ndarray:
    """Derive the ego's motion from its poses, taken as the rear axle's. Its velocity is often logged as 0 or half."""
    heading = np.unwrap(poses[:, c.HEADING])
    velocity = savgol_filter(poses[:, :2], 7, 2, deriv=1, delta=STEP_S, axis=0)
    speed = (velocity * direction(heading)).sum(1)
    acceleration, yaw_rate = savgol_filter([speed, heading], 7, 2, deriv=1, delta=STEP_S)
    return np.column_stack([poses[:, :2], wrap(heading), speed, acceleration, steering_for(speed, yaw_rate)])


def _read_map(archive: dict[str, Any], origin: np.ndarray) -> tuple[list[Lane], shapely.Geometry, RoadMap]:
    def xy(points: list[dict[str, float]]) -> np.ndarray:
        values = np.array([(point["x"], point["y"]) for point in points], float).reshape(-1, 2) - origin
        if len(values) < 2 or not (np.abs(values) < 10_000).all():
            raise ValueError("a line has under two points, or one that is NaN or over 10 km from the ego")
        return values

    segments = [segment for segment in archive["lane_segments"].values() if segment["lane_type"] != "BIKE"]
    number_of = {segment["id"]: number for number, segment in enumerate(segments)}
    if not 0 < len(number_of) == len(segments):
        raise ValueError("it has no lanes, or two with the same id")
    lanes = [
        Lane(
            centre=xy(segment["centerline"]),
            outline=shapely.make_valid(
                shapely.Polygon(xy(segment["left_lane_boundary"] + segment["right_lane_boundary"][::-1]))
            ),
            successors=[number_of[successor] for successor in segment["successors"] if successor in number_of],
        )
        for segment in segments
    ]
    areas = [
        shapely.make_valid(shapely.Polygon(xy(area["area_boundary"]))) for area in archive["drivable_areas"].values()
    ]
    drivable = closed(shapely.union_all(areas), 0.1)  # the areas are tiles that meet only to the centimetre
    if drivable.is_empty:
        raise ValueError("it has no drivable area")
    crossings = [
        (xy(crossing["edge1"]) + xy(crossing["edge2"])) / 2 for crossing in archive["pedestrian_crossings"].values()
    ]
    for lane, segment in zip(lanes, segments, strict=True):
        beside = [number_of[key] for side in ("left", "right") if (key := segment[f"{side}_neighbor_id"]) in number_of]
        lane.neighbours = [
            n for n in beside if (lanes[n].centre[-1] - lanes[n].centre[0]) @ (lane.centre[-1] - lane.centre[0]) > 0
        ]
    connectors = [lane.outline for lane, segment in zip(lanes, segments, strict=True) if segment["is_intersection"]]
    return lanes, drivable, build_map(lanes, drivable, crossings, [shapely.union_all(connectors)])
