"""Writes a generated scene as an Argoverse 2 scenario, so that converting can be timed without the data set."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from flowsim_gym.readers.av2 import POSE_COLUMNS, STEPS_PER_FRAME
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import direction, interpolate
from flowsim_gym.scenes.scene import Scene, track_starts

STEPS, LANES, LANE_M, SEGMENT_M = 110, 5, 3.5, 20


def write_scenario(scene: Scene, folder: Path) -> None:
    """Write the scene's tracks, on a road of five lanes along its route."""
    import pyarrow.parquet

    tracks = {"AV": (0, np.pad(scene.ego[:, :3], [(0, 0), (0, 2)]))}
    for agent, (body, start) in enumerate(zip(scene.bodies.astype(int), track_starts(scene.bodies), strict=True)):
        tracks[str(agent)] = body[c.FIRST], scene.tracks[start + body[c.FIRST] : start + body[c.LAST] + 1, : c.VY + 1]
    rows: list[dict[str, Any]] = []
    for name, (first, poses) in tracks.items():
        known = STEPS_PER_FRAME * (first + np.arange(len(poses)))
        steps, poses = np.arange(known[0], min(known[-1] + 1, STEPS)), poses.copy()
        poses[:, c.HEADING] = np.unwrap(poses[:, c.HEADING])
        for step, pose in zip(steps.tolist(), interpolate(steps, known, poses).tolist(), strict=True):
            rows.append(dict(zip(POSE_COLUMNS, pose, strict=True), track_id=name, object_type="vehicle", timestep=step))
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"scenario_{scene.name}.parquet")
    (folder / f"log_map_archive_{scene.name}.json").write_text(json.dumps(_road_along(scene.route)))


def _road_along(route: np.ndarray) -> dict[str, Any]:
    def points(line: np.ndarray) -> list[dict[str, float]]:
        return [{"x": x, "y": y} for x, y in line.tolist()]

    def beside(part: np.ndarray, lanes: float) -> list[dict[str, float]]:
        return points(part[:, :2] + (lanes - LANES // 2) * LANE_M * direction(part[:, c.HEADING] + np.pi / 2))

    parts = [route[start : start + SEGMENT_M + 1 : 2] for start in range(0, len(route) - SEGMENT_M, SEGMENT_M)]
    segments = {
        number: {
            "id": number,
            "lane_type": "VEHICLE",
            "is_intersection": False,
            "centerline": beside(part, lane),
            "left_lane_boundary": beside(part, lane + 0.5),
            "right_lane_boundary": beside(part, lane - 0.5),
            "successors": [number + LANES],
            "left_neighbor_id": number + 1 if lane + 1 < LANES else None,
            "right_neighbor_id": number - 1 if lane else None,
        }
        for place, part in enumerate(parts)
        for lane, number in enumerate(range(place * LANES, (place + 1) * LANES))
    }
    area = shapely.LineString(route[:, :2]).buffer(LANES * LANE_M / 2).exterior
    areas = {0: {"area_boundary": points(shapely.get_coordinates(area))}}
    return {"lane_segments": segments, "drivable_areas": areas, "pedestrian_crossings": {}}
