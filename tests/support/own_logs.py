"""A straight road and a log on it, as a user would give them."""

import numpy as np
import shapely

from flowsim_gym import Lane, make_map

START = np.array([500_000.0, 4_000_000.0])


def lane(from_m, to_m, *successors, east_m=0.0):
    """Northwards, as all the traffic here."""
    centre = START + np.array([[east_m, from_m], [east_m, to_m]])
    return Lane(centre, shapely.LineString(centre).buffer(2, cap_style="flat"), 12.0, list(successors))


def ego(frames=20, speed=8.0):
    return np.array([*START, np.pi / 2]) + np.arange(frames)[:, None] * [0, speed / 2, 0]


def boxes(ahead_m=60.0, speed=0.0, frames=20, tracks=("car",)):
    frame = np.tile(np.arange(frames), len(tracks))
    fixed = {"kind": "vehicle", "x": START[0], "heading": np.pi / 2, "length": 4.0, "width": 2.0}
    moving = {"frame": frame, "track": np.repeat(tracks, frames), "y": START[1] + ahead_m + speed * frame / 2}
    return moving | {key: np.full(len(frame), value) for key, value in fixed.items()}


CITY = make_map([lane(-50, 30, 1), lane(30, 400)])
CAMERA = {"width": 640, "height": 360, "intrinsics": [[500, 0, 320], [0, 500, 180], [0, 0, 1]]}
CAMERA["ego_from_camera"] = np.array([[0, 0, 1, 1.5], [-1, 0, 0, 0], [0, -1, 0, 1.6], [0, 0, 0, 1]])
