"""The plots of an agreement report."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flowsim_gym.files import write_new
from flowsim_gym.viz.lettering import legible
from flowsim_gym.viz.output import check_output
from flowsim_gym.viz.plots import Plot, draw
from flowsim_gym.viz.tables import Rows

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

Lines = dict[tuple[str, str], Rows]  # by source and protocol


def check_plot(path: Path) -> None:
    check_output(path, "plot", (".png", ".svg", ".pdf"))


def plot_agreement(report: dict[str, Any], path: Path) -> None:
    plots = [partial(_titled, *each) for each in agreement_plots(report).items()]
    title = f"Agreement of {report['planner']} on {report['scenes']} ({report['origin']} scenes)"
    write_new(path, draw(plots, path.suffix[1:].lower(), COLUMNS, title))


def agreement_plots(report: dict[str, Any]) -> dict[str, Plot]:
    """Return plots by title: each metric by horizon, then errors off the log and in closed loop, with 95% intervals."""
    lines: Lines = defaultdict(list)
    for row in report["on_log"]:
        if row["horizon_s"]:
            lines[row["source"], row["protocol"]].append(row)
    metrics = [name for name in TITLES if name in report["on_log"][0]] if lines else []
    plots: dict[str, Plot] = {"Source and protocol of each line": partial(_key, lines)} if lines else {}
    plots |= {TITLES[metric]: partial(_by_horizon, lines, metric) for metric in metrics}
    if "off_log" in report:
        plots["Off the log: plan ADE, m"] = partial(_off_log, report["off_log"])
    if "policies" in report:
        plots["Closed loop: failures of each policy, %"] = partial(_policies, report["policies"])
    return plots


def _titled(title: str, plot: Plot, axes: Axes) -> None:
    axes.set_title(title)
    plot(axes)


def _column(rows: Rows, name: str) -> np.ndarray:
    """Return a column's values and the two ends of their intervals, with NaN where there are none. (3, rows)"""
    return np.array([[row[name], *(row[f"{name}_95"] or [None, None])] for row in rows], float).T


def _style(lines: Lines, source: str, protocol: str) -> dict[str, Any]:
    sources = list(dict.fromkeys(name for name, _ in lines))
    return {"color": f"C{sources.index(source)}", "linestyle": DASHES.get(protocol, "-"), "marker": "."}


def _key(lines: Lines, axes: Axes) -> None:
    for source, protocol in lines:
        axes.plot([], label=f" {legible(source, 24)}, {protocol}", **_style(lines, source, protocol))
    axes.legend(loc="center", handlelength=4, fontsize=min(10, 110 / len(lines))).set_in_layout(False)
    axes.set_axis_off()


def _by_horizon(lines: Lines, metric: str, axes: Axes) -> None:
    for line, rows in lines.items():
        horizons_s, (mean, low, high) = [row["horizon_s"] for row in rows], _column(rows, metric)
        axes.plot(horizons_s, mean, **(style := _style(lines, *line)))
        axes.fill_between(horizons_s, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.set_xlabel("Seconds since the anchor")
    means = np.concatenate([line.get_ydata() for line in axes.lines])
    if metric.startswith("plan") and means.min() > 0:
        axes.set(yscale="log", ylim=(means.min() / 2, means.max() * 2))  # an interval may reach below 0
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")


def _off_log(rows: Rows, axes: Axes) -> None:
    mean, _, high = _column(rows, "plan_ade_m")
    axes.barh([row["case"] for row in rows], mean, xerr=high - mean)
    axes.invert_yaxis()


def _policies(rows: Rows, axes: Axes) -> None:
    (x, *x_ends), (y, *y_ends) = (100 * _column(rows, f"{name}_failure_rate") for name in ("true", "predicted"))
    axes.axline((0, 0), slope=1, color="0.8")
    axes.errorbar(x, y, np.abs(y_ends - y), np.abs(x_ends - x), "o", markersize=4, linewidth=0.8)
    axes.set(xlabel="On true latents", ylabel="On predicted latents")
