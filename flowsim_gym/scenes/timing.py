"""Arithmetic on frames that were recorded at any rate: their motion, interpolation, and their phases."""

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import interpolate, wrap

SAME_TIME_S = 1e-3  # a frame this near to a tick is on it
SENSOR_REACH_S = 0.12  # half the period of a 5 Hz log, and some jitter
FAST_PERIOD_S = 0.075  # the frames of a faster log show too much the same to train on them all
THINNED_S, DISTINCT_S = 0.09, 0.025  # the least time between the frames that are kept of a fast log, and of any other
FIT_S, FIT_SAMPLES = 0.5, 11  # motion is fitted to this many frames, up to this far before and after


def tick_times(times_s: np.ndarray) -> np.ndarray:
    """Return the times of the simulator's frames, for a log whose own times start at 0. (ticks,)"""
    return np.arange(int((times_s[-1] + SAME_TIME_S) / c.FRAME_S) + 1) * c.FRAME_S


def on_ticks(times_s: np.ndarray) -> bool:
    """Return whether these are the times of the simulator's frames, one for one."""
    return bool((np.abs(times_s - np.arange(len(times_s)) * c.FRAME_S) <= SAME_TIME_S).all())


def nearest(times_s: np.ndarray, at_s: np.ndarray, reach_s: float = np.inf) -> np.ndarray:
    """Return the index of the nearest of some rising times to each of `at_s`, or -1 if none is within reach."""
    if not len(times_s):
        return np.full(len(at_s), -1)
    found = np.searchsorted((times_s[1:] + times_s[:-1]) / 2, at_s)
    return np.where(np.abs(times_s[found] - at_s) <= reach_s, found, -1)


def fit_motion(times_s: np.ndarray, values: np.ndarray, track: np.ndarray | None = None) -> np.ndarray:
    """Return the first and second derivatives of values (rows, columns) at their own times. (2, rows, columns)

    Each comes from a parabola fitted to a second of frames, because the difference between two frames that are close
    in time is mostly noise. Rows are sorted by `track` and then by time, and each track is fitted by itself.
    """
    rows = np.arange(len(times_s))
    track = np.zeros_like(rows) if track is None else track
    first, last = np.searchsorted(track, track), np.searchsorted(track, track, "right") - 1
    clock = times_s + track * (times_s.max(initial=0) + 4 * FIT_S)
    # At the ends of a track, the frames to fit are shifted inwards.
    middle_s, middle = clock.clip(clock[first] + FIT_S, clock[last] - FIT_S), rows.clip(first + 1, last - 1)
    normal, moments = np.zeros((len(rows), 3, 3)), np.zeros((len(rows), 3, values.shape[1]))

    def add(sample: np.ndarray) -> None:
        sample = sample.clip(first, last)
        apart_s = times_s[sample] - times_s
        powers = np.vander(apart_s, 3, increasing=True)
        weighted = powers[..., None] / np.maximum(np.abs(apart_s) / (2 * FIT_S), 1)[:, None, None] ** 6
        normal[:] += weighted * powers[:, None]
        moments[:] += weighted * (values[sample] - values)[:, None]

    for offset_s in np.linspace(-FIT_S, FIT_S, FIT_SAMPLES):
        add(nearest(clock, middle_s + offset_s))
    for step in (-1, 0, 1):  # a slow log has no other frames within a second
        add(middle + step)
    for order in (1, 2):  # a track with too few frames for this derivative gets 0 for it
        normal[:, order, order] += np.where(last - first < order, 1e12, 1e-12)
    fitted = np.linalg.solve(normal, moments)
    return np.array([fitted[:, 1], 2 * fitted[:, 2]])


def interpolate_poses(at_s: np.ndarray, times_s: np.ndarray, poses: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """Return poses between the recorded ones (frames, 3), which have these velocities (frames, 2). (times, 3)

    Positions follow a cubic, so that the path of a slow log does not cut its bends.
    """
    before = (np.searchsorted(times_s, at_s, "right") - 1).clip(0, len(times_s) - 2)
    span_s, chord = np.diff(times_s)[before, None], np.diff(poses[:, :2], axis=0)[before]
    share = ((at_s - times_s[before])[:, None] / span_s).clip(0, 1)
    leaving, arriving = tangents = velocity[[before, before + 1]] * span_s
    # A tangent of over three chords would overshoot, as where the ego comes to a stop.
    most, lengths = 3 * np.linalg.norm(chord, axis=-1, keepdims=True), np.linalg.norm(tangents, axis=-1, keepdims=True)
    tangents *= np.minimum(most / np.maximum(lengths, 1e-12), 1)
    bulge = share * (1 - share) * ((1 - share) * (leaving - chord) - share * (arriving - chord))
    heading = interpolate(at_s, times_s, np.unwrap(poses[:, 2:3], axis=0))
    return np.hstack([poses[before, :2] + share * chord + bulge, wrap(heading)])


def choose_phases(times_s: np.ndarray, end_s: float) -> list[np.ndarray]:
    """Divide frames among sequences of about 2 Hz, and return the times of each. Very fast logs are thinned first.

    A sequence uses a frame again where no new one is near its beat, and keeps the beat itself where there is no frame
    at all. There are no sequences if every frame is on a tick.
    """
    fast = len(times_s) > 1 and np.median(np.diff(times_s)) < FAST_PERIOD_S
    thinned = times_s[:1].tolist()
    for time_s in times_s.tolist():
        if time_s - thinned[-1] >= (THINNED_S if fast else DISTINCT_S):
            thinned.append(time_s)
    left, phases = np.array(thinned), list[np.ndarray]()
    if (np.abs(left - np.rint(left / c.FRAME_S) * c.FRAME_S) <= SAME_TIME_S).all():
        return phases
    while len(left):
        beats = np.arange(left[0] % c.FRAME_S, end_s + DISTINCT_S, c.FRAME_S)
        new, used = nearest(left, beats, SENSOR_REACH_S), nearest(times_s, beats, SENSOR_REACH_S)
        phase = np.where(new >= 0, left[new], np.where(used >= 0, times_s[used], beats.clip(max=end_s)))
        fresh = np.flatnonzero(new >= 0)
        phases.append(phase[max(fresh[0] - 1, 0) : fresh[-1] + 2])  # the frames around a lone one give it pairs
        left = np.delete(left, new[fresh])
    return phases
