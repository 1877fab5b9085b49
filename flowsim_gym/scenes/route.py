"""Routes: the line that the ego is meant to follow, with a row every metre."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter1d

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import arc_lengths, direction, headings, interpolate, resample, wrap
from flowsim_gym.scenes.roadmap import Lane

CORNERING_MPS2, SLOWING_MPS2 = 2.2, 1.5
RUN_ON_M = 250.0
LANE_CHANGE_M = 12  # half the length of the ramp that joins two neighbouring lanes


def build_route(points: np.ndarray, limit_mps: np.ndarray | float) -> np.ndarray:
    """The route along `points` (points, 2), given the speed limit at each, or 0. (metres, 6)"""
    along = arc_lengths(points)
    at = np.arange(int(along[-1]) + 1.0)
    xy = interpolate(at, along, points)
    heading = headings(xy)
    posted = np.broadcast_to(limit_mps, along.shape)[np.searchsorted(along, at).clip(max=len(along) - 1)]
    limit = np.where(posted > 0, posted, c.UNPOSTED_LIMIT_MPS)
    curvature = np.abs(uniform_filter1d(np.gradient(heading), 7))
    squared = np.minimum(limit**2, CORNERING_MPS2 / np.maximum(curvature, 1e-6))
    braking = 2 * SLOWING_MPS2 * at
    advised = np.sqrt(np.minimum.accumulate((squared + braking)[::-1])[::-1] - braking)
    return np.column_stack([xy, heading, limit, advised, posted]).astype(np.float32)


def route_under(poses: np.ndarray, lanes: Sequence[Lane]) -> tuple[np.ndarray, set[int]]:
    """The route along the lanes that `poses` (frames, 3) drove, run on along the lane graph, and its lanes.

    Running on hides where the driver stopped. A driver who is on no lane gets their own path, run on straight.
    """
    centres = [resample(lane.centre, 0.5) for lane in lanes]
    distance, nearest = np.empty((2, len(poses), len(lanes)))
    for number, centre in enumerate(centres):
        gaps = np.linalg.norm(poses[:, None, :2] - centre, axis=-1)
        gaps += 4 * np.abs(wrap(poses[:, None, 2] - headings(centre)))
        distance[:, number], nearest[:, number] = gaps.min(1), gaps.argmin(1)
    if not lanes or np.median(distance.min(1)) > 5:
        ahead = poses[-1, :2] + RUN_ON_M * direction(poses[-1, 2])
        return build_route(np.vstack([poses[0, :2] - 5 * direction(poses[0, 2]), poses[:, :2], ahead]), 0.0), set()

    driven = _match_lanes(distance, lanes)
    pieces = [(driven[0], 0, len(centres[driven[0]]))]
    for frame in np.flatnonzero(np.diff(driven)) + 1:
        left, entered = driven[frame - 1], driven[frame]
        bridge = _bridge(lanes, left, entered)
        if bridge is None:
            pieces[-1] = (left, pieces[-1][1], max(int(nearest[frame, left]) - LANE_CHANGE_M, pieces[-1][1] + 1))
            start = min(int(nearest[frame, entered]) + LANE_CHANGE_M, len(centres[entered]) - 1)
            pieces.append((entered, start, len(centres[entered])))
        else:
            pieces += [(number, 0, len(centres[number])) for number in [*bridge, entered]]
    pieces += [(number, 0, len(centres[number])) for number in _run_on(lanes, centres, driven[-1])]
    rows = np.vstack([np.insert(centres[n][start:stop], 2, lanes[n].limit_mps, axis=1) for n, start, stop in pieces])
    on_route: set[int] = set()
    beside = {int(number) for number, _, _ in pieces}
    while beside:  # as in nuPlan, a route takes in the whole width of its carriageway
        on_route |= beside
        beside = {neighbour for number in beside for neighbour in lanes[number].neighbours} - on_route
    return build_route(rows[:, :2], rows[:, 2]), on_route


def locate(route: np.ndarray, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far along the route each pose is, and how far from it. (frames,), (frames,)"""
    moved = np.diff(arc_lengths(poses[:, :2]), prepend=0)
    rows = np.zeros(len(poses), int)
    low, high = 0, 300
    for frame, pose in enumerate(poses):  # in order, because a long route may pass one place twice
        part = route[low : high + int(2 * moved[frame])]
        rows[frame] = low + np.hypot(part[:, c.X] - pose[c.X], part[:, c.Y] - pose[c.Y]).argmin()
        low, high = max(rows[frame] - 20, 0), rows[frame] + 20
    offsets = poses[:, :2] - route[rows, :2]
    return rows + (offsets * direction(route[rows, c.HEADING])).sum(1), np.linalg.norm(offsets, axis=1)


def _bridge(lanes: Sequence[Lane], start: int, end: int) -> list[int] | None:
    """The lanes between `start` and `end`, where at most one lies between; a short one can pass between two frames."""
    if end in lanes[start].successors:
        return []
    return next(([middle] for middle in lanes[start].successors if end in lanes[middle].successors), None)


def _match_lanes(distance: np.ndarray, lanes: Sequence[Lane]) -> np.ndarray:
    """The cheapest lane for each frame (Viterbi), where a move that the lane graph lacks costs extra. (frames,)"""
    cost = np.full((len(lanes), len(lanes)), 8.0)
    for number, lane in enumerate(lanes):
        cost[number, [after for middle in lane.successors for after in lanes[middle].successors]] = 0.2
        cost[number, lane.successors] = 0.1
    np.fill_diagonal(cost, 0)
    total, came_from = distance[0], []
    for frame_distance in distance[1:]:
        moves = total[:, None] + cost
        came_from.append(moves.argmin(0))
        total = moves.min(0) + frame_distance
    driven = [total.argmin()]
    for previous in reversed(came_from):
        driven.append(previous[driven[-1]])
    return np.array(driven[::-1])


def _run_on(lanes: Sequence[Lane], centres: Sequence[np.ndarray], last: int) -> list[int]:
    """The straightest lanes onward from `last`."""
    onward, length_m = [last], 0.0
    while length_m < RUN_ON_M and (choices := [n for n in lanes[onward[-1]].successors if n not in onward]):
        onward.append(min(choices, key=lambda number: np.ptp(headings(centres[number]))))
        length_m += arc_lengths(centres[onward[-1]])[-1]
    return onward[1:]
