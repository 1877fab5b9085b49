"""Writes a drive, or a folder of drives, to a store with a shard for each."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowsim_gym.errors import FlowSimError, MissingError
from flowsim_gym.progress import progress
from flowsim_gym.readers.conversion import attempt_log, write_logs
from flowsim_gym.readers.csv.calibration import CAMERAS
from flowsim_gym.readers.csv.drive import EGO, MAX_BYTES, fingerprint, read_drive
from flowsim_gym.scenes.sensors import names_in
from flowsim_gym.scenes.vehicle import make_vehicle
from flowsim_gym.storage.shard import Skipped, pack_scenes
from flowsim_gym.storage.splits import SPLIT_FOLDERS, names_a_split
from flowsim_gym.storage.store import Store

SYSTEM_FOLDERS = {"lost+found", "System Volume Information", "$RECYCLE.BIN"}  # at the top of a disk


def convert_csv(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    ego_length_m: float | None = None,
    ego_width_m: float | None = None,
    wheelbase_m: float | None = None,
    axle_to_centre_m: float | None = None,
    skip_bad_logs: bool = False,
) -> Store:
    """Write the drive in `source`, or every drive under it, to a store. docs/csv.md describes the files.

    A drive that cannot be read leaves the store unfinished, once all others are written, unless `skip_bad_logs`.
    """
    vehicle = make_vehicle(ego_length_m, ego_width_m, wheelbase_m, axle_to_centre_m)
    root = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100, because a link's own name names its drive
    root = root.parent if root.name.lower() in MAX_BYTES and root.is_file() else root
    if not (drives := list(find_drives(root))):
        raise MissingError(f"There is no {EGO} in or under {root}. Give the folder of a drive, or a folder of drives.")
    names = [root.name if drive == root else drive.relative_to(root).as_posix() for drive in drives]
    if not split:
        split = root.parent.name if drives == [root] and root.parent.name.lower() in SPLIT_FOLDERS else root.name
    has_cameras = any(name.lower() == CAMERAS for drive in drives for name in names_in(drive))

    def shard(drive: Path, name: str) -> bytes:
        folders = [folder.lower() for folder in reversed(drive.relative_to(root).parts)]
        # A drive's own name counts only if it is just a split's, so that "brake test" is an ordinary drive.
        splits = [*SPLIT_FOLDERS.intersection(folders[:1]), *filter(names_a_split, folders[1:])]
        scene, remarks = read_drive(drive, root, name, vehicle, next(iter(splits), None))
        return pack_scenes([scene], [Skipped(name, remark, whole=False) for remark in remarks])

    # The vehicle is in each key and not in the header, so that an unfinished store can be finished with another.
    checked = zip(names, progress("Checking files", "drive", drives), strict=True)
    return write_logs(
        path,
        [(name, [name, _key(drive, root), vehicle]) for name, drive in checked],
        lambda wanted: ((n, attempt_log(names[n], shard, drives[n], names[n])) for n in wanted),
        skip_bad_logs,
        origin="csv",
        split=split,
        recipe={},
        sensor_folder=str(root) if has_cameras else None,
    )


def find_drives(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the drives in a folder, sorted by name. Links are followed, unless they lead to a folder `above`."""
    names = sorted(name for name in names_in(folder) if not name.startswith(".") and name not in SYSTEM_FOLDERS)
    lowered = set(map(str.lower, names))
    if EGO in lowered:
        yield folder
        return
    above |= {folder.resolve()}
    inner = [folder / name for name in names if (folder / name).is_dir() and (folder / name).resolve() not in above]
    drives = [drive for each in inner for drive in find_drives(each, above)]
    # A folder that has lost its ego.csv counts as a drive, so that it is reported and not passed over.
    yield from drives or [folder] * bool(lowered & MAX_BYTES.keys())


def _key(drive: Path, root: Path) -> Any:
    try:
        return [drive == root, fingerprint(drive)]
    except (FlowSimError, OSError):  # reading the drive meets the same error, and reports it with those of the others
        return None
