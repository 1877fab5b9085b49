"""The commands that describe and check things."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowsim_gym.cli.options import PLANNER, Device, Json, PlannerName, Scenes
from flowsim_gym.cli.report import show


def check(
    store: Scenes,
    planner: PlannerName = PLANNER,
    sensors: Annotated[Path | None, Option(help="The sensor files. By default, where the data set had them.")] = None,
    tolerance: Annotated[
        float | None, Option(help="A share of each output's largest value. By default 1e-4, or 3e-3 on a GPU.")
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Test that a planner is cut cleanly at its latent, before spending hours on encoding."""
    from flowsim_gym.planners.checking import check_planner

    show(check_planner(planner, store, sensors, tolerance, device), as_json)


def info(
    name: Annotated[str, Argument(metavar="PATH", help="A store, a planner or a predictor.")], as_json: Json = False
) -> None:
    """Describe a store or a model."""
    from flowsim_gym.evaluation.info import describe

    show(describe(name), as_json)
