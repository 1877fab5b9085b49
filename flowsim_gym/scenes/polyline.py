"""Polylines as (points, 2) arrays."""

import numpy as np


def arc_lengths(points: np.ndarray) -> np.ndarray:
    """Return each point's distance along the line from its first, for lines (..., points, 2). (..., points)"""
    steps = points - np.concatenate([points[..., :1, :], points[..., :-1, :]], -2)
    return np.sqrt((steps * steps).sum(-1)).cumsum(-1)


def interpolate(at: np.ndarray, known_at: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Interpolate each column of `rows` linearly. (*at.shape, columns)"""
    return np.concatenate([np.interp(at, known_at, column)[..., None] for column in rows.T], -1)


def resample(points: np.ndarray, spacing_m: float) -> np.ndarray:
    """Return the same line, from end to end, in equal steps of at most `spacing_m`. (points, 2)"""
    along = arc_lengths(points)
    return interpolate(np.linspace(0, along[-1], int(along[-1] / spacing_m) + 2), along, points)


def headings(points: np.ndarray) -> np.ndarray:
    """Return the direction at each point, unwrapped. (points,)"""
    dx, dy = np.gradient(points, axis=0).T
    return np.unwrap(np.arctan2(dy, dx))


def direction(heading: np.ndarray | float) -> np.ndarray:
    """Return the unit vector of each heading. (..., 2)"""
    return np.stack([np.cos(heading), np.sin(heading)], -1)


def within_reach(points: np.ndarray, low: np.ndarray, high: np.ndarray, reach_m: float) -> np.ndarray:
    """Return whether each box, from `low` to `high` (n, 2), is within reach of any point along both axes. (n,)"""

    def meets(rows: np.ndarray | slice, least: np.ndarray, most: np.ndarray) -> np.ndarray:
        across = (low[rows, 0] < most[..., :1] + reach_m) & (high[rows, 0] > least[..., :1] - reach_m)
        return across & (low[rows, 1] < most[..., 1:] + reach_m) & (high[rows, 1] > least[..., 1:] - reach_m)

    close = np.zeros(len(low), bool)
    for group in np.array_split(points.astype(np.float32), len(points) // 64 + 1):
        rows = np.flatnonzero(meets(slice(None), group.min(0), group.max(0)) & ~close)
        close[rows] = meets(rows, group, group).any(0)
    return close


def box_corners(poses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the corners of boxes, given centre poses (..., 3) and lengths and widths (..., 2). (..., 4, 2)"""
    along = direction(poses[..., 2]) * sizes[..., :1] / 2
    across = direction(poses[..., 2] + np.pi / 2) * sizes[..., 1:2] / 2
    return poses[..., None, :2] + np.stack([along + across, across - along, -along - across, along - across], -2)


def wrap(angle: np.ndarray) -> np.ndarray:
    """Wrap angles into [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def relative_poses(poses: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return poses (..., 3) as seen from the pose `frame` (..., 3). (..., 3)"""
    dx, dy = poses[..., 0] - frame[..., 0], poses[..., 1] - frame[..., 1]
    cos, sin = np.cos(frame[..., 2]), np.sin(frame[..., 2])
    return np.stack([cos * dx + sin * dy, cos * dy - sin * dx, wrap(poses[..., 2] - frame[..., 2])], -1)
