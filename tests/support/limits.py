"""Judges a track by its poses alone, against the limits that nine in ten logged steps keep to."""

import numpy as np

# Speed, braking, acceleration, lateral acceleration, jerk and curvature, for vehicles, two-wheelers and pedestrians.
LIMITS = np.array([[20, 7, 4, 4.5, 10, 0.2], [14, 4.5, 3, 3.5, 8, 0.25], [3, 2.5, 2.5, np.inf, 8, np.inf]])


def assert_within_limits(poses, kind, first_speed):
    """Returns the share of each limit that poses (frames, 3), 0.5 s apart, use."""
    poses = np.asarray(poses, float)
    speed = np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1) / 0.5
    turn_rate = np.abs(np.diff(np.unwrap(poses[:, 2]))) / 0.5
    change = np.diff(speed) / 0.5
    peaks = [speed, -change, change, speed * turn_rate, np.abs(np.diff(change)) / 0.5, turn_rate / (speed + 1e-3)]
    shares = np.array([peak.max() for peak in peaks]) / np.maximum(LIMITS[kind], [first_speed, 0, 0, 0, 0, 0])
    assert shares.max() < 1.002, (kind, shares)
    return shares
