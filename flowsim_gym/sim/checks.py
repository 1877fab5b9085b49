"""Contacts and whose fault they are, wrong-way driving, tailgating and red lights."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import Window
from flowsim_gym.sim.driving import STOP_LINE_REACH_M
from flowsim_gym.sim.geometry import (
    MISS,
    Box,
    agent_box,
    corner,
    first_touch,
    norm,
    placed,
    pose_of,
    seen_from,
    turn_into,
    wrap,
)
from flowsim_gym.sim.kernels import Array, scalar
from flowsim_gym.sim.polygons import corners_on_road, holds, layers
from flowsim_gym.sim.state import COLLISION, CONTACT_AGENT, CONTACT_MPS, IMPACT_MPS, PRESENT, STRUCK
from flowsim_gym.sim.tracker import SUBSTEPS
from flowsim_gym.sim.traffic import OBSTACLE_AGENT, obstacle_box
from flowsim_gym.sim.vehicle import ego_box

NO_CONTACT, AT_FAULT, NOT_AT_FAULT, IF_OUT_OF_LANE = range(4)
STOPPED_MPS = 0.05
LONGEST_GAP_S = 2.0
BEHIND = math.cos(math.radians(150))


@scalar
def _one_lane(links: Array, lane: int, other: int) -> bool:
    """Whether two lanes are the same, or one follows the other."""
    for link in range(len(links)):
        if (links[link, 0] == lane and links[link, 1] == other) or (links[link, 0] == other and links[link, 1] == lane):
            return True
    return lane == other


@scalar
def straddles_lanes(lanes: Array, edges: Array, links: Array, box: Box) -> bool:
    """Whether the two front corners, or the two rear ones, lie in lanes that are side by side."""
    for left_corner in range(0, 4, 2):
        left_x, left_y = corner(box, left_corner)
        right_x, right_y = corner(box, left_corner + 1)
        apart = together = False
        for left in range(len(lanes)):
            for right in range(len(lanes) if holds(lanes, edges, left, left_x, left_y) else 0):
                if holds(lanes, edges, right, right_x, right_y):
                    apart = True
                    together |= _one_lane(links, int(lanes[left, c.NUMBER]), int(lanes[right, c.NUMBER]))
        if apart and not together:
            return True
    return False


@scalar
def bearing_cos(ego: Box, axle_to_centre_m: float, x: float, y: float) -> float:
    """The cosine of the angle between the ego's heading and a point, seen from the rear axle."""
    ahead, left = seen_from(ego, x, y)
    return (ahead + axle_to_centre_m) / (norm(ahead + axle_to_centre_m, left) + 1e-12)


@scalar
def blame(ego: Box, axle_to_centre_m: float, speed: float, other: Box, other_speed: float, slack_m: float) -> int:
    """NAVSIM's rules for a contact, in its order. At a negative speed, the rear is the leading edge."""
    if abs(speed) <= STOPPED_MPS:
        return NOT_AT_FAULT
    if other_speed <= STOPPED_MPS:
        return AT_FAULT
    sense = 1.0 if speed > 0 else -1.0
    if sense * bearing_cos(ego, axle_to_centre_m, other[0], other[1]) < BEHIND:
        return NOT_AT_FAULT
    edge = (
        ego[0] + sense * ego[4] * ego[2],
        ego[1] + sense * ego[4] * ego[3],
        ego[2],
        ego[3],
        slack_m,
        ego[5] + slack_m,
    )
    return AT_FAULT if first_touch(edge, 0.0, 0.0, other) != MISS else IF_OUT_OF_LANE


@scalar
def judge_contact(window: Window, trail: Array, obstacles: Array, agents: Array, events: Array) -> None:
    """Record the step's first contact. Agents move straight from `obstacles` to `agents`, the ego along `trail`."""
    verdict, earliest = NO_CONTACT, math.inf
    events[CONTACT_AGENT], events[CONTACT_MPS], events[IMPACT_MPS] = -1, 0.0, 0.0
    vehicle, axle_to_centre_m, travel_m = window.vehicle, window.vehicle[c.AXLE_TO_CENTRE], 0.0
    radius_m = abs(axle_to_centre_m) + (vehicle[c.LENGTH] + vehicle[c.WIDTH]) / 2  # no corner is farther from the axle
    for substep in range(SUBSTEPS):
        travel_m += abs(trail[substep, c.SPEED]) * c.FRAME_S / SUBSTEPS
    for row in range(1, len(obstacles)):
        start, index = obstacle_box(obstacles, row), int(obstacles[row, OBSTACLE_AGENT])
        if not agents[index, PRESENT]:
            continue
        step_x, step_y = (agents[index, c.X] - start[0]) / SUBSTEPS, (agents[index, c.Y] - start[1]) / SUBSTEPS
        reach_m = travel_m + SUBSTEPS * (abs(step_x) + abs(step_y)) + radius_m + start[4] + start[5]
        if (start[0] - trail[0, c.X]) ** 2 + (start[1] - trail[0, c.Y]) ** 2 > reach_m**2:
            continue
        if first_touch(obstacle_box(obstacles, 0), 0.0, 0.0, start) != MISS:
            verdict, events[CONTACT_AGENT] = NOT_AT_FAULT, index  # the log made it appear on top of the ego
            break
        heading = math.atan2(start[3], start[2])
        turn = wrap(agents[index, c.HEADING] - heading) / SUBSTEPS
        for substep in range(SUBSTEPS):
            before, after = ego_box(trail[substep], vehicle), ego_box(trail[substep + 1], vehicle)
            angle = heading + (substep + 1) * turn
            x, y = start[0] + substep * step_x, start[1] + substep * step_y
            other = (x, y, math.cos(angle), math.sin(angle), start[4], start[5])
            move_x, move_y = after[0] - before[0] - step_x, after[1] - before[1] - step_y
            share = first_touch(placed(after, before[0], before[1]), move_x, move_y, other)
            if share != MISS and substep + share < earliest:
                earliest = substep + share
                ego = placed(after, before[0] + share * (move_x + step_x), before[1] + share * (move_y + step_y))
                moves = window.bodies[index, c.KIND] != c.STATIC
                other_speed = norm(step_x, step_y) * SUBSTEPS / c.FRAME_S if moves else 0.0
                other = placed(other, x + share * step_x, y + share * step_y)
                events[CONTACT_AGENT], events[CONTACT_MPS] = index, abs(trail[substep, c.SPEED])
                events[IMPACT_MPS] = norm(move_x, move_y) * SUBSTEPS / c.FRAME_S
                slack_m = 0.01  # the boxes only just touch
                verdict = blame(ego, axle_to_centre_m, trail[substep, c.SPEED], other, other_speed, slack_m)
                if verdict == IF_OUT_OF_LANE:
                    lanes = window.polygons[layers(window.polygons, c.OTHER_LANE, c.ROUTE_LANE)]
                    astride = straddles_lanes(lanes, window.edges, window.links, ego)
                    verdict = (
                        AT_FAULT if astride or corners_on_road(window.polygons, window.edges, ego) < 4 else NOT_AT_FAULT
                    )
    events[COLLISION], events[STRUCK] = verdict == AT_FAULT, verdict == NOT_AT_FAULT


@scalar
def against_lane(marks: Array, vehicle: Array, ego: Array) -> bool:
    """Whether there is a lane under the ego, and the ego travels against every such lane."""
    box = ego_box(ego, vehicle)
    sense = 1.0 if ego[c.SPEED] >= 0 else -1.0
    against = False
    for mark in range(len(marks)):
        dx, dy = marks[mark, c.X] - box[0], marks[mark, c.Y] - box[1]
        if dx * dx + dy * dy < 2.1**2 and marks[mark, c.LINE] == c.LANE_CENTRE:
            if sense * (marks[mark, c.DX] * box[2] + marks[mark, c.DY] * box[3]) >= 0:
                return False
            against = True
    return against


@scalar
def time_gap(bodies: Array, vehicle: Array, ego: Array, agents: Array) -> float:
    """How soon the ego reaches the present place of an agent that is going its way; at most LONGEST_GAP_S."""
    box, gap_s = ego_box(ego, vehicle), LONGEST_GAP_S
    move_m = max(ego[c.SPEED], 0.0) * LONGEST_GAP_S
    in_lane_m = max(vehicle[c.WIDTH], c.EGO_WIDTH_M)  # a narrow ego still has wide leaders
    for index in range(len(bodies)):
        agent = agents[index]
        ahead, left = seen_from(box, np.float64(agent[c.X]), np.float64(agent[c.Y]))
        along, across = turn_into(box, np.float64(agent[c.VX]), np.float64(agent[c.VY]))
        if agent[PRESENT] and ahead > 0 and abs(left) < in_lane_m and along > 0.5 + abs(across):
            share = first_touch(box, move_m * box[2], move_m * box[3], agent_box(agent, bodies[index]))
            gap_s = min(gap_s, share * LONGEST_GAP_S)
    return gap_s


@scalar
def ran_red(lights: Array, states: Array, frame: int, vehicle: Array, before: Array, after: Array) -> bool:
    """Whether the ego's centre crossed a stop line whose light was red at `frame`."""
    start, end = ego_box(before, vehicle), ego_box(after, vehicle)
    for light in range(len(lights)):
        if states[light, frame] == c.RED:
            line = pose_of(lights[light])
            ahead_before, left_before = seen_from(line, start[0], start[1])
            ahead_after, left_after = seen_from(line, end[0], end[1])
            if ahead_before < 0 <= ahead_after and line[2] * end[2] + line[3] * end[3] > 0.5:
                left = left_before + (left_after - left_before) * ahead_before / (ahead_before - ahead_after)
                if abs(left) < STOP_LINE_REACH_M + 0.5:
                    return True
    return False
