"""Puts panels side by side, with their titles, a scale and a legend."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from flowsim_gym.sim.raster import REACH_M
from flowsim_gym.viz.lettering import font
from flowsim_gym.viz.scene import EGO, INK, LEGEND, PANEL_PX, Colour

BAR_PX, MARGIN_PX, SWATCH_PX = 32, 10, 15
SIDE_BY_SIDE_PX = PANEL_PX + 2 * BAR_PX  # the height of the panels, with their titles and the legend
TITLE_PX, NOTE_PX, LEGEND_PX = 15, 14, 12
SCALE_M = 10
ALARM = (200, 30, 45)


def side_by_side(panels: dict[str, np.ndarray], note: str, ending: str = "", failed: bool = False) -> np.ndarray:
    """Lay out panels by title, with the note and the episode's ending on the first. (512, 448 × panels, 3)"""
    image = _surround(len(panels)).copy()
    pen = ImageDraw.Draw(image)
    for number, (title, panel) in enumerate(panels.items()):
        image.paste(Image.fromarray(panel), (number * PANEL_PX, BAR_PX))
        pen.line([number * PANEL_PX, 0, number * PANEL_PX, BAR_PX + PANEL_PX], INK, 3)
        _title(pen, number * PANEL_PX, PANEL_PX, title)
    _label(pen, 0, note, INK)
    if ending:
        _label(pen, 1, ending, ALARM if failed else INK)
    left, low = MARGIN_PX + 6, BAR_PX + PANEL_PX - MARGIN_PX - 5
    right = left + SCALE_M * PANEL_PX / REACH_M / 2
    pen.rounded_rectangle([left - 6, low - 17, right + 6, low + 5], 5, INK)
    pen.line([left, low - 5, left, low, right, low, right, low - 5], EGO)
    pen.text(((left + right) / 2, low - 4), f"{SCALE_M} m", EGO, font(LEGEND_PX), "ms")
    return np.array(image)


def captioned(panel: np.ndarray, title: str, note: str) -> np.ndarray:
    """Return a panel under a bar with its title, and with a note in its corner. (32 + rows, columns, 3)"""
    image = Image.fromarray(np.vstack([np.full_like(panel[:BAR_PX], INK), panel]))
    pen = ImageDraw.Draw(image)
    _title(pen, 0, image.width, title)
    if note:
        _label(pen, 0, note, INK)
    return np.array(image)


def _title(pen: ImageDraw.ImageDraw, left_px: int, width_px: int, title: str) -> None:
    size_px = min(TITLE_PX, int(TITLE_PX * (width_px - MARGIN_PX) / font(TITLE_PX).getlength(title)))
    pen.text((left_px + width_px / 2, BAR_PX / 2), title, EGO, font(size_px), anchor="mm")


def _label(pen: ImageDraw.ImageDraw, row: int, text: str, colour: Colour) -> None:
    top = BAR_PX + MARGIN_PX + 28 * row
    pen.rounded_rectangle([MARGIN_PX, top, MARGIN_PX + font(NOTE_PX).getlength(text) + 16, top + 24], 5, colour)
    pen.text((MARGIN_PX + 8, top + 12), text, EGO, font(NOTE_PX), "lm")


@cache
def _surround(panels: int) -> Image.Image:
    image = Image.new("RGB", (PANEL_PX * panels, SIDE_BY_SIDE_PX), INK)
    pen, y = ImageDraw.Draw(image), image.height - BAR_PX // 2
    widths = [SWATCH_PX + 5 + font(LEGEND_PX).getlength(name) for name in LEGEND]
    x = gap = (image.width - sum(widths)) / (len(widths) + 1)
    for (name, (shape, colours)), width in zip(LEGEND.items(), widths, strict=True):
        half, part = 1 if shape == "line" else 5, SWATCH_PX / len(colours)
        for number, colour in enumerate(colours):
            box = [x + number * part, y - half, x + (number + 1) * part, y + half]
            pen.rectangle(box, None if shape == "outline" else colour, colour, 2 if shape == "outline" else 0)
        pen.text((x + SWATCH_PX + 5, y), name, EGO, font(LEGEND_PX), "lm")
        x += width + gap
    return image
