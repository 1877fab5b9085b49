"""A report as one HTML file, which loads nothing from elsewhere."""

import hashlib
import io
import json
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from flowsim_gym.files import write_new
from flowsim_gym.viz.lettering import escaped
from flowsim_gym.viz.output import check_output
from flowsim_gym.viz.plots import Plot, draw
from flowsim_gym.viz.scene import LEGEND
from flowsim_gym.viz.tables import summary, tables


class Still(NamedTuple):
    picture: np.ndarray  # (448, 448, 3), uint8; a photograph is twice as wide
    note: str = ""
    ending: str = ""
    failed: bool = False


class Clip(NamedTuple):
    """One episode on a page. Its tracks play side by side, and a short one waits at its end."""

    title: str
    facts: dict[str, Any]
    tracks: dict[str, list[Still]]
    opening: int  # the step that shows until it is played


class Reel(NamedTuple):
    title: str
    about: str
    clips: Iterable[Clip]  # drawn one at a time, as the page is written


@dataclass(frozen=True)
class Page:
    command: str
    title: str
    setup: dict[str, Any]  # the scenes, planner, source, traffic and so on
    caveat: str  # what is synthetic
    headlines: dict[str, str]  # a figure's first word is set large
    reels: list[Reel]
    plots: dict[str, Plot]
    report: dict[str, Any]
    notes: dict[str, str]  # on the report's tables, by key


def check_page(path: Path) -> None:
    check_output(path, "report", (".html", ".htm"))


def write_page(path: Path, page: Page) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("flowsim_gym.viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"escaped": escaped, "summary": summary, "tables": tables, "webp": _webp, "svg": _svg}
    script = templates.get_template("player.js").render()
    html = templates.get_template("page.html").render(
        page=page,
        legend=LEGEND,
        version=version("flowsim-gym"),
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        figures=_address("application/json", json.dumps(page.report, indent=2).encode()),
    )
    write_new(path, html.encode())


def _webp(picture: np.ndarray) -> str:
    Image.fromarray(picture).save(file := io.BytesIO(), "webp", quality=85, method=2)
    return _address("image/webp", file.getvalue())


def _svg(plot: Plot) -> str:
    return _address("image/svg+xml", draw([plot], "svg"))


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"
