"""NAVSIM's LQR tracker and kinematic bicycle model."""

import math
from typing import NewType

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import clamp, pose_of, seen_from, wrap
from flowsim_gym.sim.kernels import inlined, scalar
from flowsim_gym.sim.rows import Row, Table

SUBSTEPS = 5
SUBSTEP_S = c.FRAME_S / SUBSTEPS
LOOK_AHEAD = 10  # substeps
STOPPED_MPS = 0.2
MAX_STEERING = math.pi / 3
PLAN_REACH_M = 160.0  # a plan's x and y are clipped to this

# A reference has a row per substep: a pose, the fitted profiles, and room for the fit to work in.
Profile = NewType("Profile", int)
type Reference = c.Pose | Profile
FITTED_SPEED, FITTED_CURVATURE, WEIGHT = map(Profile, range(3, 6))
REFERENCE_COLUMNS = 6


@scalar
def interpolate_plan(ego: Row[c.Ego], plan: Table[c.Pose], reference: Table[Reference]) -> None:
    """Fill in the reference's poses, in the world, from a plan in the ego's frame."""
    origin_x, origin_y, cos, sin = pose_of(ego)
    x, y, heading = 0.0, 0.0, 0.0
    reference[0, c.X], reference[0, c.Y], reference[0, c.HEADING] = origin_x, origin_y, ego[c.HEADING]
    for pose in range(len(plan)):
        step_x = (clamp(np.float64(plan[pose, c.X]), -PLAN_REACH_M, PLAN_REACH_M) - x) / SUBSTEPS
        step_y = (clamp(np.float64(plan[pose, c.Y]), -PLAN_REACH_M, PLAN_REACH_M) - y) / SUBSTEPS
        turn = wrap(clamp(plan[pose, c.HEADING] - heading, -1e6, 1e6)) / SUBSTEPS
        for row in range(pose * SUBSTEPS + 1, (pose + 1) * SUBSTEPS + 1):
            x, y, heading = x + step_x, y + step_y, heading + turn
            reference[row, c.X] = origin_x + cos * x - sin * y
            reference[row, c.Y] = origin_y + sin * x + cos * y
            reference[row, c.HEADING] = ego[c.HEADING] + heading


@inlined
def _smooth(reference: Table[Reference], count: int, column: Profile) -> None:
    """Replace a column by the x that minimises sum (WEIGHT x^2 - 2 column x) + sum (change of x)^2.

    Eliminating in this form keeps a tiny weight, which decides the result where all others are 0, from rounding away.
    """
    weight, evidence = 0.0, 0.0
    for row in range(count):
        weight, evidence = weight + reference[row, WEIGHT], evidence + reference[row, column]
        damping = reference[row, WEIGHT] = 1 / (1 + weight)
        reference[row, column] = evidence
        weight, evidence = weight * damping, evidence * damping
    value = evidence / weight
    for row in range(count - 1, -1, -1):
        value = reference[row, column] = (reference[row, column] + value) * reference[row, WEIGHT]


@scalar
def fit_profiles(reference: Table[Reference]) -> None:
    """Fit speed and curvature to all of the reference's poses. With NAVSIM's penalties, both fits are `_smooth`."""
    last = len(reference) - 2
    for row in range(last + 1):
        forward_m = seen_from(pose_of(reference[row]), reference[row + 1, c.X], reference[row + 1, c.Y])[0]
        reference[row, FITTED_SPEED], reference[row, WEIGHT] = forward_m / SUBSTEP_S, 1.0
    # NAVSIM's "jerk" penalty is on acceleration, except for the last three speeds; the last two are solved by hand.
    straight_on = 2 * reference[last - 1, FITTED_SPEED] - reference[last, FITTED_SPEED]
    reference[last - 2, FITTED_SPEED] += straight_on / 6
    reference[last - 2, WEIGHT] += 1 / 6
    _smooth(reference, last - 1, FITTED_SPEED)
    jerk = (reference[last - 2, FITTED_SPEED] - straight_on) / 6
    reference[last - 1, FITTED_SPEED] += 2 * jerk
    reference[last, FITTED_SPEED] -= jerk

    for row in range(last + 1):
        distance = reference[row, FITTED_SPEED] * SUBSTEP_S
        reference[row, WEIGHT] = distance * distance + (1e-10 if row == 0 else 0.0)
        reference[row, FITTED_CURVATURE] = distance * (reference[row + 1, c.HEADING] - reference[row, c.HEADING])
    _smooth(reference, last + 1, FITTED_CURVATURE)


@scalar
def control(ego: Row[c.Ego], wheelbase_m: float, reference: Table[Reference], substep: int) -> tuple[float, float]:
    """Return the commanded acceleration and steering rate."""
    ahead = min(substep + LOOK_AHEAD, len(reference) - 2)
    speed, target = ego[c.SPEED], reference[ahead, FITTED_SPEED]
    if speed <= STOPPED_MPS and target <= STOPPED_MPS:
        return 0.5 * (target - speed), 0.0
    acceleration = 10 / 11 * (target - speed)

    # Roll the linearised errors on with the wheel held still, beside their response to a unit steering rate.
    offset = seen_from(pose_of(reference[substep]), ego[c.X], ego[c.Y])[1]
    angle = wrap(ego[c.HEADING] - reference[substep, c.HEADING])
    offset_gain, angle_gain, curvature = 0.0, 0.0, ego[c.STEERING] / wheelbase_m
    for step in range(LOOK_AHEAD):
        distance = (speed + acceleration * step * SUBSTEP_S) * SUBSTEP_S
        offset += distance * angle
        angle += distance * (curvature - reference[min(substep + step, ahead), FITTED_CURVATURE])
        offset_gain += distance * angle_gain
        angle_gain += distance * step * (SUBSTEP_S / wheelbase_m)
    steering_rate = -(offset_gain * offset + 10 * angle_gain * wrap(angle)) / (offset_gain**2 + 10 * angle_gain**2 + 1)
    return acceleration, steering_rate


@scalar
def track(ego: Row[c.Ego], wheelbase_m: float, reference: Table[Reference], substep: int) -> None:
    """Move the ego by one substep. The pose advances with the old speed and steering."""
    acceleration, steering_rate = control(ego, wheelbase_m, reference, substep)
    distance = ego[c.SPEED] * SUBSTEP_S
    ego[c.X] += distance * math.cos(ego[c.HEADING])
    ego[c.Y] += distance * math.sin(ego[c.HEADING])
    ego[c.HEADING] = wrap(ego[c.HEADING] + distance * math.tan(ego[c.STEERING]) / wheelbase_m)
    ego[c.ACCELERATION] += SUBSTEP_S / (SUBSTEP_S + 0.2) * (acceleration - ego[c.ACCELERATION])
    ego[c.SPEED] += ego[c.ACCELERATION] * SUBSTEP_S
    steering = ego[c.STEERING] + SUBSTEP_S / (SUBSTEP_S + 0.05) * steering_rate * SUBSTEP_S
    ego[c.STEERING] = clamp(steering, -MAX_STEERING, MAX_STEERING)
    ego[c.SIDE_SPEED], ego[c.SIDE_ACCELERATION], ego[c.LATE_S] = 0.0, 0.0, 0.0


@scalar
def yaw_rate(ego: Row[c.Ego], wheelbase_m: float) -> float:
    return ego[c.SPEED] * math.tan(ego[c.STEERING]) / wheelbase_m
