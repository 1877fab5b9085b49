"""What a scene must be. Kernels check no index, so nothing else goes into a store."""

from operator import attrgetter

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.limits import (
    MAX_AGENT_MPS,
    MAX_EGO_MPS,
    MAX_EGO_MPS2,
    MAX_NUMBER,
    MAX_WINDOW_AGENTS,
    check_drive,
    check_reach,
    check_sizes,
)
from flowsim_gym.scenes.scene import TOKEN_BYTES, Scene
from flowsim_gym.scenes.vehicle import check_vehicle
from flowsim_gym.scenes.window import rows_within, window_spans

# The type and the shape of each array. None is any length.
LAYOUT: dict[str, tuple[type, tuple[int | None, ...]]] = {
    "origin": (np.float64, (2,)),
    "look": (np.int64, (1,)),
    "ego": (np.float32, (None, c.EGO_COLUMNS)),
    "anchors": (np.bool_, (None,)),
    "bodies": (np.float32, (None, 5)),
    "tracks": (np.float32, (None, 6)),
    "lights": (np.float32, (None, 4)),
    "light_states": (np.uint8, (None, None)),
    "route": (np.float32, (None, 7)),
    "centre_line": (np.float32, (None, 3)),
    "road.marks": (np.float32, (None, 6)),
    "road.edges": (np.float32, (None, 4)),
    "road.polygons": (np.float32, (None, 8)),
    "road.links": (np.int32, (None, 2)),
    "road.lanes": (np.float32, (None, 3)),
    "road.centres": (np.float32, (None, 2)),
    "road.neighbours": (np.int32, (None, 2)),
    "overlay.bodies": (np.float32, (None, 5)),
    "overlay.tracks": (np.float32, (None, 6)),
    "recording.tokens": (np.uint8, (None, TOKEN_BYTES)),
    "recording.commands": (np.int32, (None,)),
    "courses.centres": (np.float32, (None, 4)),
    "courses.sizes": (np.float32, (None, 2)),
    "vehicle": (np.float32, (4,)),
    "guarded_lanes": (np.int32, (None, 2)),
    "viewpoints": (np.float32, (None, 7)),
    "heights.ego": (np.float32, (None, 3)),
    "heights.boxes": (np.float32, (None, 2)),
    "full_rate.times_s": (np.float64, (None,)),
    "full_rate.ego": (np.float32, (None, c.EGO_COLUMNS + 3)),
    "full_rate.bodies": (np.float32, (None, 3)),
    "full_rate.box_keys": (np.int32, (None, 2)),
    "full_rate.boxes": (np.float32, (None, 7)),
    "full_rate.light_states": (np.uint8, (None, None)),
    "full_rate.phase_lengths": (np.int64, (None,)),
    "full_rate.phase_times_s": (np.float64, (None,)),
}
# Heights are NaN where they are unknown. In these arrays, they start at this column.
FIRST_HEIGHT = {"heights.ego": 0, "heights.boxes": 0, "full_rate.ego": c.EGO_COLUMNS, "full_rate.boxes": 5}


def check_scene(scene: Scene) -> None:
    if not isinstance(scene.name, str) or not scene.name or scene.name.encode(errors="replace").decode() != scene.name:
        raise InputError(f"A scene's name must be Unicode text, and not empty; {scene.name!r} is not. Rename it.")
    try:
        if scene.split is not None and not (isinstance(scene.split, str) and scene.split):
            raise InputError(f"Its split must be a name such as 'train', or None, not {scene.split!r}.")
        _check_arrays(scene)
        check_vehicle(scene.vehicle)
        check_drive(scene.ego)
        if np.abs(scene.ego[:, [c.SPEED, c.SIDE_SPEED]]).max() > MAX_EGO_MPS:
            raise InputError(f"Its ego is faster than {MAX_EGO_MPS:g} m/s. Repair the log.")
        if np.abs(scene.ego[:, [c.ACCELERATION, c.SIDE_ACCELERATION]]).max() > MAX_EGO_MPS2:
            raise InputError(f"Its ego accelerates at over {MAX_EGO_MPS2:,g} m/s². Repair the log.")
        _check_agents(scene.bodies, scene.tracks, len(scene.ego))
        _check_agents(scene.overlay.bodies, scene.overlay.tracks, len(scene.ego))
        check_crowd(np.vstack([scene.bodies, scene.overlay.bodies]), len(scene.ego))
        _check_references(scene)
    except InputError as error:
        raise InputError(f"Scene {scene.name!r} cannot be stored. {error}") from None


def check_crowd(bodies: np.ndarray, frames: int) -> None:
    """Refuse too many agents in one window. Readers call this before they fill in the tracks."""
    if len(bodies) > MAX_WINDOW_AGENTS:
        most = max(len(rows_within(bodies, *span)) for span in window_spans(frames))
        if most > MAX_WINDOW_AGENTS:
            raise InputError(
                f"It has {most:,} agents within 49 s, and the limit is {MAX_WINDOW_AGENTS:,}. "
                "Check that each keeps its id from frame to frame, or leave out the farthest."
            )


def _check_arrays(scene: Scene) -> None:
    for key, (dtype, shape) in LAYOUT.items():
        array = attrgetter(key)(scene)
        found = tuple(None if want is None else have for have, want in zip(array.shape, shape, strict=False))
        if array.dtype != dtype or array.ndim != len(shape) or found != shape:
            raise InputError(f"Its {key} must be {dtype.__name__} {shape}, not {array.dtype} {array.shape}.")
        if key in FIRST_HEIGHT:
            array = np.where(np.isnan(array) & (np.arange(array.shape[1]) >= FIRST_HEIGHT[key]), 0, array)
        if array.dtype.kind == "f" and not np.abs(array).max(initial=0) <= MAX_NUMBER:
            raise InputError(f"It has NaN, infinite or huge values in its {key}. Repair or remove it.")


def _check_agents(bodies: np.ndarray, tracks: np.ndarray, frames: int) -> None:
    first, last = bodies[:, c.FIRST], bodies[:, c.LAST]
    lives = among(first, frames) and among(last, frames) and (first <= last).all()
    if not lives or not among(bodies[:, c.KIND], c.STATIC + 1) or (last - first + 1).sum(dtype=int) != len(tracks):
        raise InputError("Its bodies do not match its tracks, or have an unknown kind. Build it with make_scene.")
    check_sizes(bodies[:, :2])
    check_reach("tracks", tracks[:, :2])
    if np.abs(tracks[:, c.VX : c.VY + 1]).max(initial=0) > MAX_AGENT_MPS:
        raise InputError(f"It has an agent that is faster than {MAX_AGENT_MPS:,g} m/s. Repair or remove it.")


def _check_references(scene: Scene) -> None:
    """Check every value that is used as an index, and every array that must be as long as another."""
    frames, agents, road, overlay = len(scene.ego), len(scene.bodies), scene.road, scene.overlay
    tokens, commands, _ = scene.recording
    sound = {
        "anchors": len(scene.anchors) == frames,
        "lights": scene.light_states.shape == (len(scene.lights), frames) and among(scene.light_states, c.RED + 1),
        "route": min(len(scene.route), len(scene.centre_line)) > 1
        and among(scene.route[:, c.COMMAND] - c.UNSAID, c.UNKNOWN + 2),
        "road": among(road.marks[:, c.LINE], c.CROSSING + 1)
        and among(road.polygons[:, c.EDGE_START : c.EDGE_STOP + 1], len(road.edges) + 1)
        and (np.diff(road.polygons[:, c.LAYER]) >= 0).all()
        and among(road.lanes[:, 1], len(road.centres) + 1)
        and road.lanes[:, 1].astype(int).sum() == len(road.centres),
        "overlay": len(overlay.originals) == len(overlay.bodies)
        and among(np.append(overlay.hidden, overlay.originals[overlay.originals != -1]), agents)
        and among(np.append(overlay.frames, overlay.spoiled), frames)
        and among(overlay.scripted, len(overlay.bodies)),
        "recording": {len(tokens), len(commands)} <= {0, frames} and among(commands, c.UNKNOWN + 1),
        "guarded_lanes": among(scene.guarded_lanes[:, 0], len(scene.lights)),
        "viewpoints": len(scene.viewpoints) in (0, frames),
        "heights": len(scene.heights.ego) in (0, frames) and len(scene.heights.boxes) in (0, len(scene.tracks)),
        "full_rate": _full_rate_fits(scene),
    }
    if unsound := [part for part, holds in sound.items() if not holds]:
        raise InputError(f"The arrays of its {unsound[0]} do not fit the rest. Build it with make_scene.")


def _full_rate_fits(scene: Scene) -> bool:
    full, recorded = scene.full_rate, len(scene.full_rate.times_s)
    return (
        full.phase_lengths.sum() == len(full.phase_times_s)
        and bool((full.phase_lengths > 0).all() and (np.diff(full.times_s) > 0).all())
        and (len(full.ego), len(full.boxes)) == (recorded, len(full.box_keys))
        and full.light_states.shape == ((len(scene.lights), recorded) if recorded else (0, 0))
        and among(full.light_states, c.RED + 1)
        and among(full.bodies[:, c.KIND], c.STATIC + 1)
        and among(full.box_keys[:, 0], len(full.bodies))
        and among(full.box_keys[:, 1], recorded)
        and (recorded > 0 or not len(full.phase_lengths))
    )


def among(values: np.ndarray, count: int) -> bool:
    """Return whether all the values are whole numbers from 0 to `count` - 1."""
    return bool(((values >= 0) & (values < count) & (values % 1 == 0)).all())
