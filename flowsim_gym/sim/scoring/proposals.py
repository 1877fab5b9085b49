"""The expert as NAVSIM's progress reference: its proposals, with the settings that NAVSIM gives PDM-Closed.

These drive at the limit into bends and start from the centre line, so the env's own expert does not use them.
"""

import math

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import expert as e
from flowsim_gym.sim.driving import stop_line_along
from flowsim_gym.sim.geometry import clamp, route_pose, route_row
from flowsim_gym.sim.kernels import scalar
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.scene_batch import WindowView
from flowsim_gym.sim.tracker import SUBSTEP_S
from flowsim_gym.sim.vehicle import planning_outline

OFFSETS_M = (0.0, -1.0, 1.0)
SPEED_SHARES = (0.2, 0.4, 0.6, 0.8, 1.0)
PROPOSALS = len(OFFSETS_M) * len(SPEED_SHARES)
FALLBACK_MPS = 15.0
CORRIDOR_S = 5.0  # leaders count within this much driving at the limit
ACCELERATION_MPS2, BRAKING_MPS2, REST_GAP_M, HEADWAY_S = 1.5, 3.0, 1.0, 1.5
CONNECTOR_M = 8.0  # from a stop line to about the middle of the lane beyond it, where PDM-Closed stops heeding it


@scalar
def _red_line(window: WindowView, frame: int, along_m: float, tail_m: float) -> float:
    nearest = math.inf
    for light in range(len(window.lights)):
        if window.light_states[light, frame] == c.RED:
            along = stop_line_along(window.route, window.lights[light], along_m - CONNECTOR_M, along_m + 100.0)
            if along > along_m - tail_m:
                nearest = min(nearest, along)
    return nearest


@scalar
def propose(
    window: WindowView, frame: int, ego: Row[c.Ego], hazards: Table[e.Hazard], proposal: int, reference: Table[c.Pose]
) -> None:
    """Write the poses of one proposal: IDM along a line parallel to the route."""
    route, offset_m = window.route, OFFSETS_M[proposal // len(SPEED_SHARES)]
    along, speed = ego[c.ROUTE_M], ego[c.SPEED]
    posted = route[route_row(route, along), c.POSTED]
    limit = posted if posted > 0 else FALLBACK_MPS
    wanted, corridor_end_m = SPEED_SHARES[proposal % len(SPEED_SHARES)] * limit, along + CORRIDOR_S * limit
    length_m, width_m, _, nose_m = planning_outline(window.vehicle)
    red_m = _red_line(window, frame, along, length_m - nose_m)
    # PDM-Closed looks for its leader at every second substep, and until the first look it takes one to be on top of it.
    leader_m, leader_speed = along, 0.0
    for substep in range(len(reference)):
        x, y, heading = route_pose(route, along)
        reference[substep, c.X] = x - offset_m * math.sin(heading)
        reference[substep, c.Y] = y + offset_m * math.cos(heading)
        reference[substep, c.HEADING] = heading
        if substep % 2 == 1:
            time_s = (substep + 1) * SUBSTEP_S
            leader_m, leader_speed = red_m - nose_m if red_m + CONNECTOR_M > along else math.inf, 0.0
            for row in range(len(hazards)):
                hazard = hazards[row]
                at_m = hazard[e.ALONG_M] + hazard[e.ALONG_MPS] * time_s
                aside_m = hazard[e.LEFT_M] + hazard[e.LEFT_MPS] * time_s - offset_m
                in_lane = abs(aside_m) < hazard[e.HALF_ACROSS] + width_m / 2
                rear_m = at_m - hazard[e.HALF_ALONG]
                if in_lane and rear_m < corridor_end_m and at_m > along and rear_m - nose_m < leader_m:
                    leader_m, leader_speed = rear_m - nose_m, hazard[e.ALONG_MPS]
            if leader_m == math.inf:
                leader_m = len(route) - 1 - length_m / 2
        closing = speed * (speed - leader_speed) / (2 * math.sqrt(ACCELERATION_MPS2 * BRAKING_MPS2))
        crowding = (REST_GAP_M + speed * HEADWAY_S + closing) / max(leader_m - along, REST_GAP_M)
        acceleration = ACCELERATION_MPS2 * (1 - (speed / wanted) ** 10 - crowding**2)
        bend = route_pose(route, along + 0.5)[2] - route_pose(route, along - 0.5)[2]
        along += speed * SUBSTEP_S / clamp(1 - offset_m * bend, 0.5, 2.0)  # a parallel line is shorter on the inside
        speed += clamp(acceleration, -BRAKING_MPS2, ACCELERATION_MPS2) * SUBSTEP_S
