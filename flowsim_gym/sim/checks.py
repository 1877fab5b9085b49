"""Contacts and whose fault they are, wrong-way driving, tailgating and red lights."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.driving import STOP_LINE_REACH_M
from flowsim_gym.sim.geometry import (
    MISS,
    Box,
    agent_box,
    box_in,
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
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.scene_batch import WindowView
from flowsim_gym.sim.state import COLLISION, CONTACT_AGENT, CONTACT_MPS, IMPACT_MPS, PRESENT, STRUCK, Agent, Event
from flowsim_gym.sim.tracker import SUBSTEPS
from flowsim_gym.sim.traffic import OBSTACLE_AGENT, Obstacle
from flowsim_gym.sim.vehicle import ego_box

NO_CONTACT, AT_FAULT, NOT_AT_FAULT, IF_OUT_OF_LANE = range(4)
STOPPED_MPS = 0.05
LONGEST_GAP_S = 2.0
BEHIND = math.cos(math.radians(150))


@scalar
def _one_lane(links: Table[c.Link], lane: int, other: int) -> bool:
    """Return whether two lanes are the same, or one follows the other."""
    for link in range(len(links)):
        first, second = links[link, c.FROM_LANE], links[link, c.TO_LANE]
        if (first == lane and second == other) or (first == other and second == lane):
            return True
    return lane == other


@scalar
def straddles_lanes(lanes: Table[c.Polygon], edges: Table[c.Edge], links: Table[c.Link], box: Box) -> bool:
    """Return whether the two front corners, or the two rear ones, lie in lanes that are side by side."""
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
    """Return the cosine of the angle between the ego's heading and a point, seen from the rear axle."""
    ahead, left = seen_from(ego, x, y)
    return (ahead + axle_to_centre_m) / (norm(ahead + axle_to_centre_m, left) + 1e-12)


@scalar
def blame(ego: Box, axle_to_centre_m: float, speed: float, other: Box, other_speed: float, slack_m: float) -> int:
    """Return whose fault a contact is, by NAVSIM's rules in its order.

    At a negative speed, the rear is the leading edge.
    """
    if abs(speed) <= STOPPED_MPS:
        return NOT_AT_FAULT
    if other_speed <= STOPPED_MPS:
        return AT_FAULT
    sense = 1.0 if speed > 0 else -1.0
    if sense * bearing_cos(ego, axle_to_centre_m, other.x, other.y) < BEHIND:
        return NOT_AT_FAULT
    x, y = ego.x + sense * ego.half_length * ego.cos, ego.y + sense * ego.half_length * ego.sin
    edge = Box(x, y, ego.cos, ego.sin, slack_m, ego.half_width + slack_m)
    return AT_FAULT if first_touch(edge, 0.0, 0.0, other) != MISS else IF_OUT_OF_LANE


@scalar
def judge_contact(
    window: WindowView, trail: Table[c.Ego], obstacles: Table[Obstacle], agents: Table[Agent], events: Row[Event]
) -> None:
    """Record the step's first contact. Agents move straight from `obstacles` to `agents`, the ego along `trail`."""
    verdict, earliest = NO_CONTACT, math.inf
    events[CONTACT_AGENT], events[CONTACT_MPS], events[IMPACT_MPS] = -1, 0.0, 0.0
    vehicle, axle_to_centre_m, travel_m = window.vehicle, window.vehicle[c.AXLE_TO_CENTRE], 0.0
    radius_m = abs(axle_to_centre_m) + (vehicle[c.LENGTH] + vehicle[c.WIDTH]) / 2  # no corner is farther from the axle
    for substep in range(SUBSTEPS):
        travel_m += abs(trail[substep, c.SPEED]) * c.FRAME_S / SUBSTEPS
    for row in range(1, len(obstacles)):
        start, index = box_in(obstacles[row]), int(obstacles[row, OBSTACLE_AGENT])
        if not agents[index, PRESENT]:
            continue
        step_x, step_y = (agents[index, c.X] - start.x) / SUBSTEPS, (agents[index, c.Y] - start.y) / SUBSTEPS
        reach_m = travel_m + SUBSTEPS * (abs(step_x) + abs(step_y)) + radius_m + start.half_length + start.half_width
        if (start.x - trail[0, c.X]) ** 2 + (start.y - trail[0, c.Y]) ** 2 > reach_m**2:
            continue
        if first_touch(box_in(obstacles[0]), 0.0, 0.0, start) != MISS:
            verdict, events[CONTACT_AGENT] = NOT_AT_FAULT, index  # the log made it appear on top of the ego
            break
        heading = math.atan2(start.sin, start.cos)
        turn = wrap(agents[index, c.HEADING] - heading) / SUBSTEPS
        for substep in range(SUBSTEPS):
            before, after = ego_box(trail[substep], vehicle), ego_box(trail[substep + 1], vehicle)
            angle = heading + (substep + 1) * turn
            x, y = start.x + substep * step_x, start.y + substep * step_y
            other = Box(x, y, math.cos(angle), math.sin(angle), start.half_length, start.half_width)
            move_x, move_y = after.x - before.x - step_x, after.y - before.y - step_y
            share = first_touch(placed(after, before.x, before.y), move_x, move_y, other)
            if share != MISS and substep + share < earliest:
                earliest = substep + share
                ego = placed(after, before.x + share * (move_x + step_x), before.y + share * (move_y + step_y))
                moves = window.bodies[index, c.KIND] != c.STATIC
                other_speed = norm(step_x, step_y) * SUBSTEPS / c.FRAME_S if moves else 0.0
                other = placed(other, x + share * step_x, y + share * step_y)
                events[CONTACT_AGENT], events[CONTACT_MPS] = index, abs(trail[substep, c.SPEED])
                events[IMPACT_MPS] = norm(move_x, move_y) * SUBSTEPS / c.FRAME_S
                slack_m = 0.01  # the boxes only just touch
                verdict = blame(ego, axle_to_centre_m, trail[substep, c.SPEED], other, other_speed, slack_m)
                if verdict == IF_OUT_OF_LANE:
                    lanes = window.polygons[layers(window.polygons, c.OTHER_LANE, c.ROUTE_LANE)]
                    astray = straddles_lanes(lanes, window.edges, window.links, ego)
                    astray = astray or corners_on_road(window.polygons, window.edges, ego) < 4
                    verdict = AT_FAULT if astray else NOT_AT_FAULT
    events[COLLISION], events[STRUCK] = verdict == AT_FAULT, verdict == NOT_AT_FAULT


@scalar
def against_lane(marks: Table[c.Mark], vehicle: Row[c.EgoVehicle], ego: Row[c.Ego]) -> bool:
    """Return whether there is a lane under the ego, and the ego travels against every such lane."""
    box = ego_box(ego, vehicle)
    sense = 1.0 if ego[c.SPEED] >= 0 else -1.0
    against = False
    for mark in range(len(marks)):
        dx, dy = marks[mark, c.X] - box.x, marks[mark, c.Y] - box.y
        if dx * dx + dy * dy < 2.1**2 and marks[mark, c.LINE] == c.LANE_CENTRE:
            if sense * (marks[mark, c.DX] * box.cos + marks[mark, c.DY] * box.sin) >= 0:
                return False
            against = True
    return against


@scalar
def time_gap(bodies: Table[c.Body], vehicle: Row[c.EgoVehicle], ego: Row[c.Ego], agents: Table[Agent]) -> float:
    """Return how soon the ego reaches the present place of an agent that is going its way; at most LONGEST_GAP_S."""
    box, gap_s = ego_box(ego, vehicle), LONGEST_GAP_S
    move_m = max(ego[c.SPEED], 0.0) * LONGEST_GAP_S
    in_lane_m = max(vehicle[c.WIDTH], c.EGO_WIDTH_M)  # a narrow ego still has wide leaders
    for index in range(len(bodies)):
        agent = agents[index]
        ahead, left = seen_from(box, np.float64(agent[c.X]), np.float64(agent[c.Y]))
        along, across = turn_into(box, np.float64(agent[c.VX]), np.float64(agent[c.VY]))
        if agent[PRESENT] and ahead > 0 and abs(left) < in_lane_m and along > 0.5 + abs(across):
            share = first_touch(box, move_m * box.cos, move_m * box.sin, agent_box(agent, bodies[index]))
            gap_s = min(gap_s, share * LONGEST_GAP_S)
    return gap_s


@scalar
def ran_red(
    lights: Table[c.Light], states: Array, frame: int, vehicle: Row[c.EgoVehicle], before: Row[c.Ego], after: Row[c.Ego]
) -> bool:
    """Return whether the ego's centre crossed a stop line whose light was red at `frame`."""
    start, end = ego_box(before, vehicle), ego_box(after, vehicle)
    for light in range(len(lights)):
        if states[light, frame] == c.RED:
            line = pose_of(lights[light])
            ahead_before, left_before = seen_from(line, start.x, start.y)
            ahead_after, left_after = seen_from(line, end.x, end.y)
            if ahead_before < 0 <= ahead_after and line.cos * end.cos + line.sin * end.sin > 0.5:
                left = left_before + (left_after - left_before) * ahead_before / (ahead_before - ahead_after)
                if abs(left) < STOP_LINE_REACH_M + 0.5:
                    return True
    return False
