"""One city of nuScenes' map expansion: lanes and how they connect, the drivable area, junctions and crossings."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.atlas import Atlas
from flowsim_gym.scenes.limits import MAX_REACH_M, check_lanes
from flowsim_gym.scenes.roadmap import Lane

with matplotlib.rc_context():  # importing it restyles every later plot
    from nuscenes.map_expansion.map_api import NuScenesMap

SPACING_M = 0.5
CONNECTOR_WIDTH_M = 3.5  # a connector's own polygon does not follow its bend
ADJOINING_M, SHARED_M = 0.3, 1.0  # lanes are side by side if they are this close, for this far along both


def expansion_file(root: Path, location: str) -> Path:
    return root / "maps" / "expansion" / f"{location}.json"


def read_expansion(root: Path, location: str) -> Atlas:
    try:
        return _atlas(NuScenesMap(str(root), location))
    except Exception as error:  # the devkit asserts, and raises bare exceptions
        raise InputError(
            f"{expansion_file(root, location)} is damaged or older than version 1.3 ({error!r:.200}). "
            "Download the map expansion v1.3 again."
        ) from error


def _atlas(city: NuScenesMap) -> Atlas:
    def polygons(tokens: Iterable[str]) -> np.ndarray:
        shapes = shapely.make_valid(np.array([city.extract_polygon(token) for token in tokens], object))
        return shapes[shapely.area(shapes) > 0]

    if not (np.abs(np.array([(node["x"], node["y"]) for node in city.node], float)) < MAX_REACH_M).all():
        raise ValueError("a node is NaN, or far outside the city")
    for layer in (city.node, city.polygon, city.lane + city.lane_connector):
        if len({row["token"] for row in layer}) < len(layer):
            raise ValueError("two rows have the same token")
    drivable = polygons(token for row in city.drivable_area for token in row["polygon_tokens"])
    junctions = polygons(row["polygon_token"] for row in city.road_segment if row["is_intersection"])
    return Atlas(_lanes(city), drivable, junctions, polygons(row["polygon_token"] for row in city.ped_crossing))


def _lanes(city: NuScenesMap) -> list[Lane]:
    """Return the lanes, and then the connectors. The real maps name some successors that they lack."""
    lanes: dict[str, Lane] = {}
    outlines = {row["token"]: shapely.make_valid(city.extract_polygon(row["polygon_token"])) for row in city.lane}
    tokens = [*outlines, *(row["token"] for row in city.lane_connector)]
    arcs = [arc for token in tokens for arc in city.arcline_path_3.get(token, [])]
    check_lanes(np.array([np.abs(arc["segment_length"]).sum() for arc in arcs]))
    for token, poses in city.discretize_lanes(tokens, SPACING_M).items():
        if (line := shapely.LineString([pose[:2] for pose in poses])).length > 0:
            outline = outlines.get(token) or line.buffer(CONNECTOR_WIDTH_M / 2, cap_style="flat")
            lanes[token] = Lane(shapely.get_coordinates(line), outline)
    number_of = {token: number for number, token in enumerate(lanes)}
    for token, lane in lanes.items():
        onward = city.connectivity.get(token, {}).get("outgoing", [])
        lane.successors = [number_of[successor] for successor in onward if successor in number_of]
    _find_neighbours(numbered := list(lanes.values()), len(lanes.keys() & outlines))
    return numbered


def _find_neighbours(lanes: list[Lane], plain: int) -> None:
    """Fill in the lanes' neighbours, which the map does not name.

    The first `plain` lanes are grouped by shape, and connectors by the groups that they join.
    """
    outlines = np.array([lane.outline for lane in lanes[:plain]])
    near = shapely.STRtree(outlines).query(outlines, "dwithin", ADJOINING_M).T
    pairs = near[[a < b and _side_by_side(lanes[a], lanes[b]) for a, b in near]]
    carriageway = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (plain, plain)), False)[1]
    entered_from = {way: carriageway[number] for number in range(plain) for way in lanes[number].successors}
    groups: dict[Any, list[int]] = defaultdict(list)
    for number, lane in enumerate(lanes):
        exits = [carriageway[onward] for onward in lane.successors if onward < plain]
        joined = (entered_from[number], exits[0]) if exits and number in entered_from else (number,)
        lane.neighbours = groups[carriageway[number] if number < plain else joined]
        lane.neighbours.append(number)


def _side_by_side(lane: Lane, other: Lane) -> bool:
    """Return whether two lanes advance the same way along the border that they share."""
    border = shapely.get_coordinates(lane.outline.intersection(other.outline.buffer(ADJOINING_M)))
    if not len(border):
        return False
    along, beside = (shapely.LineString(each.centre).project(shapely.points(border)) for each in (lane, other))
    return bool(np.ptp(along) > SHARED_M and beside[along.argmax()] - beside[along.argmin()] > SHARED_M)
