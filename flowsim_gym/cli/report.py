"""Prints a command's figures, for people or as JSON."""

import json
from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from flowsim_gym.progress import above_bars
from flowsim_gym.team import leads

Rows = list[dict[str, Any]]


@above_bars()
def show(report: dict[str, Any], as_json: bool) -> None:
    """A list of dicts is a table. There and elsewhere, NAME_95 is the confidence interval of NAME."""
    if not leads():
        return
    if as_json:
        print(json.dumps(report, indent=2))
        return
    summary, tables = Table(box=None, show_header=False), []
    for key, value in report.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            parts = _by_horizon(value) if "horizon_s" in value[0] else {"": value}
            tables += [_table(f"{key}: {metric}" if metric else key, rows) for metric, rows in parts.items()]
        elif not key.endswith("_95"):
            summary.add_row(Text(key.replace("_", " "), "bold"), Text(_cell(report, key), overflow="fold"))
    console = Console()
    console.width = console.width if console.is_terminal else 160
    console.print(summary)
    for table in tables:
        console.print("", table)


def _table(title: str, rows: Rows) -> Table:
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if not name.endswith("_95")]
    table = Table(box=None, title=title.replace("_", " "), title_justify="left", title_style="bold underline")
    for name in names:
        table.add_column(name.replace("_", " "), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(row, name)) for name in names))
    return table


def _by_horizon(rows: Rows) -> dict[str, Rows]:
    """A table for each metric, with a column for each horizon."""
    tables: dict[str, dict[tuple[str, str], dict[str, Any]]] = defaultdict(dict)
    horizons = {f"{horizon_s:g} s": None for horizon_s in sorted({row["horizon_s"] for row in rows})}
    for row in rows:
        labels = {name: row[name] for name in ("source", "protocol")}
        for metric in row:
            if metric not in (*labels, "horizon_s") and not metric.endswith("_95") and row[metric] is not None:
                line = tables[metric].setdefault((row["source"], row["protocol"]), labels | horizons)
                line[f"{row['horizon_s']:g} s"] = _cell(row, metric)
    return {metric: list(lines.values())[: 1 if metric == "samples" else None] for metric, lines in tables.items()}


def _cell(row: dict[str, Any], name: str) -> str:
    if not (interval := row.get(f"{name}_95")):
        return _format(name, row.get(name))
    if _is_share(name):
        return f"{row[name]:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
    return f"{row[name]:.3f} ±{(interval[1] - interval[0]) / 2:.3f}"


def _is_share(key: str) -> bool:
    return "_rate" in key or "_share" in key


def _format(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return (
            ", ".join(
                f"{name}: {_format(name if isinstance(item, list | tuple) else key, item)}"
                for name, item in value.items()
            )
            or "none"
        )
    if isinstance(value, list | tuple):
        return (" × " if key.endswith("shape") else " to ").join(_format(key, item) for item in value) or "none"
    if isinstance(value, float):
        return f"{value:.1%}" if _is_share(key) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
