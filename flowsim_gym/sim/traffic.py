"""Other agents. They keep to their logged paths; reactive ones leave the logged timing when they must brake."""

import math
from typing import NewType

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import driving
from flowsim_gym.sim.geometry import (
    HALF_LENGTH,
    HALF_WIDTH,
    MISS,
    Box,
    Boxed,
    agent_box,
    box_in,
    clamp,
    first_touch,
    norm,
    placed,
    pose_of,
    seen_from,
    turn_into,
    wrap,
    write_at,
)
from flowsim_gym.sim.kernels import inlined, scalar
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.scene_batch import WindowView
from flowsim_gym.sim.state import CLOCK, DRIVEN, PRESENT, STEERED, Agent
from flowsim_gym.sim.vehicle import ego_box

# An obstacle is a Box, its velocity, and its agent (-1 for the ego).
ObstacleColumn = NewType("ObstacleColumn", int)
type Obstacle = Boxed | ObstacleColumn
OBSTACLE_VX, OBSTACLE_VY, OBSTACLE_AGENT = map(ObstacleColumn, range(6, 9))
OBSTACLE_COLUMNS = 9

HEADWAY_S, REST_GAP_M, WALKING_GAP_M = 1.0, 2.0, 1.0
FORESIGHT_S = 3.0  # how far ahead a crossing obstacle's motion is anticipated
PARKED_M = 1.0  # a track with less path left than this has nowhere to go; what it does is annotation noise


@inlined
def place_on_track(agent: Row[Agent], track: Table[c.Track], body: Row[c.Body], clock: float) -> None:
    """Put an agent where its log has it at `clock`, a fractional frame."""
    agent[CLOCK] = clock
    agent[PRESENT] = 1.0 if body[c.FIRST] <= clock <= body[c.LAST] and not body[c.HIDDEN] else 0.0
    if agent[PRESENT]:
        before = int(clock)
        after, share = min(before + 1, int(body[c.LAST])), clock - before
        for column in (c.X, c.Y, c.HEADING, c.VX, c.VY):
            change = np.float64(track[after, column] - track[before, column])
            agent[column] = track[before, column] + share * (wrap(change) if column == c.HEADING else change)


@inlined
def _write_obstacle(obstacle: Row[Obstacle], box: Box, vx: float, vy: float, agent: int) -> None:
    write_at(obstacle, c.X, box)
    obstacle[OBSTACLE_VX], obstacle[OBSTACLE_VY], obstacle[OBSTACLE_AGENT] = vx, vy, agent


@scalar
def list_obstacles(
    bodies: Table[c.Body], vehicle: Row[c.EgoVehicle], ego: Row[c.Ego], agents: Table[Agent], obstacles: Table[Obstacle]
) -> tuple[int, int]:
    """Snapshot the ego, the driven or edited agents, and the rest. Returns where the last two groups end."""
    box = ego_box(ego, vehicle)
    _write_obstacle(obstacles[0], box, ego[c.SPEED] * box.cos, ego[c.SPEED] * box.sin, -1)
    count = off_log = 1
    for group in range(2):
        off_log = count
        for index in range(len(bodies)):
            agent = agents[index]
            if agent[PRESENT] and (agent[DRIVEN] == 0 and bodies[index, c.ORIGINAL] == index) == (group == 1):
                vx, vy = np.float64(agent[c.VX]), np.float64(agent[c.VY])
                _write_obstacle(obstacles[count], agent_box(agent, bodies[index]), vx, vy, index)
                count += 1
    return off_log, count


@inlined
def _leader_on_stretch(
    own: Box, length_m: float, eta_s: float, duration_s: float, index: int, obstacles: Table[Obstacle]
) -> tuple[float, float]:
    """Return the share of a straight stretch that is free, and the speed along it of what ends it."""
    free, leader_speed = MISS, 0.0
    move_x, move_y = own.cos * length_m, own.sin * length_m
    for row in range(len(obstacles)):
        vx, vy = obstacles[row, OBSTACLE_VX], obstacles[row, OBSTACLE_VY]
        ahead, left = seen_from(own, obstacles[row, c.X], obstacles[row, c.Y])
        along, across = turn_into(own, vx, vy)
        size = obstacles[row, HALF_LENGTH] + obstacles[row, HALF_WIDTH]
        if abs(left) > own.half_width + size + FORESIGHT_S * abs(across) or obstacles[row, OBSTACLE_AGENT] == index:
            continue
        other = box_in(obstacles[row])
        touch = first_touch(own, move_x, move_y, other) if 0 < ahead < length_m + own.half_length + size else MISS
        if touch == MISS and eta_s < FORESIGHT_S and abs(across) > 0.3 + 0.75 * abs(along):
            margin = 0.8 * norm(vx, vy)
            x, y = other.x + vx * eta_s, other.y + vy * eta_s
            later = Box(x, y, other.cos, other.sin, other.half_length + margin, other.half_width)
            touch = first_touch(own, move_x - vx * duration_s, move_y - vy * duration_s, later)
            if touch == 0 and eta_s == 0:  # already in its way: stopping there would be worse than going on
                touch = MISS
            along = 0.0
        if touch < free:
            free, leader_speed = touch, along
    return free, leader_speed


@inlined
def _look_ahead(
    window: WindowView, frame: int, index: int, agent: Row[Agent], obstacles: Table[Obstacle]
) -> tuple[float, float]:
    """Return the free distance along an agent's own path, and the speed of what ends it."""
    track, body = window.tracks[index], window.bodies[index]
    speed = norm(np.float64(agent[c.VX]), np.float64(agent[c.VY]))
    x, y = np.float64(agent[c.X]), np.float64(agent[c.Y])
    walks, last = body[c.KIND] == c.PEDESTRIAN, int(body[c.LAST])
    covered_m, reach_m = 0.0, 2.5 if walks else 8.0 + speed * (1.5 + speed / 5)
    if not agent[DRIVEN]:  # it will keep its timing unless something is within its next stride and its braking distance
        stride_m = track[frame + 1, c.PATH_M] - track[frame, c.PATH_M]
        reach_m = min(reach_m, stride_m + REST_GAP_M + speed**2 / (2 * driving.COMFORTABLE_BRAKING_MPS2))
    for row in range(int(agent[CLOCK]) + 1, last + 1):
        length_m = norm(track[row, c.X] - x, track[row, c.Y] - y)
        if length_m < (2.0 if row < last else 0.01):
            continue
        cos, sin = (track[row, c.X] - x) / length_m, (track[row, c.Y] - y) / length_m
        own = Box(x, y, cos, sin, 0.5 * body[c.LENGTH], 0.5 * body[c.WIDTH] + 0.1)
        pace = max(speed, 3.0)
        eta_s = FORESIGHT_S if walks else covered_m / pace
        free, leader_speed = _leader_on_stretch(own, length_m, eta_s, length_m / pace, index, obstacles)
        gap_m = math.inf if free == MISS else covered_m + free * length_m
        for light in range(len(window.lights) if agent[DRIVEN] and not walks else 0):
            ahead, left = seen_from(own, np.float64(window.lights[light, c.X]), np.float64(window.lights[light, c.Y]))
            if abs(left) < driving.STOP_LINE_REACH_M and 0 <= ahead <= length_m + own.half_length:
                line = pose_of(window.lights[light])
                line_m = covered_m + ahead - own.half_length
                stops = driving.stops_for(int(window.light_states[light, frame]), speed, line_m)
                if stops and line.cos * cos + line.sin * sin > 0.7 and line_m < gap_m:
                    gap_m, leader_speed = line_m, 0.0
        covered_m += length_m
        if gap_m < math.inf or covered_m > reach_m:
            return gap_m, leader_speed
        x, y = np.float64(track[row, c.X]), np.float64(track[row, c.Y])
    return math.inf, 0.0


@scalar
def drive_on(agent: Row[Agent], track: Table[c.Track], body: Row[c.Body], frame: int, limit: float) -> None:
    """Move an agent along its path, accelerating by at most `limit`, and never ahead of its log."""
    speed = norm(np.float64(agent[c.VX]), np.float64(agent[c.VY]))
    row, last = min(int(agent[CLOCK]), int(body[c.LAST]) - 1), int(body[c.LAST])
    stretch_m = track[row + 1, c.PATH_M] - track[row, c.PATH_M]
    path_m = track[row, c.PATH_M] + (agent[CLOCK] - row) * stretch_m
    # A late agent does not repeat a wait from its log, whose reason has passed, but it eases up to where the log is.
    behind_m = track[min(frame + 1, last), c.PATH_M] - path_m
    wanted = max(stretch_m / c.FRAME_S, min(1.5 if body[c.KIND] == c.PEDESTRIAN else 4.0, behind_m + 0.2))
    acceleration = clamp(min((wanted - speed) / c.FRAME_S, limit), -driving.HARDEST_BRAKING_MPS2, math.inf)
    moving_s = c.FRAME_S if acceleration >= 0 else min(c.FRAME_S, speed / -acceleration)
    new_speed = speed + acceleration * moving_s
    goal_m = path_m + 0.5 * (speed + new_speed) * moving_s
    while row <= frame and row < last and track[row + 1, c.PATH_M] <= goal_m:
        row += 1
    if row > frame or row == last:
        place_on_track(agent, track, body, frame + 1.0)
        return
    share = (goal_m - track[row, c.PATH_M]) / (track[row + 1, c.PATH_M] - track[row, c.PATH_M])
    place_on_track(agent, track, body, row + max(share, 0.0))
    agent[c.VX], agent[c.VY] = new_speed * math.cos(agent[c.HEADING]), new_speed * math.sin(agent[c.HEADING])


@scalar
def _entry_blocked(agent: Row[Agent], body: Row[c.Body], obstacles: Table[Obstacle]) -> bool:
    """Return whether an agent that the log brings in now would be on top of an obstacle, or unable to stop for it."""
    own = agent_box(agent, body)
    for row in range(len(obstacles)):
        vx, vy, other = obstacles[row, OBSTACLE_VX], obstacles[row, OBSTACLE_VY], box_in(obstacles[row])
        other = placed(other, other.x + vx * c.FRAME_S, other.y + vy * c.FRAME_S)
        closing = max((agent[c.VX] - vx) * own.cos + (agent[c.VY] - vy) * own.sin, 0.0)
        needs_m = closing * (c.FRAME_S + closing / (2 * driving.HARDEST_BRAKING_MPS2))
        moves = agent[c.VX] * own.cos + agent[c.VY] * own.sin > 0.5  # or else the closing is the obstacle's doing
        if first_touch(own, moves * needs_m * own.cos, moves * needs_m * own.sin, other) != MISS:
            return True
    return False


@scalar
def move_agents(
    window: WindowView, frame: int, agents: Table[Agent], obstacles: Table[Obstacle], off_log: int, reactive: bool
) -> None:
    """Move every agent from `frame` to the next. Logged agents heed only the first `off_log` obstacles."""
    for index in range(len(window.bodies)):
        agent, track, body = agents[index], window.tracks[index], window.bodies[index]
        limit, reacts = math.inf, reactive and not body[c.SCRIPTED]
        if agent[DRIVEN] == STEERED:
            continue
        if reacts and agent[PRESENT] and body[c.KIND] != c.STATIC:
            path_left_m = track[int(body[c.LAST]), c.PATH_M] - track[int(agent[CLOCK]), c.PATH_M]
            if path_left_m > PARKED_M or (agent[DRIVEN] and path_left_m > 0):
                heeded = obstacles[: len(obstacles) if agent[DRIVEN] or body[c.ORIGINAL] != index else off_log]
                gap_m, leader_speed = _look_ahead(window, frame, index, agent, heeded)
                speed = norm(np.float64(agent[c.VX]), np.float64(agent[c.VY]))
                rest_gap_m = WALKING_GAP_M if body[c.KIND] == c.PEDESTRIAN else REST_GAP_M
                if not agent[DRIVEN]:
                    # Logged drivers follow closer than IDM would, so they keep their timing while it is still safe.
                    spare_m = gap_m - (track[frame + 1, c.PATH_M] - track[frame, c.PATH_M]) - rest_gap_m / 2
                    if speed**2 - max(leader_speed, 0.0) ** 2 > 2 * driving.COMFORTABLE_BRAKING_MPS2 * spare_m:
                        agent[DRIVEN] = 1.0
                if agent[DRIVEN]:
                    limit = driving.idm_limit(speed, gap_m, leader_speed, rest_gap_m, HEADWAY_S)
        if limit < math.inf:
            drive_on(agent, track, body, frame, limit)
        else:
            entering = not agent[PRESENT]
            place_on_track(agent, track, body, frame + 1.0)
            if reacts and entering and agent[PRESENT] and _entry_blocked(agent, body, obstacles[:off_log]):
                agent[PRESENT] = 0.0
