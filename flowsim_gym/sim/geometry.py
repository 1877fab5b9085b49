"""Boxes and routes, one at a time."""

import math
from typing import NamedTuple, NewType

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.kernels import Array, inlined, scalar
from flowsim_gym.sim.rows import Row, Table

# Some tables' rows start with a box.
Facing = NewType("Facing", int)
HalfSize = NewType("HalfSize", int)
type Boxed = c.Point | Facing | HalfSize
COS, SIN, HALF_LENGTH, HALF_WIDTH = Facing(2), Facing(3), HalfSize(4), HalfSize(5)

MISS = 2.0  # what `first_touch` gives for boxes that never touch


class Axes(NamedTuple):
    """A pose, with the cosine and the sine of its heading."""

    x: float
    y: float
    cos: float
    sin: float


class Box(NamedTuple):
    """A rectangle around the point (x, y), with the cosine and the sine of its heading."""

    x: float
    y: float
    cos: float
    sin: float
    half_length: float
    half_width: float


@scalar
def wrap(angle: float) -> float:
    """Return the same angle within [-pi, pi)."""
    return angle - 2 * math.pi * math.floor(angle * (0.5 / math.pi) + 0.5)


@scalar
def norm(x: float, y: float) -> float:
    """Return a vector's length. `math.hypot` guards against overflow, which makes it several times slower."""
    return math.sqrt(x * x + y * y)


@scalar
def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@scalar
def copy_row(source: Array, target: Array) -> None:
    for column in range(len(target)):
        target[column] = source[column]


@inlined
def write_at(target: Array, first: int, values: tuple[float, ...]) -> None:
    """Write float64 `values` into the columns from `first` on."""
    for number in range(len(values)):
        target[first + number] = values[number]


@inlined
def clear_row(row: Array) -> None:
    for column in range(len(row)):
        row[column] = 0.0


@scalar
def pose_of(row: Row[c.Pose]) -> Axes:
    """Return the pose with which a row starts."""
    heading = np.float64(row[c.HEADING])
    return Axes(np.float64(row[c.X]), np.float64(row[c.Y]), math.cos(heading), math.sin(heading))


@scalar
def turn_into(axes: Axes | Box, x: float, y: float) -> tuple[float, float]:
    """Return a vector's components along the axes of a pose or a box."""
    return axes.cos * x + axes.sin * y, axes.cos * y - axes.sin * x


@scalar
def seen_from(axes: Axes | Box, x: float, y: float) -> tuple[float, float]:
    """Return how far a point is ahead of a pose or a box, and how far to its left."""
    dx, dy = x - axes.x, y - axes.y
    return axes.cos * dx + axes.sin * dy, axes.cos * dy - axes.sin * dx


@scalar
def agent_box(agent: Row[c.Pose], body: Row[c.Body]) -> Box:
    x, y, cos, sin = pose_of(agent)
    return Box(x, y, cos, sin, 0.5 * body[c.LENGTH], 0.5 * body[c.WIDTH])


@inlined
def box_in(row: Row[Boxed]) -> Box:
    return Box(row[c.X], row[c.Y], row[COS], row[SIN], row[HALF_LENGTH], row[HALF_WIDTH])


@scalar
def placed(box: Box, x: float, y: float) -> Box:
    return Box(x, y, box.cos, box.sin, box.half_length, box.half_width)


@scalar
def corner(box: Box, number: int) -> tuple[float, float]:
    """Return a corner of a box. They are numbered front left, front right, rear left, rear right."""
    x, y, cos, sin, half_length, half_width = box
    along = half_length if number < 2 else -half_length
    across = half_width if number % 2 == 0 else -half_width
    return x + cos * along - sin * across, y + sin * along + cos * across


@scalar
def first_touch(box: Box, move_x: float, move_y: float, other: Box) -> float:
    """Return the share of its move after which `box` first touches `other`: 0 if it does already, MISS if it never
    does.
    """
    cos = abs(box.cos * other.cos + box.sin * other.sin)
    sin = abs(box.cos * other.sin - box.sin * other.cos)
    enter, leave = 0.0, 1.0
    for axis in range(4):
        own, far = (box, other) if axis < 2 else (other, box)
        if axis % 2 == 0:
            axis_x, axis_y, reach = own.cos, own.sin, own.half_length + far.half_length * cos + far.half_width * sin
        else:
            axis_x, axis_y, reach = -own.sin, own.cos, own.half_width + far.half_length * sin + far.half_width * cos
        gap = (other.x - box.x) * axis_x + (other.y - box.y) * axis_y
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
def route_row(route: Table[c.Route], along_m: float) -> int:
    return int(clamp(along_m, 0.0, len(route) - 2.0))


@scalar
def route_pose(route: Table[c.Route], along_m: float) -> tuple[float, float, float]:
    """Return the x, y and heading at a distance along the route, which goes on straight beyond its ends."""
    row = route_row(route, along_m)
    share = along_m - row
    return (
        route[row, c.X] + share * (route[row + 1, c.X] - route[row, c.X]),
        route[row, c.Y] + share * (route[row + 1, c.Y] - route[row, c.Y]),
        route[row, c.HEADING] + clamp(share, 0.0, 1.0) * (route[row + 1, c.HEADING] - route[row, c.HEADING]),
    )


@scalar
def project(route: Table[c.Route], x: float, y: float, from_m: float, to_m: float) -> tuple[float, float, float]:
    """Project a point onto a stretch of the route.

    Return the metres along it, the metres to its left, and its heading there.
    """
    nearest, least = 0, math.inf
    for row in range(route_row(route, from_m), route_row(route, to_m) + 2):
        squared = (route[row, c.X] - x) ** 2 + (route[row, c.Y] - y) ** 2
        if squared < least:
            nearest, least = row, squared
    along, left = seen_from(pose_of(route[nearest]), x, y)
    return nearest + along, left, np.float64(route[nearest, c.HEADING])
