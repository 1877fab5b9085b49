"""NAVSIM's comfort checks. Its Savitzky-Golay filters are linear, so each is one matrix here."""

import math
from functools import cache
from typing import NewType

import numpy as np
import torch
from scipy.signal import savgol_filter
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import norm, wrap
from flowsim_gym.sim.kernels import Array, scalar
from flowsim_gym.sim.rows import Row, Table
from flowsim_gym.sim.tracker import SUBSTEP_S, SUBSTEPS, yaw_rate

STATES = 41
MOST_STATES = STATES + 15  # with v2.2's history before them
# The six checks: longitudinal and lateral acceleration, jerk, longitudinal jerk, yaw acceleration, yaw rate.
LOWEST = (-4.05, -4.89, -8.37, -4.13, -1.93, -0.95)
HIGHEST = (2.40, 4.89, 8.37, 4.13, 1.93, 0.95)
Signal = NewType("Signal", int)
type Signals = Row[Signal | tuple[Signal, int]]  # (signals, samples)
LONGITUDINAL, LATERAL, MAGNITUDE, YAW, FILTERED = map(Signal, range(5))
SIGNAL_OF_CHECK = (LONGITUDINAL, LATERAL, MAGNITUDE, LONGITUDINAL, YAW, YAW)
# Extended comfort: the most that acceleration, jerk, yaw rate and yaw acceleration may differ between two plans (RMS).
MOST_CHANGE = (0.7, 0.5, 0.1, 0.1)


def _filter(samples: int, window: int, order: int = 2, derivative: int = 0) -> np.ndarray:
    """Return the matrix that a row of samples is multiplied by."""
    return savgol_filter(np.eye(samples), window, order, derivative, SUBSTEP_S)


@cache
def comfort_filters() -> np.ndarray:
    """Return the matrices of the comfort checks for v1.1, and for v2.2 with 14 and 15 rows of history. (3, checks, 56,
    56)
    """
    filters = np.zeros((3, len(LOWEST), MOST_STATES, MOST_STATES))
    for variant, (n, smooth, jerk) in enumerate([(STATES, STATES, STATES), *((STATES + h, 8, 15) for h in (14, 15))]):
        jerks = [_filter(n, 8) @ _filter(n, jerk, derivative=1)] * 2
        filters[variant, :, :n, :n] = [*[_filter(n, smooth)] * 2, *jerks, _filter(n, 5, 3, 2), _filter(n, 5, 2, 1)]
    return filters


@scalar
def _within_bounds(filters: Array, signals: Signals, samples: int) -> bool:
    filtered = signals[FILTERED]
    for check in range(len(LOWEST)):
        signal, matrix = signals[SIGNAL_OF_CHECK[check]], filters[check]
        for row in range(samples):
            filtered[row] = 0.0
        for sample in range(samples):
            value, weights = signal[sample], matrix[sample]
            if value != 0:
                for row in range(samples):
                    filtered[row] += value * weights[row]
        for row in range(samples):
            if not LOWEST[check] < filtered[row] < HIGHEST[check]:
                return False
    return True


@scalar
def _write(signals: Signals, sample: int, ahead: float, aside: float, heading: float, swing: float) -> None:
    """Write one sample of each signal.

    `swing` is what turning adds to the longitudinal acceleration, at the centre of the box.
    """
    signals[LONGITUDINAL, sample], signals[LATERAL, sample] = ahead + swing, aside
    signals[MAGNITUDE, sample] = norm(ahead, aside)
    before = signals[YAW, sample - 1] if sample else heading
    signals[YAW, sample] = before + wrap(heading - before)


@scalar
def comfortable_v1(trail: Table[c.Ego], filters: Array, signals: Signals) -> bool:
    for step in range(STATES):
        ego = trail[step]
        _write(signals, step, ego[c.ACCELERATION], ego[c.SIDE_ACCELERATION], ego[c.HEADING], 0.0)
    return _within_bounds(filters[0], signals, STATES)


@scalar
def comfortable_v2(
    vehicle: Row[c.EgoVehicle], past: Table[c.Ego], trail: Table[c.Ego], filters: Array, signals: Signals
) -> bool:
    """Return whether a trail is comfortable after the ego's last 1.5 s, which are sampled every 0.1 s but for the last
    sample.
    """
    now, wheelbase_m, axle_to_centre_m = trail[0], vehicle[c.WHEELBASE], vehicle[c.AXLE_TO_CENTRE]
    history = 15 if now[c.LATE_S] - past[0, c.LATE_S] > 5e-7 else 14
    frame = 0
    for sample in range(history):
        time_s = sample * SUBSTEP_S + past[0, c.LATE_S]
        if frame + 1 < len(past) and time_s >= (frame + 1) * c.FRAME_S + past[frame + 1, c.LATE_S]:
            frame += 1
        a, b = past[frame], past[frame + 1] if frame + 1 < len(past) else now
        share = (time_s - frame * c.FRAME_S - a[c.LATE_S]) / (c.FRAME_S + b[c.LATE_S] - a[c.LATE_S])
        ahead = a[c.ACCELERATION] + share * (b[c.ACCELERATION] - a[c.ACCELERATION])
        aside = a[c.SIDE_ACCELERATION] + share * (b[c.SIDE_ACCELERATION] - a[c.SIDE_ACCELERATION])
        turning = yaw_rate(a, wheelbase_m) + share * (yaw_rate(b, wheelbase_m) - yaw_rate(a, wheelbase_m))
        heading = a[c.HEADING] + share * wrap(b[c.HEADING] - a[c.HEADING])
        _write(signals, sample, ahead, aside, heading, axle_to_centre_m * turning**2)
    before = yaw_rate(now, wheelbase_m)
    for step in range(STATES):
        ego, turning = trail[step], yaw_rate(trail[step], wheelbase_m)
        # v2.2 means to move the acceleration to the box's centre, and adds both terms to the longitudinal one.
        swing = axle_to_centre_m * (turning**2 + (turning - before) / SUBSTEP_S)
        _write(signals, history + step, ego[c.ACCELERATION], ego[c.SIDE_ACCELERATION], ego[c.HEADING], swing)
        before = turning
    return _within_bounds(filters[history - 13], signals, history + STATES)


@cache
def _change_filters(device: torch.device) -> Tensor:
    n = STATES - SUBSTEPS
    filters = [_filter(n, 8), _filter(n, 8) @ _filter(n, 15, derivative=1), _filter(n, 5, 2, 1), _filter(n, 5, 2, 2)]
    return torch.from_numpy(np.stack(filters) / np.reshape(MOST_CHANGE, (-1, 1, 1))).to(device)


def extended_comfort(trails: Tensor, previous: Tensor) -> Tensor:
    """Return 1 where trails (..., 41, 11) feel like those planned 0.5 s before, where the two overlap. (...,)"""

    def signals(states: Tensor) -> Tensor:
        magnitude = states[..., c.ACCELERATION].hypot(states[..., c.SIDE_ACCELERATION])
        turns = states[..., c.HEADING].diff(prepend=states[..., :1, c.HEADING])
        heading = (turns - math.tau * (turns / math.tau).round()).cumsum(-1)
        return torch.stack([magnitude, magnitude, heading, heading], -2)

    change = signals(trails[..., :-SUBSTEPS, :]) - signals(previous[..., SUBSTEPS:, :])
    shares = torch.einsum("...fi,fij->...fj", change, _change_filters(trails.device))
    return (shares.square().mean(-1) <= 1).all(-1).double()
