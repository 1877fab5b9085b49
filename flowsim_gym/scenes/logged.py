"""Turns what a data set logs at each frame, the ego's motion and annotated boxes, into a scene's arrays."""

from typing import NamedTuple

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.limits import check_drive, check_reach, check_sizes
from flowsim_gym.scenes.polyline import interpolate, wrap
from flowsim_gym.scenes.scene import steering_for, track_rows
from flowsim_gym.scenes.validity import check_crowd
from flowsim_gym.scenes.vehicle import PACIFICA, Vehicle
from flowsim_gym.scenes.window import SCORED_FRAMES


class Boxes(NamedTuple):
    """Every annotation of a log, in the order of its frames."""

    frame: np.ndarray  # (boxes,)
    track: np.ndarray  # (boxes,), a number for each track token
    kind: np.ndarray  # (boxes,)
    size: np.ndarray  # (boxes, 2)
    state: np.ndarray  # (boxes, 5): x, y, heading, vx, vy in the map's frame
    heights: np.ndarray | None = None  # (boxes, 2): the centre's z and the height, or NaN where unknown


def logged_ego(
    time_us: np.ndarray, poses: np.ndarray, motion: np.ndarray, origin: np.ndarray, vehicle: Vehicle = PACIFICA
) -> np.ndarray:
    """Return `Scene.ego`, given rear-axle poses (frames, 3) in the map's frame, and vx, vy, ax, ay (frames, 4)."""
    ego, time_s = np.zeros((len(poses), c.EGO_COLUMNS)), (time_us - time_us[0]) / 1e6
    ego[:, :3] = poses - [*origin, 0]
    check_drive(ego)
    ego[:, [c.SPEED, c.SIDE_SPEED, c.ACCELERATION, c.SIDE_ACCELERATION]] = motion
    if len(ego) > 1:
        ego[:, c.STEERING] = steering_for(ego[:, c.SPEED], np.gradient(np.unwrap(ego[:, c.HEADING]), time_s), vehicle)
    ego[:, c.LATE_S] = time_s - c.FRAME_S * np.arange(len(ego))
    return ego


def duplicate_track(frame: int) -> InputError:
    """Return the error for two boxes of one track in one frame."""
    return InputError(f"Two of its boxes at frame {frame} have the same track id. Repair the log.")


def logged_agents(
    boxes: Boxes, frames: slice, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the bodies, the tracks, and the size and the heights (or None) of the box at each row of the tracks.

    A gap in a track is filled if one scored window could span it.
    """
    rows = np.arange(*np.searchsorted(boxes.frame, [frames.start, frames.stop]))
    if not len(rows):
        return np.zeros((0, 5)), np.zeros((0, 6)), np.zeros((0, 2)), None
    stride = frames.stop + SCORED_FRAMES + 1  # on this clock, one track's frames lie far from the next one's
    clock, order = np.unique(boxes.track[rows] * stride + boxes.frame[rows] - frames.start, return_index=True)
    for frame in boxes.frame[np.delete(rows, order)][:1]:
        raise duplicate_track(frame)
    rows, firsts = rows[order], np.flatnonzero(np.diff(clock, prepend=-stride) > SCORED_FRAMES)
    counts, state, size = np.diff(firsts, append=len(rows)), boxes.state[rows] - [*origin, 0, 0, 0], boxes.size[rows]
    check_reach("tracks", state[:, :2])
    check_sizes(size)
    lives = np.column_stack([clock[firsts], clock[firsts + counts - 1]]) % stride
    bodies = np.column_stack([np.add.reduceat(size, firsts) / counts[:, None], boxes.kind[rows[firsts]], lives])
    check_crowd(bodies, frames.stop - frames.start)
    agent, frame = track_rows(bodies)
    wanted = clock[firsts][agent] // stride * stride + frame
    state[:, c.HEADING] = np.unwrap(state[:, c.HEADING])
    following = np.searchsorted(clock, wanted)
    tracks = np.column_stack([interpolate(wanted, clock, state), clock[following] == wanted])
    tracks[:, c.HEADING] = wrap(tracks[:, c.HEADING])
    heights = None if boxes.heights is None else interpolate(wanted, clock, boxes.heights[rows])
    return bodies, tracks, size[following], heights
