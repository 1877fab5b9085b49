"""The traffic that plans are scored against: it rolls on for 5 s, and reacts to nothing."""

import math
from typing import NewType

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import SCORED_FRAMES
from flowsim_gym.sim import traffic
from flowsim_gym.sim.geometry import HALF_LENGTH, HALF_WIDTH, MISS, Box, HalfSize, copy_row, first_touch, norm, wrap
from flowsim_gym.sim.kernels import inlined, scalar
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.scene_batch import WindowView
from flowsim_gym.sim.state import DRIVEN, PRESENT, STEERED, Agent
from flowsim_gym.sim.tracker import SUBSTEPS
from flowsim_gym.sim.vehicle import ego_box

V2_FRAMES = 8  # v2.2 reads only 4 s of the future

# A forecast has a row for each agent. It starts with the bounds of the agent's centre, and its half length and width.
# The agent exists from FIRST_SUBSTEP to a last substep for each version, which is -1 if it never does.
# Then come the most that it moves and turns in a substep, and its pose at each frame.
ForecastColumn = NewType("ForecastColumn", int)
type Forecast = c.Bounds | HalfSize | ForecastColumn
IS_STATIC, FIRST_SPEED, FIRST_SUBSTEP, LAST_V1, LAST_V2, STRIDE_M, MOST_TURN = map(ForecastColumn, range(6, 13))
FIRST_POSE = MOST_TURN + 1
COLUMNS = FIRST_POSE + 3 * (SCORED_FRAMES + 1)


@inlined
def _at(frame: int, column: c.Pose) -> ForecastColumn:
    """Return where a forecast keeps one column of its pose at a frame."""
    return FIRST_POSE + 3 * frame + column  # type: ignore[return-value]


@scalar
def _between(substep: int) -> tuple[int, float]:
    """Return the frame before a substep, and the share of the way to the next."""
    frame = max(substep - 1, 0) // SUBSTEPS
    return frame, (substep - frame * SUBSTEPS) * (1 / SUBSTEPS)


@inlined
def centre_at(row: Row[Forecast], substep: int) -> tuple[float, float]:
    frame, share = _between(substep)
    x, y = row[_at(frame, c.X)], row[_at(frame, c.Y)]
    return x + share * (row[_at(frame + 1, c.X)] - x), y + share * (row[_at(frame + 1, c.Y)] - y)


@inlined
def box_at(row: Row[Forecast], substep: int) -> Box:
    frame, share = _between(substep)
    heading = row[_at(frame, c.HEADING)] + share * _turn_after(row, frame)
    x, y = centre_at(row, substep)
    return Box(x, y, math.cos(heading), math.sin(heading), np.float64(row[HALF_LENGTH]), np.float64(row[HALF_WIDTH]))


@inlined
def _turn_after(row: Row[Forecast], frame: int) -> float:
    return wrap(np.float64(row[_at(frame + 1, c.HEADING)] - row[_at(frame, c.HEADING)]))


@scalar
def _set_pose(row: Row[Forecast], frame: int, pose: Row[c.Pose]) -> None:
    for column in (c.X, c.Y, c.HEADING):
        row[_at(frame, column)] = pose[column]


@scalar
def _finish(
    row: Row[Forecast], body: Row[c.Body], seen: Row[c.Motion], ego: Box, first: int, last_v1: int, last_v2: int
) -> None:
    """Fill in what comes before the poses, from frame numbers and the agent's state when it is first `seen`."""
    static = body[c.KIND] == c.STATIC
    row[HALF_LENGTH], row[HALF_WIDTH], row[IS_STATIC] = body[c.LENGTH] / 2, body[c.WIDTH] / 2, static
    row[FIRST_SPEED] = 0.0 if static else math.hypot(seen[c.VX], seen[c.VY])
    row[FIRST_SUBSTEP] = first * SUBSTEPS
    row[LAST_V1], row[LAST_V2] = max(last_v1 * SUBSTEPS, -1), max(last_v2 * SUBSTEPS, -1)
    row[c.MIN_X], row[c.MIN_Y], row[c.MAX_X], row[c.MAX_Y] = math.inf, math.inf, -math.inf, -math.inf
    row[STRIDE_M] = row[MOST_TURN] = 0.0
    for frame in range(SCORED_FRAMES + 1):  # outside its life the agent stays put, so every substep has a place
        for column in (c.X, c.Y, c.HEADING):
            row[_at(frame, column)] = row[_at(min(max(frame, first), max(last_v1, last_v2)), column)]
    for frame in range(first, max(last_v1, last_v2) + 1):
        x, y = row[_at(frame, c.X)], row[_at(frame, c.Y)]
        if frame > first:
            moved_m = norm(x - row[_at(frame - 1, c.X)], y - row[_at(frame - 1, c.Y)])
            row[STRIDE_M] = max(row[STRIDE_M], moved_m / SUBSTEPS)
            row[MOST_TURN] = max(row[MOST_TURN], abs(_turn_after(row, frame - 1)) / SUBSTEPS)
        row[c.MIN_X], row[c.MIN_Y] = min(row[c.MIN_X], x), min(row[c.MIN_Y], y)
        row[c.MAX_X], row[c.MAX_Y] = max(row[c.MAX_X], x), max(row[c.MAX_Y], y)
    if first == 0 and first_touch(ego, 0.0, 0.0, box_at(row, 0)) != MISS:
        row[LAST_V2] = -1  # v2.2 drops whatever touches the ego at the start


@scalar
def _coast(row: Row[Forecast], last: int, state: Row[c.Motion]) -> int:
    """Take an agent on from the end of the log, where it has `state`, at constant velocity. Returns the new last."""
    for frame in range(last + 1, SCORED_FRAMES + 1):
        _set_pose(row, frame, state)
        row[_at(frame, c.X)] += (frame - last) * c.FRAME_S * state[c.VX]
        row[_at(frame, c.Y)] += (frame - last) * c.FRAME_S * state[c.VY]
    return SCORED_FRAMES


@scalar
def forecast_log(
    window: WindowView, now: int, ego: Row[c.Ego], agents: Table[Agent], ghost: Row[Agent], rows: Table[Forecast]
) -> int:
    """Forecast agents along their logs, delayed ones no faster than now, and adversaries straight on.

    Return the number of rows.
    """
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
def forecast_present(window: WindowView, ego: Row[c.Ego], agents: Table[Agent], rows: Table[Forecast]) -> int:
    """Forecast as PDM-Closed does: everyone keeps their speed, along their heading. Return the number of rows."""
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
            row[_at(frame, c.X)] += frame * step_m * cos
            row[_at(frame, c.Y)] += frame * step_m * sin
        _finish(row, window.bodies[index], agent, own, 0, SCORED_FRAMES, V2_FRAMES)
        if row[LAST_V2] >= 0:  # it ignores whatever it touches already
            count += 1
    return count
