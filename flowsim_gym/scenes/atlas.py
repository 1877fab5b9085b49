"""A whole city's lanes and areas, from which each scene takes the part around it."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import shapely

from flowsim_gym.scenes.limits import check_map
from flowsim_gym.scenes.roadmap import SCORED_REACH_M, Lane
from flowsim_gym.scenes.route import RUN_ON_M

TOLERANCE_M = 1e-3  # of the lane outlines and centre lines that are stored
MARGIN_M = 30.0  # for the ego's motion between the frames around which the map is cut


class Excerpt(NamedTuple):
    """The part of a city that one scene needs, in the scene's coordinates and with its own lane numbers."""

    number_of: dict[int, int]  # by the city's
    lanes: list[Lane]
    areas: np.ndarray  # which together are the drivable area
    intersections: np.ndarray
    crossings: list[np.ndarray]


class Atlas:
    """A map of any size in the data set's own frame, indexed so that excerpts of it are quick to cut."""

    def __init__(
        self,
        lanes: list[Lane],
        areas: Collection[shapely.Geometry],
        intersections: Collection[shapely.Geometry],
        crosswalks: Collection[shapely.Geometry],
    ) -> None:
        self.lanes, self.outlines = lanes, np.array([lane.outline for lane in lanes])
        self.lane_tree = shapely.STRtree(self.outlines)
        self._areas, self._intersections, self._crosswalks = map(shapely.STRtree, (areas, intersections, crosswalks))

    def excerpt(self, region: np.ndarray, origin: np.ndarray, also: Iterable[int] = ()) -> Excerpt:
        """Return the part of the map that touches the boxes of `region`, and `also` the lanes with these numbers."""

        def moved(shapes: np.ndarray) -> np.ndarray:
            return shapely.transform(shapes, lambda points: points - origin)

        def inside(tree: shapely.STRtree) -> np.ndarray:
            return moved(tree.geometries[np.unique(tree.query(region)[1])])

        def renumbered(lanes: list[int]) -> list[int]:
            return [number_of[lane] for lane in lanes if lane in number_of]

        number_of = {lane: n for n, lane in enumerate(sorted({*self.lane_tree.query(region)[1].tolist(), *also}))}
        chosen = [self.lanes[lane] for lane in number_of]
        lines, areas = [shapely.LineString(lane.centre - origin) for lane in chosen], inside(self._areas)
        check_map(lines_m=shapely.length(lines).sum(), vertices=shapely.get_num_coordinates(areas).sum())
        outlines = shapely.simplify(moved(self.outlines[list(number_of)]), TOLERANCE_M, preserve_topology=False)
        centres = shapely.simplify(lines, TOLERANCE_M, preserve_topology=False)
        lanes = [
            Lane(centre, outline, lane.limit_mps, renumbered(lane.successors), renumbered(lane.neighbours))
            for lane, centre, outline in zip(chosen, map(shapely.get_coordinates, centres), outlines, strict=True)
        ]
        crosswalks = inside(self._crosswalks)
        crossings = list(map(_long_axis, crosswalks[shapely.area(crosswalks) > 0]))
        return Excerpt(number_of, lanes, areas, inside(self._intersections), crossings)


def region_around(poses: np.ndarray) -> np.ndarray:
    """Return boxes that cover the map needed by a drive (frames, 3), and by its route past the drive's end."""
    reach = np.full((len(poses[::4]) + 1, 1), SCORED_REACH_M + MARGIN_M)
    reach[-1] += RUN_ON_M
    centres = np.vstack([poses[::4, :2], poses[-1, :2]])
    return shapely.box(*(centres - reach).T, *(centres + reach).T)


def _long_axis(crosswalk: shapely.Geometry) -> np.ndarray:
    """Return the ends of the line along the middle of a crosswalk. (2, 2)"""
    corners = shapely.get_coordinates(shapely.oriented_envelope(crosswalk))
    middles = (corners[:4] + corners[1:]) / 2
    return max(middles[::2], middles[1::2], key=lambda ends: np.linalg.norm(ends[1] - ends[0]))
