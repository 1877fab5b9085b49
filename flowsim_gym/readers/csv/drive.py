"""Reads the folder of one drive: ego.csv, and any boxes.csv, cameras.json and images."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.readers.csv.calibration import CAMERAS, MAX_CAMERAS_BYTES, read_cameras
from flowsim_gym.readers.csv.images import image_files, images_in, naming_of
from flowsim_gym.readers.csv.table import Table, check_size
from flowsim_gym.scenes.limits import MAX_BOX_M, check_times
from flowsim_gym.scenes.own import make_scene
from flowsim_gym.scenes.scene import KINDS, Scene
from flowsim_gym.scenes.sensors import names_in
from flowsim_gym.scenes.tables import BOX_COLUMNS
from flowsim_gym.scenes.vehicle import Vehicle

EGO, BOXES = "ego.csv", "boxes.csv"
MAX_BYTES = {EGO: 100_000_000, BOXES: 250_000_000, CAMERAS: MAX_CAMERAS_BYTES}
# The unit of each column that is read, and the columns that must be there.
PLACE = dict.fromkeys(["x", "y", "z"], "metres")
EGO_UNITS = {"frame": None, "t": "seconds", **PLACE, **dict.fromkeys(["heading", "pitch", "roll"], "radians")}
BOX_UNITS = {
    **dict.fromkeys(["frame", "track", "kind"]),
    **PLACE,
    "heading": "radians",
    **dict.fromkeys(["length", "width", "height"], "metres"),
    **dict.fromkeys(["vx", "vy"], "m/s"),
}
EGO_REQUIRED = ("frame", "t", "x", "y", "heading")
BOX_RANGES = {"heading": (-6.31, 6.31), **dict.fromkeys(["length", "width", "height"], (0.0, MAX_BOX_M))}
SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")  # as ids, these would merge road users


def files_of(folder: Path) -> dict[str, Path]:
    """Return those of a drive's three files that the folder has, by their names in lower case."""
    files: dict[str, Path] = {}
    for name in sorted(name for name in names_in(folder) if name.lower() in MAX_BYTES):
        if (other := files.setdefault(name.lower(), folder / name)).name != name:
            raise InputError(f"{folder} has both {other.name} and {name}. Remove one.")
    return files


def fingerprint(folder: Path) -> list[Any]:
    """Return, in JSON's types, a value that changes whenever the drive's scene would."""
    files, digests = files_of(folder), []
    for name, path in files.items():
        check_size(path, MAX_BYTES[name])
        with path.open("rb") as file:
            digests.append([name, hashlib.file_digest(file, "sha256").hexdigest()])
    found = (images_in(folder / camera) for camera in read_cameras(files.get(CAMERAS)))
    return [sorted(digests), [naming_of(images) if images else None for images in found]]


def read_drive(folder: Path, root: Path, name: str, vehicle: Vehicle, split: str | None) -> tuple[Scene, list[str]]:
    """Return a drive's scene, and remarks on what it lacks or what was passed over. Images are named from `root`."""
    files = files_of(folder)
    if EGO not in files:
        raise MissingError(f"{folder / EGO} is missing. Add it, or move this folder elsewhere if it is not a drive.")
    tables = [Table(files[EGO], EGO_UNITS, EGO_REQUIRED, MAX_BYTES[EGO])]
    frames, ego = _ego_columns(tables[0])
    if len(frames) > 2:  # a drive that is too long is refused before its boxes and images are read
        with _naming_the_drive(files[EGO], frames):
            check_times(ego["t"] - ego["t"][0])
    cameras, boxes = read_cameras(files.get(CAMERAS)), None
    if BOXES in files:
        tables.append(Table(files[BOXES], BOX_UNITS, BOX_COLUMNS, MAX_BYTES[BOXES]))
        boxes = _box_columns(tables[1], frames)
    remarks = [f"Columns of {t.path.name} that are not read: {', '.join(t.ignored)}." for t in tables if t.ignored]
    if not boxes:
        remarks.append(f"It has no boxes in a {BOXES}, so the ego is alone on the road.")
    sensor_files, remarks_on_images = image_files(folder, root, cameras, frames)
    with _naming_the_drive(folder, frames):
        scene = make_scene(
            name,
            ego,
            boxes,
            None,
            times_s=ego.pop("t"),
            sensor_files=sensor_files,
            rig=cameras,
            split=split,
            ego_length_m=vehicle.length_m,
            ego_width_m=vehicle.width_m,
            wheelbase_m=vehicle.wheelbase_m,
            axle_to_centre_m=vehicle.axle_to_centre_m,
        )
    return scene, remarks + remarks_on_images


@contextmanager
def _naming_the_drive(path: Path, frames: list[int]) -> Iterator[None]:
    """Add the path to an error from the checks of a scene, and say how they count frames if the files differ."""
    try:
        yield
    except InputError as error:
        renumbered = frames != list(range(len(frames))) and re.search(r"frame \d", str(error))
        note = f" (This counts the rows of {EGO} in the order of their frames, from 0.)" if renumbered else ""
        raise InputError(f"{path}: {error}{note}") from None


def _unread_columns(table: Table) -> dict[str, np.ndarray]:
    """Return the ignored columns, empty, so that `make_scene` can refuse a name that seems to be a misspelling."""
    return dict.fromkeys(table.ignored, np.full(len(table), np.nan))


def _ego_columns(table: Table) -> tuple[list[int], dict[str, np.ndarray]]:
    """Return the frames' numbers in rising order, and the other columns in that order."""
    if not len(table):
        raise InputError(f"{table.path} has no rows below its header. Export it again, with a row for each frame.")
    frames = table.whole_numbers("frame")
    columns = {name: table.numbers(name) for name, unit in EGO_UNITS.items() if unit and name in table}
    order, times_s = sorted(range(len(frames)), key=frames.__getitem__), columns["t"]
    for before, row in pairwise(order):
        if frames[row] == frames[before]:
            raise table.error(row, "frame", f"is in line {table.lines[before]} too. Keep one row for each frame.")
        if times_s[row] <= times_s[before]:
            raise table.error(
                row,
                "t",
                f"is not after the time of the frame before, in line {table.lines[before]}. Give times that rise "
                "with the frames, and with all their digits: a spreadsheet saves only those that it shows.",
            )
    return sorted(frames), {name: values[order] for name, values in columns.items()} | _unread_columns(table)


def _box_columns(table: Table, frames: list[int]) -> dict[str, Any] | None:
    """Return the boxes as `make_scene` takes them, with each frame as a row of the ego, or None if there are none."""
    if not len(table):
        return None
    row_of, seen = {frame: row for row, frame in enumerate(frames)}, dict[tuple[int, str], int]()
    numbers, tracks = table.whole_numbers("frame"), table.texts("track")
    kinds = [kind.casefold() for kind in table.texts("kind")]
    for row, (frame, track, kind) in enumerate(zip(numbers, tracks, kinds, strict=True)):
        if frame not in row_of:
            cure = "Add its row there, or delete this box."
            raise table.error(row, "frame", f"is not among the frames of {EGO}, {frames[0]} to {frames[-1]}. {cure}")
        if not track or track.startswith(SPREADSHEET_ERRORS):
            raise table.error(row, "track", "is no id. Give each road user one that stays the same in every frame.")
        if (first := seen.setdefault((frame, track), row)) != row:
            cure = "Give each road user its own id, or delete the repeated row."
            raise table.error(row, "track", f"has another box at frame {frame}, in line {table.lines[first]}. {cure}")
        if kind not in KINDS:
            raise table.error(row, "kind", f"is not known. Write one of {', '.join(KINDS)}.")
    present = [name for name, unit in BOX_UNITS.items() if unit and name in table]
    columns = {name: table.numbers(name, may_be_empty=name in ("z", "height")) for name in present}
    for name in (name for name in BOX_RANGES if name in columns):  # `make_scene` could not say which line is wrong
        least, most = BOX_RANGES[name]
        for row in np.flatnonzero((columns[name] < least) | (columns[name] > most))[:1].tolist():
            raise table.error(row, name, f"is not from {least:.3g} to {most:.3g}. Give it in {BOX_UNITS[name]}.")
    columns |= _unread_columns(table)
    return {"frame": [row_of[frame] for frame in numbers], "track": tracks, "kind": kinds, **columns}
