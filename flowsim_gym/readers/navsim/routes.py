"""The route and the centre line that NAVSIM finds for a frame. Scores depend on them, so every tie goes its way."""

import heapq
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely

from flowsim_gym.readers.navsim.city import City
from flowsim_gym.scenes.polyline import wrap
from flowsim_gym.scenes.scene import ego_boxes

BLOCKS_BACK, BLOCKS_ON = 15, 30  # the longest chains that are searched
NEAR_M, ALIGNED = 3.0, np.pi / 4
LOOP_M2 = 1.0  # a route crosses itself where two of its connectors share more than this


class Course(NamedTuple):
    """The lanes that a frame is scored against, in the order of `columns.ON_LINE`, `ON_ROUTE` and `AS_LOGGED`."""

    line: tuple[int, ...]
    route: tuple[int, ...]
    logged: tuple[int, ...]


def find_course(city: City, blocks: Sequence[int], pose: np.ndarray) -> Course | None:
    """Return the course of the ego at `pose`, given a frame's route as logged, or None if that has no lanes."""
    logged = tuple(dict.fromkeys(blocks))
    route = _mended(city, _joined(city, logged, pose))
    if not (lanes := _lanes_of(city, route)):
        return None
    return Course(_line(city, route, _first_lane(city, lanes, pose)), lanes, _lanes_of(city, logged))


def _lanes_of(city: City, blocks: Sequence[int]) -> tuple[int, ...]:
    return tuple(lane for block in blocks for lane in city.blocks[block].lanes)


def _misfit(city: City, lane: int, pose: np.ndarray) -> tuple[float, float]:
    """Return the distance to a lane's nearest vertex, and the angle to the lane there."""
    centre = city.lanes[lane].centre
    apart_m = np.hypot(*(centre - pose[:2]).T)
    at = min(int(apart_m.argmin()), len(centre) - 2)
    dx, dy = centre[at + 1] - centre[at]
    return float(apart_m.min()), float(abs(wrap(np.arctan2(dy, dx) - pose[2])))


def _joined(city: City, route: tuple[int, ...], pose: np.ndarray) -> tuple[int, ...]:
    """Return the route, made to start under the ego if the ego is not on it."""
    near = sorted(city.block_tree.query(shapely.box(*pose[:2] - 1, *pose[:2] + 1), "intersects").tolist())
    if not near:
        apart_m = np.nan_to_num(shapely.distance(city.block_tree.geometries, shapely.Point(pose[:2])), nan=np.inf)
        connects = np.array([block.connects for block in city.blocks])
        near = [int(np.where(kind, apart_m, np.inf).argmin()) for kind in (~connects, connects) if kind.any()]
    fits = [(*_misfit(city, lane, pose), block) for block in near for lane in city.blocks[block].lanes]
    close = [fit for fit in fits if fit[0] < NEAR_M and fit[1] < ALIGNED]
    own = min(close or fits, key=lambda fit: fit[0], default=(0, 0, near[0]))[2]
    if own in route or any(block in route for _, _, block in close):
        return route
    if back := _chain(city, route[0], [block for _, _, block in close] or near, BLOCKS_BACK, forward=False):
        return (*back[:0:-1], *route)
    if onward := _chain(city, own, route[:3], BLOCKS_ON):
        return (*onward, *route[route.index(onward[-1]) + 1 :])
    return route


@lru_cache(256)
def _mended(city: City, route: tuple[int, ...]) -> tuple[int, ...]:
    """Return the route with its gaps bridged, and cut where it first crosses itself."""
    whole = [route[0]]
    for block, after in pairwise(route):
        whole += [*_chain(city, block, [after], BLOCKS_ON)[1:-1], after]
    at = np.flatnonzero([city.blocks[block].connects for block in whole])
    outlines = city.block_tree.geometries[whole][at]
    later, earlier = shapely.STRtree(outlines).query(outlines)
    later, earlier = later[later > earlier], earlier[later > earlier]
    crossing = later[shapely.area(shapely.intersection(outlines[later], outlines[earlier])) > LOOP_M2]
    return tuple(dict.fromkeys(whole[: at[crossing].min(initial=len(whole))]))


def _chain(city: City, start: int, goals: Collection[int], longest: int, forward: bool = True) -> list[int]:
    """Return the fewest blocks from `start` to a goal, both included, or none.

    NAVSIM's search queues a block once for each way to it. It takes the goal that is queued first, by the way that is
    queued last, so each level is kept in both orders.
    """
    came_from, earliest, latest = {start: start}, [start], [start]

    def unseen(block: int) -> list[int]:
        links = city.blocks[block].onward if forward else city.blocks[block].before
        return [link for link in links if link not in came_from]

    for _ in range(longest):
        if chain := [block for block in earliest if block in goals][:1]:
            while chain[0] != start:
                chain.insert(0, came_from[chain[0]])
            return chain
        earliest = list(dict.fromkeys(link for block in earliest for link in unseen(block)))
        ways = [(link, block) for block in latest for link in unseen(block)]
        latest = list(dict.fromkeys(link for link, _ in reversed(ways)))[::-1]
        came_from.update(ways)
    return []


def _first_lane(city: City, lanes: tuple[int, ...], pose: np.ndarray) -> int:
    """Return the best aligned lane under the rear axle; else one under the ego's centre; else the nearest."""
    under = [lane for lane in sorted(city.lane_tree.query(shapely.Point(pose[:2]), "intersects")) if lane in lanes]
    if under:
        return int(min(under, key=lambda lane: _misfit(city, lane, pose)[1]))
    corners, outlines = ego_boxes(pose), city.outlines[list(lanes)]
    holding = shapely.contains_xy(outlines, *corners.mean(0))
    return lanes[holding.argmax() if holding.any() else shapely.distance(outlines, shapely.Polygon(corners)).argmin()]


@lru_cache(256)
def _line(city: City, route: tuple[int, ...], first: int) -> tuple[int, ...]:
    """Return the shortest way with no lane change to the last of the next 30 blocks, or else that of most lanes."""
    goal, allowed = route[route.index(city.block_of[first]) :][:BLOCKS_ON][-1], set(_lanes_of(city, route)) - {first}
    turns, best = count(1), (first,)
    queue: list[tuple[float, int, Any]] = [(0.0, 0, best)]
    while queue:
        length_m, _, way = heapq.heappop(queue)
        if city.block_of[way[-1]] == goal:
            return way
        best = max(best, way, key=len)
        for lane in [lane for lane in city.lanes[way[-1]].successors if lane in allowed]:
            allowed.remove(lane)  # a lane costs the same from anywhere, so the first way to it is the shortest
            heapq.heappush(queue, (length_m + city.lengths_m[lane], next(turns), (*way, lane)))
    return best
