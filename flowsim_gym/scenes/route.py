"""Routes: the line that the ego is meant to follow, with a row every metre."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial import KDTree

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import arc_lengths, direction, headings, interpolate, relative_poses

CORNERING_MPS2, SLOWING_MPS2 = 2.2, 1.5
RUN_ON_M = 250.0
LOGGED_REACH_M = 8.0  # half the way between two frames at 32 m/s


def build_route(points: np.ndarray, limit_mps: np.ndarray | float) -> np.ndarray:
    """Return the route along `points` (points, 2), given the speed limit at each, or 0. (metres, 7)"""
    along = arc_lengths(points)
    at = np.arange(max(int(along[-1]), 1) + 1.0)
    xy = interpolate(at, along, points)
    heading = headings(xy)
    posted = np.broadcast_to(limit_mps, along.shape)[np.searchsorted(along, at).clip(max=len(along) - 1)]
    limit = np.where(posted > 0, posted, c.UNPOSTED_LIMIT_MPS)
    curvature = np.abs(uniform_filter1d(np.gradient(heading), 7))
    squared = np.minimum(limit**2, CORNERING_MPS2 / np.maximum(curvature, 1e-6))
    braking = 2 * SLOWING_MPS2 * at
    advised = np.sqrt(np.minimum.accumulate((squared + braking)[::-1])[::-1] - braking)
    return np.column_stack([xy, heading, limit, advised, posted, np.full_like(at, c.UNSAID)]).astype(np.float32)


def locate(route: np.ndarray, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how far along the route each pose is, and how far from it. (frames,), (frames,)"""
    moved = np.diff(arc_lengths(poses[:, :2]), prepend=0)
    rows = np.zeros(len(poses), int)
    low, high = 0, 300
    for frame, pose in enumerate(poses):  # in order, because a long route may pass one place twice
        part = route[low : high + int(2 * moved[frame])]
        rows[frame] = low + np.hypot(part[:, c.X] - pose[c.X], part[:, c.Y] - pose[c.Y]).argmin()
        low, high = max(rows[frame] - 20, 0), rows[frame] + 20
    offsets = poses[:, :2] - route[rows, :2]
    return rows + (offsets * direction(route[rows, c.HEADING])).sum(1), np.linalg.norm(offsets, axis=1)


def with_commands(route: np.ndarray, along: np.ndarray, commands: np.ndarray) -> np.ndarray:
    """Return the route with the command that was logged nearest to each metre. Frames are at `along` metres.

    Where none was, it gets OpenScene's rule, which looks along the route and not along the ego.
    """
    rows, route = np.arange(len(route)), route.copy()
    left = relative_poses(route[np.minimum(rows + int(c.COMMAND_AHEAD_M), rows[-1])], route)[:, c.Y]
    route[:, c.COMMAND] = c.STRAIGHT + (left <= -c.COMMAND_ASIDE_M) * 1 - (left >= c.COMMAND_ASIDE_M)
    if (known := commands != c.UNKNOWN).any():
        apart_m, nearest = KDTree(along[known, None]).query(rows[:, None])
        logged = (apart_m < LOGGED_REACH_M) & (rows < along[known].max() + 1)
        route[logged, c.COMMAND] = commands[known][nearest[logged]]
    return route
