"""The plot of an agreement report."""

import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowsim_gym.files import write_atomically

FORMATS = (".png", ".svg", ".pdf")
TITLES = {
    "plan_ade_m": "Plan ADE, m",
    "plan_fde_m": "Plan FDE, m",
    "pixel_agreement": "Segmentation: pixels that agree",
    "miou": "Segmentation: mIoU",
    "lane_iou": "Lane IoU",
    "drivable_iou": "Drivable area IoU",
    "box_iou": "Box IoU",
    "box_centre_m": "Box centre error, m",
    "box_heading_rad": "Box heading error, rad",
    "motion_ade_m": "Motion ADE, m",
    "motion_fde_m": "Motion FDE, m",
}
DASHES = {"autoregressive": "--", "shuffled anchor": ":", "shuffled conditions": "-."}
COLUMNS = 3

Rows = list[dict[str, Any]]


def plot_agreement(report: dict[str, Any], path: Path) -> None:
    """A panel for each metric by horizon, one for leaving the log and one for closed loop, with 95% intervals."""
    lines: dict[tuple[str, str], Rows] = defaultdict(list)
    for row in report["on_log"]:
        if row["horizon_s"]:
            lines[row["source"], row["protocol"]].append(row)
    metrics = [name for name in TITLES if name in report["on_log"][0]]
    extras = [
        (draw, report[name]) for name, draw in {"off_log": _off_log, "policies": _policies}.items() if name in report
    ]
    rows = -(-(len(metrics) + len(extras)) // COLUMNS)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(4.2 * COLUMNS, 2.9 * rows + 1.2), layout="constrained")
        panels = [figure.add_subplot(rows, COLUMNS, at + 1) for at in range(len(metrics) + len(extras))]
        for axes, metric in zip(panels, metrics, strict=False):
            _by_horizon(axes, lines, metric)
        for axes, (draw, table) in zip(panels[len(metrics) :], extras, strict=True):
            draw(axes, table)
        labels = [", ".join(line) for line in lines]
        figure.legend(panels[0].lines, labels, loc="outside lower center", ncols=COLUMNS, frameon=False)
        figure.suptitle(f"Agreement of {report['planner']} on {report['scenes']} ({report['origin']} scenes)")
        figure.savefig(file := io.BytesIO(), format=path.suffix[1:].lower(), dpi=100)
    write_atomically(path, file.getvalue())


def _column(rows: Rows, name: str) -> np.ndarray:
    """The values, and the two ends of their intervals; NaN where there are none. (3, rows)"""
    return np.array([[row[name], *(row[f"{name}_95"] or [None, None])] for row in rows], float).T


def _by_horizon(axes: Axes, lines: dict[tuple[str, str], Rows], metric: str) -> None:
    sources = list(dict.fromkeys(source for source, _ in lines))
    for (source, protocol), rows in lines.items():
        horizons_s, (mean, low, high) = [row["horizon_s"] for row in rows], _column(rows, metric)
        colour = f"C{sources.index(source)}"
        axes.plot(horizons_s, mean, DASHES.get(protocol, "-"), color=colour, marker=".")
        axes.fill_between(horizons_s, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set(title=TITLES[metric], xlabel="Seconds since the anchor")
    if metric.startswith("plan") and axes.dataLim.y0 > 0:
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")


def _off_log(axes: Axes, rows: Rows) -> None:
    mean, _, high = _column(rows, "plan_ade_m")
    axes.barh([row["case"] for row in rows], mean, xerr=high - mean)
    axes.set_title("Off the log: plan ADE, m")
    axes.invert_yaxis()


def _policies(axes: Axes, rows: Rows) -> None:
    (x, *x_ends), (y, *y_ends) = (100 * _column(rows, f"{name}_failure_rate") for name in ("true", "predicted"))
    axes.axline((0, 0), slope=1, color="0.8")
    axes.errorbar(x, y, np.abs(y_ends - y), np.abs(x_ends - x), "o", markersize=4, linewidth=0.8)
    axes.set(title="Closed loop: failures of each policy, %", xlabel="On true latents", ylabel="On predicted latents")
