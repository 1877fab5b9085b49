"""Prints a command's figures, for people or as JSON."""

import json
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    summary, tables = Table(box=None, show_header=False), []
    for key, value in report.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            tables.append(Table(*(name.replace("_", " ") for name in value[0]), box=None))
            for row in value:
                tables[-1].add_row(*(Text(_format(name, cell)) for name, cell in row.items()))
        else:
            summary.add_row(Text(key.replace("_", " "), "bold"), Text(_format(key, value), overflow="fold"))
    console = Console()
    console.print(summary)
    for table in tables:
        console.print("", table)


def _format(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_format(key, item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return " to ".join(_format(key, item) for item in value)
    if isinstance(value, float):
        return (
            f"{value:.1%}" if "_rate" in key or "_share" in key else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        )
    return "-" if value is None else str(value)
