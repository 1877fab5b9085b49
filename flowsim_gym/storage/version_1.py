"""How version 1 of the store format differs from the present one. Its stores are never converted."""

import json
import zlib
from dataclasses import replace

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.sensors import unpack_sensors
from flowsim_gym.scenes.vehicle import PACIFICA, ZOE

INDEX_ARRAYS, WINDOW_FIELDS = 7, 14  # how many it has; later versions add theirs at the end
LACKS = ("vehicle", "guarded_lanes", "viewpoints", "road.lanes", "road.centres", "road.neighbours")


def vehicle_in_version_1(ego: np.ndarray) -> np.ndarray:
    """Return `Scene.vehicle`. Version 1 knows two vehicles, and says which in a column of `Scene.ego`."""
    return (ZOE if ego[0, c.BODY] else PACIFICA).as_array()


def fits_version_1(scene: Scene) -> bool:
    """Return whether version 1 holds all that was given for this scene, apart from what comes from its map."""
    newer = [scene.viewpoints, *scene.heights, *scene.full_rate]
    usual = scene.has_map and scene.split is None and np.array_equal(scene.vehicle, vehicle_in_version_1(scene.ego))
    return usual and not any(array.size for array in newer)


def with_version_1_sensors(scene: Scene) -> Scene:
    """Return the scene with its sensors in one zlib stream. Version 1 keeps no rig without files."""
    record = unpack_sensors(scene.recording.sensors)
    packed = zlib.compress(json.dumps(record).encode(), 1) if record["files"] else b""
    return replace(scene, recording=scene.recording._replace(sensors=np.frombuffer(packed, np.uint8)))
