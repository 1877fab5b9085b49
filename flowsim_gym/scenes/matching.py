"""Finds the lanes that a logged driver took, and makes a route of them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import shapely

from flowsim_gym.scenes.limits import check_lanes
from flowsim_gym.scenes.polyline import arc_lengths, direction, headings, resample, wrap
from flowsim_gym.scenes.roadmap import Lane
from flowsim_gym.scenes.route import RUN_ON_M, build_route

SPACING_M = 0.5
LANE_CHANGE_POINTS = 12  # half the length of the ramp that joins two neighbouring lanes
METRES_PER_RADIAN = 4.0
OFF_LANE_M, CONSIDERED_M = 5.0, 10.0
FRAMES_AT_ONCE = 64

Fits = dict[int, tuple[float, int]]  # by lane: how far a pose is from it, and at which of its points


def route_under(
    poses: np.ndarray, lanes: Sequence[Lane], preferred: Collection[int] = ()
) -> tuple[np.ndarray, set[int]]:
    """Return the route along the lanes that `poses` (frames, 3) drove, run on along the lane graph, and its lanes.

    Running on hides where the driver stopped; it takes `preferred` lanes where it can. Where the driver is on no lane,
    the route is their own path, run on straight.
    """
    centre = cache(lambda number: resample(lanes[number].centre, SPACING_M))
    fits = _fit(poses, lanes, centre)
    on_lane = np.array([any(apart_m <= OFF_LANE_M for apart_m, _ in fit.values()) for fit in fits])
    rows, beside = [], set()
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(on_lane)) + 1).tolist(), len(poses)]):
        if not on_lane[start]:
            behind = [poses[0, :2] - 5 * direction(poses[0, 2])] * (start == 0)
            ahead = [poses[-1, :2] + RUN_ON_M * direction(poses[-1, 2])] * (stop == len(poses))
            rows.append(np.pad(np.vstack([*behind, poses[start:stop, :2], *ahead]), [(0, 0), (0, 1)]))
            continue
        driven = _cheapest_lanes(fits[start:stop], lanes)
        pieces = _pieces(driven, poses[start:stop], lanes, centre)
        if start > 0:
            pieces[0][1] = min(fits[start][driven[0]][1], pieces[0][2] - 1)
        if stop < len(poses):
            pieces[-1][2] = max(fits[stop - 1][driven[-1]][1], pieces[-1][1]) + 1
        else:
            pieces += [[number, 0, len(centre(number))] for number in _run_on(lanes, centre, driven[-1], preferred)]
        rows += [np.insert(centre(n)[first:end], 2, lanes[n].limit_mps, axis=1) for n, first, end in pieces]
        beside |= {number for number, _, _ in pieces}
    on_route: set[int] = set()
    while beside:  # as in nuPlan, a route takes in the whole width of its carriageway
        on_route |= beside
        beside = {neighbour for number in beside for neighbour in lanes[number].neighbours} - on_route
    points = np.vstack(rows)
    return build_route(points[:, :2], points[:, 2]), on_route


def _misfit(poses: np.ndarray, centre: np.ndarray, heading: np.ndarray | None = None) -> np.ndarray:
    """Return the distance from each pose to each point of a line, plus a cost for their angle. (poses, points)"""
    heading = headings(centre) if heading is None else heading
    apart_m = np.linalg.norm(poses[:, None, :2] - centre, axis=-1)
    return apart_m + METRES_PER_RADIAN * np.abs(wrap(poses[:, None, 2] - heading))


def _best_points(poses: np.ndarray, frames: np.ndarray, centre: np.ndarray) -> Iterator[tuple[int, float, int]]:
    """Yield each of these frames that may be near a line, with its least misfit and the point that has it.

    A few frames at a time are compared with the points around them, since all pairs could take gigabytes.
    """
    heading = headings(centre)
    for some in np.array_split(frames, len(frames) // FRAMES_AT_ONCE + 1):
        low, high = poses[some, :2].min(0) - CONSIDERED_M, poses[some, :2].max(0) + CONSIDERED_M
        if len(points := np.flatnonzero(((centre >= low) & (centre <= high)).all(1))):
            misfit = _misfit(poses[some], centre[points], heading[points])
            yield from zip(some.tolist(), misfit.min(1).tolist(), points[misfit.argmin(1)].tolist(), strict=True)


def _fit(poses: np.ndarray, lanes: Sequence[Lane], centre: Callable[[int], np.ndarray]) -> list[Fits]:
    fits: list[Fits] = [{} for _ in poses]
    bounds = np.reshape([[*lane.centre.min(0), *lane.centre.max(0)] for lane in lanes], (-1, 4))
    check_lanes(np.hypot(*(bounds[:, 2:] - bounds[:, :2]).T))
    reach = shapely.box(*(bounds + CONSIDERED_M * np.array([-1, -1, 1, 1])).T)
    numbers, frames = shapely.STRtree(shapely.points(poses[:, :2])).query(reach)
    for number, near in zip(np.unique(numbers), np.split(frames, np.flatnonzero(np.diff(numbers)) + 1), strict=False):
        for frame, apart_m, point in _best_points(poses, np.sort(near), centre(int(number))):
            if apart_m < CONSIDERED_M:
                fits[frame][int(number)] = apart_m, point
    return fits


def _cheapest_lanes(fits: Sequence[Fits], lanes: Sequence[Lane]) -> list[int]:
    """Choose a lane for each frame by Viterbi's algorithm, where a move that the lane graph lacks costs extra."""

    @cache
    def cost(start: int, end: int) -> float:
        bridge = _bridge(lanes, start, end)
        return 0.0 if start == end else 8.0 if bridge is None else 0.1 * (1 + len(bridge))

    totals, came_from = {lane: apart_m for lane, (apart_m, _) in fits[0].items()}, []
    for fit in fits[1:]:
        best = {lane: min((total + cost(start, lane), start) for start, total in totals.items()) for lane in fit}
        came_from.append({lane: start for lane, (_, start) in best.items()})
        totals = {lane: total + fit[lane][0] for lane, (total, _) in best.items()}
    driven = [min(totals, key=totals.__getitem__)]
    for previous in reversed(came_from):
        driven.append(previous[driven[-1]])
    return driven[::-1]


def _pieces(
    driven: list[int], poses: np.ndarray, lanes: Sequence[Lane], centre: Callable[[int], np.ndarray]
) -> list[list[int]]:
    """Return each lane that was driven, with the first and the end of those of its points that the route takes."""
    pieces = [[driven[0], 0, len(centre(driven[0]))]]
    for frame in np.flatnonzero(np.diff(driven)) + 1:
        left, entered = driven[frame - 1], driven[frame]
        bridge = _bridge(lanes, left, entered)
        if bridge is None:
            leaves, enters = (int(_misfit(poses[frame, None], centre(lane)).argmin()) for lane in (left, entered))
            pieces[-1][2] = max(leaves - LANE_CHANGE_POINTS, pieces[-1][1] + 1)
            pieces.append([entered, min(enters + LANE_CHANGE_POINTS, len(centre(entered)) - 1), len(centre(entered))])
        else:
            pieces += [[number, 0, len(centre(number))] for number in [*bridge, entered]]
    return pieces


def _bridge(lanes: Sequence[Lane], start: int, end: int) -> list[int] | None:
    """Return the lanes between `start` and `end`, or None if over one is. A short one can pass between two frames."""
    if end in lanes[start].successors:
        return []
    return next(([middle] for middle in lanes[start].successors if end in lanes[middle].successors), None)


def _run_on(
    lanes: Sequence[Lane], centre: Callable[[int], np.ndarray], last: int, preferred: Collection[int]
) -> list[int]:
    """Return the preferred, or else the straightest, lanes onward from `last`."""
    onward, length_m = [last], 0.0
    while length_m < RUN_ON_M and (choices := [n for n in lanes[onward[-1]].successors if n not in onward]):
        onward.append(min(choices, key=lambda number: (number not in preferred, np.ptp(headings(centre(number))))))
        length_m += arc_lengths(centre(onward[-1]))[-1]
    return onward[1:]
