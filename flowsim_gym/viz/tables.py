"""A command's figures as text, for a terminal or a page.

In a report, a list of dicts is a table. There and elsewhere, NAME_95 is the confidence interval of NAME.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from flowsim_gym.viz.lettering import escaped

Rows = list[dict[str, Any]]
UNITS = {"s": "s", "ms": "ms", "m": "m", "mps": "m/s", "rad": "rad", "mb": "MB", "gb": "GB"}
ACRONYMS = ("ade", "fde", "pdms", "epdms", "gpu")


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def summary(report: dict[str, Any]) -> dict[str, str]:
    """Return the text of each of a report's values, by label, leaving out its tables."""
    keys = [key for key, value in report.items() if not key.endswith("_95") and not _is_table(value)]
    return {_words(key): cell(report, key) for key in keys}


def tables(report: dict[str, Any]) -> dict[str, list[Table]]:
    """Return a report's tables, by key. Rows that have a horizon give one table for each metric."""
    return {
        key: [
            _table(": ".join(map(_words, filter(None, [key, metric]))), part)
            for metric, part in (_by_horizon(rows) if "horizon_s" in rows[0] else {"": rows}).items()
        ]
        for key, rows in report.items()
        if _is_table(rows)
    }


def cell(row: dict[str, Any], name: str) -> str:
    """Format a value, followed by its interval if it has one."""
    kind = row.get("measure", name)  # a row that names a measure is all in that one's unit
    if not (interval := row.get(f"{name}_95")):
        return _format(kind, row.get(name))
    if _is_share(kind):
        return f"{row[name]:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
    return f"{row[name]:.3f} ±{(interval[1] - interval[0]) / 2:.3f}"


def _table(title: str, rows: Rows) -> Table:
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if not name.endswith("_95")]
    return Table(title, [*map(_words, names)], [[cell(row, name) for name in names] for row in rows])


def _by_horizon(rows: Rows) -> dict[str, Rows]:
    by_metric: dict[str, dict[tuple[str, str], dict[str, Any]]] = defaultdict(dict)
    horizons = {f"{horizon_s:g} s": None for horizon_s in sorted({row["horizon_s"] for row in rows})}
    for row in rows:
        labels = {name: row[name] for name in ("source", "protocol")}
        for metric in row:
            if metric not in (*labels, "horizon_s") and not metric.endswith("_95") and row[metric] is not None:
                line = by_metric[metric].setdefault((row["source"], row["protocol"]), labels | horizons)
                line[f"{row['horizon_s']:g} s"] = cell(row, metric)
    return {metric: list(lines.values())[: 1 if metric == "samples" else None] for metric, lines in by_metric.items()}


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_share(key: str) -> bool:
    return "_rate" in key or "_share" in key


def _words(key: str) -> str:
    *words, last = (word.upper() if word in ACRONYMS else word for word in key.split("_"))
    is_unit = last in UNITS and words and words[-1] != "per" and not words[-1].isdigit()
    return " ".join([*words, f"({UNITS[last]})" if is_unit else last])


def _format(key: str, value: Any) -> str:
    if isinstance(value, dict):
        items = {name: _format(name if isinstance(item, list | tuple) else key, item) for name, item in value.items()}
        return ", ".join(f"{escaped(str(name))}: {item}" for name, item in items.items()) or "none"
    if isinstance(value, list | tuple):
        return (" × " if key.endswith("shape") else " to ").join(_format(key, item) for item in value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1%}" if _is_share(key) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else "\n".join(map(escaped, str(value).split("\n")))
