"""Who is in a generated scene, and what each would do with the road to itself."""

from functools import partial

import numpy as np
import shapely

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import direction, interpolate
from flowsim_gym.scenes.scene import Scene, track_rows
from flowsim_gym.world.layouts import PARKING_M, Layout, Way

AMBER_S, ALL_RED_S = 3.0, 2.0
# Length and width, and how common each is: cars, vans, buses.
VEHICLE_SIZES, VEHICLE_SHARES = np.array([[4.5, 1.95], [5.8, 2.1], [11.5, 2.7]]), np.array([0.88, 0.09, 0.03])
CYCLIST_SIZE, PEDESTRIAN_SIZE, CONE_SIZE = np.array([[1.9, 0.7], [0.7, 0.7], [0.5, 0.5]])


class Cast:
    """Holds the agents' intended tracks, the lights and the ego's start, drawn at random on a layout."""

    def __init__(self, rng: np.random.Generator, layout: Layout, frames: int) -> None:
        self.rng, self.layout = rng, layout
        self.time_s = np.arange(frames) * c.FRAME_S
        self.way = layout.ways[rng.integers(len(layout.ways))]
        self._route_ways = [w for w in layout.ways if (w.entry[0], w.exit[0]) == (self.way.entry[0], self.way.exit[0])]
        self.start_m = self.way.entry_m - rng.uniform(20, 100)
        self.speed = self.way.route[int(self.start_m), c.ADVISED] * rng.choice([0.0, 0.6, 0.9], p=[0.1, 0.2, 0.7])
        self._bodies: list[np.ndarray] = []
        self._poses: list[np.ndarray] = []
        self._signals = self._signal_plan()

        self._add_traffic()
        self._add_roadside()
        self._add_crossers()
        for chance, add in [(0.2, self._add_jaywalker), (0.2, self._add_cyclists), (0.2, self._add_obstruction)]:
            if rng.random() < chance:
                add()

    @property
    def route_lanes(self) -> set[int]:
        """Return the numbers of the route's lanes. As in nuPlan, it takes in the whole width of its carriageway."""
        ways, ego = self.layout.ways, self.way
        return (
            {way.lanes[0] for way in ways if way.entry[0] == ego.entry[0]}
            | {way.lanes[1] for way in self._route_ways}
            | {way.lanes[2] for way in ways if way.exit[0] == ego.exit[0]}
        )

    def draft(self, name: str) -> Scene:
        """Return a scene in which nobody heeds anybody, and the ego stays at its start."""
        bodies, poses = np.vstack(self._bodies), np.vstack(self._poses)
        tracks = np.concatenate(
            [poses, np.gradient(poses[..., :2], c.FRAME_S, axis=1), np.ones_like(poses[..., :1])], -1
        )
        ego = [*self.way.route[int(self.start_m), :3], self.speed, 0, 0, int(self.start_m), 0, 0, 0, 0]
        ways = [*self.layout.ways, *self._route_ways] if self.layout.phases else []  # of a lane's ways, the last wins
        stops = {way.entry: [*way.route[int(way.entry_m), :3], way.lanes[1]] for way in ways}
        guarded = sorted({(list(stops).index(way.entry), way.lanes[1]) for way in ways})
        return Scene(
            name=name,
            origin=np.zeros(2),
            look=np.zeros(1, np.int64),
            ego=np.tile(np.array(ego, np.float32), (len(self.time_s), 1)),
            anchors=np.ones(len(self.time_s), bool),
            bodies=bodies.astype(np.float32),
            tracks=tracks[track_rows(bodies)].astype(np.float32),
            lights=np.array(list(stops.values()), np.float32).reshape(-1, 4),
            light_states=self._signals[[arm for arm, _ in stops]],
            route=self.way.route,
            centre_line=np.zeros((0, 3), np.float32),
            road=self.layout.road,
            guarded_lanes=np.array(guarded, np.int32).reshape(-1, 2),
        )

    def _signal_plan(self) -> np.ndarray:
        """Return the state of each arm's light. (arms, frames)"""
        signals = np.full((len(self.layout.arms), len(self.time_s)), c.GREEN, np.uint8)
        green_s = self.rng.uniform(7, 14, len(self.layout.phases))
        ends_s = np.cumsum(green_s + AMBER_S + ALL_RED_S)
        # The ego's light turns green within a few seconds of its arrival, so that few scenes are one long wait.
        phases = sorted(self.layout.phases, key=lambda arms: self.way.entry[0] not in arms)
        arrives_s = (self.way.entry_m - self.start_m) / self.way.route[0, c.LIMIT]
        clock_s = self.time_s - arrives_s + self.rng.uniform(-7, 11)
        for arms, green, end in zip(phases, green_s, ends_s, strict=True):
            since_green_s = (clock_s - end + green + AMBER_S + ALL_RED_S) % ends_s[-1]
            signals[arms] = np.digitize(since_green_s, [green, green + AMBER_S])
        return signals

    def _add(self, kind: int, sizes: np.ndarray, poses: np.ndarray, last: np.ndarray | None = None) -> None:
        """Add agents that have these poses (agents, frames or 1, 3)."""
        bodies = np.zeros((len(poses), 5))
        bodies[:, :2], bodies[:, c.KIND] = sizes, kind
        bodies[:, c.LAST] = len(self.time_s) - 1 if last is None else last
        self._bodies.append(bodies)
        self._poses.append(np.broadcast_to(poses, (len(poses), len(self.time_s), 3)))

    def _add_along(self, kind: int, sizes: np.ndarray, way: Way, along_m: np.ndarray, aside_m: np.ndarray) -> None:
        """Add agents at distances (agents, frames) along a way and to its left. They vanish where it ends."""
        poses = interpolate(along_m, np.arange(len(way.route)), way.route[:, :3])
        aside_m = np.broadcast_to(aside_m, along_m.shape)
        poses[..., :2] += aside_m[..., None] * direction(poses[..., 2] + np.pi / 2)
        poses[..., 2] += np.arctan2(np.gradient(aside_m, axis=1), np.maximum(np.gradient(along_m, axis=1), 0.5))
        self._add(kind, sizes, poses, np.maximum((along_m < len(way.route) - 5).sum(1) - 1, 0))

    def _cruise(self, way: Way, start_m: np.ndarray, rate: np.ndarray) -> np.ndarray:
        """Return the distances reached at `rate` (agents, frames or 1) times the advised speed. (agents, frames)"""
        metres, arrival_s = np.arange(len(way.route)), np.cumsum(1 / way.route[:, c.ADVISED])
        rate = np.broadcast_to(rate, (len(start_m), len(self.time_s)))
        clock_s = np.interp(start_m, metres, arrival_s)[:, None] + (rate.cumsum(1) - rate[:, :1]) * c.FRAME_S
        return np.interp(clock_s, arrival_s, metres)

    def _vehicle_sizes(self, count: int, kinds: int = 3) -> np.ndarray:
        kind = np.digitize(self.rng.random(count) * VEHICLE_SHARES[:kinds].sum(), VEHICLE_SHARES.cumsum()[:-1])
        return VEHICLE_SIZES[kind] * self.rng.uniform(0.9, 1.08, (count, 1))

    def _add_traffic(self) -> None:
        rng, ego, ways = self.rng, self.way, self.layout.ways
        unmanaged = self.layout.kind == "junction" and not self.layout.phases  # heavy traffic would lock it solid
        spare_m = 90.0 if unmanaged else rng.choice([12.0, 30.0, 80.0], p=[0.25, 0.45, 0.3])
        starts: list[list[float]] = [[] for _ in ways]
        lanes = [(True, entry) for entry in sorted({way.entry for way in ways})]
        lanes += [(False, exit) for exit in sorted({way.exit for way in ways})]
        for inbound, lane in lanes:
            choices = [n for n, way in enumerate(ways) if (way.entry if inbound else way.exit) == lane]
            seen_m = {ego.entry[0]: ego.entry_m - self.start_m + 45, ego.exit[0]: 230 if inbound else 110}
            from_node_m = np.cumsum(18 + rng.exponential(spare_m, 12)) - 10
            for distance_m in from_node_m[from_node_m < seen_m.get(lane[0], 120 if inbound else 30)]:
                n = choices[rng.integers(len(choices))]
                along_m = ways[n].entry_m - distance_m if inbound else ways[n].exit_m + distance_m
                if not (inbound and lane == ego.entry and abs(along_m - self.start_m - 4) < 16):
                    starts[n].append(along_m)
        for way, start_m in zip(ways, map(np.array, starts), strict=True):
            if len(start_m):
                self._add_vehicles(way, start_m)

    def _add_vehicles(self, way: Way, start_m: np.ndarray) -> None:
        """Add vehicles to a way. Some brake hard, and some change lanes; both are likelier just ahead of the ego."""
        rng, count, time_s = self.rng, len(start_m), self.time_s
        ahead_m = start_m - way.entry_m - (self.start_m - self.way.entry_m)
        in_view = (way.entry[0] == self.way.entry[0]) & (ahead_m > 5) & (ahead_m < 50)

        brakes_s = np.where(rng.random(count) < np.where(in_view, 0.15, 0.01), rng.uniform(3, 13, count), 1e3)[:, None]
        stop_s, wait_s = rng.uniform(0.16, 0.4, (count, 1)) * way.route[0, c.LIMIT], rng.uniform(0, 3, (count, 1))
        rate = np.maximum(1 - (time_s - brakes_s) / stop_s, (time_s - brakes_s - stop_s - wait_s) / 7).clip(0, 1)
        along_m = self._cruise(way, start_m, rate * rng.triangular(0.65, 1.0, 1.1, (count, 1)))

        arm, lane = self.layout.arms[way.entry[0]], way.entry[1]
        beside = [n for n in (lane - 1, lane + 1) if 0 <= n < arm.inbound]
        aside_m = rng.normal(0, 0.18, (count, 1))
        if beside:  # starts in the next lane, and cuts into this one before the node
            begins_m, length_m = start_m + rng.uniform(25, 80, count), rng.uniform(18, 35, count)
            cuts = (rng.random(count) < np.where(in_view, 0.35, 0.05)) & (begins_m + length_m < way.entry_m + 5)
            done = ((along_m - begins_m[:, None]) / length_m[:, None]).clip(0, 1)
            from_m = cuts * (lane - rng.choice(beside, count)) * arm.lane_m * arm.side
            aside_m = aside_m + from_m[:, None] * (1 + np.cos(np.pi * done)) / 2
        self._add_along(c.VEHICLE, self._vehicle_sizes(count), way, along_m, aside_m)

    def _add_roadside(self) -> None:
        """Add parked cars on wide shoulders, and people and objects on the pavements."""
        rng, ego = self.rng, self.way
        parked_share, people_per_m = rng.uniform(0.1, 0.85), rng.choice([0.005, 0.025, 0.07])
        for number, arm in enumerate(self.layout.arms):
            seen_m = {ego.entry[0]: ego.entry_m - self.start_m + 20, ego.exit[0]: 170}.get(number, 45)
            for outwards, kerb_m, shoulder_m in zip((1, -1), arm.kerbs_m, arm.shoulders_m, strict=True):
                beside = partial(arm.beside_kerb, kerb_m)
                bays_m = np.arange(18, seen_m, 7.2)
                bays_m = bays_m[(rng.random(len(bays_m)) < parked_share) & (shoulder_m >= PARKING_M), None]
                poses = beside(bays_m + rng.normal(0, 0.3, bays_m.shape), rng.uniform(-1.05, -0.8, bays_m.shape))
                poses[..., 2] += np.pi * (outwards > 0) + rng.normal(0, 0.02, bays_m.shape)
                self._add(c.VEHICLE, self._vehicle_sizes(len(poses), kinds=2), poses)

                shape = (rng.poisson(people_per_m * seen_m), 1)
                pace = rng.choice([-1, 0, 1], shape) * rng.uniform(0.8, 1.7, shape)
                poses = beside(rng.uniform(3, seen_m, shape) + pace * self.time_s, rng.uniform(0.9, 3.5, shape))
                poses[..., 2] += np.pi * (pace < 0)
                self._add(c.PEDESTRIAN, PEDESTRIAN_SIZE, self._off_road(poses))

                shape = (rng.poisson(0.012 * seen_m), 1)
                poses = self._off_road(beside(rng.uniform(3, seen_m, shape), rng.uniform(0.6, 5.0, shape)))
                self._add(c.STATIC, rng.uniform(0.4, 1.1, (len(poses), 1)), poses)

    def _off_road(self, poses: np.ndarray) -> np.ndarray:
        """Return the tracks that keep off the road; near the node, one arm's pavement can be another's lane."""
        return poses[~shapely.contains_xy(self.layout.drivable, poses[:, ::11, 0], poses[:, ::11, 1]).any(1)]

    def _add_walker(self, start: np.ndarray, end: np.ndarray, sets_off_s: float) -> None:
        length_m, heading = np.linalg.norm(end - start), np.arctan2(*(end - start)[::-1])
        walked_m = (self.rng.uniform(1.0, 1.8) * (self.time_s - sets_off_s)).clip(0, length_m)
        poses = np.insert(start + walked_m[:, None] * direction(heading), 2, heading, axis=1)
        self._add(c.PEDESTRIAN, PEDESTRIAN_SIZE, poses[None])

    def _add_crossers(self) -> None:
        """Add people on the crossings. At lights, they set off soon after their road turns red."""
        for arm, ends in self.layout.crossings.items():
            red = self._signals[arm] == c.RED
            moments_s = self.time_s[red & np.roll(red, -10)] if self.layout.phases else self.time_s
            margin = 1.5 * (ends[1] - ends[0]) / np.linalg.norm(ends[1] - ends[0])
            for _ in range(self.rng.poisson(0.4) if len(moments_s) else 0):
                start, end = self.rng.permutation([ends[0] - margin, ends[1] + margin]) + self.rng.normal(0, 0.4, 2)
                self._add_walker(start, end, self.rng.choice(moments_s))

    def _add_jaywalker(self) -> None:
        meets_s = self.rng.uniform(6, 15)
        along_m = self._cruise(self.way, np.array([self.start_m]), np.array(0.85))[0, int(meets_s / c.FRAME_S)]
        x, y, heading = self.way.route[int(along_m), :3]
        across = self.rng.choice([-1, 1]) * direction(heading + np.pi / 2 + self.rng.normal(0, 0.2))
        self._add_walker(
            np.array([x, y]) - 7 * across, np.array([x, y]) + 14 * across, meets_s - self.rng.uniform(4, 8)
        )

    def _add_cyclists(self) -> None:
        """Add cyclists along the outer edge of the ego's road."""
        arm = self.layout.arms[self.way.entry[0]]
        way = next((way for way in self.layout.ways if way.entry == (self.way.entry[0], arm.inbound - 1)), self.way)
        count = self.rng.integers(1, 3)
        start_m = self.start_m + self.rng.uniform(20, 40) + 9 * np.arange(count)
        along_m = start_m[:, None] + self.rng.uniform(3, 6) * self.time_s
        self._add_along(c.CYCLIST, CYCLIST_SIZE, way, along_m, -arm.side * self.rng.uniform(0.9, 2.0, (count, 1)))

    def _add_obstruction(self) -> None:
        """Add cones, or a badly parked car, at the edge of the ego's lane."""
        rng, side = self.rng, self.layout.arms[0].side
        first_m = self.start_m + rng.uniform(50, 140)
        if self.way.entry_m - 25 < first_m < self.way.exit_m + 30:
            return
        if rng.random() < 0.5:
            kind, size, along_m = c.STATIC, CONE_SIZE, first_m + 3.0 * np.arange(rng.integers(2, 7))
        else:
            kind, size, along_m = c.VEHICLE, VEHICLE_SIZES[0], np.array([first_m])
        aside_m = np.array(-side * (size[1] / 2 + rng.uniform(1.15, 1.7)))
        self._add_along(kind, size, self.way, along_m[:, None] + 0 * self.time_s, aside_m)
