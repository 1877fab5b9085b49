"""The traffic that plans are scored against: it rolls on for 5 s, and reacts to nothing."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import SCORED_FRAMES, Window
from flowsim_gym.sim import traffic
from flowsim_gym.sim.geometry import MISS, Box, copy_row, first_touch, norm, wrap
from flowsim_gym.sim.kernels import Array, inlined, scalar
from flowsim_gym.sim.state import DRIVEN, PRESENT, STEERED
from flowsim_gym.sim.tracker import SUBSTEPS
from flowsim_gym.sim.vehicle import ego_box

V2_FRAMES = 8  # v2.2 reads only 4 s of the future

# A forecast has a row for each agent. It exists from substep FIRST to a last one for each version, -1 if it never does.
# After the bounds of its centre come the most that it moves and turns in a substep, and its poses at each frame.
HALF_LENGTH, HALF_WIDTH, STATIC, FIRST_SPEED, FIRST, LAST_V1, LAST_V2, MIN_X, MIN_Y, MAX_X, MAX_Y = range(11)
STRIDE_M, TURN, POSES = range(11, 14)
COLUMNS = POSES + 3 * (SCORED_FRAMES + 1)


@scalar
def _between(substep: int) -> tuple[int, float]:
    """The column of the pose before a substep, and the share of the way to the next."""
    frame = max(substep - 1, 0) // SUBSTEPS
    return POSES + 3 * frame, (substep - frame * SUBSTEPS) * (1 / SUBSTEPS)


@inlined
def centre_at(row: Array, substep: int) -> tuple[float, float]:
    at, share = _between(substep)
    return row[at] + share * (row[at + 3] - row[at]), row[at + 1] + share * (row[at + 4] - row[at + 1])


@inlined
def box_at(row: Array, substep: int) -> Box:
    at, share = _between(substep)
    heading = row[at + 2] + share * wrap(np.float64(row[at + 5] - row[at + 2]))
    x, y = centre_at(row, substep)
    return x, y, math.cos(heading), math.sin(heading), np.float64(row[HALF_LENGTH]), np.float64(row[HALF_WIDTH])


@scalar
def _set_pose(row: Array, frame: int, pose: Array) -> None:
    for column in range(3):
        row[POSES + 3 * frame + column] = pose[column]


@scalar
def _finish(row: Array, body: Array, seen: Array, ego: Box, first: int, last_v1: int, last_v2: int) -> None:
    """Fill in what comes before the poses, from frame numbers and the agent's state when it is first `seen`."""
    static = body[c.KIND] == c.STATIC
    row[HALF_LENGTH], row[HALF_WIDTH], row[STATIC] = body[c.LENGTH] / 2, body[c.WIDTH] / 2, static
    row[FIRST_SPEED] = 0.0 if static else math.hypot(seen[c.VX], seen[c.VY])
    row[FIRST], row[LAST_V1], row[LAST_V2] = first * SUBSTEPS, max(last_v1 * SUBSTEPS, -1), max(last_v2 * SUBSTEPS, -1)
    row[MIN_X], row[MIN_Y], row[MAX_X], row[MAX_Y] = math.inf, math.inf, -math.inf, -math.inf
    row[STRIDE_M] = row[TURN] = 0.0
    for column in range(POSES, COLUMNS):  # outside its life the agent stays put, so every substep has a place
        frame = (column - POSES) // 3
        row[column] = row[column + 3 * (min(max(frame, first), max(last_v1, last_v2)) - frame)]
    for frame in range(first, max(last_v1, last_v2) + 1):
        x, y = row[POSES + 3 * frame], row[POSES + 3 * frame + 1]
        if frame > first:
            moved_m = norm(x - row[POSES + 3 * frame - 3], y - row[POSES + 3 * frame - 2])
            row[STRIDE_M] = max(row[STRIDE_M], moved_m / SUBSTEPS)
            turn = wrap(np.float64(row[POSES + 3 * frame + 2] - row[POSES + 3 * frame - 1]))
            row[TURN] = max(row[TURN], abs(turn) / SUBSTEPS)
        row[MIN_X], row[MIN_Y] = min(row[MIN_X], x), min(row[MIN_Y], y)
        row[MAX_X], row[MAX_Y] = max(row[MAX_X], x), max(row[MAX_Y], y)
    if first == 0 and first_touch(ego, 0.0, 0.0, box_at(row, 0)) != MISS:
        row[LAST_V2] = -1  # v2.2 drops whatever touches the ego at the start


@scalar
def _coast(row: Array, last: int, state: Array) -> int:
    """Take an agent on from the end of the log, where it has `state`, at constant velocity. Returns the new last."""
    for frame in range(last + 1, SCORED_FRAMES + 1):
        _set_pose(row, frame, state)
        row[POSES + 3 * frame] += (frame - last) * c.FRAME_S * state[c.VX]
        row[POSES + 3 * frame + 1] += (frame - last) * c.FRAME_S * state[c.VY]
    return SCORED_FRAMES


@scalar
def forecast_log(window: Window, now: int, ego: Array, agents: Array, ghost: Array, rows: Array) -> int:
    """Agents go on along their logs, delayed ones no faster than now, and adversaries straight. Returns the rows."""
    count, own, log_end = 0, ego_box(ego, window.vehicle), len(window.ego) - 1 - now
    for index in range(len(window.bodies)):
        agent, body, track = agents[index], window.bodies[index], window.tracks[index]
        if agent[DRIVEN]:
            copy_row(agent, ghost)
            last = -1
            while ghost[PRESENT] and last < SCORED_FRAMES:
                last += 1
                _set_pose(rows[count], last, ghost)
                if last == log_end or agent[DRIVEN] == STEERED:
                    last = _coast(rows[count], last, ghost)
                else:
                    traffic.drive_on(ghost, track, body, now + last, 0.0)
            if last >= 0:
                _finish(rows[count], body, agent, own, 0, last, min(last, V2_FRAMES))
                count += 1
            continue

        if not agent[PRESENT] and body[c.FIRST] <= now:  # hidden by an edit, held back by traffic, or gone
            continue
        first = last_v1 = last_v2 = -1
        for frame in range(max(int(body[c.FIRST]) - now, 0), min(int(body[c.LAST]) - now, SCORED_FRAMES) + 1):
            _set_pose(rows[count], frame, track[now + frame])
            if track[now + frame, c.ANNOTATED] and not body[c.HIDDEN]:
                first, last_v1 = frame if first < 0 else first, frame
                last_v2 = frame if frame <= V2_FRAMES else last_v2
        if first < 0:
            continue
        seen = track[now + first]
        if last_v1 == log_end < SCORED_FRAMES:
            last_v1, last_v2 = _coast(rows[count], last_v1, track[now + last_v1]), V2_FRAMES
        if last_v1 > first:
            _finish(rows[count], body, seen, own, first, last_v1, last_v2 if last_v2 > first else -1)
            count += 1
        if last_v1 == first or last_v2 == first:  # NAVSIM holds what it saw only once in place, the whole time
            for frame in range(SCORED_FRAMES + 1):
                _set_pose(rows[count], frame, seen)
            in_v1, in_v2 = SCORED_FRAMES if last_v1 == first else -1, V2_FRAMES if last_v2 == first else -1
            _finish(rows[count], body, seen, own, 0, in_v1, in_v2)
            count += 1
    return count


@scalar
def forecast_present(window: Window, ego: Array, agents: Array, rows: Array) -> int:
    """What PDM-Closed expects: everyone keeps their speed, along their heading. Returns the number of rows."""
    count, own = 0, ego_box(ego, window.vehicle)
    for index in range(len(window.bodies)):
        agent, row = agents[index], rows[count]
        if not agent[PRESENT]:
            continue
        cos, sin = math.cos(agent[c.HEADING]), math.sin(agent[c.HEADING])
        speed = math.copysign(math.hypot(agent[c.VX], agent[c.VY]), agent[c.VX] * cos + agent[c.VY] * sin)
        step_m = 0.0 if window.bodies[index, c.KIND] == c.STATIC else speed * c.FRAME_S
        for frame in range(SCORED_FRAMES + 1):
            _set_pose(row, frame, agent)
            row[POSES + 3 * frame] += frame * step_m * cos
            row[POSES + 3 * frame + 1] += frame * step_m * sin
        _finish(row, window.bodies[index], agent, own, 0, SCORED_FRAMES, V2_FRAMES)
        if row[LAST_V2] >= 0:  # it ignores whatever it touches already
            count += 1
    return count
