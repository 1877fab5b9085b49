"""The command that times things."""

from typing import Annotated

from typer import Option

from flowsim_gym.cli.options import PLANNER, Device, Json, PlannerName, Scenes, SourceName, given
from flowsim_gym.cli.report import show


def bench(
    store: Scenes = "builtin:train",
    planner: PlannerName = PLANNER,
    source: SourceName = "flowsim",
    envs: Annotated[
        list[int] | None, Option(min=1, help="A batch size; repeat for more. By default 64 and 512.")
    ] = None,
    seconds: Annotated[float, Option(help="For each case.")] = 5.0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time the single env, the vector envs and score_plans, and highway-env where it is installed."""
    from flowsim_gym.evaluation import bench as timing

    chosen = given(batches=envs or None, seconds=seconds, scenes=store, planner=planner, source=source, device=device)
    show(timing.bench(**chosen), as_json)
