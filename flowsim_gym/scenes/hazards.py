"""Adds random road users to a window, each near where the logged ego is about to be.

A policy that meets only a store's own hazards learns them by heart. The predictor can show it any number of new ones.
"""

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import arc_lengths, direction, interpolate
from flowsim_gym.scenes.scene import KINDS
from flowsim_gym.scenes.window import Window

BEFORE, AFTER = 14, 6  # frames for which a hazard exists, around its meeting with the ego
# A share, a kind, its least and most speed, how far to the side it is at the meeting, and its angle to the road.
HAZARDS = (
    (0.30, "pedestrian", (0.7, 2.0), 3.0, "across"),
    (0.08, "pedestrian", (0.0, 0.0), 3.5, "any"),
    (0.17, "vehicle", (0.0, 0.0), 3.5, "along"),
    (0.10, "vehicle", (0.0, 0.0), 4.5, "any"),
    (0.15, "vehicle", (1.0, 7.0), 4.0, "any"),
    (0.12, "cyclist", (2.5, 6.5), 2.5, "along"),
    (0.08, "static", (0.0, 0.0), 2.5, "any"),
)


def with_hazards(window: Window, per_minute: float, rng: np.random.Generator) -> Window:
    frames = np.arange(len(window.ego))
    count = rng.poisson(per_minute * len(frames) * c.FRAME_S / 60)
    bodies = np.zeros((count, window.bodies.shape[1]), np.float32)
    tracks = np.zeros((count, *window.tracks.shape[1:]), np.float32)
    touched, metres = window.touched.copy(), np.arange(len(window.route))
    for body, track in zip(bodies, tracks, strict=True):
        _, kind, speeds, reach_m, angle = HAZARDS[rng.choice(len(HAZARDS), p=[hazard[0] for hazard in HAZARDS])]
        meets, speed, aside_m = rng.integers(len(frames)), rng.uniform(*speeds), rng.uniform(-reach_m, reach_m)
        moved_m = speed * (frames - meets) * c.FRAME_S
        # One that goes along the road follows its bends; any other goes straight.
        along_m = window.ego[meets, c.ROUTE_M] + rng.uniform(5, 15) + moved_m * (angle == "along")
        poses = interpolate(along_m, metres, window.route[:, :3])
        poses[:, :2] += aside_m * direction(poses[:, c.HEADING] + np.pi / 2)
        turns = {"along": rng.normal(0, 0.05), "across": rng.normal(np.pi / 2, 0.3) * rng.choice([-1, 1])}
        poses[:, c.HEADING] += turns.get(angle, rng.uniform(-np.pi, np.pi))
        poses[:, :2] += (moved_m * (angle != "along"))[:, None] * direction(poses[:, c.HEADING])
        track[:, :3], track[:, c.VX : c.VY + 1] = poses, speed * direction(poses[:, c.HEADING])
        track[:, c.ANNOTATED], track[:, c.PATH_M] = 1, arc_lengths(poses[:, :2])
        first, last = max(meets - BEFORE, 0), min(meets + AFTER + rng.integers(AFTER), frames[-1])
        body[:] = *np.multiply(KINDS[kind][:2], rng.uniform(0.9, 1.15)), KINDS[kind][2], first, last, -1, 0, 0
        touched[first : last + 1] = True
    return window._replace(
        bodies=np.vstack([window.bodies, bodies]), tracks=np.vstack([window.tracks, tracks]), touched=touched
    )
