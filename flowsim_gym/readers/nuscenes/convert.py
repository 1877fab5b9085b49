"""Writes a nuScenes split to a store, with a shard for each scene."""

import json
import os
import zlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from flowsim_gym.errors import InputError
from flowsim_gym.readers.conversion import attempt_log, checksum_files, write_logs
from flowsim_gym.readers.nuscenes.can_bus import CanBus, can_bus_file
from flowsim_gym.readers.nuscenes.download import Download, open_download
from flowsim_gym.readers.nuscenes.expansion import expansion_file, read_expansion
from flowsim_gym.readers.nuscenes.keyframes import Row, read_keyframes, samples_of
from flowsim_gym.readers.nuscenes.raster import Raster
from flowsim_gym.scenes.atlas import Atlas
from flowsim_gym.scenes.drives import scene_of
from flowsim_gym.storage.shard import Skipped, pack_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import MadeShard


def convert_nuscenes(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    skip_bad_logs: bool = False,
) -> Store:
    """Write the scenes of an official split, with their keyframes as frames. docs/nuscenes.md has more.

    A scene that cannot be read leaves the store unfinished, once all others are written, unless `skip_bad_logs`.
    """
    download = open_download(source, split)
    root, scenes, cities = download.root, download.scenes, download.cities
    rasters = sorted({location for location, _ in cities if not expansion_file(root, location).exists()})
    silent = [scene["name"] for scene in scenes if not can_bus_file(root, scene["name"]).exists()]

    def convert(wanted: list[int]) -> Iterator[MadeShard]:
        for (location, image), shards in groupby(sorted(wanted, key=cities.__getitem__), cities.__getitem__):
            try:
                city = Raster(root / image) if location in rasters else read_expansion(root, location)
            except InputError as error:
                yield from ((shard, Skipped(scenes[shard]["name"], str(error))) for shard in shards)
                continue
            for shard in shards:
                yield shard, attempt_log(scenes[shard]["name"], _shard, download, scenes[shard], city)
            del city  # or two would be in memory while the next is read

    return write_logs(
        path,
        [(scene["name"], scene["name"]) for scene in scenes],
        convert,
        skip_bad_logs,
        sources=_sources(download, rasters),
        origin="nuscenes",
        split=download.split,
        recipe={"missing": _missing(rasters, silent)},
        sensor_folder=str(root),
        distinct_tokens=True,
    )


def _shard(download: Download, scene: Row, city: Atlas | Raster) -> bytes:
    log = read_keyframes(download.tables, scene, CanBus(can_bus_file(download.root, scene["name"])))
    return pack_scenes([scene_of(scene["name"], log._replace(split=download.split_of[scene["name"]]), city.excerpt)])


def _sources(download: Download, rasters: list[str]) -> dict[str, str | None]:
    """Return a checksum of each scene's rows of the tables, with its CAN bus and its map."""
    root, get = download.root, download.tables.get
    maps = {
        (location, image): checksum_files(root / image if location in rasters else expansion_file(root, location))
        for location, image in set(download.cities)
    }

    def checksum(scene: Row, city: tuple[str, str]) -> str | None:
        try:
            samples = samples_of(download.tables, scene)
            boxes = [get("sample_annotation", token) for sample in samples for token in sample["anns"]]
            shots = [get("sample_data", token) for sample in samples for token in sample["data"].values()]
            poses = [
                get(table, shot[f"{table}_token"]) for shot in shots for table in ("ego_pose", "calibrated_sensor")
            ]
        except (LookupError, TypeError):  # converting the scene reports the damaged row
            return None
        rows = zlib.crc32(json.dumps([samples, boxes, shots, poses], sort_keys=True).encode())
        return f"{rows:08x} {maps[city]} {checksum_files(can_bus_file(root, scene['name']))}"

    return {scene["name"]: checksum(scene, city) for scene, city in zip(download.scenes, download.cities, strict=True)}


def _missing(rasters: list[str], silent: list[str]) -> list[dict[str, str]]:
    """Return what the download lacks, for the store's description."""
    rows = []
    if rasters:
        effect = (
            "No lanes or crossings, sidewalks may count as road, and the route is the logged path. "
            f"Unpack the map expansion to get {expansion_file(Path(), rasters[0]).as_posix()}, and convert anew."
        )
        rows.append({"what": "map expansion", "for": ", ".join(rasters), "effect": effect})
    if silent:
        effect = "The ego's speed comes from its poses, and planners get no CAN bus. A few scenes never had one."
        where = f"{silent[0]} and {len(silent) - 1} more" if len(silent) > 1 else silent[0]
        rows.append({"what": "can_bus/*_pose.json", "for": where, "effect": effect})
    return rows
