"""Draws the symbolic scene into a square image around the ego: rows run ahead, columns to the left, channels last."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.roadmap import MARK_M
from flowsim_gym.sim.geometry import Axes, Box, corner, norm, pose_of, seen_from, turn_into
from flowsim_gym.sim.kernels import Array, inlined, scalar
from flowsim_gym.sim.rows import Row
from flowsim_gym.sim.scene_batch import WindowView

REACH_M = 32.0  # of the built-in sensor, to each side
BEARINGS = 256
WALLS, VEHICLES = range(2)  # walls hide what is behind them; vehicles dim it
# Lanes are drawn as their direction and their speed limit, agents as their outline and their velocity.
LANE_X, LANE_Y, LANE_LIMIT, KERBS, CROSSINGS, STOP_LINE, SOLID, VULNERABLE, VELOCITY_X, VELOCITY_Y = range(10)
CHANNELS = 10
SPEED_SCALE_MPS = 10.0
NEXT_CORNER = (1, 3, 0, 2)  # clockwise


@inlined
def splat(image: Array, reach_m: float, x: float, y: float, channel: int, values: tuple[float, ...]) -> None:
    """Share `values`, one for each channel from `channel` on, among the four nearest pixels.

    That keeps positions finer than a pixel.
    """
    size = len(image)
    row, column = (x / reach_m + 1) * size / 2 - 0.5, (y / reach_m + 1) * size / 2 - 0.5
    if 0 <= row < size - 1 and 0 <= column < size - 1:
        top, left = int(row), int(column)
        down, right = row - top, column - left
        for below in range(2):
            for beside in range(2):
                pixel = image[np.uint64(top + below), np.uint64(left + beside)]  # unsigned indices are not wrapped
                share = (down if below else 1 - down) * (right if beside else 1 - right)
                for number in range(len(values)):
                    pixel[np.uint64(channel + number)] += share * values[number]


@scalar
def bearing(x: float, y: float, bins: int) -> int:
    """Return a bin that grows with the angle of (x, y), without trigonometry."""
    share = y / (abs(x) + abs(y) + 1e-9)
    return int(((1 + share) if x >= 0 else (3 - share)) * bins / 4) % bins


@inlined
def visibility(depths: Array, x: float, y: float) -> float:
    """Return how much of a point shows: each row of `depths` (layers, bearings) that it lies behind dims it."""
    shown = 1.0
    for layer in range(len(depths)):
        if x * x + y * y > depths[layer, bearing(x, y, depths.shape[1])] ** 2:
            shown *= 0.0 if layer == WALLS else 0.5
    return shown


@scalar
def cast_shadow(depths: Array, box: Box) -> None:
    """Shade the bearings that a box covers, from just beyond its farthest corner."""
    middle = bearing(box.x, box.y, BEARINGS)
    first, last, far_m = 0, 0, 0.0
    for number in range(4):
        x, y = corner(box, number)
        turn = (bearing(x, y, BEARINGS) - middle + BEARINGS * 3 // 2) % BEARINGS - BEARINGS // 2
        first, last, far_m = min(first, turn), max(last, turn), max(far_m, norm(x, y))
    for turn in range(first, last + 1):
        index = (middle + turn + BEARINGS) % BEARINGS
        depths[index] = min(depths[index], far_m + 0.1)


@inlined
def box_visibility(depths: Array, box: Box) -> float:
    shown = 0.0
    for number in range(4):
        x, y = corner(box, number)
        shown += visibility(depths, x, y) / 4
    return shown


@scalar
def draw_map(
    image: Array, reach_m: float, window: WindowView, frame: int, ego: Row[c.Ego], depths: Array, gain: float
) -> None:
    """Draw the lanes, kerbs and crossings, and the stop lines of lights that are not green."""
    origin, pixel_m = pose_of(ego), 2 * reach_m / len(image)
    dabs = int(MARK_M / pixel_m - 0.1) + 1
    marks = window.marks
    for mark in range(len(marks)):
        x, y = seen_from(origin, np.float64(marks[mark, c.X]), np.float64(marks[mark, c.Y]))
        if max(abs(x), abs(y)) > reach_m:
            continue
        dx, dy = turn_into(origin, np.float64(marks[mark, c.DX]), np.float64(marks[mark, c.DY]))
        ink = gain * visibility(depths, x, y) / (dabs * pixel_m)
        length = ink * math.sqrt(dx * dx + dy * dy)
        for dab in range(dabs):
            at_x, at_y = x + dx * ((dab + 0.5) / dabs - 0.5), y + dy * ((dab + 0.5) / dabs - 0.5)
            if marks[mark, c.LINE] == c.LANE_CENTRE:
                limit = length * marks[mark, c.DETAIL] / SPEED_SCALE_MPS
                splat(image, reach_m, at_x, at_y, LANE_X, (ink * dx, ink * dy, limit))
            else:
                splat(image, reach_m, at_x, at_y, KERBS if marks[mark, c.LINE] == c.KERB else CROSSINGS, (length,))
    for light in range(len(window.lights)):
        line = pose_of(window.lights[light])
        facing = 1.0 if turn_into(origin, line.cos, line.sin)[0] > 0.5 else -0.5
        for dab in range(-1, 2):
            x, y = seen_from(origin, line.x - dab * line.sin, line.y + dab * line.cos)
            splat(image, reach_m, x, y, STOP_LINE, (2.0 * facing * window.light_states[light, frame] / pixel_m,))


@scalar
def box_seen_from(origin: Axes, box: Box) -> Box:
    x, y = seen_from(origin, box.x, box.y)
    cos, sin = turn_into(origin, box.cos, box.sin)
    return Box(x, y, cos, sin, box.half_length, box.half_width)


@scalar
def draw_box(image: Array, reach_m: float, box: Box, channel: int, ink: float, vx: float, vy: float) -> None:
    """Draw the outline of a box that is given in the ego's frame, with its velocity."""
    pixel_m = 2 * reach_m / len(image)
    for side in range(4):
        start_x, start_y = corner(box, side)
        end_x, end_y = corner(box, NEXT_CORNER[side])
        length_m = 2 * (box.half_width if side % 3 == 0 else box.half_length)
        dabs = int(length_m / pixel_m) + 1
        value = ink * length_m / (dabs * pixel_m)
        for dab in range(dabs):
            x, y = start_x + (end_x - start_x) * (dab + 0.5) / dabs, start_y + (end_y - start_y) * (dab + 0.5) / dabs
            splat(image, reach_m, x, y, channel, (value,))
            if vx != 0 or vy != 0:
                splat(image, reach_m, x, y, VELOCITY_X, (value * vx / SPEED_SCALE_MPS, value * vy / SPEED_SCALE_MPS))


@scalar
def draw_agent(image: Array, reach_m: float, box: Box, kind: int, ink: float, vx: float, vy: float) -> None:
    """Draw an agent's box. People and cyclists are drawn bolder, because their outlines are short."""
    if kind == c.PEDESTRIAN or kind == c.CYCLIST:
        draw_box(image, reach_m, box, VULNERABLE, 2 * ink, vx, vy)
    else:
        draw_box(image, reach_m, box, SOLID, ink, vx, vy)
