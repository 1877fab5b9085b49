"""The commands that train models. Most of their options are the fields of their settings."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flowsim_gym.cli.options import PLANNER, Device, Json, PlannerName, Scenes
from flowsim_gym.cli.report import show
from flowsim_gym.command_line import given, options_from
from flowsim_gym.distributed import distributed_context
from flowsim_gym.imitation.settings import ImitationSettings
from flowsim_gym.latent.settings import TrainingSettings

NewModel = Annotated[Path, Argument(metavar="OUT", help="The .safetensors file to write. A killed run is resumed.")]


@options_from(ImitationSettings)
def imitate(store: Scenes, out: NewModel, device: Device = None, as_json: Json = False, **options: Any) -> None:
    """Train a compact planner by imitating the expert."""
    from flowsim_gym.imitation import dagger
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.opening import open_scenes

    settings = ImitationSettings(**given(**options))
    losses = dagger.imitate(open_scenes(store), out.expanduser(), settings, choose_device(device))
    show({"scenes": store, "planner": str(out), "losses": losses}, as_json)


@options_from(TrainingSettings)
def train(
    store: Scenes,
    out: NewModel,
    planner: PlannerName = PLANNER,
    recipe: Annotated[str, Option(help="default, or paper for the paper's plain one.")] = "default",
    device: Device = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a predictor to a store's encoded frames. TensorBoard can read OUT.tensorboard."""
    from flowsim_gym.latent.recipes import training_settings
    from flowsim_gym.latent.training import train_predictor
    from flowsim_gym.planners.loading import load_planner
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.opening import open_scenes

    with distributed_context() as dist:
        loaded, where = load_planner(planner), choose_device(device)
        settings = training_settings(loaded, recipe=recipe, **given(**options))
        report = train_predictor(open_scenes(store), loaded, out.expanduser(), settings, where, dist)
    show({"scenes": store, "planner": planner, "predictor": str(out), "recipe": recipe} | report, as_json)
