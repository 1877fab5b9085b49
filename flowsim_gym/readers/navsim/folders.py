"""Finds the logs, maps and sensor files of a download, as NAVSIM lays them out."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from flowsim_gym.errors import InputError, MissingError

LOGS, SENSORS, MAPS, MAP_INDEX = "navsim_logs", "sensor_blobs", "maps", "nuplan-maps-v1.0.json"


class Folders(NamedTuple):
    logs: Path  # named for its split
    sensors: Path
    maps: dict[str, Path]  # each location's GeoPackage, which may be missing


def find_folders(
    source: str | os.PathLike[str],
    split: str | None,
    maps: str | os.PathLike[str] | None,
    wanted_logs: Collection[str] | None,
) -> Folders:
    """Find a download's folders from that of its logs, its root, or the name of a split in `$OPENSCENE_DATA_ROOT`."""
    folder = Path(source).expanduser()
    if not log_files(folder) and (data_root := os.environ.get("OPENSCENE_DATA_ROOT")):
        named = Path(data_root).expanduser() / LOGS / source
        folder = named if log_files(named) or not folder.exists() else folder
    if not log_files(folder):
        folder = _split_folder(folder / LOGS if (folder / LOGS).is_dir() else folder, split, wanted_logs)
    folder = Path(os.path.abspath(folder))  # noqa: PTH100, because resolving a link would lose the folders beside it
    root = folder.parent.parent
    maps = maps or os.environ.get("NUPLAN_MAPS_ROOT") or root / MAPS
    return Folders(folder, root / SENSORS / folder.name, _map_files(Path(maps).expanduser().absolute()))


def log_files(folder: Path) -> dict[str, Path]:
    """Return a folder's logs by name. Hidden files, such as those that macOS puts beside copies, are not logs."""
    return {file.stem: file for file in sorted(folder.glob("[!.]*.pkl"))}


def _split_folder(parent: Path, split: str | None, wanted_logs: Collection[str] | None) -> Path:
    splits = {folder.name: folder for folder in sorted(parent.glob("*")) if log_files(folder)}
    if not splits:
        raise MissingError(
            f"There are no NAVSIM logs (*.pkl) in {parent}. Give the data root, a folder such as {LOGS}/trainval, "
            "or, with OPENSCENE_DATA_ROOT set, the name trainval, test or mini."
        )
    fitting = [name for name in splits if name == split or not split]
    if len(fitting) > 1 and wanted_logs:
        fitting = [name for name in fitting if log_files(splits[name]).keys() >= set(wanted_logs)]
    if len(fitting) != 1:
        raise InputError(f"{parent} has the splits {', '.join(splits)}. Choose one of them with --split.")
    return splits[fitting[0]]


def _map_files(folder: Path) -> dict[str, Path]:
    if not (index := folder / MAP_INDEX).is_file():
        raise MissingError(f"{index} is missing. Set NUPLAN_MAPS_ROOT or --maps to the folder of nuPlan's maps.")
    try:
        locations = json.loads(index.read_bytes())
        return {name: folder / name / str(entry["version"]) / "map.gpkg" for name, entry in locations.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({error!r}). Download nuPlan's maps again.") from error
