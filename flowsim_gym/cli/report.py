"""Prints a command's figures, for people or as JSON."""

import json
from itertools import chain
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from flowsim_gym.distributed import is_main
from flowsim_gym.progress import above_bars
from flowsim_gym.viz.tables import summary, tables


@above_bars()
def show(report: dict[str, Any], as_json: bool) -> None:
    if not is_main():
        return
    if as_json:
        print(json.dumps(report, indent=2))
        return
    console, figures = Console(), Table(box=None, show_header=False)
    console.width = console.width if console.is_terminal else 160
    for name, value in summary(report).items():
        figures.add_row(Text(name, "bold"), Text(value, overflow="fold"))
    console.print(figures)
    for title, columns, rows in chain(*tables(report).values()):
        table = Table(box=None, title=title, title_justify="left", title_style="bold underline")
        for name in columns:
            table.add_column(name, overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console.print("", table)
