"""Scenes of logs at any rate. The simulator's frames and the phases are both sampled from the recorded frames."""

from dataclasses import replace

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.drives import Drive, MapExcerpt, origin_of, surroundings
from flowsim_gym.scenes.heights import ego_heights
from flowsim_gym.scenes.limits import MAX_EGO_MPS, check_drive, check_reach, check_sizes
from flowsim_gym.scenes.logged import Boxes, duplicate_track
from flowsim_gym.scenes.polyline import direction, interpolate, wrap
from flowsim_gym.scenes.scene import (
    NOT_RECORDED,
    ONLY_TICKS,
    FullRate,
    Recording,
    Scene,
    assemble_scene,
    known_heights,
    steering_for,
    track_rows,
)
from flowsim_gym.scenes.sensors import NO_FILE, pack_sensors, unpack_sensors
from flowsim_gym.scenes.timing import (
    SAME_TIME_S,
    SENSOR_REACH_S,
    choose_phases,
    fit_motion,
    interpolate_poses,
    nearest,
    tick_times,
)
from flowsim_gym.scenes.validity import check_crowd
from flowsim_gym.scenes.window import SCORED_FRAMES

BRIDGED_S = SCORED_FRAMES * c.FRAME_S  # a track that goes missing for longer than this becomes two agents


def scene_at_any_rate(name: str, drive: Drive, excerpt: MapExcerpt | None) -> Scene:
    """Return the scene of a drive with any rising times, as `scene_of` does for one at 2 Hz.

    Of the drive's recording, only the sensors are kept.
    """
    origin, times_s = origin_of(drive), (drive.time_us - drive.time_us[0]) / 1e6
    ticks_s, usable = tick_times(times_s), _usable_frames(drive.recording, times_s)
    source = np.append(usable, -1)[nearest(times_s[usable], ticks_s, SENSOR_REACH_S)]
    recorded_s = np.where(source >= 0, times_s[source], ticks_s)
    full = FullRate(times_s, _recorded_ego(drive, times_s, origin), sensors=drive.recording.sensors)
    ego, heights = np.hsplit(_ego_at(full, ticks_s), [c.EGO_COLUMNS])
    check_drive(ego)

    full = _with_boxes(full, drive.boxes, origin)
    full = _with_seen_agents_first(full, _lives(full, ticks_s, recorded_s)[:, 1] >= 0)
    bodies, tracks, box_heights = _agents_at(full, ticks_s, recorded_s)
    around = surroundings(ego, origin, drive.lights, excerpt)
    states = around.pop("light_states", np.zeros((0, 0))).reshape(len(around.get("lights", ())), len(times_s))
    full = full._replace(light_states=states.astype(np.uint8))
    scene = assemble_scene(
        name,
        origin=origin,
        ego=ego,
        bodies=bodies[bodies[:, c.LAST] >= 0],
        tracks=tracks,
        light_states=_lights_at(full, ticks_s),
        recording=_recording_at(full, source),
        vehicle=drive.vehicle,
        split=drive.split,
        ego_heights=heights,
        box_heights=box_heights,
        **around,
    )

    seen_from = _ego_at(full, recorded_s)
    tilt = np.where(np.isnan(seen_from[:, c.EGO_COLUMNS :]), ego_heights(scene), seen_from[:, c.EGO_COLUMNS :])
    phases = choose_phases(times_s[usable], times_s[-1])
    gap_s = np.diff(times_s)[(np.searchsorted(times_s, ticks_s) - 1).clip(0, len(times_s) - 2)]
    guessed = (gap_s > BRIDGED_S) & (nearest(times_s, ticks_s, SENSOR_REACH_S) < 0)
    return replace(
        scene,
        anchors=scene.anchors & ~guessed,
        viewpoints=np.column_stack([seen_from[:, :3], tilt, recorded_s - ticks_s]).astype(np.float32),
        full_rate=full._replace(
            phase_lengths=np.array([len(phase) for phase in phases], np.int64),
            phase_times_s=np.concatenate([np.zeros(0), *phases]),
        ),
    )


def phase_scene(scene: Scene, phase: int, name: str) -> Scene:
    """Return one phase of a scene as a scene. Its frame k was recorded 0.5 k + LATE_S seconds into the log.

    Agents keep their rows, and those that no tick shows come after them. An agent that the phase never shows has a
    FIRST of 0 and a LAST of -1, so that it is in no window.
    """
    full = scene.full_rate
    times_s = np.split(full.phase_times_s, full.phase_lengths.cumsum())[phase]
    ego, heights = np.hsplit(_ego_at(full, times_s), [c.EGO_COLUMNS])
    ego[:, c.LATE_S] = times_s - c.FRAME_S * np.arange(len(ego))
    between = interpolate(times_s, tick_times(full.times_s), scene.ego[:, [c.X, c.Y, c.ROUTE_M]])
    ego[:, c.ROUTE_M] = between[:, 2] + ((ego[:, :2] - between[:, :2]) * direction(ego[:, c.HEADING])).sum(1)
    bodies, tracks, box_heights = _agents_at(full, times_s, times_s)
    return replace(
        scene,
        name=name,
        ego=ego.astype(np.float32),
        anchors=scene.anchors_near(times_s),
        bodies=bodies.astype(np.float32),
        tracks=tracks.astype(np.float32),
        light_states=_lights_at(full, times_s),
        recording=_recording_at(full, nearest(full.times_s, times_s, 0.0)),
        viewpoints=scene.viewpoints[:0],
        heights=known_heights(heights, box_heights),
        full_rate=ONLY_TICKS,
    )


def _usable_frames(recording: Recording, times_s: np.ndarray) -> np.ndarray:
    """Return the frames that have every sensor's file, and those with only some where no better one is near."""
    files = unpack_sensors(recording.sensors)["files"].values()
    present = np.array([[file != NO_FILE for file in each] for each in files], bool).reshape(-1, len(times_s))
    whole = present.all(0)
    return np.flatnonzero(whole | (present.any(0) & (nearest(times_s[whole], times_s, SENSOR_REACH_S) < 0)))


def _recorded_ego(drive: Drive, times_s: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return `FullRate.ego`. Its ROUTE_M and LATE_S are 0, since they belong to a sequence of frames."""
    ego = np.zeros((len(times_s), c.EGO_COLUMNS + 3))
    ego[:, :3] = drive.poses - [*origin, 0]
    check_reach("ego's path", ego[:, :2])
    steps_m, allowed_m = np.hypot(*np.diff(ego[:, :2], axis=0).T), MAX_EGO_MPS * np.diff(times_s).clip(c.FRAME_S)
    for frame in np.flatnonzero((steps_m > allowed_m) | (np.abs(drive.motion[1:, 0]) > MAX_EGO_MPS))[:1]:
        raise InputError(
            f"Its ego is faster than {MAX_EGO_MPS:g} m/s after frame {frame}. "
            "Check that the times are seconds and the positions metres, and repair or split the log there."
        )
    yaw_rate = fit_motion(times_s, np.unwrap(ego[:, c.HEADING])[:, None])[0, :, 0]
    ego[:, [c.SPEED, c.SIDE_SPEED, c.ACCELERATION, c.SIDE_ACCELERATION]] = drive.motion
    ego[:, c.HEADING] = wrap(ego[:, c.HEADING])
    ego[:, c.STEERING] = steering_for(ego[:, c.SPEED], yaw_rate, drive.vehicle)
    ego[:, c.EGO_COLUMNS :] = np.nan if drive.ego_heights is None else drive.ego_heights
    ego[:, -2:] = wrap(ego[:, -2:])  # so that a pitch or roll just under 2π is interpolated as one just under 0
    return ego.astype(np.float32)


def _with_boxes(full: FullRate, boxes: Boxes, origin: np.ndarray) -> FullRate:
    """Add the boxes, sorted by agent and frame."""
    if not len(order := np.lexsort([boxes.frame, boxes.track])):
        return full
    frame, same_track = boxes.frame[order], np.diff(boxes.track[order]) == 0
    for twice in frame[1:][same_track & (np.diff(frame) == 0)][:1]:
        raise duplicate_track(twice)
    state, size = boxes.state[order] - [*origin, 0, 0, 0], boxes.size[order]
    check_reach("tracks", state[:, :2])
    check_sizes(size)
    # A gap in the whole log is no sign that the agent left.
    lost = (np.diff(full.times_s[frame]) > BRIDGED_S + SAME_TIME_S) & (np.diff(frame) > 1)
    begins = np.append(True, ~same_track | lost)
    agent, firsts = begins.cumsum() - 1, np.flatnonzero(begins)
    sizes = np.add.reduceat(size, firsts) / np.bincount(agent)[:, None]
    heights = np.full((len(order), 2), np.nan) if boxes.heights is None else boxes.heights[order]
    return full._replace(
        bodies=np.column_stack([sizes, boxes.kind[order[firsts]]]).astype(np.float32),
        box_keys=np.column_stack([agent, frame]).astype(np.int32),
        boxes=np.hstack([state, heights]).astype(np.float32),
    )


def _with_seen_agents_first(full: FullRate, seen: np.ndarray) -> FullRate:
    order = np.argsort(~seen, kind="stable")
    agent = order.argsort()[full.box_keys[:, 0]]
    rows = agent.argsort(kind="stable")
    keys = np.column_stack([agent, full.box_keys[:, 1]]).astype(np.int32)
    return full._replace(bodies=full.bodies[order], box_keys=keys[rows], boxes=full.boxes[rows])


def _ego_at(full: FullRate, at_s: np.ndarray) -> np.ndarray:
    """Return rows of `FullRate.ego` at any times."""
    ego, recorded = interpolate(at_s, full.times_s, full.ego), full.ego.astype(float)
    velocity = recorded[:, [c.SPEED]] * direction(recorded[:, c.HEADING])
    ego[:, :3] = interpolate_poses(at_s, full.times_s, recorded[:, :3], velocity)
    return ego


def _ends_s(full: FullRate) -> np.ndarray:
    """Return the times of each agent's first and last box. (2, agents)"""
    agents, (agent, frame) = np.arange(len(full.bodies)), full.box_keys.T
    return full.times_s[frame[[np.searchsorted(agent, agents), np.searchsorted(agent, agents, "right") - 1]]]


def _lives(full: FullRate, at_s: np.ndarray, recorded_s: np.ndarray) -> np.ndarray:
    """Return each agent's FIRST and LAST among some times, or 0 and -1. (agents, 2)

    An agent also exists at a time if the sensors saw it, which they did at `recorded_s`.
    """
    first_s, last_s = _ends_s(full)
    first = np.searchsorted(np.maximum(at_s, recorded_s), first_s - 1e-6)
    last = np.searchsorted(np.minimum(at_s, recorded_s), last_s + 1e-6) - 1
    return np.where((first <= last)[:, None], np.column_stack([first, last]), [0, -1])


def _agents_at(full: FullRate, at_s: np.ndarray, recorded_s: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the bodies of all the agents, and their tracks and heights at some times."""
    bodies = np.hstack([full.bodies, _lives(full, at_s, recorded_s)])
    if not len(bodies):
        return bodies, np.zeros((0, 6)), np.zeros((0, 2))
    check_crowd(bodies, len(at_s))
    agent, frame = track_rows(bodies)
    within_s = at_s[frame].clip(*_ends_s(full)[:, agent])
    stride_s = np.ceil(full.times_s[-1]) + 1  # on this clock, one agent's boxes all come before the next one's
    clock, wanted = full.box_keys[:, 0] * stride_s + full.times_s[full.box_keys[:, 1]], agent * stride_s + within_s
    boxes = full.boxes.astype(float)
    boxes[:, c.HEADING] = np.unwrap(boxes[:, c.HEADING])
    state, heights = np.hsplit(interpolate(wanted, clock, boxes), [5])
    state[:, :2] += (at_s[frame] - within_s)[:, None] * state[:, c.VX : c.VY + 1]
    state[:, c.HEADING] = wrap(state[:, c.HEADING])
    # A row counts as annotated unless the log has a frame nearby that lacks the agent.
    following = np.searchsorted(clock, wanted)
    unbroken = full.box_keys[following, 1] - full.box_keys[following - 1, 1] == 1
    annotated = unbroken | (nearest(clock, wanted, c.FRAME_S / 2) >= 0)
    return bodies, np.column_stack([state, annotated]), heights


def _lights_at(full: FullRate, at_s: np.ndarray) -> np.ndarray:
    """Return the lights of the latest recorded frame at each time. (lights, times)"""
    return full.light_states[:, np.searchsorted(full.times_s, at_s + SAME_TIME_S) - 1]


def _recording_at(full: FullRate, frames: np.ndarray) -> Recording:
    """Return the recording of these recorded frames, where -1 stands for none."""
    if not len(full.sensors):
        return NOT_RECORDED
    record, chosen = unpack_sensors(full.sensors), frames.tolist()
    files = {name: [each[at] if at >= 0 else NO_FILE for at in chosen] for name, each in record["files"].items()}
    readings: list[dict] = [record["readings"][at] if at >= 0 else {} for at in chosen if record["readings"]]
    return NOT_RECORDED._replace(sensors=pack_sensors(files, record["rig"], readings))
