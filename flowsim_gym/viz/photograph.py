"""Draws boxes and paths of the simulated world into a camera's photograph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from flowsim_gym.viz.scene import EGO, INK, OVERSAMPLE, PANEL_PX, PLAN, Colour

PHOTO_PX = (2 * PANEL_PX, PANEL_PX)  # the panel's width and height
NEAR_M = 0.3  # whatever is closer than this to the camera's plane, or behind it, is cut off
# A box's corners are the four of its base, in order around it, and then the four above them.
FACES = np.array([[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 5, 4], [1, 2, 6, 5], [2, 3, 7, 6], [3, 0, 4, 7]])
FACE_OPACITY = 28  # of 255, so that the photograph shows through


class Drawing(NamedTuple):
    """Holds what is drawn into a photograph. Points are x, y and z in the world."""

    boxes: np.ndarray  # (agents, 8, 3)
    colours: Sequence[Colour]  # one for each box
    footprint: np.ndarray  # (4, 3), the ground under the ego's corners
    plan: np.ndarray  # (points, 3), starting under the ego's rear axle


def draw_photograph(
    photograph: Image.Image, projection: np.ndarray, size: tuple[int, int], drawing: Drawing
) -> np.ndarray:
    """Fit a photograph into its panel and draw on it. (448, 896, 3)

    `projection` (3, 4) takes points of the world to homogeneous pixels of an image with this `size` (width, height).
    The photograph may have been saved at another resolution.
    """
    scale = min(panel / own for panel, own in zip(PHOTO_PX, size, strict=True))
    width, height = (max(round(scale * each), 1) for each in size)
    image = photograph.convert("RGB").resize((OVERSAMPLE * width, OVERSAMPLE * height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image, "RGBA")

    def seen(points: np.ndarray) -> np.ndarray:
        return (points @ projection[:, :3].T + projection[:, 3]) * [OVERSAMPLE * scale, OVERSAMPLE * scale, 1]

    _draw_shape(pen, seen(drawing.footprint), EGO, opacity=90)
    plan = seen(drawing.plan)
    _draw_lines(pen, plan, PLAN, 5)
    for x, y in _pixels(plan[1:][plan[1:, 2] >= NEAR_M]):
        pen.ellipse([x - 7, y - 7, x + 7, y + 7], PLAN, INK)
    boxes = seen(drawing.boxes)
    for number in np.argsort(-boxes[..., 2].mean(1)):  # the farthest first
        for face in boxes[number][FACES] if boxes[number, :, 2].max() > NEAR_M else ():
            _draw_shape(pen, face, drawing.colours[number], FACE_OPACITY)
    panel = Image.new("RGB", PHOTO_PX, INK)
    panel.paste(image.reduce(OVERSAMPLE), ((PHOTO_PX[0] - width) // 2, (PHOTO_PX[1] - height) // 2))
    return np.asarray(panel)


def blank_photograph() -> np.ndarray:
    return np.asarray(Image.new("RGB", PHOTO_PX, INK))


def _draw_shape(pen: ImageDraw.ImageDraw, corners: np.ndarray, colour: Colour, opacity: int) -> None:
    """Tint and outline a convex polygon, given in homogeneous pixels (corners, 3)."""
    ring = np.vstack([corners, corners[:1]])
    if len(edges := _in_front(ring)) > 1:
        pen.polygon(_pixels(edges), (*colour, opacity))
    _draw_lines(pen, ring, colour, 3)


def _draw_lines(pen: ImageDraw.ImageDraw, points: np.ndarray, colour: Colour, width_px: int) -> None:
    for segment in _in_front(points):
        pen.line(_pixels(segment), colour, width_px)


def _in_front(points: np.ndarray) -> np.ndarray:
    """Return the parts of a polyline (points, 3) that lie beyond the near plane. (segments, 2, 3)"""
    segments = np.stack([points[:-1], points[1:]], 1)
    segments = segments[segments[..., 2].max(1) > NEAR_M]
    depths, others = segments[..., 2:], segments[:, ::-1]
    shares = np.divide(NEAR_M - depths, others[..., 2:] - depths, out=np.zeros_like(depths), where=depths < NEAR_M)
    return segments + shares * (others - segments)


def _pixels(points: np.ndarray) -> list[list[float]]:
    return (points[..., :2] / points[..., 2:]).reshape(-1, 2).tolist()
