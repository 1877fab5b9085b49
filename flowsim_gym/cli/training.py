"""The commands that train models."""

from typing import Annotated

from typer import Option

from flowsim_gym.cli.options import (
    PLANNER,
    AllowTest,
    Batch,
    Device,
    Json,
    NewModel,
    PlannerName,
    Precision,
    Scenes,
    Seed,
    Steps,
    given,
)
from flowsim_gym.cli.report import show
from flowsim_gym.distributed import distributed_context


def imitate(
    store: Scenes,
    out: NewModel,
    architecture: Annotated[str, Option(help="compact-sparse or compact-dense.")] = PLANNER,
    steps: Steps = None,
    batch: Batch = None,
    allow_test_split: AllowTest = False,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train a compact planner by imitating the expert."""
    from flowsim_gym.imitation import dagger
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.opening import open_scenes

    settings = dagger.ImitationSettings(
        architecture, **given(steps=steps, batch=batch, seed=seed), allow_test_split=allow_test_split
    )
    losses = dagger.imitate(open_scenes(store), out.expanduser(), settings, choose_device(device))
    show({"scenes": store, "planner": str(out), "losses": losses}, as_json)


def train(
    store: Scenes,
    out: NewModel,
    planner: PlannerName = PLANNER,
    recipe: Annotated[str, Option(help="default, or paper for the paper's plain one.")] = "default",
    architecture: Annotated[
        str | None, Option(help="sparse (a flow) or dense (a U-Net). By default, sparse up to 256 cells.")
    ] = None,
    preset: Annotated[str | None, Option(help="compact or full. By default, full from 128 channels on.")] = None,
    association: Annotated[bool, Option(help="Pair each agent with itself at the anchor.")] = True,
    steps: Steps = None,
    batch: Batch = None,
    width: Annotated[int | None, Option(help="Channels of the flow, or of the U-Net's finest scale.")] = None,
    blocks: Annotated[int | None, Option(help="The flow's blocks, or the U-Net's halvings.")] = None,
    passes: Annotated[int | None, Option(help="Steps of the flow for one latent. By default 1.")] = None,
    learning_rate: Annotated[float | None, Option(help="By default, the preset's.")] = None,
    min_gap_s: Annotated[float | None, Option(help="Least time from anchor to target. By default -8.")] = None,
    max_gap_s: Annotated[float | None, Option(help="Most time from anchor to target. By default 8.")] = None,
    salience_weight: Annotated[
        float | None, Option(help="Weight of errors that move the plan. By default 3, or 0 for a worker.")
    ] = None,
    swap_share: Annotated[
        float | None, Option(help="Share of samples that get another's anchor. By default 0.2.")
    ] = None,
    validation_share: Annotated[float | None, Option(help="Share of the logs to hold out. By default 0.05.")] = None,
    precision: Precision = "auto",
    pool_mb: Annotated[float | None, Option(help="Memory for data; a larger store streams. By default 4000.")] = None,
    allow_test_split: AllowTest = False,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Fit a predictor to a store's encoded frames. TensorBoard can read OUT.tensorboard."""
    tuning = given(**locals())
    from flowsim_gym.latent.recipes import training_settings
    from flowsim_gym.latent.training import train_predictor
    from flowsim_gym.planners.loading import load_planner
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.opening import open_scenes

    for name in ("store", "out", "planner", "device", "as_json"):
        tuning.pop(name, None)
    with distributed_context() as dist:
        loaded, where = load_planner(planner), choose_device(device)
        settings = training_settings(loaded, **tuning)
        report = train_predictor(open_scenes(store), loaded, out.expanduser(), settings, where, dist)
    show({"scenes": store, "planner": planner, "predictor": str(out), "recipe": recipe} | report, as_json)
