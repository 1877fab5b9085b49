"""How large a scene may be. Readers ask before the work that grows with it; docs/data.md has the table."""

from typing import Any

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c

MAX_FRAMES = 20_000
MAX_RECORDED_FRAMES = 1_000_000  # of a log with its own times, which 100 Hz reaches within MAX_FRAMES
MAX_RATE_HZ, MAX_PERIOD_S, MAX_GAP_S = 2000.0, 5.0, 60.0
MAX_WINDOW_AGENTS = 20_000
MAX_REACH_M = 100_000.0  # from the origin; float32 has a step of 8 mm there
MAX_EGO_MPS, MAX_AGENT_MPS = 200.0, 10_000.0  # an annotation that jumps gives an agent a wild speed
MAX_EGO_MPS2 = 1000.0
MAX_BOX_M = 200.0
MAX_LANE_M = 10_000.0
MAX_NUMBER = 1e9  # of any other value; its square still fits in float32
MAX_AREA_M2, MAX_LINES_M, MAX_EDGES = 50e6, 5e6, 2**24  # float32 counts edges exactly up to there


def check_frames(frames: int) -> None:
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"It has {frames:,} frames, and a scene can have 1 to {MAX_FRAMES:,}. Split a longer log.")


def check_times(times_s: np.ndarray) -> None:
    """Refuse the times of a log's frames (3 or more, from 0) unless they are rising seconds within the limits."""
    if len(times_s) > MAX_RECORDED_FRAMES:
        raise InputError(f"It has {len(times_s):,} frames, and the limit is {MAX_RECORDED_FRAMES:,}. Split the log.")
    steps_s = np.diff(times_s)
    for frame in np.flatnonzero(steps_s <= 0)[:1]:
        raise InputError(
            f"Its times must rise, but that of frame {frame + 1} is not after that of frame {frame}. Sort the frames, "
            "remove repeated ones, and check that the times have not been rounded, as by a spreadsheet or float32."
        )
    if not 1 / MAX_RATE_HZ <= (usual_s := np.median(steps_s)) <= MAX_PERIOD_S:
        raise InputError(
            f"Its times are typically {usual_s:g} apart, so they cannot be seconds. Give seconds, with frames "
            f"{1 / MAX_RATE_HZ:g} to {MAX_PERIOD_S:g} s apart: divide milliseconds by 1e3, and microseconds by 1e6."
        )
    for frame in np.flatnonzero(steps_s > MAX_GAP_S)[:1]:
        raise InputError(
            f"It has no frame for {steps_s[frame]:g} s after frame {frame}, and the longest gap may be "
            f"{MAX_GAP_S:g} s. Split the log there."
        )
    if not 2 * c.FRAME_S <= round(times_s[-1], 3) < MAX_FRAMES * c.FRAME_S:
        raise InputError(
            f"It lasts {times_s[-1]:g} s, and a scene can last {2 * c.FRAME_S:g} to {MAX_FRAMES * c.FRAME_S:,g} s. "
            "Check that the times are seconds, and split a longer log."
        )


def check_reach(what: str, points: np.ndarray) -> None:
    if not (np.abs(points) <= MAX_REACH_M).all():
        raise InputError(
            f"Part of its {what} is NaN or over {MAX_REACH_M / 1000:g} km from where the ego starts. "
            "Give all positions in metres in one frame of reference, and split a longer drive."
        )


def check_sizes(sizes: np.ndarray) -> None:
    if not ((sizes >= 0) & (sizes <= MAX_BOX_M)).all():
        raise InputError(f"It has a box whose length or width is not from 0 to {MAX_BOX_M:g} m. Repair or remove it.")


def check_lanes(lengths_m: np.ndarray) -> None:
    if not (lengths_m <= MAX_LANE_M).all():
        raise InputError(f"Its map has a lane of over {MAX_LANE_M / 1000:g} km. Repair the map, or split that lane.")


def check_map(area_m2: float = 0.0, lines_m: float = 0.0, vertices: int = 0) -> None:
    """Refuse a map if the part of it that one scene keeps is too large."""
    for found, most, what in [
        (area_m2 / 1e6, MAX_AREA_M2 / 1e6, "km² of road"),
        (lines_m / 1000, MAX_LINES_M / 1000, "km of lanes and kerbs"),
        (vertices, MAX_EDGES, "vertices"),
    ]:
        if found > most:
            raise InputError(
                f"Its map has {found:,.0f} {what}, and the limit is {most:,.0f}. "
                "Check that it is in metres; simplify it, or split the log."
            )


def check_drive(poses: np.ndarray) -> None:
    """Refuse an ego's path (frames, 2 or more) that is too long, too far from the origin, or jumps.

    Readers call this before they look for the log's map and route.
    """
    check_frames(len(poses))
    check_reach("ego's path", poses[:, :2])
    for frame in np.flatnonzero(np.hypot(*np.diff(poses[:, :2], axis=0).T) > MAX_EGO_MPS * c.FRAME_S)[:1]:
        raise InputError(
            f"Its ego jumps over {MAX_EGO_MPS * c.FRAME_S:g} m after frame {frame}. Repair the log, or split it there."
        )


def finite_numbers(value: Any, what: str) -> np.ndarray:
    try:
        return np.asarray_chkfinite(value, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be finite numbers ({error}).") from error
