"""Reads the ego, the boxes and the times that a user gives to `make_scene`, and names the usual mistakes in them."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.limits import MAX_BOX_M, MAX_NUMBER, check_frames, check_times, finite_numbers
from flowsim_gym.scenes.logged import Boxes
from flowsim_gym.scenes.polyline import relative_poses
from flowsim_gym.scenes.scene import KINDS
from flowsim_gym.scenes.timing import fit_motion, on_ticks
from flowsim_gym.scenes.validity import among
from flowsim_gym.scenes.vehicle import Vehicle

POSE, EGO_HEIGHTS = ("x", "y", "heading"), ("z", "pitch", "roll")
BOX_COLUMNS = ("frame", "track", "kind", *POSE, "length", "width")
TIME_COLUMNS = ("t", "time", "timestamp", "time_s", "times_s")
# Other names under which logs hold the optional columns, without their underscores.
LOOKALIKES = {
    "vx": r"(v|vel|velocity|speed)x(mps|ms)?|xvel(ocity)?",
    "vy": r"(v|vel|velocity|speed)y(mps|ms)?|yvel(ocity)?",
    "z": r"(c|t|pos|position|cent(re|er))?z(m)?",
    "height": r"h|heightm",
    "pitch": r"pitch(rad|deg)",
    "roll": r"roll(rad|deg)",
    "t": r"(t|times?|timestamps?|stamp)(s|secs?|seconds|[mun]s|micros)?|seconds",
}
TIME_UNITS_S = np.array([1.0, 1e-3, 1e-6, 1e-9])
PACE_TOLERANCE = 1.35  # the factor by which two measures of a log's pace may differ
GIVE_TIMES = "Give the time of each frame in seconds, as times_s=."


class EgoLog(NamedTuple):
    """The ego at each recorded frame."""

    times_s: np.ndarray  # (frames,), from the first
    timed: bool  # whether the user gave them
    poses: np.ndarray  # (frames, 3)
    heights: np.ndarray  # (frames, 3): z, pitch and roll, or NaN
    numbers: np.ndarray | None  # (frames,), what the boxes call each frame, if that is not its row


def read_ego(ego: Any, times_s: Any) -> EgoLog:
    """Read an array (frames, 3) or a table."""
    names = _column_names(ego)
    # A DataFrame of three columns with other names is an array.
    unnamed = len(names) == 3 and hasattr(ego, "__array__") and not {*TIME_COLUMNS, "heading"} & {*map(_plain, names)}
    columns: dict[str, np.ndarray] = {}
    if names and not unnamed:
        optional = (*EGO_HEIGHTS, "frame", *TIME_COLUMNS * (times_s is None))
        columns = _columns(ego, "ego", POSE, optional, quiet=("vx", "vy", "speed"))
        ego = np.column_stack([finite_numbers(columns[key], f"ego[{key!r}]") for key in POSE])
    poses = finite_numbers(ego, "ego")
    if poses.ndim != 2 or poses.shape[1] != 3 or len(poses) < 3:
        raise InputError(f"ego must be x, y and heading at 3 or more frames, as (frames, 3), not {poses.shape}.")
    times_s = _time_column(columns) if times_s is None else times_s
    if timed := times_s is not None:
        times_s = _seconds(times_s)
        if times_s.shape != (len(poses),):
            raise InputError(f"times_s must have one time for each of {len(poses)} frames, not shape {times_s.shape}.")
        check_times(times_s)
    else:
        check_frames(len(poses))
    if not timed or on_ticks(times_s):
        times_s = np.arange(len(poses)) * c.FRAME_S
    heights = _optional_numbers(columns, "ego", EGO_HEIGHTS, len(poses))
    if (np.cos(heights[:, 1:]) < 0.5).any():
        raise InputError("The ego's pitch or roll is over 60°. Give them in radians, with 0 for level.")
    numbers = finite_numbers(columns["frame"], "ego['frame']") if "frame" in columns else None
    if numbers is not None and (np.diff(numbers) <= 0).any():
        raise InputError("The ego's frame numbers must rise from row to row. Sort its rows, and remove repeated ones.")
    if columns.keys() >= set(speeds := ("speed",) if "speed" in columns else ("vx", "vy")):
        given = _optional_numbers(columns, "ego", speeds, len(poses))  # they serve only this check
        _check_pace(fit_motion(times_s, poses[:, :2])[0], given, "ego's", timed)
    return EgoLog(times_s, timed, poses, heights, numbers)


def read_boxes(table: Any, ego: EgoLog, vehicle: Vehicle) -> Boxes:
    """Read a table, or None for no boxes."""
    table = dict.fromkeys(BOX_COLUMNS, ()) if table is None else table
    columns = _columns(table, "boxes", BOX_COLUMNS, ("vx", "vy", "z", "height"))
    if len(given := [key for key in ("vx", "vy") if key in columns]) == 1:
        raise InputError(f"boxes lacks the columns {'vy' if 'vx' in columns else 'vx'}. Give both or neither.")
    kind = coded("kind", columns["kind"], {name: int(body[c.KIND]) for name, body in KINDS.items()})
    names, track = _tracks(columns["track"])
    frame, x, y, heading, length, width, *velocity = (
        finite_numbers(columns[key], f"boxes[{key!r}]") for key in ("frame", *BOX_COLUMNS[3:], *given)
    )
    frame = _rows_of_ego(frame, ego)
    if (np.abs(heading) > 2.01 * np.pi).any():
        raise InputError("A box has a heading of over a full turn. Give radians, from -2π to 2π.")
    heights = _optional_numbers(columns, "boxes", ("z", "height"), len(frame))
    if ((heights[:, 1] < 0) | (heights[:, 1] > MAX_BOX_M)).any():
        raise InputError(f"It has a box whose height is not from 0 to {MAX_BOX_M:g} m. Repair or remove it.")
    state = np.column_stack([x, y, heading, *(velocity or np.zeros((2, len(x))))])
    if not ego.timed:
        _check_box_times(table, frame)
    moved = _velocities(state[:, :2], frame, track, kind, ego.times_s)
    if velocity:
        _check_pace(moved, state[:, c.VX :], "boxes'", ego.timed)
    else:
        state[:, c.VX :] = moved
    boxes = Boxes(frame, track, kind, np.column_stack([length, width]), state, heights)
    _check_ego_is_absent(boxes, names, ego, vehicle)
    order = frame.argsort(kind="stable")
    return Boxes(*(np.asarray(column)[order] for column in boxes))


def read_by_frame(what: str, table: Any, frames: int) -> dict[Any, np.ndarray]:
    """Read a dict or a table whose columns have a value for each frame. None has no columns."""
    if not (names := _column_names(table)) and not isinstance(table, Mapping | None) and np.size(table):
        raise InputError(f"{what} must be a dict of columns or a DataFrame, not a {type(table).__name__}.")
    columns = {name: np.asarray(table[name], object) for name in names}
    _check_lengths(what, columns, frames)
    return {name: _blanks_as_none(column) for name, column in columns.items()}


def _blanks_as_none(column: np.ndarray) -> np.ndarray:
    """Return a column with None for each NaN or `pandas.NA`, which are what tables have in an empty cell."""
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    blank = [each is absent or (isinstance(each, float) and each != each) for each in column]
    return np.where(blank, np.array(None), column)


def _check_lengths(what: str, columns: Mapping[Any, Any], length: int) -> None:
    """Refuse columns that do not have this many values."""
    for key, column in columns.items():
        if (shape := np.asarray(column, object).shape) != (length,):
            raise InputError(f"{what}[{key!r}] must have {length} values, but has the shape {shape}.")


def coded(what: str, names: Iterable[str], codes: Mapping[str, int]) -> np.ndarray:
    """Return the code of each name, refusing unknown ones."""
    try:
        return np.array([codes[str(name)] for name in names], int)
    except KeyError as error:
        raise unknown(what, error.args[0], codes) from None


def _column_names(table: Any) -> list[Any]:
    """Return the names in a dict, an Arrow table, a DataFrame or a structured array. Anything else has none."""
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ())
    return list(table if isinstance(table, Mapping) else getattr(table, "column_names", getattr(table, "columns", ())))


def _plain(name: Any) -> str:
    return str(name).strip().casefold()


def _resembles(name: str, column: str) -> bool:
    """Return whether an unknown column's name is probably meant for this one."""
    letters = re.sub(r"[\W_]", "", name)
    misspelt = letters[:1] == column[0] and len(column) > 3 and get_close_matches(letters, [column], cutoff=0.8)
    return bool(misspelt or re.fullmatch(LOOKALIKES.get(column, column), letters))


def _columns(
    table: Any, what: str, required: Collection[str], optional: Collection[str], quiet: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Return the known columns, whatever the case of their names.

    A name that resembles an absent `optional` column is refused. One that resembles a `quiet` column is not.
    """
    found: dict[str, Any] = {}
    others = []
    for name in _column_names(table):
        if (key := _plain(name)) not in (*required, *optional, *quiet):
            others.append(name)
        elif key in found:
            raise InputError(f"{what} has both the columns {found[key]!r} and {name!r}. Remove one of them.")
        else:
            found[key] = name
    if lacking := [key for key in required if key not in found]:
        raise InputError(f"{what} lacks the columns {', '.join(lacking)}. Give a dict of columns, or a DataFrame.")
    absent = [key for key in optional if key in LOOKALIKES and key not in found]
    absent = [key for key in absent if key != "t" or found.keys().isdisjoint(TIME_COLUMNS)]
    for name, key in ((name, key) for name in others for key in absent if _resembles(_plain(name), key)):
        raise InputError(f"{what} has a column {name!r}, which is not read. Rename it to {key!r}, or remove it.")
    columns = {key: np.asarray(table[name], None if key in TIME_COLUMNS else object) for key, name in found.items()}
    _check_lengths(what, columns, columns[next(iter(required))].size)
    return columns


def _optional_numbers(columns: Mapping[str, np.ndarray], what: str, keys: Collection[str], rows: int) -> np.ndarray:
    """Return columns side by side, with NaN for an absent column or value. (rows, keys)"""
    given = [_blanks_as_none(columns[key]) if key in columns else np.full(rows, np.nan) for key in keys]
    try:
        values = np.column_stack([np.asarray(column, float) for column in given])
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The {' and '.join(keys)} of {what} must be numbers, or NaN if unknown ({error}).") from None
    if (np.abs(values) > MAX_NUMBER).any():
        raise InputError(f"The {' and '.join(keys)} of {what} must not be infinite or huge. Give NaN if unknown.")
    return values


def _time_column(columns: Mapping[str, np.ndarray]) -> np.ndarray | None:
    return next((columns[key] for key in TIME_COLUMNS if key in columns), None)


def _seconds(times: Any) -> np.ndarray:
    """Return numbers, dates or durations as seconds from the first, to the microsecond."""
    if (cells := np.asarray(times, object)).ndim == 1 and any(map(_has_zone, cells[:1])):
        times = [each.timestamp() if _has_zone(each) else np.nan for each in cells]  # NumPy has no time zones
    if getattr(getattr(times, "dtype", None), "kind", "") in ("M", "m") and np.size(times):
        times = np.asarray(times)
        times = (times - times.flat[0]) / np.timedelta64(1, "s")
    times = finite_numbers(times, "The times")
    return (times - times.flat[0]).round(6) if times.size else times


def _has_zone(time: Any) -> bool:
    return isinstance(time, datetime) and time.tzinfo is not None


def _tracks(ids: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the different ids in order, and the place of each box's id among them."""
    texts = [str(each).strip() for each in ids]
    for row, (each, text) in enumerate(zip(ids, texts, strict=True)):
        if each is None or text in ("", "<NA>") or each != each:
            raise InputError(
                f"A box has no track (row {row}, counted from 0). "
                "Give each road user an id that stays the same from frame to frame."
            )
    number_of = {text: number for number, text in enumerate(sorted(set(texts)))}
    return list(number_of), np.array([number_of[text] for text in texts], int)


def _rows_of_ego(frame: np.ndarray, ego: EgoLog) -> np.ndarray:
    frames = len(ego.poses)
    if ego.numbers is not None:
        for number in frame[~np.isin(frame, ego.numbers)][:1]:
            raise InputError(f"A box is at frame {number:g}, which the ego lacks. Add its pose, or remove the box.")
        return np.searchsorted(ego.numbers, frame)
    if not among(frame, frames):
        raise InputError(f"The boxes' frames must be whole numbers from 0 to {frames - 1}, as the ego has {frames}.")
    return frame.astype(int)


def _velocities(
    places: np.ndarray, frame: np.ndarray, track: np.ndarray, kind: np.ndarray, times_s: np.ndarray
) -> np.ndarray:
    """Return each box's velocity, as the places of its track show it. Static objects have none. (boxes, 2)"""
    velocity, order = np.zeros_like(places), np.lexsort([frame, track])
    if on_ticks(times_s):
        for rows in np.split(order, np.flatnonzero(np.diff(track[order])) + 1):
            if len(rows) > 1 and np.diff(frame[rows]).all() and kind[rows[0]] != c.STATIC:
                velocity[rows] = np.gradient(places[rows], times_s[frame[rows]], axis=0)
    elif len(order := order[kind[order] != c.STATIC]):
        velocity[order] = fit_motion(times_s[frame[order]], places[order], track[order])[0]
    return velocity


def _check_pace(moved: np.ndarray, given: np.ndarray, whose: str, timed: bool) -> None:
    """Refuse given velocities if most differ by one factor from those that the positions show."""
    moved_mps, given_mps = np.linalg.norm(moved, axis=1), np.linalg.norm(given, axis=1)
    moving = (given_mps > 1) & (moved_mps > given_mps / 100)
    if moving.sum() < 5:
        return
    ratios = given_mps[moving] / moved_mps[moving]
    ratio = float(np.median(ratios))
    alike = (np.abs(np.log(ratios / ratio)) < np.log(PACE_TOLERANCE)).mean() > 0.6
    if alike and not 1 / PACE_TOLERANCE < ratio < PACE_TOLERANCE:
        rate = f"So the log seems to be at {ratio / c.FRAME_S:.2g} Hz, and not at 2 Hz. {GIVE_TIMES}"
        raise InputError(
            f"The {whose} velocities are {ratio:.2g} times what the positions show. "
            f"{'Check that the times are seconds.' if timed else rate} Velocities must be in m/s, in the map's frame."
        )


def _check_box_times(table: Any, frame: np.ndarray) -> None:
    """Refuse boxes whose own times, in seconds or any smaller unit, show that the frames are not 0.5 s apart."""
    frames, rows = np.unique(frame, return_index=True)
    for name in (name for name in _column_names(table) if _resembles(_plain(name), "t") and len(frames) > 1):
        try:
            times = _seconds(table[name])[rows]
        except (InputError, IndexError):
            continue  # the column is not read, so it may hold anything
        step = np.median(np.diff(times) / np.diff(frames))
        counts_frames = (np.diff(times) == np.diff(frames)).all()
        if step > 0 and not counts_frames and np.abs(np.log(step * TIME_UNITS_S / c.FRAME_S)).min() > np.log(1.15):
            raise InputError(
                f"The boxes' column {name!r} rises by {step:g} a frame, so the frames are not 0.5 s apart. {GIVE_TIMES}"
            )


def _check_ego_is_absent(boxes: Boxes, names: list[str], ego: EgoLog, vehicle: Vehicle) -> None:
    """Refuse a track that rides along with the ego, since the ego would collide with it at every frame."""
    ahead, left, turn = relative_poses(boxes.state[:, :3], ego.poses[boxes.frame]).T
    inside = (np.abs(ahead - vehicle.axle_to_centre_m) < vehicle.length_m / 2) & (np.abs(left) < vehicle.width_m / 2)
    inside &= (np.abs(turn) < 0.5) & (boxes.kind != c.STATIC)
    rows, aboard = np.bincount(boxes.track), np.bincount(boxes.track, inside)
    for track in np.flatnonzero((aboard >= 0.9 * rows) & (aboard >= max(len(np.unique(boxes.frame)) / 2, 3)))[:1]:
        raise InputError(
            f"The track {names[track]!r} is where the ego is at {int(aboard[track])} frames, so it seems to be the ego "
            "itself. Remove it from the boxes."
        )
