"""Small plots. Each is a function that draws on the axes that it is given."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from flowsim_gym.viz.lettering import legible

Plot = Callable[[Axes], None]
Points = Mapping[str, tuple[ArrayLike, ArrayLike]]  # x and y, by name

WIDTH_IN, HEIGHT_IN = 4.2, 3.1
COLOURS = ["#2a6fdb", "#d9432f", "#1a9670", "#e09a12", "#8d5bd4", "#6b7280", "#d9569f", "#17a2b8", "#8a5a33"]
STYLE = {
    "text.parse_math": False,  # names may have dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.hashsalt": "flowsim",
}


def draw(plots: Sequence[Plot], file_format: str, columns: int = 1, title: str = "") -> bytes:
    """Draw the plots in a grid, and return the bytes of the picture's file."""
    rows = -(-len(plots) // columns)
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(WIDTH_IN * columns, HEIGHT_IN * rows), layout="constrained")
        for number, plot in enumerate(plots, 1):
            plot(figure.add_subplot(rows, columns, number))
        if title:
            figure.suptitle(legible(title, 45 * columns))
        figure.savefig(file := io.BytesIO(), format=file_format, dpi=100)
    return file.getvalue()


def bars(counts: Mapping[str, Mapping[str, int]], across: str) -> Plot:
    """Return a bar chart of counts, which are given by the name of a series and then by category."""

    def plot(axes: Axes) -> None:
        categories, height = list(next(iter(counts.values()))), 0.8 / len(counts)
        for number, own in enumerate(counts.values()):
            places = np.arange(len(own)) + height * (number + 0.5) - 0.4
            axes.bar_label(axes.barh(places, list(own.values()), height), fmt="{:,.0f}", padding=3, fontsize=8)
        axes.set_yticks(range(len(categories)), [category.replace("_", " ") for category in categories])
        axes.set(xlabel=across, xlim=(0, max(1.12 * axes.dataLim.x1, 1)))
        axes.locator_params("x", integer=True)
        axes.invert_yaxis()
        _legend(axes, axes.containers, list(counts))

    return plot


def steps(points: Points, across: str, up: str) -> Plot:
    """Return a step plot of running totals, with the axes labelled `across` and `up`."""
    return partial(_points, points, across, up, {"drawstyle": "steps-post"})


def dots(points: Points, across: str, up: str, diagonal: bool = False) -> Plot:
    many = sum(np.size(x) for x, _ in points.values()) > 2000  # which would make an SVG slow and large

    def plot(axes: Axes) -> None:
        style = {"linestyle": "", "marker": "o", "markersize": 5, "markeredgewidth": 0, "alpha": 0.7}
        _points(points, across, up, style | {"rasterized": many}, axes)
        if diagonal:
            axes.axline((0, 0), slope=1, color="0.8", zorder=0)

    return plot


def _points(points: Points, across: str, up: str, style: dict, axes: Axes) -> None:
    for x, y in points.values():
        axes.plot(x, y, clip_on=False, **style)
    axes.set(xlabel=across, ylabel=up, ylim=(min(axes.dataLim.y0, 0), max(axes.get_ylim()[1], 1)))
    _legend(axes, axes.lines, list(points))


def _legend(axes: Axes, handles: Sequence, names: Sequence[str]) -> None:
    if len(names) > 1:
        labels = [f" {legible(name, 40)}" for name in names]  # Matplotlib hides those that start with an underscore
        columns = max(45 // (max(map(len, labels)) + 3), 1)
        axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns, handletextpad=0.1)
