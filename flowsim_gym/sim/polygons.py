"""Points and boxes against the map's polygons."""

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import MISS, Box, corner, first_touch
from flowsim_gym.sim.kernels import inlined, scalar
from flowsim_gym.sim.rows import Table


@scalar
def _first_of_layer(polygons: Table[c.Polygon], layer: int) -> int:
    low, high = 0, len(polygons)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if polygons[middle, c.LAYER] < layer else (low, middle)
    return low


@scalar
def layers(polygons: Table[c.Polygon], first: int, last: int) -> slice:
    """Return the rows of the layers from `first` to `last`."""
    return slice(_first_of_layer(polygons, first), _first_of_layer(polygons, last + 1))


@inlined
def holds(polygons: Table[c.Polygon], edges: Table[c.Edge], index: int, x: float, y: float) -> bool:
    if x < polygons[index, c.MIN_X] or x > polygons[index, c.MAX_X]:
        return False
    if y < polygons[index, c.MIN_Y] or y > polygons[index, c.MAX_Y]:
        return False
    inside, edge = False, int(polygons[index, c.EDGE_START])
    while edge < polygons[index, c.EDGE_STOP]:  # LLVM vectorises a counted loop here, and makes it 2.5 times slower
        x0, y0, x1, y1 = edges[edge, c.FROM_X], edges[edge, c.FROM_Y], edges[edge, c.TO_X], edges[edge, c.TO_Y]
        if (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
            inside = not inside
        edge += 1
    return inside


@inlined
def polygon_at(polygons: Table[c.Polygon], edges: Table[c.Edge], hint: int, x: float, y: float) -> int:
    """Return a polygon that holds the point, or -1. The answer for a point nearby, as `hint`, usually spares the
    search.
    """
    if 0 <= hint < len(polygons) and holds(polygons, edges, hint, x, y):
        return hint
    for index in range(len(polygons)):
        near = polygons[index, c.MIN_X] <= x <= polygons[index, c.MAX_X]
        if near and index != hint and holds(polygons, edges, index, x, y):
            return index
    return -1


@scalar
def corners_on_road(polygons: Table[c.Polygon], edges: Table[c.Edge], box: Box) -> int:
    road, count, tile = polygons[layers(polygons, c.DRIVABLE, c.DRIVABLE)], 0, -1
    for number in range(4):
        x, y = corner(box, number)
        tile = polygon_at(road, edges, tile, x, y)
        count += tile >= 0
    return count


@scalar
def touches(polygons: Table[c.Polygon], edges: Table[c.Edge], index: int, box: Box) -> bool:
    """Return whether a box and a polygon share a point."""
    polygon, reach = polygons[index], box.half_length + box.half_width
    if not polygon[c.MIN_X] - reach < box.x < polygon[c.MAX_X] + reach:
        return False
    if not polygon[c.MIN_Y] - reach < box.y < polygon[c.MAX_Y] + reach:
        return False
    for edge in range(int(polygon[c.EDGE_START]), int(polygon[c.EDGE_STOP])):
        x, y = np.float64(edges[edge, c.FROM_X]), np.float64(edges[edge, c.FROM_Y])
        point = Box(x, y, box.cos, box.sin, 0.0, 0.0)  # swept along the edge
        if first_touch(point, edges[edge, c.TO_X] - x, edges[edge, c.TO_Y] - y, box) != MISS:
            return True
    return holds(polygons, edges, index, box.x, box.y)
