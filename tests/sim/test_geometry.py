import numpy as np
import shapely
from shapely import affinity

from flowsim_gym.scenes.roadmap import build_map
from flowsim_gym.scenes.route import build_route
from flowsim_gym.sim.geometry import MISS, Box, first_touch, project
from flowsim_gym.sim.polygons import polygon_at, touches


def random_box(rng):
    x, y, heading = rng.uniform(-6, 6, 3)
    half_length, half_width = rng.uniform(0.2, 4), rng.uniform(0.2, 1.5)
    shape = shapely.box(x - half_length, y - half_width, x + half_length, y + half_width)
    box = Box(x, y, np.cos(heading), np.sin(heading), half_length, half_width)
    return box, affinity.rotate(shape, heading, use_radians=True)


def test_swept_boxes_touch_exactly_when_shapely_says_so():
    rng, hits = np.random.default_rng(0), 0
    for trial in range(1500):
        (box, shape), (other, other_shape) = random_box(rng), random_box(rng)
        move = rng.normal(0, 6, 2) * (trial % 3 > 0)
        share = first_touch(box, *move, other)
        assert (share != MISS) == shape.union(affinity.translate(shape, *move)).convex_hull.intersects(other_shape)
        if 0 < share <= 1:
            hits += 1
            assert affinity.translate(shape, *(move * share)).distance(other_shape) < 1e-9
            assert not affinity.translate(shape, *(move * (share - 1e-6))).intersects(other_shape)
    assert hits > 50


def test_the_drivable_area_agrees_with_shapely_on_concave_shapes_with_holes():
    rng = np.random.default_rng(1)
    for _ in range(5):
        blobs = [shapely.Point(rng.uniform(-40, 40, 2)).buffer(rng.uniform(3, 25), quad_segs=2) for _ in range(12)]
        area = shapely.union_all(blobs).difference(
            shapely.multipoints(rng.uniform(-40, 40, (8, 2))).buffer(4, quad_segs=2)
        )
        road = build_map([], area, [])
        points = rng.uniform(-60, 60, (400, 2))
        points = points[shapely.distance(area.boundary, shapely.points(points)) > 1e-3]
        inside = [polygon_at(road.polygons, road.edges, 3, x, y) >= 0 for x, y in points]
        assert inside == shapely.contains_xy(area, *points.T).tolist()


def test_projection_onto_a_route_agrees_with_shapely():
    rng, angle = np.random.default_rng(2), np.linspace(0, 2.5, 400)
    points = 40 * np.column_stack([np.sin(angle), 1 - np.cos(angle)])
    route, line = build_route(points, 10.0), shapely.LineString(points)
    for point in points[20:-20:7] + rng.uniform(-2, 2, (52, 2)):
        along, left, _ = project(route, *point, 0.0, 200.0)
        assert abs(along - line.project(shapely.Point(point))) < 0.05
        assert abs(left - (40 - np.hypot(*(point - [0, 40])))) < 0.02


def test_boxes_touch_concave_polygons_with_holes_exactly_when_shapely_says_so():
    rng = np.random.default_rng(3)
    shape = shapely.Polygon(
        [(-9, -9), (9, -9), (9, 9), (3, 9), (3, -3), (-9, 0)], [[(-7, -8), (2, -8), (2, -4), (-7, -2)]]
    )
    road = build_map([], shape)
    boxes = [random_box(rng) for _ in range(1000)]
    verdicts = [touches(road.polygons, road.edges, 0, box) for box, _ in boxes]
    assert verdicts == [shape.intersects(outline) for _, outline in boxes] and 0.5 < np.mean(verdicts) < 0.95
