"""Turns lanes and areas into the flat arrays that kernels read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import shapely

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.limits import check_map, check_reach
from flowsim_gym.scenes.polyline import arc_lengths, resample, within_reach

MARK_M = 2.0
SEEN_REACH_M, SCORED_REACH_M = 60.0, 100.0  # marks are only looked at; NAVSIM scores on 100 m of polygons
CENTRE_TOLERANCE_M = 0.02  # of the lanes' centre lines that are stored
OPEN_GROUND_M = 10_000.0  # how far the drivable area of a scene without a map reaches beyond its route
TILE_M = 24.0  # the drivable area is cut into tiles, so that testing a point reads few edges


@dataclass
class Lane:
    """One lane, or one way through a junction."""

    centre: np.ndarray  # (points, 2), in the direction of travel
    outline: shapely.Geometry
    limit_mps: float = 0.0  # where the map gives none
    successors: list[int] = field(default_factory=list)
    neighbours: list[int] = field(default_factory=list)  # beside it, and running the same way


class RoadMap(NamedTuple):
    """A map as arrays; `columns` names their columns."""

    marks: np.ndarray  # (marks, 6); a kerb has the road on its left
    edges: np.ndarray  # (edges, 4), from x, y to x, y; a polygon's outer ring, then its holes
    polygons: np.ndarray  # (polygons, 8)
    links: np.ndarray  # (links, 2), a lane's number and its successor's
    # The rest of each lane, which windows leave out and version 1 lacks. `lanes_of` puts the lanes together again.
    lanes: np.ndarray = np.zeros((0, 3), np.float32)  # its number, how many `centres` it has, and its limit or 0
    centres: np.ndarray = np.zeros((0, 2), np.float32)  # the points of each lane's centre line in turn
    neighbours: np.ndarray = np.zeros((0, 2), np.int32)  # a lane's number and its neighbour's

    def near(self, points: np.ndarray) -> "RoadMap":
        """Return the part that lies within reach of any of `points` (points, 2), along both axes."""
        mark_xy, low, high = self.marks[:, :2], self.polygons[:, :2], self.polygons[:, 2:4]
        kept = self._with_polygons(self.polygons[within_reach(points, low, high, SCORED_REACH_M)])
        return kept._replace(marks=self.marks[within_reach(points, mark_xy, mark_xy, SEEN_REACH_M)])

    def routed(self, lanes: Collection[int]) -> "RoadMap":
        """Return the same map, with these lanes on the route."""
        polygons = self.polygons.copy()
        is_lane = polygons[:, c.LAYER] >= c.OTHER_LANE
        polygons[is_lane, c.LAYER] = c.OTHER_LANE + np.isin(polygons[is_lane, c.NUMBER], list(lanes))
        return self._with_polygons(polygons[polygons[:, c.LAYER].argsort(kind="stable")])

    def without_lanes(self) -> "RoadMap":
        """Return only the arrays that kernels read."""
        return RoadMap(self.marks, self.edges, self.polygons, self.links)

    def with_outlined_lanes(self) -> "RoadMap":
        """Return the map without the centre lines of the lanes whose outlines `near` has cut away."""
        outlined = self.polygons[self.polygons[:, c.LAYER] >= c.OTHER_LANE, c.NUMBER]
        kept = np.isin(self.lanes[:, 0], outlined)
        return self._replace(
            lanes=self.lanes[kept],
            centres=self.centres[kept.repeat(self.lanes[:, 1].astype(int))],
            neighbours=self.neighbours[np.isin(self.neighbours, outlined).all(1)],
        )

    def _with_polygons(self, polygons: np.ndarray) -> "RoadMap":
        """Return the map with only these polygons, which are changed in place, and their edges."""
        starts, stops = polygons[:, c.EDGE_START : c.EDGE_STOP + 1].astype(int).T
        ends = (stops - starts).cumsum()
        polygons[:, c.EDGE_START], polygons[:, c.EDGE_STOP] = ends - (stops - starts), ends
        rows = np.arange((stops - starts).sum()) + (stops - ends).repeat(stops - starts)
        return self._replace(edges=self.edges[rows], polygons=polygons)


def build_map(
    lanes: Sequence[Lane],
    drivable: shapely.Geometry,
    crossings: Sequence[np.ndarray] = (),
    intersections: Iterable[shapely.Geometry] = (),
    seam_m: float = 0.0,
) -> RoadMap:
    """Return the arrays for lanes, areas, and the lines (points, 2) along which people cross.

    Gaps in the drivable area of up to `seam_m` get no kerb.
    """
    _check_size([lane.centre for lane in lanes] + list(crossings), drivable)
    kerbs = [
        shapely.get_coordinates(ring)
        for part in map(shapely.geometry.polygon.orient, _polygons(closed(drivable, seam_m) if seam_m else drivable))
        for ring in shapely.get_rings(part)
    ]
    marks = [
        *(_marks(lane.centre, c.LANE_CENTRE, lane.limit_mps or c.UNPOSTED_LIMIT_MPS) for lane in lanes),
        *(_marks(kerb, c.KERB) for kerb in kerbs),
        *(_marks(crossing, c.CROSSING) for crossing in crossings),
    ]
    shapes = [(c.DRIVABLE, number, tile) for number, tile in enumerate(_tiles(drivable))]
    shapes += [(c.INTERSECTION, number, part) for number, area in enumerate(intersections) for part in _polygons(area)]
    outlines, lane_of = _numbered_polygons(np.array([lane.outline for lane in lanes], object))
    shapes += [(c.OTHER_LANE, number, part) for number, part in zip(lane_of, outlines, strict=True)]
    layers, numbers, parts = zip(*shapes, strict=True)
    rings, owner = shapely.get_rings(parts, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    check_reach("map", points)
    check_map(vertices=len(points))
    same_ring = ring[1:] == ring[:-1]
    counts = np.bincount(owner[ring[1:][same_ring]], minlength=len(parts))
    polygons = np.column_stack([shapely.bounds(parts), counts.cumsum() - counts, counts.cumsum(), layers, numbers])
    links = [(number, successor) for number, lane in enumerate(lanes) for successor in lane.successors]
    neighbours = [(number, neighbour) for number, lane in enumerate(lanes) for neighbour in lane.neighbours]
    # The last point is doubled, because Shapely refuses a line of one point.
    lines = [shapely.LineString(np.vstack([lane.centre, lane.centre[-1]])) for lane in lanes]
    lines = shapely.simplify(np.array(lines, object), CENTRE_TOLERANCE_M, preserve_topology=False)
    table = [np.arange(len(lanes)), shapely.get_num_coordinates(lines), [lane.limit_mps for lane in lanes]]
    return RoadMap(
        marks=np.concatenate(marks).astype(np.float32),
        edges=np.hstack([points[:-1], points[1:]])[same_ring].astype(np.float32),
        polygons=polygons.astype(np.float32),
        links=np.array(links, np.int32).reshape(-1, 2),
        lanes=np.column_stack(table).astype(np.float32),
        centres=shapely.get_coordinates(lines).astype(np.float32),
        neighbours=np.array(neighbours, np.int32).reshape(-1, 2),
    )


def open_ground(route: np.ndarray) -> tuple[RoadMap, shapely.Geometry]:
    """Return the map and the drivable area of a scene that has no map.

    There are no marks, and one huge rectangle is both the road and lane 0. So the ego is never off the road or in the
    oncoming lane, and nothing shows where the logged driver went.
    """
    bounds = np.concatenate([route[:, :2].min(0) - OPEN_GROUND_M, route[:, :2].max(0) + OPEN_GROUND_M]).round()
    corners = shapely.get_coordinates(ground := shapely.box(*bounds))
    road = RoadMap(
        marks=np.zeros((0, 6), np.float32),
        edges=np.tile(np.hstack([corners[:-1], corners[1:]]), (2, 1)).astype(np.float32),
        polygons=np.array([[*bounds, 0, 4, c.DRIVABLE, 0], [*bounds, 4, 8, c.OTHER_LANE, 0]], np.float32),
        links=np.zeros((0, 2), np.int32),
    )
    return road, ground


def polygon_shapes(road: RoadMap, polygons: np.ndarray) -> list[shapely.Polygon]:
    """Return some rows of `road.polygons` as Shapely polygons."""
    shapes = []
    for start, stop in polygons[:, c.EDGE_START : c.EDGE_STOP + 1].astype(int):
        edges = road.edges[start:stop]
        shell, *holes = np.split(edges[:, :2], np.flatnonzero((edges[1:, :2] != edges[:-1, 2:]).any(1)) + 1)
        shapes.append(shapely.Polygon(shell, holes))
    return shapes


def lanes_of(road: RoadMap) -> dict[int, Lane]:
    """Return a scene's lanes, by the numbers that its lights and links use. A version 1 scene has none."""
    outlines, lanes = road.polygons[road.polygons[:, c.LAYER] >= c.OTHER_LANE], {}
    parts = defaultdict(list)
    for number, shape in zip(outlines[:, c.NUMBER].tolist(), polygon_shapes(road, outlines), strict=True):
        parts[number].append(shape)
    centres = np.split(road.centres, road.lanes[:, 1].astype(int).cumsum())
    for (number, _, limit_mps), centre in zip(road.lanes.tolist(), centres, strict=False):
        outline = parts[number][0] if len(parts[number]) == 1 else shapely.MultiPolygon(parts[number])
        lanes[int(number)] = Lane(centre, outline, limit_mps)
    for pairs, kind in [(road.links, "successors"), (road.neighbours, "neighbours")]:
        for number, other in pairs[np.isin(pairs, list(lanes)).all(1)].tolist():
            getattr(lanes[number], kind).append(other)
    return lanes


def closed(area: shapely.Geometry, seam_m: float) -> shapely.Geometry:
    """Return the area without its gaps of up to `seam_m`."""
    return area.buffer(seam_m / 2, join_style="mitre").buffer(-seam_m / 2, join_style="mitre")


def _check_size(lines: list[np.ndarray], drivable: shapely.Geometry) -> None:
    """Refuse a map that is too wide or too long, since the work grows with that, however few the vertices."""
    check_reach("map", np.vstack([*lines, np.reshape(drivable.bounds, (2, 2))]))
    check_map(drivable.area, drivable.length + sum(arc_lengths(line)[-1] for line in lines))


def _polygons(geometry: shapely.Geometry | np.ndarray) -> np.ndarray:
    return _numbered_polygons(geometry)[0]


def _numbered_polygons(geometries: shapely.Geometry | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the parts that have an area, and the index of the geometry that each belongs to."""
    groups, owner = shapely.get_parts(geometries, return_index=True)
    parts, group = shapely.get_parts(groups, return_index=True)
    kept = shapely.area(parts) > 0
    return parts[kept], owner[group[kept]]


def _tiles(area: shapely.Geometry) -> np.ndarray:
    min_x, min_y, max_x, max_y = area.bounds
    y, tiles = np.arange(np.floor(min_y), max_y, TILE_M), []
    for x in np.arange(np.floor(min_x), max_x, TILE_M):  # by strips, because every cut reads all that it cuts
        strip = shapely.multipolygons(_polygons(area.intersection(shapely.box(x, y[0], x + TILE_M, y[-1] + TILE_M))))
        squares = shapely.box(x, y, x + TILE_M, y + TILE_M)
        shapely.prepare(strip)
        tiles.append(shapely.intersection(strip, squares[shapely.intersects(strip, squares)]))
    return _polygons(np.concatenate(tiles))


def _marks(line: np.ndarray, kind: int, limit_mps: float | None = None) -> np.ndarray:
    points = resample(line, MARK_M)
    steps, marks = points[1:] - points[:-1], np.empty((len(points) - 1, 6))
    marks[:, :2], marks[:, 2:4], marks[:, 4] = points[:-1] + steps / 2, steps, kind
    marks[:, 5] = np.arange(len(steps)) if limit_mps is None else limit_mps
    return marks
