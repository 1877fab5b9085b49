"""The photograph of an env's anchor, with the simulated present drawn into it."""

from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from flowsim_gym.env.engine import Engine
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import Camera, cameras_of
from flowsim_gym.scenes.heights import USUAL_HEIGHTS_M, ego_heights, window_heights, world_from_ego
from flowsim_gym.scenes.polyline import box_corners, direction
from flowsim_gym.scenes.scene import Scene, ego_boxes
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.sim.state import CLOCK, DRIVEN, PRESENT, STEERED
from flowsim_gym.storage.store import Store
from flowsim_gym.viz.lettering import legible
from flowsim_gym.viz.photograph import Drawing, blank_photograph, draw_photograph
from flowsim_gym.viz.scene import ADVERSARY, KIND_COLOURS

SAMPLED_SCENES = 32  # are searched for an image file, to tell whether a store's images are on this machine

_shows_photographs: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary()


class Photograph(NamedTuple):
    picture: np.ndarray  # (448, 896, 3), uint8
    note: str  # which camera took it, when and where; or why it is blank


def anchor_photograph(engine: Engine, env: int, plan: np.ndarray) -> Photograph | None:
    """Draw the agents, the ego and its plan (poses, 3) into the photograph that the env's latent was predicted from.

    An engine either always returns None, because its store has no photographs, or never does.
    """
    if engine not in _shows_photographs:
        _shows_photographs[engine] = any(_has_images(engine, member) for member in engine.store.members)
    if not _shows_photographs[engine]:
        return None

    index, start, stop = engine.dataset.spans[int(engine.specs.window[env])].tolist()
    anchor = start + int(engine.anchor_frame[env])
    log = _sensor_log(engine.store.member_with(index), scene := engine.store[index])
    if not (chosen := _choose_camera(engine, log)):
        return Photograph(blank_photograph(), "This scene has no calibrated camera")
    name, camera = chosen
    label = f"camera {legible(name, 30)}"
    try:
        with Image.open(log.path(name, anchor)) as file:
            image = file.convert("RGB")
    except OSError:
        return Photograph(blank_photograph(), f"The image of {label} at frame {anchor} is missing or damaged")

    sim, pose = engine.simulator.state, world_from_ego(scene, anchor)
    projection = camera.intrinsics @ np.linalg.inv(pose @ camera.ego_from_camera)[:3]
    drawing = _present(engine, env, scene, range(start, stop), plan)
    age_s = (start + int(sim.frame[env]) - anchor) * c.FRAME_S
    when = "at this moment" if age_s == 0 else f"{abs(age_s):.1f} s {'ago' if age_s > 0 else 'from now'}"
    apart_m = np.linalg.norm(sim.ego[env, :2].cpu().numpy() - pose[:2, 3])
    return Photograph(
        draw_photograph(image, projection, (camera.width, camera.height), drawing),
        f"Taken by {label} {when}, {apart_m:.1f} m from where the ego is now",
    )


def _sensor_log(store: Store, scene: Scene) -> SensorLog:
    return SensorLog(scene, Path(store.sensor_folder or "").expanduser())


def _has_images(engine: Engine, store: Store) -> bool:
    sampled = np.unique(np.linspace(0, len(store) - 1, SAMPLED_SCENES).astype(int)).tolist()
    for index in sampled if store.sensor_folder is not None else ():
        chosen = _choose_camera(engine, log := _sensor_log(store, store[index]))
        if chosen and any(log.path(chosen[0], frame).is_file() for frame in range(len(log.scene.ego))):
            return True
    return False


def _choose_camera(engine: Engine, log: SensorLog) -> tuple[str, Camera] | None:
    """Return the camera that looks most nearly ahead, among those that the planner reads if it reads any."""
    cameras = {name: camera for name, camera in cameras_of(log.scene).items() if name in log.files}
    read = {name: camera for name, camera in cameras.items() if name in (engine.planner.sensors or ())}
    return max((read or cameras).items(), key=lambda item: item[1].ego_from_camera[0, 2], default=None)


def _present(engine: Engine, env: int, scene: Scene, frames: range, plan: np.ndarray) -> Drawing:
    """Lift the simulator's flat state into 3D.

    A logged agent has the height that its log gives at that point of its path. Everything else stands at the level
    of the nearest logged pose of the ego.
    """
    sim, path, path_z = engine.simulator.state, scene.ego[frames, :2], ego_heights(scene)[frames, 0]

    def on_ground(points: np.ndarray) -> np.ndarray:
        return np.column_stack([points, path_z[np.linalg.norm(points[:, None] - path, axis=2).argmin(1)]])

    window, ego, agents = (
        engine.simulator.scene_batch.get(int(sim.slot[env])),
        sim.ego[env].cpu().numpy(),
        sim.agents[env].cpu(),
    )
    rows = np.flatnonzero(agents[:, PRESENT])
    states, bodies = agents.numpy()[rows], window.bodies[rows]
    kinds, originals = bodies[:, [c.KIND, c.ORIGINAL]].astype(int).T
    hostile, logged = (states[:, DRIVEN] == STEERED) | (bodies[:, c.SCRIPTED] > 0), originals >= 0

    centre_z, height = np.zeros(len(rows)), USUAL_HEIGHTS_M[kinds]
    reached = states[logged, CLOCK].round().astype(int).clip(0, len(frames) - 1)
    heights = window_heights(scene, frames.start, frames.stop, edits=False)
    centre_z[logged], height[logged] = heights[originals[logged], reached].T
    base_z = np.where((originals == rows) & ~hostile, centre_z - height / 2, on_ground(states[:, :2])[:, 2])
    boxes = np.empty((len(rows), 8, 3))
    boxes[..., :2] = np.tile(box_corners(states[:, :3], bodies[:, :2]), (1, 2, 1))
    boxes[..., 2] = base_z[:, None] + height[:, None] * np.repeat([0, 1], 4)

    axes = direction(ego[c.HEADING] + np.array([0, np.pi / 2]))
    return Drawing(
        boxes=boxes,
        colours=[ADVERSARY if marked else KIND_COLOURS[kind] for marked, kind in zip(hostile, kinds, strict=True)],
        footprint=on_ground(ego_boxes(ego, window.vehicle)),
        plan=on_ground(ego[:2] + np.vstack([[0, 0], plan[:, :2]]) @ axes),
    )
