"""A privileged rule-based driver in the manner of PDM-Closed.

It forecasts the agents at constant velocity, rolls IDM out along the route for a few lateral offsets and target speeds,
and takes the best proposal. It sees the true present, and nothing of the log's future.
"""

import math
from typing import NewType

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import driving
from flowsim_gym.sim.geometry import Box, clamp, pose_of, project, route_pose, route_row, seen_from, wrap
from flowsim_gym.sim.kernels import Array, scalar
from flowsim_gym.sim.polygons import corners_on_road
from flowsim_gym.sim.rows import Row, Table, TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, WindowView, window_in
from flowsim_gym.sim.state import PRESENT, Agent, SimState
from flowsim_gym.sim.vehicle import NOSE, PACIFICA_NOSE_M, Outline, extra_nose_m, planning_outline

# A style: a factor on the advised speed, the preferred offset to the left of the route, and the time gap to a leader.
Style = NewType("Style", int)
PACE, BIAS_M, LEADER_GAP_S = map(Style, range(3))
PLAIN_STYLE = (1.0, 0.0, 1.3)

# A hazard is an agent in the route's frame, with the times between which it blocks the proposal being rolled out.
Hazard = NewType("Hazard", int)
ALONG_M, LEFT_M, ALONG_MPS, LEFT_MPS, HALF_ALONG, HALF_ACROSS = map(Hazard, range(6))
DRIFT_S, BLOCKS_FROM_S, BLOCKS_UNTIL_S = map(Hazard, range(6, 9))
HAZARD_COLUMNS = 9

OFFSETS_M = (0.0, 0.9, -0.9)
SPEED_SHARES = (1.0, 0.5, 0.0)
TICKS, TICK_S = 2, c.FRAME_S / 2
FORECAST_S = 4.0
SIGHT_M = 60.0
# The tracker coasts on for about a second after a plan has stopped, so these gaps end up a metre shorter.
REST_GAP_M, STOP_LINE_GAP_M = 3.0, 2.5
CLEARANCE_M = 0.3
PACIFICA_TAIL_M = c.EGO_LENGTH_M - PACIFICA_NOSE_M
CRASH_COST = 1000.0

type Swerve = tuple[float, float, float, float]  # the offset and slope at its start, its goal offset, and its length


@scalar
def list_hazards(window: WindowView, ego: Row[c.Ego], agents: Table[Agent], hazards: Table[Hazard], wary: bool) -> int:
    """Write the agents that are in, or may come into, the ego's way, and return their number.

    Unless `wary`, they are as PDM-Closed sees them.
    """
    sight_m = (SIGHT_M if wary else 100.0) + extra_nose_m(window.vehicle)
    corridor_m = 4.0 + max(window.vehicle[c.WIDTH] - c.EGO_WIDTH_M, 0.0) / 2
    count = 0
    for index in range(len(window.bodies)):
        agent, body = agents[index], window.bodies[index]
        x, y = np.float64(agent[c.X]), np.float64(agent[c.Y])
        if not agent[PRESENT] or (x - ego[c.X]) ** 2 + (y - ego[c.Y]) ** 2 > sight_m**2:
            continue
        along, left, heading = project(window.route, x, y, ego[c.ROUTE_M] - 15, ego[c.ROUTE_M] + sight_m)
        cos, sin = abs(math.cos(agent[c.HEADING] - heading)), abs(math.sin(agent[c.HEADING] - heading))
        hazard = hazards[count]
        hazard[ALONG_M], hazard[LEFT_M] = along, left
        hazard[ALONG_MPS] = agent[c.VX] * math.cos(heading) + agent[c.VY] * math.sin(heading)
        hazard[LEFT_MPS] = agent[c.VY] * math.cos(heading) - agent[c.VX] * math.sin(heading)
        hazard[HALF_ALONG] = 0.5 * (body[c.LENGTH] * cos + body[c.WIDTH] * sin)
        hazard[HALF_ACROSS] = 0.5 * (body[c.LENGTH] * sin + body[c.WIDTH] * cos)
        if wary and body[c.KIND] == c.PEDESTRIAN:
            hazard[HALF_ACROSS] += 0.4
        # Traffic that runs along the road drifts sideways only briefly; whoever crosses it keeps going.
        hazard[DRIFT_S] = 1.2 if wary and cos > 0.85 else FORECAST_S
        if abs(left) - hazard[HALF_ACROSS] - abs(hazard[LEFT_MPS]) * hazard[DRIFT_S] < corridor_m:
            count += 1
    return count


@scalar
def _stop_line(window: WindowView, frame: int, ego: Row[c.Ego]) -> float:
    """Return how far along the route the first light is that the ego must stop for."""
    nearest, nose_m = math.inf, planning_outline(window.vehicle)[NOSE]
    for light in range(len(window.lights)):
        along = driving.stop_line_along(window.route, window.lights[light], ego[c.ROUTE_M], ego[c.ROUTE_M] + SIGHT_M)
        if driving.stops_for(int(window.light_states[light, frame]), ego[c.SPEED], along - ego[c.ROUTE_M] - nose_m):
            nearest = min(nearest, along)
    return nearest


@scalar
def _swerve(path: Swerve, travelled_m: float) -> tuple[float, float]:
    """Return the offset and slope of a cubic that goes from an offset and a slope to a goal offset, within a length."""
    left, slope, goal, length_m = path
    u = clamp(travelled_m / length_m, 0.0, 1.0)
    offset = goal + (1 - u) ** 2 * ((left - goal) * (1 + 2 * u) + slope * length_m * u)
    return offset, (1 - u) * (slope * (1 - 3 * u) - 6 * u * (left - goal) / length_m)


@scalar
def _mark_blocking(hazards: Table[Hazard], ego: Row[c.Ego], outline: Outline, path: Swerve) -> None:
    """Find when each hazard is in the way of `path`. Those that the ego passes well before then never are."""
    length_m, width_m, centre_m, nose_m = outline
    clear_m = 1.5 + max(length_m - nose_m - PACIFICA_TAIL_M, 0.0)  # from the rear axle to what the ego has passed
    for row in range(len(hazards)):
        hazard = hazards[row]
        ahead_m = hazard[ALONG_M] - ego[c.ROUTE_M]
        gap_m = ahead_m - hazard[HALF_ALONG] - nose_m
        catch_up = ego[c.SPEED] / max(ego[c.SPEED] - max(hazard[ALONG_MPS], 0.0), 0.5)
        offset, slope = _swerve(path, gap_m * max(catch_up, 1.0))
        left = hazard[LEFT_M] - offset - slope * nose_m / 2
        reach = hazard[HALF_ACROSS] + width_m / 2 + CLEARANCE_M
        pace = max(abs(hazard[LEFT_MPS]), 1e-3)
        to_go = -left if hazard[LEFT_MPS] > 0 else left
        enters, leaves = max((to_go - reach) / pace, 0.0), (to_go + reach) / pace
        passed_m = (ego[c.SPEED] - hazard[ALONG_MPS]) * (enters - 1.0)
        if (
            ahead_m < centre_m
            or leaves < 0
            or enters > hazard[DRIFT_S]
            or (enters > 1.0 and passed_m > ahead_m + hazard[HALF_ALONG] + clear_m)
        ):
            enters = math.inf
        hazard[BLOCKS_FROM_S] = enters
        hazard[BLOCKS_UNTIL_S] = leaves + 0.5 if leaves < hazard[DRIFT_S] else math.inf


@scalar
def _roll_out(
    route: Table[c.Route],
    ego: Row[c.Ego],
    outline: Outline,
    hazards: Table[Hazard],
    path: Swerve,
    pace: float,
    headway_s: float,
    stop_m: float,
    plan: Table[c.Pose],
) -> float:
    """Write one proposal into `plan`, and return its progress less the cost of any contact."""
    origin, (length_m, width_m, centre_m, nose_m) = pose_of(ego), outline
    (start_left_m, _, goal_m, swerve_m), cost = path, 0.0
    along, speed = ego[c.ROUTE_M], max(ego[c.SPEED], 0.0)
    for tick in range(TICKS * len(plan)):
        time_s = tick * TICK_S
        here, next_second = route[route_row(route, along)], route[route_row(route, along + speed)]
        wanted = pace * min(here[c.ADVISED], next_second[c.ADVISED])
        acceleration = clamp(0.8 * (wanted - speed), -3.0 if pace else -5.0, driving.ACCELERATION_MPS2)
        acceleration = min(acceleration, driving.idm_limit(speed, stop_m - along - nose_m, 0.0, STOP_LINE_GAP_M, 1.3))
        left = _swerve(path, along - ego[c.ROUTE_M])[0]
        for row in range(len(hazards)):
            hazard = hazards[row]
            ahead_m = hazard[ALONG_M] + hazard[ALONG_MPS] * time_s - along
            if hazard[BLOCKS_FROM_S] < math.inf and time_s <= hazard[BLOCKS_UNTIL_S]:
                gap_m = ahead_m - hazard[HALF_ALONG] - nose_m
                limit = driving.idm_limit(speed, gap_m, hazard[ALONG_MPS], REST_GAP_M, headway_s)
                acceleration = min(acceleration, limit)
            aside_m = hazard[LEFT_M] + hazard[LEFT_MPS] * min(time_s, hazard[DRIFT_S]) - left
            beside = abs(ahead_m - centre_m) < hazard[HALF_ALONG] + length_m / 2
            follows = hazard[ALONG_M] < ego[c.ROUTE_M] and abs(hazard[LEFT_M] - start_left_m) < width_m
            if beside and abs(aside_m) < hazard[HALF_ACROSS] + width_m / 2 and speed > 0.1 and not follows:
                cost = max(cost, CRASH_COST / (1 + time_s))
        new_speed = max(speed + acceleration * TICK_S, 0.0)
        along, speed = along + 0.5 * (speed + new_speed) * TICK_S, new_speed
        if tick % TICKS == TICKS - 1:
            x, y, heading = route_pose(route, along)
            # `path` is what the tracker will manage. To get that, the plan has to turn sooner.
            left, slope = _swerve((start_left_m, 0.0, goal_m, 0.75 * swerve_m), along - ego[c.ROUTE_M])
            pose = plan[tick // TICKS]
            pose[c.X], pose[c.Y] = seen_from(origin, x - left * math.sin(heading), y + left * math.cos(heading))
            pose[c.HEADING] = wrap(heading + math.atan(slope) - ego[c.HEADING])
    return along - ego[c.ROUTE_M] - cost


@scalar
def _fits_road(window: WindowView, ego: Row[c.Ego], offset_m: float) -> bool:
    """Return whether the road ahead has room for the ego at this offset."""
    _, width_m, _, nose_m = planning_outline(window.vehicle)
    for probe in range(4):
        x, y, heading = route_pose(window.route, ego[c.ROUTE_M] + 5.0 + probe * max(ego[c.SPEED], 4.0) * 0.7)
        cos, sin = math.cos(heading), math.sin(heading)
        box = Box(x - offset_m * sin, y + offset_m * cos, cos, sin, nose_m, width_m / 2 + CLEARANCE_M)
        if corners_on_road(window.polygons, window.edges, box) < 4:
            return False
    return True


@scalar
def plan_expert(
    env: int,
    slots: SceneArrays,
    state: SimState,
    mask: Array,
    styles: Table[Style],
    scratch: TableBatch[Hazard],
    plans: TableBatch[c.Pose],
) -> None:
    if not mask[env]:
        return
    window, ego, style = window_in(slots, state.slot[env]), state.ego[env], styles[env]
    hazards = scratch[env][: list_hazards(window, ego, state.agents[env], scratch[env], True)]
    stop_m, outline = _stop_line(window, state.frame[env], ego), planning_outline(window.vehicle)
    left = project(window.route, ego[c.X], ego[c.Y], ego[c.ROUTE_M] - 2, ego[c.ROUTE_M] + 2)[1]
    slope = math.tan(clamp(wrap(ego[c.HEADING] - route_pose(window.route, ego[c.ROUTE_M])[2]), -0.8, 0.8))
    bias_m = style[BIAS_M] if style[BIAS_M] != 0 and _fits_road(window, ego, style[BIAS_M]) else 0.0

    proposals = len(OFFSETS_M) * len(SPEED_SHARES)
    best, best_score = 0, -math.inf
    for turn in range(proposals + 1):  # the last turn writes the winner again
        proposal = turn if turn < proposals else best
        offset_m, share = OFFSETS_M[proposal // len(SPEED_SHARES)], SPEED_SHARES[proposal % len(SPEED_SHARES)]
        path = (left, slope, offset_m if offset_m else bias_m, max(12.0, 3.0 * ego[c.SPEED]))
        _mark_blocking(hazards, ego, outline, path)
        pace = share * style[PACE]
        score = _roll_out(window.route, ego, outline, hazards, path, pace, style[LEADER_GAP_S], stop_m, plans[env])
        score -= 5.0 * abs(offset_m)
        if score > best_score and (offset_m == 0 or _fits_road(window, ego, offset_m)):
            best, best_score = proposal, score
