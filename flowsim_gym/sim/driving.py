"""The rules of the road that traffic and the expert share."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import project
from flowsim_gym.sim.kernels import scalar
from flowsim_gym.sim.rows import Row, Table

ACCELERATION_MPS2, COMFORTABLE_BRAKING_MPS2, HARDEST_BRAKING_MPS2 = 1.8, 2.5, 7.0
STOP_LINE_REACH_M = 1.5  # a path obeys a light if it passes this close to the middle of the stop line


@scalar
def idm_limit(speed: float, gap_m: float, leader_speed: float, rest_gap_m: float, headway_s: float) -> float:
    """Return the most acceleration that IDM allows behind a leader. As in IDM+, the free-road term is taken apart."""
    closing = speed * (speed - leader_speed) / (2 * math.sqrt(ACCELERATION_MPS2 * COMFORTABLE_BRAKING_MPS2))
    wanted_m = rest_gap_m + max(speed * headway_s + closing, 0.0)
    return max(ACCELERATION_MPS2 * (1 - (wanted_m / max(gap_m, 0.05)) ** 2), -HARDEST_BRAKING_MPS2)


@scalar
def stop_line_along(route: Table[c.Route], light: Row[c.Light], from_m: float, to_m: float) -> float:
    """Return how far along a stretch of the route a light's stop line is; infinity if the light is for another lane."""
    along, left, heading = project(route, np.float64(light[c.X]), np.float64(light[c.Y]), from_m, to_m)
    return along if abs(left) < STOP_LINE_REACH_M and math.cos(light[c.HEADING] - heading) > 0.7 else math.inf


@scalar
def stops_for(light: int, speed: float, gap_m: float) -> bool:
    """Return whether a driver whose bumper is `gap_m` short of the line stops, or is too close to."""
    if light == c.GREEN:
        return False
    braking = 3.0 if light == c.AMBER else HARDEST_BRAKING_MPS2
    return speed * speed < 2 * braking * (gap_m + 1.0)
