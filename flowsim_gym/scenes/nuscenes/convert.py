"""Writes a nuScenes split to a store, with a shard for each scene."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import shapely

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.atlas import Atlas, region_around
from flowsim_gym.scenes.logged import logged_agents, logged_ego
from flowsim_gym.scenes.matching import route_under
from flowsim_gym.scenes.nuscenes.can_bus import CanBus, can_bus_file
from flowsim_gym.scenes.nuscenes.download import Download, open_download
from flowsim_gym.scenes.nuscenes.expansion import expansion_file, read_expansion
from flowsim_gym.scenes.nuscenes.keyframes import Keyframes, Row, read_keyframes
from flowsim_gym.scenes.nuscenes.raster import Raster
from flowsim_gym.scenes.roadmap import Lane, build_map, closed
from flowsim_gym.scenes.scene import ROUTE_REACH_M, Scene, assemble_scene
from flowsim_gym.scenes.shard import Skipped, pack_scenes
from flowsim_gym.scenes.store import Store
from flowsim_gym.scenes.writing import attempt_log, gather_logs, write_shards

SEAM_M = 0.1  # some cities' drivable area comes in hundreds of pieces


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
    root, tables, scenes = download.root, download.tables, download.scenes
    logs = [tables.get("log", scene["log_token"]) for scene in scenes]
    cities = [(log["location"], tables.get("map", log["map_token"])["filename"]) for log in logs]
    rasters = sorted({location for location, _ in cities if not expansion_file(root, location).exists()})
    silent = [scene["name"] for scene in scenes if not can_bus_file(root, scene["name"]).exists()]

    def convert(wanted: list[int]) -> Iterator[tuple[int, bytes | Skipped]]:
        for (location, image), shards in groupby(sorted(wanted, key=cities.__getitem__), cities.__getitem__):
            try:
                city = Raster(root / image) if location in rasters else read_expansion(root, location)
            except InputError as error:
                yield from ((shard, Skipped(scenes[shard]["name"], str(error))) for shard in shards)
                continue
            for shard in shards:
                yield shard, attempt_log(scenes[shard]["name"], partial(_shard, download, scenes[shard], city))
            del city  # or two would be in memory while the next is read

    return write_shards(
        path,
        [scene["name"] for scene in scenes],
        lambda wanted: gather_logs(convert(wanted), len(wanted), len(scenes), skip_bad_logs),
        origin="nuscenes",
        split=download.split,
        recipe={"missing": _missing(rasters, silent)},
        sensor_folder=str(root),
    )


def build_scene(name: str, log: Keyframes, city: Atlas | Raster) -> Scene:
    origin, region = log.poses[0, :2].round(), region_around(log.poses)
    area = city.excerpt(region, origin)
    bounds = shapely.box(*shapely.total_bounds(region) - [*origin, *origin])  # one area can span a whole city
    drivable = closed(shapely.union_all(shapely.intersection(area.areas, bounds)), SEAM_M)
    if drivable.is_empty:
        raise InputError("It is nowhere near the roads of its map. Check that the maps are nuScenes' own.")
    ego = logged_ego(log.time_us, log.poses, log.motion, origin)
    ego[:, c.BODY] = c.ZOE
    bodies, tracks, _ = logged_agents(log.boxes, slice(0, len(ego)), origin)
    route, route_lanes = route_under(ego[:, :3], area.lanes)
    road = build_map(area.lanes or [_corridor(route)], drivable, area.crossings, area.intersections)
    if not area.lanes:  # planners must not see the corridor's centre line, which is where the human went
        road, route_lanes = road._replace(marks=road.marks[road.marks[:, c.LINE] != c.LANE_CENTRE]), {0}
    return assemble_scene(
        name,
        origin=origin,
        ego=ego,
        bodies=bodies,
        tracks=tracks,
        route=route,
        route_lanes=route_lanes,
        road=road,
        drivable=drivable,
        recording=log.recording,
    )


def _corridor(route: np.ndarray) -> Lane:
    """Stands in for lanes, without which NAVSIM's rules would count all motion as against the traffic."""
    return Lane(route[:, :2], shapely.LineString(route[:, :2]).simplify(0.5).buffer(ROUTE_REACH_M, quad_segs=2))


def _shard(download: Download, scene: Row, city: Atlas | Raster) -> bytes:
    log = read_keyframes(download.tables, scene, CanBus(can_bus_file(download.root, scene["name"])))
    return pack_scenes([build_scene(scene["name"], log, city)])


def _missing(rasters: list[str], silent: list[str]) -> list[dict[str, str]]:
    """What the download lacks, for the store's description."""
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
