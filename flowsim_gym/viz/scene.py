"""Top-down pictures around the ego, which faces up: the symbolic scene, and what a planner's heads decode."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import box_corners, direction, relative_poses
from flowsim_gym.scenes.scene import ego_boxes
from flowsim_gym.scenes.window import Window
from flowsim_gym.sim.raster import REACH_M
from flowsim_gym.sim.state import DRIVEN, PRESENT, STEERED

PANEL_PX, CAPTION_PX = 448, 32
OVERSAMPLE = 2

GROUND, ROAD, LINE, PAINT = (236, 238, 232), (88, 94, 104), (128, 134, 144), (200, 202, 206)
EGO, PLAN, ROUTE, INK = (255, 255, 255), (255, 214, 10), (110, 190, 160), (24, 26, 30)
KIND_COLOURS = [(84, 160, 255), (200, 120, 255), (255, 128, 96), (176, 156, 128)]
ADVERSARY = (235, 20, 90)
LIGHT_COLOURS = [(60, 210, 100), (255, 176, 0), (255, 56, 56)]
CLASS_COLOURS = [GROUND, ROAD, PAINT, LINE, (206, 196, 178), KIND_COLOURS[c.VEHICLE], KIND_COLOURS[c.PEDESTRIAN]]


class _Canvas:
    """Draws in metres, as seen from a pose."""

    def __init__(self, pose: np.ndarray, background: Image.Image | None = None) -> None:
        self.pose, self.size = pose, PANEL_PX * OVERSAMPLE
        self.image = (background or Image.new("RGB", (1, 1), GROUND)).resize(
            (self.size, self.size), Image.Resampling.NEAREST
        )
        self.pen = ImageDraw.Draw(self.image)

    def pixels(self, points: np.ndarray) -> np.ndarray:
        seen = relative_poses(np.insert(points[..., :2], 2, 0, axis=-1), self.pose)
        return (1 - seen[..., 1::-1] / REACH_M) * self.size / 2

    def lines(self, lines: np.ndarray, colour: tuple[int, int, int], width_m: float) -> None:
        """Polylines (lines, points, 2)."""
        pixels = self.pixels(lines)
        for line in pixels[(np.abs(pixels - self.size / 2) < self.size).all(-1).any(-1)]:
            self.pen.line(line.ravel().tolist(), colour, round(width_m * self.size / REACH_M / 2), joint="curve")

    def polygon(
        self, points: np.ndarray, fill: tuple[int, int, int] | None, outline: tuple[int, int, int] | None = None
    ) -> None:
        self.pen.polygon(self.pixels(points).ravel().tolist(), fill, outline, OVERSAMPLE)

    def finish(self, plan: np.ndarray | None) -> np.ndarray:
        self.polygon(ego_boxes(self.pose), EGO, INK)
        self.pose = np.zeros(3)
        if plan is not None:
            self.lines(np.vstack([self.pose, plan])[None], PLAN, 0.3)
            for x, y in self.pixels(plan):
                self.pen.ellipse([x - 6, y - 6, x + 6, y + 6], PLAN, INK)
        return np.asarray(self.image.reduce(OVERSAMPLE))


def draw_scene(window: Window, frame: int, ego: np.ndarray, agents: np.ndarray, plan: np.ndarray | None) -> np.ndarray:
    """The simulator's state: the ego (7,), the agents (agents, 8) and a plan (poses, 3). (448, 448, 3)"""
    canvas = _Canvas(ego)
    for start, stop in window.polygons[window.polygons[:, c.LAYER] == c.DRIVABLE, c.EDGE_START : c.LAYER].astype(int):
        edges = window.edges[start:stop]
        rings = np.split(edges[:, :2], np.flatnonzero((edges[1:, :2] != edges[:-1, 2:]).any(1)) + 1)
        for number, ring in enumerate(rings):
            canvas.polygon(ring, GROUND if number else ROAD)
    for line, colour, width_m, share in [(c.LANE_CENTRE, LINE, 0.15, 0.5), (c.CROSSING, PAINT, 2.5, 0.25)]:
        marks = window.marks[window.marks[:, c.LINE] == line, None]
        canvas.lines(marks[..., :2] + marks[..., c.DX : c.DY + 1] * [[-share], [share]], colour, width_m)
    canvas.lines(window.route[None, :, :2], ROUTE, 0.25)
    for light, state in zip(window.lights, window.light_states[:, frame], strict=False):
        across = direction(light[c.HEADING] + np.pi / 2) * [[-1.5], [1.5]]
        canvas.lines((light[:2] + across)[None], LIGHT_COLOURS[state], 0.7)
    present = np.flatnonzero(agents[:, PRESENT])
    agents, bodies = agents[present], window.bodies[present]
    for corners in box_corners(agents, bodies[:, :2] + 1)[(agents[:, DRIVEN] == STEERED) | (bodies[:, c.SCRIPTED] > 0)]:
        canvas.polygon(corners, ADVERSARY)
    for corners, kind in zip(box_corners(agents, bodies), bodies[:, c.KIND], strict=True):
        canvas.polygon(corners, KIND_COLOURS[int(kind)], INK)
    return canvas.finish(plan)


def draw_decoded(outputs: dict[str, np.ndarray], reach_m: float = REACH_M, ahead_m: float = 0.0) -> np.ndarray:
    """What `Planner.decode` gave for one latent, whose grid has that reach and centre. (448, 448, 3)"""
    segmentation, background = outputs.get("segmentation"), None
    if "drivable" in outputs and "lanes" in outputs:
        road = outputs["drivable"].clip(-1, 1)  # as scores of the first four classes
        segmentation = np.stack([-road, road, np.full_like(road, -2), 1 + outputs["lanes"].clip(-2, 2)])
    if segmentation is not None:
        size, behind = (PANEL_PX, PANEL_PX), max(segmentation.shape[2] - segmentation.shape[1], 0)
        segmentation = np.pad(segmentation, [(0, 0), (behind, 0), (0, 0)])  # TransFuser's map starts at the axle
        shown = (reach_m + np.array([0, ahead_m]) + [[-REACH_M], [REACH_M]]) * segmentation.shape[2] / (2 * reach_m)
        view = size, Image.Transform.EXTENT, shown.ravel().tolist(), Image.Resampling.BILINEAR
        scores = [Image.fromarray(layer[::-1, ::-1]).transform(*view) for layer in segmentation]
        background = Image.fromarray(np.array(CLASS_COLOURS, np.uint8)[np.array(scores).argmax(0)])
    canvas = _Canvas(np.zeros(3), background)
    if "boxes" in outputs:
        sure = outputs["box_logits"] > 0
        boxes = outputs["boxes"][sure]
        if "motion" in outputs:
            canvas.lines(np.hstack([boxes[:, None, :2], outputs["motion"][sure]]), KIND_COLOURS[c.VEHICLE], 0.25)
        for corners in box_corners(boxes[:, :3], boxes[:, 3:]):
            canvas.polygon(corners, None if "segmentation" in outputs else KIND_COLOURS[c.VEHICLE], INK)
    return canvas.finish(outputs["plan"])


def side_by_side(panels: dict[str, np.ndarray], caption: str) -> np.ndarray:
    """Titled panels in a row, over a caption. (512, 448 × panels, 3)"""
    image = Image.new("RGB", (PANEL_PX * len(panels), PANEL_PX + 2 * CAPTION_PX), INK)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    for number, (title, panel) in enumerate(panels.items()):
        image.paste(Image.fromarray(panel), (number * PANEL_PX, CAPTION_PX))
        pen.line([number * PANEL_PX, 0, number * PANEL_PX, image.height], INK, 3)
        pen.text(((number + 0.5) * PANEL_PX, CAPTION_PX / 2), title, EGO, font, anchor="mm")
    pen.text((image.width / 2, image.height - CAPTION_PX / 2), caption, EGO, font, anchor="mm")
    return np.asarray(image)
