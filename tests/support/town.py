"""A grid town with long drives through it: loops, lane changes, stops, and a detour off the lanes."""

from itertools import product

import numpy as np
import shapely

from support.openscene import CORNER, Drive, Map, Segment

BLOCK_M, JUNCTION_M, LANE_M = 120.0, 12.0, 3.5
WAYS = (1, 1j, -1, -1j)
SPACING_M = 0.25  # of the vertices


def _points(z):
    return np.column_stack([z.real, z.imag]) + CORNER


def _at(node, way, lane, along_m):
    """Lane 0 is the inner one, right of the middle of the road."""
    return BLOCK_M * node + way * (along_m - 1j * LANE_M * (lane + 0.5))


def _street(node, way, lane, end_lane):
    share = np.linspace(0, 1, int((BLOCK_M - 2 * JUNCTION_M) / SPACING_M))
    change = (1 - np.cos(np.pi * (3 * share - 1).clip(0, 1))) / 2
    bend = 2 * np.sin(np.pi * share) ** 2 * (1j if way.real else 1)
    along_m = JUNCTION_M + share * (BLOCK_M - 2 * JUNCTION_M)
    return _at(node, way, lane + (end_lane - lane) * change, along_m) + bend


def _turn(node, way, lane, onward):
    start, end = _at(node, way, lane, -JUNCTION_M), _at(node, onward, lane, JUNCTION_M)
    corner, share = start + way * ((end - start) / way).real * (1 if way != onward else 0.5), np.linspace(0, 1, 80)
    return (1 - share) ** 2 * start + 2 * share * (1 - share) * corner + share**2 * end


def _inside(node, size):
    return 0 <= node.real < size and 0 <= node.imag < size


def town_map(size):
    nodes = [complex(*place) for place in product(range(size), repeat=2)]
    streets = [(node, way, lane) for node, way, lane in product(nodes, WAYS, (0, 1)) if _inside(node + way, size)]
    numbers = {street: number for number, street in enumerate(streets)}

    def segment(centre, successors, neighbours, in_junction):
        outline = shapely.LineString(_points(centre)).buffer(LANE_M / 2, cap_style="flat", quad_segs=1)
        return Segment(_points(centre), outline, successors, neighbours, in_junction)

    segments = [segment(_street(n, w, k, k), [], [numbers[n, w, 1 - k]], False) for n, w, k in streets]
    for (node, way, lane), number in numbers.items():
        for onward in (way, way * (-1j if lane else 1j)):
            if (after := (node + way, onward, lane)) in numbers:
                segments[number].successors.append(len(segments))
                segments.append(segment(_turn(node + way, way, lane, onward), [numbers[after]], [], True))
    city = Map()
    city.add(segments, car_parks=[shapely.Point(_points(np.array(BLOCK_M * node))[0]).buffer(17) for node in nodes])
    return city


def town_drive(name, size, frames, crowd=100, detour_at=None):
    """`crowd` road users stand or walk beside the road at any time, each seen for some 20 s."""
    rng = np.random.default_rng(list(name.encode()))
    node, way, lane, parts = complex(*rng.integers(size - 1, size=2)), 1, 0, []
    for _ in range(frames // 20 + 2):
        choices = [onward for onward in (way, way * 1j, way * -1j) if _inside(node + way + onward, size)]
        onward = choices[rng.integers(len(choices))]
        end_lane = lane if onward == way else int(onward == way * -1j)
        parts += [_street(node, way, lane, end_lane), _turn(node + way, way, end_lane, onward)[1:-1]]
        node, way, lane = node + way, onward, end_lane
    path, time_s = np.concatenate(parts), np.arange(frames) * 0.5
    along_m = np.abs(np.diff(path, prepend=path[0])).cumsum()
    speed = (5.5 + 6.5 * np.sin(time_s / 7 + rng.uniform(0, 6))).clip(0, 8)
    driven_m = 0.5 * (speed.cumsum() - speed / 2) + 5
    if detour_at:
        path += (
            -1j * np.gradient(path) / np.gradient(along_m) * 14 * np.exp(-(((along_m - driven_m[detour_at]) / 25) ** 2))
        )
    place, heading = (
        np.interp(driven_m, along_m, path),
        np.interp(driven_m, along_m, np.unwrap(np.angle(np.gradient(path)))),
    )
    sideways = speed * np.gradient(heading, 0.5)
    ego = np.column_stack([_points(place), heading, speed, 0 * speed, np.gradient(speed, 0.5), sideways])

    firsts = np.sort(rng.integers(-40, frames, crowd * (frames + 40) // 40))
    lasts, kinds = firsts + rng.integers(1, 80, len(firsts)), rng.integers(3, size=len(firsts))
    homes = place[((firsts + lasts) // 2).clip(0, frames - 1)] + rng.uniform(-60, 60, (len(firsts), 2)) @ [1, 1j]
    for unit in (1, 1j):  # off the streets
        aside_m = ((homes / unit).real + BLOCK_M / 2) % BLOCK_M - BLOCK_M / 2
        homes += unit * np.sign(aside_m) * (15 - np.abs(aside_m)).clip(0)
    paces = (kinds == 1) * 0.1 * np.exp(1j * rng.uniform(-3, 3, len(firsts)))
    names, sizes, agents = (
        np.array(["vehicle", "pedestrian", "generic_object"]),
        np.array([[4.5, 2], [0.7, 0.7], [0.4, 0.4]]),
        [],
    )
    for frame in range(frames):
        seen = np.flatnonzero((firsts <= frame) & (frame < lasts))
        pace = paces[seen]
        at = _points(homes[seen] + pace * 0.5 * (frame - firsts[seen]))
        rows = np.column_stack([at, np.angle(pace), pace.real, pace.imag, sizes[kinds[seen]]])
        agents.append(([f"{track:016x}" for track in seen], names[kinds[seen]].tolist(), rows))
    return Drive(name, ego, agents)
