"""NAVSIM's LQR tracker and kinematic bicycle model."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import clamp, pose_of, seen_from, wrap
from flowsim_gym.sim.kernels import Array, scalar

SUBSTEPS = 5
SUBSTEP_S = c.FRAME_S / SUBSTEPS
LOOK_AHEAD = 10  # substeps
STOPPED_MPS = 0.2
MAX_STEERING = math.pi / 3
PLAN_REACH_M = 160.0  # a plan's x and y are clipped to this

# A reference has a row per substep: a pose, the fitted profiles, and room for the fit to work in.
FITTED_SPEED, FITTED_CURVATURE, WORK = range(3, 6)
REFERENCE_COLUMNS = 6


def speed_fit_matrix(poses: int) -> np.ndarray:
    """The least-squares map from a reference's forward displacements to its speeds. (substeps, substeps)"""
    count = poses * SUBSTEPS
    acceleration = np.diff(np.eye(count), axis=0) / SUBSTEP_S
    # NAVSIM calls this a jerk penalty, but only its last row is one; the others penalise acceleration itself.
    penalty = np.vstack([acceleration[:-2], acceleration[-1] - acceleration[-2]])
    return np.linalg.inv(SUBSTEP_S**2 * np.eye(count) + 1e-4 * penalty.T @ penalty) * SUBSTEP_S


@scalar
def interpolate_plan(ego: Array, plan: Array, reference: Array) -> None:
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


@scalar
def fit_profiles(reference: Array, speed_fit: Array) -> None:
    """Fit speed and curvature to all of the reference's poses."""
    count = len(reference) - 1
    for row in range(count):
        reference[row, WORK] = seen_from(pose_of(reference[row]), reference[row + 1, c.X], reference[row + 1, c.Y])[0]
    for row in range(count):
        speed = 0.0
        for column in range(count):
            speed += speed_fit[row, column] * reference[column, WORK]
        reference[row, FITTED_SPEED] = speed

    # Curvature minimises sum (distance * curvature - turn)^2 + sum (change of curvature)^2, a tridiagonal system.
    # Eliminating in this form keeps NAVSIM's 1e-10 prior, which decides the result at a standstill, from rounding away.
    weight, evidence = 1e-10, 0.0
    for row in range(count):
        distance = reference[row, FITTED_SPEED] * SUBSTEP_S
        weight += distance * distance
        evidence += distance * (reference[row + 1, c.HEADING] - reference[row, c.HEADING])
        reference[row, WORK], reference[row, FITTED_CURVATURE] = weight, evidence
        weight, evidence = weight / (1 + weight), evidence / (1 + weight)
    curvature = evidence / weight
    for row in range(count - 1, -1, -1):
        curvature = (reference[row, FITTED_CURVATURE] + curvature) / (reference[row, WORK] + 1)
        reference[row, FITTED_CURVATURE] = curvature


@scalar
def control(ego: Array, reference: Array, substep: int) -> tuple[float, float]:
    """The commanded acceleration and steering rate."""
    ahead = min(substep + LOOK_AHEAD, len(reference) - 2)
    speed, target = ego[c.SPEED], reference[ahead, FITTED_SPEED]
    if speed <= STOPPED_MPS and target <= STOPPED_MPS:
        return 0.5 * (target - speed), 0.0
    acceleration = 10 / 11 * (target - speed)

    # Roll the linearised errors on with the wheel held still, beside their response to a unit steering rate.
    offset = seen_from(pose_of(reference[substep]), ego[c.X], ego[c.Y])[1]
    angle = wrap(ego[c.HEADING] - reference[substep, c.HEADING])
    offset_gain, angle_gain = 0.0, 0.0
    for step in range(LOOK_AHEAD):
        distance = (speed + acceleration * step * SUBSTEP_S) * SUBSTEP_S
        offset += distance * angle
        angle += distance * (ego[c.STEERING] / c.WHEELBASE_M - reference[min(substep + step, ahead), FITTED_CURVATURE])
        offset_gain += distance * angle_gain
        angle_gain += distance * step * SUBSTEP_S / c.WHEELBASE_M
    return acceleration, -(offset_gain * offset + 10 * angle_gain * wrap(angle)) / (
        offset_gain**2 + 10 * angle_gain**2 + 1
    )


@scalar
def track(ego: Array, reference: Array, substep: int) -> None:
    """Move the ego by one substep. The pose advances with the old speed and steering."""
    acceleration, steering_rate = control(ego, reference, substep)
    distance = ego[c.SPEED] * SUBSTEP_S
    ego[c.X] += distance * math.cos(ego[c.HEADING])
    ego[c.Y] += distance * math.sin(ego[c.HEADING])
    ego[c.HEADING] = wrap(ego[c.HEADING] + distance * math.tan(ego[c.STEERING]) / c.WHEELBASE_M)
    ego[c.ACCELERATION] += SUBSTEP_S / (SUBSTEP_S + 0.2) * (acceleration - ego[c.ACCELERATION])
    ego[c.SPEED] += ego[c.ACCELERATION] * SUBSTEP_S
    steering = ego[c.STEERING] + SUBSTEP_S / (SUBSTEP_S + 0.05) * steering_rate * SUBSTEP_S
    ego[c.STEERING] = clamp(steering, -MAX_STEERING, MAX_STEERING)


@scalar
def lateral_acceleration(ego: Array) -> float:
    return ego[c.SPEED] ** 2 * math.tan(ego[c.STEERING]) / c.WHEELBASE_M
