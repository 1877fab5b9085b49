"""Boxes and routes, one at a time."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.kernels import Array, scalar

type Box = tuple[float, float, float, float, float, float]  # centre x, y, cos, sin, half length, half width
MISS = 2.0  # what `first_touch` gives for boxes that never touch


@scalar
def wrap(angle: float) -> float:
    """In [-pi, pi)."""
    return angle - 2 * math.pi * math.floor(angle * (0.5 / math.pi) + 0.5)


@scalar
def norm(x: float, y: float) -> float:
    """`math.hypot` guards against overflow, which makes it several times slower."""
    return math.sqrt(x * x + y * y)


@scalar
def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@scalar
def copy_row(source: Array, target: Array) -> None:
    for column in range(len(target)):
        target[column] = source[column]


@scalar
def pose_of(row: Array) -> tuple[float, float, float, float]:
    """x, y, cos and sin of a row that starts with a pose."""
    heading = np.float64(row[c.HEADING])
    return np.float64(row[c.X]), np.float64(row[c.Y]), math.cos(heading), math.sin(heading)


@scalar
def turn_into(frame: tuple[float, ...], x: float, y: float) -> tuple[float, float]:
    """A vector along the axes of a pose or a box."""
    return frame[2] * x + frame[3] * y, frame[2] * y - frame[3] * x


@scalar
def seen_from(frame: tuple[float, ...], x: float, y: float) -> tuple[float, float]:
    """A point in the frame of a pose or a box: ahead, and to the left."""
    dx, dy = x - frame[0], y - frame[1]
    return frame[2] * dx + frame[3] * dy, frame[2] * dy - frame[3] * dx


@scalar
def agent_box(agent: Array, body: Array) -> Box:
    x, y, cos, sin = pose_of(agent)
    return x, y, cos, sin, 0.5 * body[c.LENGTH], 0.5 * body[c.WIDTH]


@scalar
def placed(box: Box, x: float, y: float) -> Box:
    return x, y, box[2], box[3], box[4], box[5]


@scalar
def corner(box: Box, number: int) -> tuple[float, float]:
    """Front left, front right, rear left, rear right."""
    x, y, cos, sin, half_length, half_width = box
    along = half_length if number < 2 else -half_length
    across = half_width if number % 2 == 0 else -half_width
    return x + cos * along - sin * across, y + sin * along + cos * across


@scalar
def first_touch(box: Box, move_x: float, move_y: float, other: Box) -> float:
    """The share of its move after which `box` first touches `other`: 0 if it does already, MISS if it never does."""
    cos = abs(box[2] * other[2] + box[3] * other[3])
    sin = abs(box[2] * other[3] - box[3] * other[2])
    enter, leave = 0.0, 1.0
    for axis in range(4):
        own, far = (box, other) if axis < 2 else (other, box)
        if axis % 2 == 0:
            axis_x, axis_y, reach = own[2], own[3], own[4] + far[4] * cos + far[5] * sin
        else:
            axis_x, axis_y, reach = -own[3], own[2], own[5] + far[4] * sin + far[5] * cos
        gap = (other[0] - box[0]) * axis_x + (other[1] - box[1]) * axis_y
        closing = move_x * axis_x + move_y * axis_y
        if abs(closing) > 1e-12:
            enter = max(enter, gap / closing - reach / abs(closing))
            leave = min(leave, gap / closing + reach / abs(closing))
        elif abs(gap) > reach:
            return MISS
        if enter > leave:
            return MISS
    return enter


@scalar
def route_row(route: Array, along_m: float) -> int:
    return int(clamp(along_m, 0.0, len(route) - 2.0))


@scalar
def route_pose(route: Array, along_m: float) -> tuple[float, float, float]:
    """x, y and heading; the route goes on straight beyond its ends."""
    row = route_row(route, along_m)
    share = along_m - row
    return (
        route[row, c.X] + share * (route[row + 1, c.X] - route[row, c.X]),
        route[row, c.Y] + share * (route[row + 1, c.Y] - route[row, c.Y]),
        route[row, c.HEADING] + clamp(share, 0.0, 1.0) * (route[row + 1, c.HEADING] - route[row, c.HEADING]),
    )


@scalar
def project(route: Array, x: float, y: float, from_m: float, to_m: float) -> tuple[float, float, float]:
    """A point against a stretch of the route: metres along it, metres to its left, and its heading there."""
    nearest, least = 0, math.inf
    for row in range(route_row(route, from_m), route_row(route, to_m) + 2):
        squared = (route[row, c.X] - x) ** 2 + (route[row, c.Y] - y) ** 2
        if squared < least:
            nearest, least = row, squared
    along, left = seen_from(pose_of(route[nearest]), x, y)
    return nearest + along, left, np.float64(route[nearest, c.HEADING])
