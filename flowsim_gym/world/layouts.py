"""Random road layouts. Each is one node (a crossing, a merge or a junction) with curved arms leading out of it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import shapely

from flowsim_gym.scenes.polyline import arc_lengths, direction, headings, interpolate, wrap
from flowsim_gym.scenes.roadmap import Lane, RoadMap, build_map
from flowsim_gym.scenes.route import build_route

ARM_M, SPACING_M = 280.0, 2.0
PARKING_M = 2.0  # a shoulder at least this wide has parked cars


@dataclass(frozen=True)
class Arm:
    """A road out of the node. Offsets count from the spine towards the inbound lanes; lane 0 is the innermost."""

    spine: np.ndarray  # (points, 2), outwards
    inbound: int
    outbound: int
    lane_m: float
    median_m: float
    shoulders_m: tuple[float, float]  # beside the inbound lanes, and the outbound ones
    side: int  # 1 where traffic keeps right, -1 where it keeps left

    def line(self, offset_m: float) -> np.ndarray:
        return self.spine + self.side * offset_m * direction(self.headings + np.pi / 2)

    @cached_property
    def headings(self) -> np.ndarray:
        return headings(self.spine)

    def beside_kerb(self, kerb_m: float, along_m: np.ndarray, beyond_m: np.ndarray) -> np.ndarray:
        """Return poses that face outwards along the arm, at distances along one of `kerbs_m` and beyond it. (..., 3)"""
        kerb = np.column_stack([self.line(kerb_m), self.headings])
        poses = interpolate(along_m, np.arange(len(kerb)) * SPACING_M, kerb)
        poses[..., :2] += (np.sign(kerb_m) * self.side * beyond_m)[..., None] * direction(poses[..., 2] + np.pi / 2)
        return poses

    def lane_offset(self, lane: float) -> float:
        return self.median_m / 2 + (lane + 0.5) * self.lane_m

    @property
    def kerbs_m(self) -> tuple[float, float]:
        return (
            self.lane_offset(self.inbound - 0.5) + self.shoulders_m[0],
            -self.lane_offset(self.outbound - 0.5) - self.shoulders_m[1],
        )

    @cached_property
    def surface(self) -> shapely.Polygon:
        return shapely.Polygon(np.vstack([self.line(self.kerbs_m[0]), self.line(self.kerbs_m[1])[::-1]]))


@dataclass(frozen=True)
class Way:
    """One way through the layout: in along a lane, across the node, and out along another."""

    entry: tuple[int, int]  # arm and lane
    exit: tuple[int, int]
    lanes: tuple[int, int, int]  # their numbers on the map
    route: np.ndarray  # (metres, 6)
    entry_m: float  # where the node begins, and its stop line is
    exit_m: float


@dataclass(frozen=True)
class Layout:
    kind: str
    arms: list[Arm]
    ways: list[Way]
    phases: list[list[int]]  # the arms that are green together, in turn; empty without lights
    crossings: dict[int, np.ndarray]  # by arm, from kerb to kerb
    drivable: shapely.Geometry
    road: RoadMap


def random_layout(rng: np.random.Generator) -> Layout:
    kind = str(rng.choice(["road", "merge", "junction"], p=[0.3, 0.15, 0.55]))
    arms = _random_arms(rng, kind)
    while any(a.surface.intersects(b.surface) for a, b in combinations(arms, 2)):
        arms = _random_arms(rng, kind)
    limit_mps = rng.uniform(7.0, 14.5)

    lanes: list[Lane] = []

    def add_lane(centre: np.ndarray) -> int:
        outline = shapely.LineString(centre).buffer(arms[0].lane_m / 2, cap_style="flat").simplify(0.05)
        lanes.append(Lane(centre, outline, limit_mps))
        return len(lanes) - 1

    entries = {
        (a, n): add_lane(arm.line(arm.lane_offset(n))[::-1]) for a, arm in enumerate(arms) for n in range(arm.inbound)
    }
    exits = {(a, n): add_lane(arm.line(-arm.lane_offset(n))) for a, arm in enumerate(arms) for n in range(arm.outbound)}
    for numbers in (entries, exits):
        for (a, n), number in numbers.items():
            lanes[number].neighbours = [numbers[a, beside] for beside in (n - 1, n + 1) if (a, beside) in numbers]
    ways, surfaces = [], [arm.surface for arm in arms]
    swing_m = rng.uniform(0.7, 1.6) if kind == "junction" else 0.3
    for entry, exit in _movements(arms):
        before, after = lanes[entries[entry]], lanes[exits[exit]]
        across = _connector(before.centre, after.centre)
        before.successors.append(add_lane(across))
        lanes[-1].successors.append(exits[exit])
        surfaces.append(shapely.LineString(across).buffer(arms[0].lane_m / 2 + swing_m, quad_segs=2))
        entry_m = arc_lengths(before.centre)[-1]
        route = build_route(np.vstack([before.centre, across[1:-1], after.centre]), limit_mps)
        ways.append(
            Way(
                entry,
                exit,
                (entries[entry], len(lanes) - 1, exits[exit]),
                route,
                entry_m,
                entry_m + arc_lengths(across)[-1],
            )
        )
    intersections = [shapely.union_all(surfaces[len(arms) :]).simplify(0.2)] if kind == "junction" else []
    if kind == "road":
        surfaces.append(shapely.multipoints([arm.line(kerb)[1] for arm in arms for kerb in arm.kerbs_m]).convex_hull)
    # Growing and shrinking fills the slivers between connectors and rounds the corners.
    drivable = shapely.union_all(surfaces).simplify(0.03).buffer(3, quad_segs=3).buffer(-3, quad_segs=3).simplify(0.05)
    shapely.prepare(drivable)

    crossed = {"road": range(int(rng.random() < 0.7)), "merge": range(0), "junction": range(len(arms))}[kind]
    crossings = {
        a: np.array([arms[a].line(kerb)[0] for kerb in arms[a].kerbs_m]) - 3 * direction(arms[a].headings[0])
        for a in crossed
    }
    phases: list[list[int]] = []
    if crossings and rng.random() < (0.75 if kind == "junction" else 0.5):
        phases = [[0, 1], list(range(2, len(arms)))]
        if kind == "junction" and rng.random() < 0.25:
            phases = [[0], [1], phases[1]]
    road = build_map(lanes, drivable, list(crossings.values()), intersections)
    return Layout(kind, arms, ways, phases, crossings, drivable, road)


def _random_arms(rng: np.random.Generator, kind: str) -> list[Arm]:
    """Return random arms for a kind of node. Arms 0 and 1 are the through road."""
    side = 1 if rng.random() < 0.85 else -1
    lane_m, median_m = rng.uniform(3.1, 4.0), rng.choice([0.0, rng.uniform(0.3, 3.0)], p=[0.7, 0.3])
    forth = int(rng.choice([1, 2, 3], p=[0.45, 0.4, 0.15]))
    back = int(rng.choice([0, 1, 2], p=[0.15, 0.5, 0.35]))
    if kind == "junction":
        reach_m = max(forth, back, 2) * lane_m + median_m / 2 + rng.uniform(5.5, 10.0)
        minor = [(int(rng.integers(1, 3)), int(rng.integers(1, 3))) for _ in range(2)]
        plan = [(0.0, reach_m, forth, back), (np.pi + rng.normal(0, 0.08), reach_m, back, forth)]
        turns = rng.permutation([np.pi / 2, -np.pi / 2])[: rng.choice([1, 2], p=[0.35, 0.65])]
        plan += [(turn + rng.uniform(-0.25, 0.25), reach_m, *lanes) for turn, lanes in zip(turns, minor, strict=False)]
    elif kind == "road":
        plan = [(0.0, 3.0, forth, back), (np.pi, 3.0, back, forth)]
    elif rng.random() < 0.5:  # a lane ends
        plan = [(0.0, 18.0, forth + 1, back), (np.pi, 18.0, back, forth)]
    else:  # a slip road joins
        plan = [(0.0, 10.0, forth, back), (np.pi, 10.0, back, forth), (side * (0.25 + 0.12 * forth), 32.0, 1, 0)]

    along = np.arange(0, ARM_M, SPACING_M)
    arms = []
    for angle, reach_m, inbound, outbound in plan:
        sharpest = rng.choice([0.002, 0.012, 0.03], p=[0.4, 0.35, 0.25])
        curvature = sharpest * np.sin(2 * np.pi * (along / rng.uniform(110, 260) + rng.random()))
        heading = angle + SPACING_M * np.cumsum(curvature * np.clip(along / 20, 0, 1))
        spine = (reach_m - SPACING_M) * direction(angle) + SPACING_M * direction(heading).cumsum(0)
        inner, outer = np.where(rng.random(2) < 0.5, rng.uniform(PARKING_M, 2.8, 2), rng.uniform(0.3, 1.2, 2))
        arms.append(Arm(spine, inbound, outbound, lane_m, median_m, (inner, outer), side))
    return arms


def _movements(arms: list[Arm]) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Return which inbound lane leads to which outbound one. Turns start from the lane on their own side."""
    movements = []
    for a, source in enumerate(arms):
        for b, target in enumerate(arms):
            turn = source.side * wrap(target.headings[0] - source.headings[0] - np.pi)
            if not source.inbound or not target.outbound or abs(turn) > 2.2:
                continue
            if source.outbound == 0 and a >= 2:  # a slip road
                pairs = [(0, target.outbound - 1)]
            elif abs(turn) < 0.7:
                pairs = [(lane, min(lane, target.outbound - 1)) for lane in range(source.inbound)]
            else:
                pairs = [(0, 0) if turn > 0 else (source.inbound - 1, target.outbound - 1)]
            movements += [((a, lane), (b, onto)) for lane, onto in pairs]
    return movements


def _connector(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a cubic Bézier curve from the end of one line to the start of another. (points, 2)"""
    start, end = before[-1], after[0]
    handle_m = 0.39 * np.linalg.norm(end - start)  # makes a right angle a quarter circle
    leave, arrive = start + handle_m * direction(headings(before)[-1]), end - handle_m * direction(headings(after)[0])
    u = np.linspace(0, 1, 32)[:, None]
    return (1 - u) ** 3 * start + 3 * (1 - u) ** 2 * u * leave + 3 * (1 - u) * u**2 * arrive + u**3 * end
