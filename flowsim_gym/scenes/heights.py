"""The third dimension of a scene, with defaults for whatever its log does not say.

Heights are in the data set's own frame, with z up. The ego's z is that of the ground under its rear axle.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.scene import Scene, track_rows, track_starts
from flowsim_gym.scenes.window import rows_within

USUAL_HEIGHTS_M = np.array([1.6, 1.7, 1.75, 0.8])  # of a vehicle, a cyclist, a pedestrian and a static object


def ego_heights(scene: Scene) -> np.ndarray:
    """Return the ego's z, pitch and roll at each frame. (frames, 3)

    An unknown pitch or roll is 0. An unknown z is that of the ground under the nearest box, or else 0.
    """
    values = scene.heights.ego.astype(float) if len(scene.heights.ego) else np.full((len(scene.ego), 3), np.nan)
    if np.isnan(values[:, 0]).any():
        values[:, 0] = np.where(np.isnan(values[:, 0]), _ground_under_nearest_box(scene), values[:, 0])
    return np.nan_to_num(values)


def box_heights(scene: Scene) -> np.ndarray:
    """Return the z of the centre and the height of the box at each row of `scene.tracks`. (rows, 2)

    An unknown height is the usual one for the agent's kind. A box of unknown z stands at the level of the ego.
    """
    z, height = _logged_boxes(scene)
    ground = ego_heights(scene)[track_rows(scene.bodies)[1], 0]
    return np.column_stack([np.where(np.isnan(z), ground + height / 2, z), height])


def window_heights(scene: Scene, start: int, stop: int, edits: bool = True) -> np.ndarray:
    """Return `box_heights` for the agents and frames of `cut_window(scene, start, stop, edits)`. (agents, frames, 2)

    Before and after its track, a box keeps its nearest values. A box that an edit added or changed stands at the
    level of the ego.
    """
    frames, boxes, starts = np.arange(start, stop), box_heights(scene), track_starts(scene.bodies)
    kept = rows_within(scene.bodies, start, stop)
    first, last = scene.bodies[kept][:, [c.FIRST, c.LAST], None].astype(int).transpose(1, 0, 2)
    logged = boxes[starts[kept, None] + frames.clip(first, last)]
    if not edits:
        return logged
    shown = rows_within(scene.overlay.bodies, start, stop)
    height, originals = USUAL_HEIGHTS_M[scene.overlay.bodies[shown, c.KIND].astype(int)], scene.overlay.originals[shown]
    changed = originals[originals >= 0]
    height[originals >= 0] = boxes[starts[changed] + scene.bodies[changed, c.FIRST].astype(int), 1]
    z = ego_heights(scene)[start:stop, 0] + height[:, None] / 2
    return np.concatenate([logged, np.stack(np.broadcast_arrays(z, height[:, None]), -1)])


def world_from_ego(scene: Scene, frame: int) -> np.ndarray:
    """Return the ego's 3D pose, which takes points from its frame to the scene's. (4, 4)

    This is the pose from which the frame's sensor files were recorded, which can be up to 0.1 s away from the frame in
    a log with its own times.
    """
    if len(scene.viewpoints):
        x, y, heading, z, pitch, roll, _ = scene.viewpoints[frame].tolist()
    else:
        x, y, heading, z, pitch, roll = np.append(scene.ego[frame, :3], ego_heights(scene)[frame])
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("ZYX", [heading, pitch, roll]).as_matrix(), (x, y, z)
    return pose


def _logged_boxes(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's z, which is NaN where unknown, and its logged or usual height. (rows,), (rows,)"""
    z, height = scene.heights.boxes.T if len(scene.heights.boxes) else np.full((2, len(scene.tracks)), np.nan)
    usual = USUAL_HEIGHTS_M[scene.bodies[track_rows(scene.bodies)[0], c.KIND].astype(int)]
    return z, np.where(np.isnan(height), usual, height)


def _ground_under_nearest_box(scene: Scene) -> np.ndarray:
    z, height = _logged_boxes(scene)
    rows, frame = np.flatnonzero(~np.isnan(z)), track_rows(scene.bodies)[1]
    if not len(rows):
        return np.zeros(len(scene.ego))
    rows = rows[np.linalg.norm(scene.tracks[rows, :2] - scene.ego[frame[rows], :2], axis=1).argsort()]
    frames, nearest = np.unique(frame[rows], return_index=True)
    return np.interp(np.arange(len(scene.ego)), frames, (z - height / 2)[rows[nearest]])
