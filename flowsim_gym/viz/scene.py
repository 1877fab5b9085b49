"""Top-down pictures around the ego, which faces up: the symbolic scene, and what a planner's heads decode."""

import numpy as np
from PIL import Image, ImageDraw

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import box_corners, direction
from flowsim_gym.scenes.scene import ego_boxes
from flowsim_gym.scenes.vehicle import PACIFICA, Vehicle
from flowsim_gym.scenes.window import Window
from flowsim_gym.sim.raster import REACH_M
from flowsim_gym.sim.state import DRIVEN, PRESENT, STEERED

PANEL_PX = 448
OVERSAMPLE = 2
SQUARE_M = 10
SMALLEST_M = 1.1  # an agent is drawn at least this long and wide, or its outline would hide its colour

Colour = tuple[int, int, int]
GROUND, ROAD, LINE, PAINT = (236, 238, 232), (88, 94, 104), (128, 134, 144), (200, 202, 206)
EGO, PLAN, ROUTE, INK = (255, 255, 255), (255, 214, 10), (110, 190, 160), (24, 26, 30)
KIND_COLOURS = [(84, 160, 255), (200, 120, 255), (255, 128, 96), (206, 196, 178)]
ADVERSARY, DETECTED = (235, 20, 90), (90, 255, 245)
LIGHT_COLOURS = [(60, 210, 100), (255, 176, 0), (255, 56, 56)]
CLASS_COLOURS = [GROUND, ROAD, PAINT, LINE, *(KIND_COLOURS[kind] for kind in (c.STATIC, c.VEHICLE, c.PEDESTRIAN))]
# What each colour means, and whether it is that of a solid shape, an outline or a line.
LEGEND: dict[str, tuple[str, list[Colour]]] = {
    "ego": ("solid", [EGO]),
    "plan": ("line", [PLAN]),
    "route": ("line", [ROUTE]),
    **{
        name: ("solid", [colour])
        for name, colour in zip(("vehicle", "cyclist", "pedestrian", "static"), KIND_COLOURS, strict=True)
    },
    "traffic light": ("line", LIGHT_COLOURS),
    "adversary": ("outline", [ADVERSARY]),
    "detected": ("outline", [DETECTED]),
}


class _Canvas:
    """Draws in metres, as seen from a pose."""

    def __init__(self, pose: np.ndarray, background: Image.Image | None = None) -> None:
        self.pose, self.size = pose, PANEL_PX * OVERSAMPLE
        self.image = background or Image.new("RGB", (self.size, self.size), GROUND)
        self.pen, self.scale = ImageDraw.Draw(self.image), self.size / REACH_M / 2

    def pixels(self, points: np.ndarray) -> np.ndarray:
        left_and_ahead = direction(self.pose[c.HEADING] + np.array([np.pi / 2, 0]))
        return self.size / 2 - (points[..., :2] - self.pose[:2]) @ left_and_ahead.T * self.scale

    def in_sight(self, shapes: np.ndarray) -> list[list[float]]:
        """Return the pixels of those shapes (shapes, points, 2) that come near the picture."""
        pixels = self.pixels(shapes)
        near = ((pixels.max(1) > -self.size / 8) & (pixels.min(1) < self.size * 9 / 8)).all(1)
        return pixels[near].reshape(-1, 2 * shapes.shape[1]).tolist()

    def lines(self, lines: np.ndarray, colour: Colour, width_m: float) -> None:
        for line in self.in_sight(lines):
            self.pen.line(line, colour, round(width_m * self.scale))

    def polygons(self, polygons: np.ndarray, colour: Colour) -> None:
        for polygon in self.in_sight(polygons):
            self.pen.polygon(polygon, colour)

    def outlines(self, boxes: np.ndarray, colour: Colour, width_m: float) -> None:
        self.lines(boxes[:, [0, 1, 2, 3, 0]], colour, width_m)

    def bodies(self, boxes: np.ndarray, colour: Colour, facing: bool) -> None:
        """Draw boxes (boxes, 4, 2), with a windscreen if it matters which way they face."""
        self.polygons(boxes, colour)
        self.outlines(boxes, INK, 0.15)
        if facing:
            self.lines(0.75 * boxes[:, [0, 3]] + 0.25 * boxes[:, [1, 2]], INK, 0.15)

    def squares(self) -> None:
        """Rule the world into squares, which give a sense of distance and motion where there is no map to do so."""
        ticks = SQUARE_M * (np.round(self.pose[:2] / SQUARE_M) + np.arange(-5, 6)[:, None])
        points = np.stack(np.meshgrid(*ticks.T), -1)
        self.lines(np.vstack([points[:, [0, -1]], points.swapaxes(0, 1)[:, [0, -1]]]), PAINT, 0.1)

    def ego(self, vehicle: Vehicle | np.ndarray) -> None:
        self.bodies(ego_boxes(self.pose, vehicle)[None], EGO, facing=True)

    def finish(self, plan: np.ndarray | None) -> np.ndarray:
        self.pose = np.zeros(3)
        if plan is not None:
            self.lines(np.vstack([self.pose, plan])[None], PLAN, 0.3)
            for x, y in self.pixels(plan):
                self.pen.ellipse([x - 6, y - 6, x + 6, y + 6], PLAN, INK)
        return np.asarray(self.image.reduce(OVERSAMPLE))


def draw_scene(
    window: Window, frame: int, ego: np.ndarray, agents: np.ndarray, plan: np.ndarray | None, mapped: bool = True
) -> np.ndarray:
    """Draw the simulator's state: the map, the ego, the agents and a plan (poses, 3). (448, 448, 3)"""
    canvas = _Canvas(ego)
    if not mapped:  # its drivable area is then open ground, which must not look like a road
        canvas.squares()
    road = window.polygons[(window.polygons[:, c.LAYER] == c.DRIVABLE) & mapped]
    for start, stop in road[:, c.EDGE_START : c.LAYER].astype(int):
        edges = window.edges[start:stop]
        rings = np.split(edges[:, :2], np.flatnonzero((edges[1:, :2] != edges[:-1, 2:]).any(1)) + 1)
        for number, ring in enumerate(rings):
            canvas.polygons(ring[None], GROUND if number else ROAD)
    for line, colour, width_m, share in [(c.LANE_CENTRE, LINE, 0.15, 0.5), (c.CROSSING, PAINT, 2.5, 0.25)]:
        marks = window.marks[window.marks[:, c.LINE] == line, None]
        canvas.lines(marks[..., :2] + marks[..., c.DX : c.DY + 1] * [[-share], [share]], colour, width_m)
    canvas.lines(window.route[None, :, :2], ROUTE, 0.25)
    for light, state in zip(window.lights, window.light_states[:, frame], strict=False):
        across = direction(light[c.HEADING] + np.pi / 2) * [[-1.5], [1.5]]
        canvas.lines((light[:2] + across)[None], LIGHT_COLOURS[state], 0.7)
    present = np.flatnonzero(agents[:, PRESENT])
    agents, bodies = agents[present], window.bodies[present]
    sizes, hostile = bodies[:, :2].clip(SMALLEST_M), (agents[:, DRIVEN] == STEERED) | (bodies[:, c.SCRIPTED] > 0)
    canvas.polygons(box_corners(agents, sizes + 1)[hostile], ADVERSARY)
    canvas.ego(window.vehicle)  # under the agents, or it would hide a pedestrian that it hits
    for kind, colour in enumerate(KIND_COLOURS):
        canvas.bodies(box_corners(agents, sizes)[bodies[:, c.KIND] == kind], colour, facing=kind == c.VEHICLE)
    return canvas.finish(plan)


def draw_decoded(
    outputs: dict[str, np.ndarray],
    front_m: float = REACH_M,
    y_m: tuple[float, float] = (-REACH_M, REACH_M),
    vehicle: Vehicle | np.ndarray = PACIFICA,
) -> np.ndarray:
    """Draw what `Planner.decode` gave for one latent. (448, 448, 3)

    Its maps have square pixels, end `front_m` ahead of the rear axle, and span `y_m` from right to left.
    """
    scores = outputs.get("segmentation")
    if "drivable" in outputs and "lanes" in outputs:
        road = outputs["drivable"].clip(-1, 1)  # as scores of the first four classes
        scores = np.stack([-road, road, np.full_like(road, -2), 1 + outputs["lanes"].clip(-2, 2)])
    canvas = _Canvas(np.zeros(3), None if scores is None else _best_classes(scores, front_m, y_m))
    if scores is None:
        canvas.squares()
    canvas.ego(vehicle)
    if "boxes" in outputs:
        sure = outputs["box_logits"] > 0
        boxes = outputs["boxes"][sure]
        if "motion" in outputs:
            canvas.lines(np.hstack([boxes[:, None, :2], outputs["motion"][sure]]), DETECTED, 0.15)
        for colour, width_m in [(INK, 0.45), (DETECTED, 0.2)]:
            canvas.outlines(box_corners(boxes[:, :3], boxes[:, 3:].clip(SMALLEST_M)), colour, width_m)
    return canvas.finish(outputs["plan"])


def _best_classes(scores: np.ndarray, front_m: float, y_m: tuple[float, float]) -> Image.Image:
    """Colour the panel by the class with the highest of the scores (classes, rows, columns), interpolated."""
    (_, rows, columns), panel_m = scores.shape, REACH_M * (1 - (2 * np.arange(PANEL_PX) + 1) / PANEL_PX)

    def weights(count: int, far_edge_m: float) -> np.ndarray:
        cells = count - 0.5 - (far_edge_m - panel_m[:, None]) * columns / (y_m[1] - y_m[0])
        return (1 - np.abs(cells - np.arange(count))).clip(0).astype(np.float32)

    layers = weights(rows, front_m) @ scores @ weights(columns, y_m[1]).T
    best, classes = layers.max(0), np.zeros((PANEL_PX, PANEL_PX), np.uint8)
    for number in reversed(range(len(layers))):  # several times quicker than argmax; beyond the grid, class 0 wins
        classes[layers[number] == best] = number
    image = Image.fromarray(classes)
    image.putpalette(np.resize(np.array(CLASS_COLOURS, np.uint8), (256, 3)).tobytes())
    return image.convert("RGB").resize((PANEL_PX * OVERSAMPLE,) * 2, Image.Resampling.NEAREST)
