"""NAVSIM's rules for a tracked plan, exactly, shortcuts and all."""

import math
from typing import NewType

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import checks
from flowsim_gym.sim.geometry import (
    COS,
    HALF_LENGTH,
    HALF_WIDTH,
    MISS,
    SIN,
    Box,
    Boxed,
    box_in,
    clamp,
    corner,
    first_touch,
    norm,
    placed,
    seen_from,
    turn_into,
)
from flowsim_gym.sim.kernels import inlined, scalar
from flowsim_gym.sim.polygons import corners_on_road, holds, layers, polygon_at, touches
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.scene_batch import WindowView
from flowsim_gym.sim.scoring import forecast as f
from flowsim_gym.sim.tracker import SUBSTEP_S, SUBSTEPS
from flowsim_gym.sim.vehicle import extra_nose_m

# What the rules find, before progress is normalised and the human filter is applied.
Finding = NewType("Finding", int)
V1_NC, V1_DDC, V1_TTC, V1_COMFORT, DAC, V2_NC, V2_DDC, V2_TLC, V2_TTC, V2_LK, V2_HC = map(Finding, range(11))
GAINED_M, COLLISION_S = map(Finding, range(11, 13))

# A footprint has a row for each substep: the ego's box, its unsigned speed, and how far it has come off the route.
FootprintColumn = NewType("FootprintColumn", int)
type Footprint = Boxed | FootprintColumn
UNSIGNED_SPEED, ASTRAY_V1_M, ASTRAY_V2_M = map(FootprintColumn, range(6, 9))
FOOTPRINT_COLUMNS = 9

AHEAD = math.cos(math.radians(30))
LOOK_AHEAD, LOOK_EVERY = 9, 3  # substeps
LAST_V2_START = 31
OFF_CENTRE_M, OFF_CENTRE_STEPS = 0.5, 20


@inlined
def _radius_m(window: WindowView) -> float:
    """Return the radius of a circle about the ego's centre that holds its box."""
    return norm(window.vehicle[c.LENGTH], window.vehicle[c.WIDTH]) / 2


@scalar
def _out_of_lane(window: WindowView, box: Box) -> bool:
    """Return whether a box is off the road, or has corners in several lanes and all four in none.

    That counts even if one lane follows the other.
    """
    lanes, entered = window.polygons[layers(window.polygons, c.OTHER_LANE, c.ROUTE_LANE)], 0
    radius_m = _radius_m(window)
    for lane in range(len(lanes)):
        corners = 0
        for number in range(4 if lanes[lane, c.MIN_X] - radius_m < box.x < lanes[lane, c.MAX_X] + radius_m else 0):
            x, y = corner(box, number)
            corners += holds(lanes, window.edges, lane, x, y)
        if corners == 4:
            entered = -len(lanes)
        entered += corners > 0
    return entered > 1 or corners_on_road(window.polygons, window.edges, box) < 4


@scalar
def _hit_at_fault(window: WindowView, ego: Box, speed: float, other: Box, other_speed: float) -> bool:
    verdict = checks.blame(ego, window.vehicle[c.AXLE_TO_CENTRE], speed, other, other_speed, 0.0)
    return verdict == checks.AT_FAULT or (verdict == checks.IF_OUT_OF_LANE and _out_of_lane(window, ego))


@scalar
def _near_miss_counts(window: WindowView, ego: Box, other: Box) -> bool:
    axle_to_centre_m = window.vehicle[c.AXLE_TO_CENTRE]
    bearing = checks.bearing_cos(ego, axle_to_centre_m, other.x, other.y)
    if bearing > AHEAD or bearing < checks.BEHIND:
        return bearing > AHEAD
    axle_x, axle_y = ego.x - axle_to_centre_m * ego.cos, ego.y - axle_to_centre_m * ego.sin
    junctions = window.polygons[layers(window.polygons, c.INTERSECTION, c.INTERSECTION)]
    return polygon_at(junctions, window.edges, -1, axle_x, axle_y) >= 0 or _out_of_lane(window, ego)


@scalar
def _meet(
    window: WindowView,
    footprint: Table[Footprint],
    agent: Row[f.Forecast],
    stride_m: float,
    turn: float,
    look_m: float,
    found: Row[Finding],
) -> None:
    """Judge one agent by its first contact, and by its first overlap with the ego moved straight on for up to 0.9 s.

    `stride_m` and `turn` are the most that the ego moves and turns in a substep; `look_m`, that it is moved on.
    """
    size_m = norm(agent[HALF_LENGTH], agent[HALF_WIDTH]) + 1e-3
    slack_m = size_m + LOOK_AHEAD * agent[f.STRIDE_M]
    first, last_v1, last_v2 = int(agent[f.FIRST_SUBSTEP]), int(agent[f.LAST_V1]), int(agent[f.LAST_V2])
    last, step = max(last_v1, last_v2), max(first - LOOK_AHEAD, 0) - 1
    aimed_until, beam_m, radius_m = 0, size_m, _radius_m(window)
    untouched, open_v1, open_v2 = True, found[V1_TTC] > 0, found[V2_TTC] > 0
    while step < min(last, len(footprint) - 1) and (untouched or open_v1 or open_v2):
        step += 1
        ego, speed = box_in(footprint[step]), footprint[step, UNSIGNED_SPEED]
        x, y = f.centre_at(agent, step)
        ahead, left = seen_from(ego, x, y)
        reach_m = ego.half_length + slack_m
        if abs(left) > ego.half_width + slack_m or not -reach_m < ahead < reach_m + speed * LOOK_AHEAD * SUBSTEP_S:
            apart_m = norm(ahead, left) - radius_m - slack_m - look_m
            step += int(clamp(apart_m / (stride_m + agent[f.STRIDE_M] + 1e-6), 0.0, 50.0))  # too far to meet sooner
            continue
        if step >= aimed_until:  # a bound on how far to either side of its centre the agent reaches, for the next 0.5 s
            other, aimed_until = f.box_at(agent, step), step + SUBSTEPS
            _, skew = turn_into(ego, other.cos, other.sin)
            skew = abs(skew) + SUBSTEPS * turn + (LOOK_AHEAD + SUBSTEPS) * agent[f.MOST_TURN]
            beam_m = min(other.half_width + other.half_length * skew + 1e-3, size_m)
        for later in range(step, min(step + LOOK_AHEAD, last) + 1, LOOK_EVERY):
            moved_m = speed * (later - step) * SUBSTEP_S
            x, y = f.centre_at(agent, later)
            ahead, left = seen_from(ego, x, y)
            if later < first or abs(left) > ego.half_width + beam_m or abs(ahead - moved_m) > ego.half_length + size_m:
                continue
            other = f.box_at(agent, later)
            if first_touch(placed(ego, ego.x + moved_m * ego.cos, ego.y + moved_m * ego.sin), 0.0, 0.0, other) == MISS:
                continue
            if untouched and later == step:
                untouched = False
                if _hit_at_fault(window, ego, speed, other, np.float64(agent[f.FIRST_SPEED])):
                    found[COLLISION_S] = min(found[COLLISION_S], step * SUBSTEP_S if step <= last_v1 else math.inf)
                    score = 0.5 if agent[f.IS_STATIC] else 0.0
                    found[V1_NC] = min(found[V1_NC], score if step <= last_v1 else 1.0)
                    found[V2_NC] = min(found[V2_NC], score if step <= last_v2 else 1.0)
            in_v1, in_v2 = open_v1 and later <= last_v1, open_v2 and later <= last_v2 and step <= LAST_V2_START
            if speed >= 0.005 and (in_v1 or in_v2):
                open_v1, open_v2 = open_v1 and not in_v1, open_v2 and not in_v2
                if _near_miss_counts(window, ego, other):
                    found[V1_TTC] *= not in_v1
                    found[V2_TTC] *= not in_v2


@scalar
def judge_agents(
    window: WindowView, footprint: Table[Footprint], forecast: Table[f.Forecast], found: Row[Finding]
) -> None:
    """Write the findings for no at-fault collision (NC) and time to collision (TTC)."""
    min_x, min_y, max_x, max_y = math.inf, math.inf, -math.inf, -math.inf
    stride_m = turn = look_m = 0.0
    for step in range(len(footprint)):
        row, before = footprint[step], footprint[max(step - 1, 0)]
        moved_m = row[UNSIGNED_SPEED] * LOOK_AHEAD * SUBSTEP_S
        x, y = row[c.X] + moved_m * row[COS], row[c.Y] + moved_m * row[SIN]
        min_x, min_y = min(min_x, row[c.X], x), min(min_y, row[c.Y], y)
        max_x, max_y = max(max_x, row[c.X], x), max(max_y, row[c.Y], y)
        stride_m = max(stride_m, norm(row[c.X] - before[c.X], row[c.Y] - before[c.Y]))
        turn = max(turn, abs(row[COS] - before[COS]) + abs(row[SIN] - before[SIN]))
        look_m = max(look_m, moved_m)
    found[V1_NC] = found[V2_NC] = found[V1_TTC] = found[V2_TTC] = 1.0
    found[COLLISION_S], radius_m = math.inf, _radius_m(window)
    for index in range(len(forecast)):
        agent = forecast[index]
        gap_x = max(agent[c.MIN_X] - max_x, min_x - agent[c.MAX_X])
        gap_y = max(agent[c.MIN_Y] - max_y, min_y - agent[c.MAX_Y])
        if max(gap_x, gap_y) <= radius_m + agent[HALF_LENGTH] + agent[HALF_WIDTH]:
            _meet(window, footprint, agent, stride_m, turn, look_m, found)


@inlined
def _onto_segment(line: Table[c.Line], segment: int, x: float, y: float) -> tuple[float, float]:
    """Return the squared distance from a segment of the line, and how far along the line its nearest point is."""
    dx, dy = line[segment + 1, c.X] - line[segment, c.X], line[segment + 1, c.Y] - line[segment, c.Y]
    to_x, to_y = x - line[segment, c.X], y - line[segment, c.Y]
    share = clamp((to_x * dx + to_y * dy) / (dx * dx + dy * dy + 1e-12), 0.0, 1.0)
    along_m = line[segment, c.LINE_M] + share * (line[segment + 1, c.LINE_M] - line[segment, c.LINE_M])
    return (to_x - share * dx) ** 2 + (to_y - share * dy) ** 2, along_m


@scalar
def _onto_line(line: Table[c.Line], x: float, y: float, from_m: float, to_m: float) -> tuple[int, float]:
    """Return the nearest segment of a stretch of the line, and how far along the line its nearest point is."""
    nearest, least, along_m = 0, math.inf, 0.0
    for segment in range(len(line) - 1):
        if line[segment, c.LINE_M] > to_m and least < math.inf:
            break
        if line[segment + 1, c.LINE_M] >= from_m or segment == len(line) - 2:
            squared, at_m = _onto_segment(line, segment, x, y)
            if squared < least:
                nearest, least, along_m = segment, squared, at_m
    return nearest, along_m


@inlined
def _follow_line(line: Table[c.Line], segment: int, x: float, y: float) -> tuple[int, float]:
    """Slide along the line from a segment while that brings it nearer; the segment, and the squared distance."""
    least = _onto_segment(line, segment, x, y)[0]
    for way in range(1, -2, -2):
        while 0 <= segment + way < len(line) - 1 and least > OFF_CENTRE_M**2:
            squared = _onto_segment(line, segment + way, x, y)[0]
            if squared > least + 1e-4:
                break
            segment, least = segment + way, squared
    return segment, least


@scalar
def stays_on_road(window: WindowView, footprint: Table[Footprint]) -> bool:
    """Return drivable area compliance (DAC), which looks at the ego's corners only."""
    road, edges = window.polygons[layers(window.polygons, c.DRIVABLE, c.DRIVABLE)], window.edges
    tile = -1
    for number in range(4):
        for step in range(len(footprint)):
            x, y = corner(box_in(footprint[step if number % 2 == 0 else len(footprint) - 1 - step]), number)
            tile = polygon_at(road, edges, tile, x, y)
            if tile < 0:
                return False
    return True


@scalar
def judge_route(window: WindowView, route_m: float, footprint: Table[Footprint], found: Row[Finding]) -> None:
    """Write the findings for driving direction (DDC), lane keeping (LK) and progress."""
    junctions = window.polygons[layers(window.polygons, c.INTERSECTION, c.INTERSECTION)]
    lanes, line = window.polygons[layers(window.polygons, c.ROUTE_LANE, c.ROUTE_LANE)], window.centre_line
    farthest_m = route_m + 12.0 + extra_nose_m(window.vehicle)
    segment, start_m = _onto_line(line, footprint[0, c.X], footprint[0, c.Y], route_m - 12.0, farthest_m)
    lane, junction, off_centre, travelled_m, worst_v1_m, worst_v2_m = -1, -1, 0, 0.0, 0.0, 0.0
    for step in range(len(footprint)):
        row, before = footprint[step], footprint[max(step - 1, 0)]
        moved_m = norm(row[c.X] - before[c.X], row[c.Y] - before[c.Y])
        travelled_m += moved_m
        lane = polygon_at(lanes, window.edges, lane, row[c.X], row[c.Y])
        keeping = off_centre < OFF_CENTRE_STEPS
        junction = polygon_at(junctions, window.edges, junction, row[c.X], row[c.Y]) if keeping or lane < 0 else -1
        row[ASTRAY_V1_M] = (before[ASTRAY_V1_M] if step else 0.0) + moved_m * (lane < 0)
        row[ASTRAY_V2_M] = (before[ASTRAY_V2_M] if step else 0.0) + moved_m * (lane < 0 and junction < 0)
        earlier = footprint[max(step - 11, 0)]
        worst_v1_m = max(worst_v1_m, row[ASTRAY_V1_M] - earlier[ASTRAY_V1_M])
        worst_v2_m = max(worst_v2_m, row[ASTRAY_V2_M] - earlier[ASTRAY_V2_M])
        if keeping:
            segment, squared = _follow_line(line, segment, row[c.X], row[c.Y])
            if junction < 0:
                off_centre = off_centre + 1 if squared > OFF_CENTRE_M**2 else 0
    found[V2_LK] = off_centre < OFF_CENTRE_STEPS
    found[V1_DDC] = 1.0 if worst_v1_m < 2 else 0.5 if worst_v1_m < 6 else 0.0
    found[V2_DDC] = 1.0 if worst_v2_m < 2 else 0.5 if worst_v2_m < 6 else 0.0
    # A long route may pass one place twice, so only what the plan can have reached is searched.
    reach_m = 2 * travelled_m + 12.0
    end_m = _onto_line(line, footprint[-1, c.X], footprint[-1, c.Y], start_m - reach_m, start_m + reach_m)[1]
    found[GAINED_M] = max(end_m - start_m, 0.0)


@scalar
def obeys_lights(window: WindowView, frame: int, changing: bool, footprint: Table[Footprint]) -> bool:
    """Return whether the ego never touches a route lane whose light is red, even one that it entered on green (TLC)."""
    lanes = window.polygons[layers(window.polygons, c.OTHER_LANE, c.ROUTE_LANE)]
    for light in range(len(window.lights)):
        for lane in range(len(lanes) if window.lights[light, c.GUARDED_LANE] >= 0 else 0):
            for step in range(len(footprint) if lanes[lane, c.NUMBER] == window.lights[light, c.GUARDED_LANE] else 0):
                state = window.light_states[light, min(frame + changing * (step // SUBSTEPS), len(window.ego) - 1)]
                if state == c.RED and touches(lanes, window.edges, lane, box_in(footprint[step])):
                    return False
    return True
