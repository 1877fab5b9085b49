"""Scene edits: add, remove, move or retime agents, as an overlay on a log that stays as it is."""

from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.limits import MAX_NUMBER, check_reach, finite_numbers
from flowsim_gym.scenes.polyline import direction, interpolate
from flowsim_gym.scenes.scene import KINDS, ONLY_TICKS, Overlay, Scene, in_contact, landmarks
from flowsim_gym.scenes.window import rows_within
from flowsim_gym.storage.store import Store

# A scene keeps its map only around its route and the ego's path, so these distances are measured from those.
NEAREST_M = 500.0  # an edited agent must come this near, which is beyond the range of any sensor
FARTHEST_M = 10_000.0  # a pose beyond that is surely in another frame of reference


class _Track(NamedTuple):
    """An agent's states while it is present. A removed agent has none."""

    first: int
    rows: np.ndarray  # (frames, 6)

    def dense(self, frames: int) -> np.ndarray:
        """Return its state at every frame, with NaN where it is absent. (frames, 6)"""
        track = np.full((frames, self.rows.shape[1]), np.nan, np.float32)
        track[self.first : self.first + len(self.rows)] = self.rows
        return track


ABSENT = _Track(0, np.zeros((0, 6), np.float32))


class SceneEdit:
    """Changes to one scene of a store, in the scene's coordinates. Methods that change it return it, for chaining.

    Logged agents keep their rows in `Scene.bodies` as numbers, and added ones follow.
    """

    def __init__(self, store: Store, scene: str | int, name: str | None = None) -> None:
        if not isinstance(store, Store) or store.in_memory:
            raise InputError("SceneEdit needs a stored scene. Open the store with flowsim_gym.open_scenes(path).")
        self.store, self.index = store, store.find(scene)
        self.logged = log = store[self.index]
        self.name = name or f"{log.name}-edited"
        self._log = _unpack(log.bodies, log.tracks)
        self._bodies, self._tracks = list(log.bodies[:, : c.FIRST]), list(self._log)
        # A scene that was saved with edits goes on from them.
        overlay = log.overlay
        for agent in overlay.hidden:
            self.remove(agent)
        saved = zip(overlay.originals, overlay.bodies, _unpack(overlay.bodies, overlay.tracks), strict=True)
        self._numbers: list[int] = []  # of the overlay's agents
        self._start: int | None = None
        for original, body, track in saved:
            self._numbers.append(len(self._tracks) if original < 0 else int(original))
            if original < 0:
                self._bodies.append(body[: c.FIRST])
                self._tracks.append(track)
            else:
                self._tracks[original] = track
        self._scripted = {self._numbers[row] for row in overlay.scripted}

    @property
    def poses(self) -> np.ndarray:
        """Every agent's x, y and heading as edited, NaN where it is absent. (agents, frames, 3)"""
        poses = np.full((len(self._tracks), len(self.logged.ego), 3), np.nan, np.float32)
        for agent, (first, rows) in enumerate(self._tracks):
            poses[agent, first : first + len(rows)] = rows[:, :3]
        return poses

    def poses_of(self, agent: int) -> np.ndarray:
        """Return one agent's row of `poses`, which for a long log is far smaller than the whole. (frames, 3)"""
        return self._track(agent)[:, :3]

    def add(self, poses: Any, kind: str = "vehicle", size_m: Any = None, first_frame: int = 0) -> Self:
        """Add an agent, numbered after all others. One pose (3,) stands there from `first_frame` to the end."""
        if kind not in KINDS:
            raise unknown("kind", kind, KINDS)
        body = np.array(KINDS[kind], np.float32)
        if size_m is not None:
            size = finite_numbers(size_m, "size_m")
            if size.shape != (2,) or not ((size > 0) & (size < 100)).all():
                raise InputError(f"size_m must be a length and a width between 0 and 100 m, not {size_m!r}.")
            body[:2] = size
        self._tracks.append(_compact(self._placed(ABSENT.dense(len(self.logged.ego)), poses, first_frame)))
        self._bodies.append(body)
        return self

    def remove(self, agent: int) -> Self:
        self._track(agent)  # which checks the number
        self._tracks[agent] = ABSENT
        return self

    def move(self, agent: int, ahead_m: float = 0.0, left_m: float = 0.0) -> Self:
        """Shift the whole track, along and across the agent's heading when it first appears."""
        track, (ahead_m, left_m) = self._track(agent), finite_numbers([ahead_m, left_m], "The shift")
        heading = track[_present(track)[0], c.HEADING]
        track[:, :2] += ahead_m * direction(heading) + left_m * direction(heading + np.pi / 2)
        self._check_on_map(track[_present(track), :2], f"Agent {agent} would be", "Move it less far.")
        self._tracks[agent] = _compact(track)
        return self

    def retime(self, agent: int, delay_s: float = 0.0, rate: float = 1.0) -> Self:
        """Make an agent follow the same path `delay_s` later, and at `rate` times the pace.

        Where the log cuts the track off, at its first or last frame, the agent goes on at constant velocity.
        """
        track, (delay_s, rate) = self._track(agent), finite_numbers([delay_s, rate], "delay_s and rate")
        if rate <= 0:
            raise InputError(f"rate must be above 0, not {rate:g}. To stop an agent, use set_trajectory.")
        known, frames = _present(track), np.arange(len(track))
        clock = known[0] + rate * (frames - known[0] - delay_s / c.FRAME_S)
        rows = track[known].astype(float)
        rows[:, c.HEADING] = np.unwrap(rows[:, c.HEADING])
        new = interpolate(clock, known, rows)
        new[:, :2] += (clock - clock.clip(known[0], known[-1]))[:, None] * c.FRAME_S * new[:, c.VX : c.VY + 1]
        new[:, c.VX : c.VY + 1] *= rate
        new[:, c.ANNOTATED] = 1
        new[((clock < known[0]) & (known[0] > 0)) | ((clock > known[-1]) & (known[-1] < frames[-1]))] = np.nan
        self._check_on_map(new[_present(new), :2], f"Agent {agent} would be", "Give a smaller delay or rate.", np.inf)
        self._tracks[agent] = _compact(new.astype(np.float32))
        return self

    def set_trajectory(self, agent: int, poses: Any, first_frame: int = 0, scripted: bool = False) -> Self:
        """Give an agent new poses (frames, 3) from `first_frame` on, 0.5 s apart. It is gone after the last.

        One pose (3,) stands there to the end. A `scripted` agent brakes for nobody, even in reactive traffic.
        """
        track = self._track(agent)
        placed = self._placed(track, poses, first_frame)
        if _present(track)[-1] < first_frame - 1:
            raise InputError(
                f"Agent {agent} is gone after frame {_present(track)[-1]}. Start its new poses by the next."
            )
        self._tracks[agent] = _compact(placed)
        (self._scripted.add if scripted else self._scripted.discard)(agent)
        return self

    def start_at(self, frame: int) -> Self:
        """Make this the only frame at which episodes start."""
        if not isinstance(frame, int | np.integer) or frame not in np.flatnonzero(self.logged.anchors):
            starts = np.flatnonzero(self.logged.anchors).tolist()
            raise InputError(f"No episode can start at frame {frame!r} of {self.logged.name!r}. Choose from {starts}.")
        self._start = int(frame)
        return self

    def agents_of_window(self, start: int, stop: int) -> np.ndarray:
        """Return the number that each agent of a window of the stored scene has here."""
        log = self.logged
        numbers = np.array([*range(len(log.bodies)), *self._numbers], int)
        return numbers[rows_within(np.vstack([log.bodies, log.overlay.bodies]), start, stop)]

    def scene(self) -> Scene:
        """Return the log, with these edits as its overlay."""
        log, frames = self.logged, len(self.logged.ego)
        is_changed, touched = np.zeros(len(self._tracks), bool), np.zeros(frames, bool)
        for agent, (track, logged) in enumerate(zip_longest(self._tracks, self._log, fillvalue=ABSENT)):
            if track is not logged:
                now, before = track.dense(frames), logged.dense(frames)
                differs = ~((now == before) | (np.isnan(now) & np.isnan(before))).all(1)
                is_changed[agent], touched = differs.any(), touched | differs
        changed = np.flatnonzero(is_changed)
        shown = changed[[len(self._tracks[agent].rows) > 0 for agent in changed]]
        tracks = [self._tracks[agent] for agent in shown]
        lives = np.array([(first, first + len(rows) - 1) for first, rows in tracks], int).reshape(-1, 2)
        bodies = np.column_stack([np.reshape(self._bodies, (-1, 3))[shown], lives])
        rows, anchors = np.vstack([ABSENT.rows, *(track.rows for track in tracks)]), log.anchors.copy()
        anchors[log.overlay.spoiled] = True
        if self._start is not None:
            anchors = np.arange(len(anchors)) == self._start
        check_reach("edited tracks", rows[:, :2])
        contact = in_contact(log.ego, bodies, rows, log.vehicle)
        overlay = Overlay(
            bodies=bodies.astype(np.float32),
            tracks=rows,
            originals=np.where(shown < len(self._log), shown, -1),
            hidden=changed[changed < len(self._log)],
            frames=np.flatnonzero(touched),
            spoiled=np.flatnonzero(anchors & contact),
            scripted=np.flatnonzero(np.isin(shown, list(self._scripted))),
        )
        # Edits are made at the ticks, so the frames between them stay with the log's own store.
        return replace(log, name=self.name, anchors=anchors & ~contact, overlay=overlay, full_rate=ONLY_TICKS)

    def _track(self, agent: int) -> np.ndarray:
        if not isinstance(agent, int | np.integer) or not 0 <= agent < len(self._tracks):
            raise InputError(
                f"Scene {self.logged.name!r} has no agent {agent!r}. Its {len(self._tracks)} agents count from 0."
            )
        if not len(self._tracks[agent].rows):
            raise InputError(f"Agent {agent} has been removed. Start a new SceneEdit to have it back.")
        return self._tracks[agent].dense(len(self.logged.ego))

    def _check_on_map(self, places: np.ndarray, subject: str, cure: str, farthest_m: float = FARTHEST_M) -> None:
        """Refuse places (n, 2) of which none is near the scene's map, or of which any is very far from it."""
        if not len(places):
            return
        apart_m = self._covered.query(places.clip(-MAX_NUMBER, MAX_NUMBER))[0]
        if apart_m.min() > NEAREST_M or apart_m.max() > farthest_m:
            found_m = apart_m.min() if apart_m.min() > NEAREST_M else apart_m.max()
            raise InputError(
                f"{subject} {found_m:,.0f} m from the route of {self.logged.name!r}, and so off its map. An agent must "
                f"come within {NEAREST_M:g} m of the route, and stay within {FARTHEST_M / 1000:g} km. {cure}"
            )

    @cached_property
    def _covered(self) -> KDTree:
        """The points around which the scene keeps its map."""
        return KDTree(landmarks(self.logged.route, self.logged.ego))

    def _placed(self, track: np.ndarray, poses: Any, first_frame: int) -> np.ndarray:
        """Return a track that is `track` up to `first_frame`, and then `poses`."""
        poses = finite_numbers(poses, "poses")
        if not isinstance(first_frame, int | np.integer) or not 0 <= first_frame < len(track):
            raise InputError(f"first_frame must be from 0 to {len(track) - 1}, not {first_frame!r}.")
        if poses.ndim not in (1, 2) or poses.shape[-1] not in (3, 5) or not poses.size:
            raise InputError(
                f"poses must be x, y and heading, with shape (frames, 3) or (3,), not {poses.shape}. "
                "Two more columns may give vx and vy."
            )
        poses = np.tile(poses, (len(track), 1)) if poses.ndim == 1 else poses
        if poses.shape[1] == 3:
            velocity = np.gradient(poses[:, :2], c.FRAME_S, axis=0) if len(poses) > 1 else np.zeros((1, 2))
            poses = np.column_stack([poses, velocity])
        rows = np.column_stack([poses, np.ones(len(poses))])[: len(track) - first_frame]
        self._check_on_map(rows[:, :2], "The poses are", "Give them in the scene's frame: less `Scene.origin`.")
        track = track.copy()
        track[first_frame:] = np.nan
        track[first_frame : first_frame + len(rows)] = rows
        return track


def _unpack(bodies: np.ndarray, tracks: np.ndarray) -> list[_Track]:
    """Return the track of each agent of a scene or an overlay."""
    first, last = bodies[:, [c.FIRST, c.LAST]].astype(int).T
    return list(map(_Track, first.tolist(), np.split(tracks, (last - first + 1).cumsum())))


def _compact(track: np.ndarray) -> _Track:
    """Keep only the frames at which an agent is present, since every agent at every frame could take gigabytes."""
    present = _present(track)
    return _Track(int(present[0]), track[present]) if len(present) else ABSENT


def _present(track: np.ndarray) -> np.ndarray:
    return np.flatnonzero(~np.isnan(track[:, c.X]))
