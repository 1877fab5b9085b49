"""The `flowsim` command. Commands import what they need when they run, so that `--help` is quick."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from flowsim_gym.cli.report import show
from flowsim_gym.errors import FlowSimError

app = typer.Typer(
    help="Closed-loop driving on a planner's own latents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Scenes = Annotated[str, Argument(metavar="STORE", help="A store's path, builtin:train or builtin:test.")]
NewStore = Annotated[Path, Argument(metavar="STORE", help="The folder to write. An unfinished one is resumed.")]
NewModel = Annotated[Path, Argument(metavar="OUT", help="The .safetensors file to write. A killed run is resumed.")]
PlannerName = Annotated[str, Option(help="A shipped planner, or a checkpoint's path.")]
SourceName = Annotated[str, Option(help="flowsim, copy, sensor, or a predictor's path.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, CUDA where it works.")]
Seed = Annotated[int, Option(min=0)]
Count = Annotated[int, Option(min=1)]
Tuning = Annotated[int | None, Option(min=1, help="By default, as for the shipped weights.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
PLANNER = "compact-sparse"


class DataSet(StrEnum):
    av2 = "av2"


@app.command()
def demo(
    video: Annotated[
        Path | None, Option(help="By default the first free name of demo.mp4, demo-2.mp4 and so on.")
    ] = None,
    episodes: Count = 100,
    filmed: Annotated[int, Option(min=1, max=50, help="How many of the episodes go in the video.")] = 6,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Drive the built-in test scenes on predicted latents, print a summary and write a video."""
    from flowsim_gym.env.settings import Settings
    from flowsim_gym.evaluation.demo import film
    from flowsim_gym.evaluation.drive import drive
    from flowsim_gym.files import check_free, free_path

    video = video.expanduser() if video else free_path(Path("demo.mp4"))
    if video.suffix.lower() != ".mp4":
        raise typer.BadParameter("The video is an MP4, so its name must end in .mp4.", param_hint="--video")
    check_free(video)
    settings = Settings("builtin:test", horizon_s=8.0, device=device)
    report = drive(settings, episodes, seed)
    film(settings, video, min(filmed, episodes), seed)
    show(report | {"video": str(video)}, as_json)


@app.command()
def generate(store: NewStore, scenes: Count = 1000, seed: Seed = 0, as_json: Json = False) -> None:
    """Write synthetic scenes. Seed 0 extends builtin:train and seed 1 builtin:test."""
    from flowsim_gym.world import generator

    show(generator.generate(store, scenes, seed).describe(), as_json)


@app.command()
def convert(
    data_set: DataSet,
    source: Annotated[Path, Argument(metavar="SRC", help="The data set's folder.")],
    store: NewStore,
    split: Annotated[str, Option(help="A label to record, such as train or val.")] = "unspecified",
    as_json: Json = False,
) -> None:
    """Read a data set into a store."""
    from flowsim_gym.scenes.av2 import convert_av2

    show({DataSet.av2: convert_av2}[data_set](source, store, split).describe(), as_json)


@app.command()
def encode(store: Scenes, planner: PlannerName = PLANNER, device: Device = None, as_json: Json = False) -> None:
    """Add a planner's latents to a store."""
    from flowsim_gym.planners.checkpoints import load_planner
    from flowsim_gym.planners.encoding import encode_store
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.generator import open_scenes

    loaded, where = load_planner(planner), choose_device(device)
    latents = encode_store(open_scenes(store), loaded, where)
    frames = sum(int(mask.sum()) for mask in latents.encoded)
    show(
        latents.store.describe() | {"planner": planner, "encoder": loaded.fingerprint, "encoded_frames": frames},
        as_json,
    )


@app.command()
def imitate(
    store: Scenes,
    out: NewModel,
    steps: Tuning = None,
    batch: Tuning = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train a compact-sparse planner by imitating the expert."""
    from flowsim_gym.planners import imitation
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.generator import open_scenes

    settings = imitation.ImitationSettings(**_given(steps=steps, batch=batch, seed=seed))
    losses = imitation.imitate(open_scenes(store), out.expanduser(), settings, choose_device(device))
    show({"scenes": store, "planner": str(out), "losses": losses}, as_json)


@app.command()
def train(
    store: Scenes,
    out: NewModel,
    planner: PlannerName = PLANNER,
    steps: Tuning = None,
    batch: Tuning = None,
    width: Tuning = None,
    blocks: Tuning = None,
    passes: Tuning = None,
    plan_weight: Annotated[float | None, Option(min=0, help="Of the loss through the frozen heads; 0 is off.")] = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Fit a predictor to a store's encoded frames."""
    from flowsim_gym.latent.training import TrainingSettings, train_predictor
    from flowsim_gym.planners.checkpoints import load_planner
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.generator import open_scenes

    given = _given(
        steps=steps, batch=batch, width=width, blocks=blocks, passes=passes, plan_weight=plan_weight, seed=seed
    )
    settings, loaded, where = TrainingSettings(**given), load_planner(planner), choose_device(device)
    losses = train_predictor(open_scenes(store), loaded, out.expanduser(), settings, where)
    show({"scenes": store, "planner": planner, "predictor": str(out), "losses": losses}, as_json)


@app.command()
def agreement(
    store: Scenes,
    planner: PlannerName = PLANNER,
    source: SourceName = "flowsim",
    anchors: Count = 1000,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Compare the plans from predicted latents with those from real ones, on the log."""
    from flowsim_gym.env.settings import Settings
    from flowsim_gym.evaluation.agreement import plan_agreement

    show(plan_agreement(Settings(store, planner, source, device=device), anchors, seed), as_json)


@app.command()
def drive(
    store: Scenes,
    planner: PlannerName = PLANNER,
    source: SourceName = "flowsim",
    driver: Annotated[
        str, Option(help="planner, or a baseline: expert, log, constant-velocity, other-latent.")
    ] = "planner",
    protocol: Annotated[str, Option(help="nearest or anchored.")] = "nearest",
    traffic: Annotated[str, Option(help="reactive or log.")] = "reactive",
    reward: Annotated[str, Option(help="dense, pdms or epdms.")] = "dense",
    horizon_s: Annotated[float | None, Option(help="By default drawn from 4 to 8 s.")] = None,
    episodes: Count = 1000,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Evaluate a planner in closed loop."""
    from flowsim_gym.env.settings import Settings
    from flowsim_gym.evaluation import drive as evaluation

    settings = Settings(store, planner, source, protocol, traffic, reward, **_given(horizon_s=horizon_s, device=device))
    show(evaluation.drive(settings, episodes, seed, driver), as_json)


@app.command()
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
    """Time the single env, the vector env and score_plans, and highway-env where it is installed."""
    from flowsim_gym.evaluation import bench as timing

    given = _given(batches=envs or None, seconds=seconds, scenes=store, planner=planner, source=source, device=device)
    show(timing.bench(**given), as_json)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def main() -> None:
    try:
        app()
    except (FlowSimError, OSError) as error:
        sys.exit(f"Error: {error}")
