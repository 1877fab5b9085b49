"""The commands that describe and check things."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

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
    """Test that your own planner is cut cleanly at its latent. Do it before spending hours on encoding."""
    from flowsim_gym.planners.checking import check_planner

    show(check_planner(planner, store, sensors, tolerance, device), as_json)


def info(
    name: Annotated[str | None, Argument(metavar="PATH", help="A store, a planner or a predictor.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Check the installation, or describe a store or a model."""
    if name is None:
        from flowsim_gym.evaluation.installation import check_installation

        show(report := check_installation(device), as_json)
        raise Exit(1 if report["faults"] else 0)
    if device:
        raise BadParameter("It is for checking the installation. Leave it out, or the path.", param_hint="--device")
    from flowsim_gym.evaluation.info import describe

    show(describe(name), as_json)
