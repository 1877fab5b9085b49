"""The command that times things."""

from typing import Annotated

from typer import Option

from flowsim_gym.cli.options import PLANNER, Device, Json, Precision, Scenes, SourceName
from flowsim_gym.cli.report import show
from flowsim_gym.command_line import given


def bench(
    store: Scenes = "builtin:train",
    planner: Annotated[
        str, Option(help="As for drive. Or full-sparse or full-dense: full size, with seeded weights.")
    ] = PLANNER,
    source: SourceName = "flowsim",
    envs: Annotated[
        list[int] | None, Option(min=1, help="A batch size; repeat for more. By default 64 and 512, or 4096 on a GPU.")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            help="A case; repeat for more. single, pettingzoo, numpy, tensors, sb3, ppo, stock-ppo, pettingzoo-batch, "
            "reset, render, score, generate, convert, encode, train or attack. "
            "These run only when named: launches, long-run, traffic, scene-size and worker."
        ),
    ] = None,
    seconds: Annotated[float, Option(help="For each case, and for each thing that it is compared with.")] = 2.0,
    precision: Precision = "auto",
    pool_mb: Annotated[float | None, Option(help="The vector env's memory for scenes. By default 1000.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time every interface. Beside them go the bare networks, and highway-env and NAVSIM's scorer if installed."""
    from flowsim_gym.bench import run
    from flowsim_gym.env.settings import Settings

    settings = Settings(store, planner, source, **given(precision=precision, pool_mb=pool_mb, device=device))
    show(run.bench(settings, envs or (), seconds, only or ()), as_json)
