"""Kinds of crash, by what the adversary was doing when it was taken over."""

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import relative_poses
from flowsim_gym.scenes.window import Window

# "bystander" is a crash into anyone but the adversary.
KINDS = ("pedestrian", "cyclist", "oncoming", "crossing", "rear_end", "pull_out", "cut_in", "bystander", "off_road")
IN_LANE_M, STANDING_MPS = 1.5, 0.5


def kinds_of(window: Window, frame: int, agents: np.ndarray) -> np.ndarray:
    """Return an index into KINDS for each of these agents of a window."""
    states, kind = window.tracks[agents, frame], window.bodies[agents, c.KIND]
    route = window.route[max(int(window.ego[frame, c.ROUTE_M]) - 30, 0) :, :3]
    nearest = route[np.linalg.norm(route[:, :2] - states[:, None, :2], axis=2).argmin(1)]
    _, left_m, turn = relative_poses(states[:, :3], nearest).T
    standing, along = np.hypot(states[:, c.VX], states[:, c.VY]) < STANDING_MPS, np.cos(turn)
    tests = [kind == c.PEDESTRIAN, kind == c.CYCLIST, along < -0.7, along < 0.7, abs(left_m) < IN_LANE_M, standing]
    return np.select(tests, range(len(tests)), len(tests))
