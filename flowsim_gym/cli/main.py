"""The `flowsim` command. Commands import what they need when they run, so that `--help` is quick."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowsim_gym.cli import bench, check, data, training
from flowsim_gym.cli.options import (
    PLANNER,
    Count,
    Device,
    Filmed,
    Json,
    PlannerName,
    Protocol,
    Report,
    Scenes,
    Seed,
    SourceName,
    Traffic,
    given,
)
from flowsim_gym.cli.report import show
from flowsim_gym.errors import FlowSimError
from flowsim_gym.progress import running
from flowsim_gym.team import check_alone, joined

app = typer.Typer(
    help="Closed-loop driving on a planner's own latents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long option names short
    pretty_exceptions_enable=False,
)


@app.callback()
def _begin(context: typer.Context) -> None:
    command = f"flowsim {context.invoked_subcommand}"
    if context.invoked_subcommand not in ("train", "encode", "drive", "attack"):
        check_alone(command)
    context.with_resource(running(command))


@app.command()
def demo(
    video: Annotated[
        Path | None, Option(help="By default the first free name of demo.mp4, demo-2.mp4 and so on.")
    ] = None,
    episodes: Count = 100,
    filmed: Filmed = 6,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Drive the built-in test scenes on predicted latents, print a summary and write a video."""
    from flowsim_gym.env.settings import Settings
    from flowsim_gym.evaluation.drive import drive
    from flowsim_gym.evaluation.film import film
    from flowsim_gym.files import free_path
    from flowsim_gym.viz.video import check_video

    check_video(video := video.expanduser() if video else free_path(Path("demo.mp4")))
    settings = Settings("builtin:test", horizon_s=8.0, device=device)
    report = drive(settings, episodes, seed, scored=False)
    film(settings, video, range(min(filmed, episodes)), seed)
    report = {key: value for key, value in report.items() if not key.startswith(("pdms", "worst"))}
    show(report | {"video": str(video)}, as_json)


for command in (data.generate, data.convert, data.encode, training.imitate, training.train, data.export, check.info):
    app.command()(command)
app.command()(check.check)


@app.command()
def agreement(
    store: Scenes,
    planner: PlannerName = PLANNER,
    source: Annotated[
        list[str] | None,
        Option(help="flowsim, a predictor's path, or a folder of latents as SCENE/FRAME.npy. Repeat to compare."),
    ] = None,
    horizon_s: Annotated[
        list[float] | None, Option(help="Time since the anchor; repeat for more. By default, the paper's.")
    ] = None,
    anchors: Annotated[int, Option(min=2, help="How many to sample, at most.")] = 1000,
    episodes: Annotated[int, Option(min=0, help="For each policy in closed loop; 0 leaves that out.")] = 1000,
    episode_s: Annotated[float | None, Option(help="By default drawn from 4 to 8 s.")] = None,
    only_on_log: Annotated[bool, Option("--only-on-log", help="Leave out all that needs the built-in sensor.")] = False,
    plot: Annotated[Path | None, Option(help="A .png, .svg or .pdf file to write.")] = None,
    report: Report = None,
    filmed: Filmed = 6,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Compare what the heads decode from predicted and real latents: on the log, off it, and in closed loop."""
    from flowsim_gym.evaluation.agreement import report as evaluation
    from flowsim_gym.viz.agreement import check_plot, plot_agreement

    if plot:
        check_plot(plot := plot.expanduser())
    chosen = given(sources=source or None, horizons_s=horizon_s or None, episode_s=episode_s, device=device)
    chosen |= {"anchors": anchors, "episodes": episodes, "only_on_log": only_on_log, "seed": seed}
    show(figures := evaluation.agreement(store, planner, html=report, filmed=filmed, **chosen), as_json)
    if plot:
        plot_agreement(figures, plot)


@app.command()
def drive(
    store: Scenes,
    planner: PlannerName = PLANNER,
    source: SourceName = "flowsim",
    driver: Annotated[
        str, Option(help="planner, or a baseline: expert, log, constant-velocity, other-latent.")
    ] = "planner",
    protocol: Protocol = None,
    traffic: Traffic = None,
    reward: Annotated[str, Option(help="dense, pdms or epdms.")] = "dense",
    horizon_s: Annotated[float | None, Option(help="By default drawn from 4 to 8 s.")] = None,
    episodes: Annotated[int | None, Option(min=1, help="By default 1,000.")] = None,
    adversary: Annotated[str | None, Option(help="A learned adversary that takes over an agent.")] = None,
    against: Annotated[str | None, Option(help="Another planner, to compare with on the same episodes.")] = None,
    against_source: Annotated[str | None, Option(help="Its source, if its encoder is another.")] = None,
    video: Annotated[Path | None, Option(help="An .mp4 file to write, of the worst episodes.")] = None,
    report: Report = None,
    filmed: Filmed = 6,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="By default 0.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Evaluate a planner in closed loop. A store from `flowsim attack` is replayed as it was found."""
    from flowsim_gym.env.settings import read_settings
    from flowsim_gym.evaluation import drive as evaluation

    chosen = given(protocol=protocol, traffic=traffic, horizon_s=horizon_s, adversary=adversary, device=device)
    settings = read_settings(scenes=store, planner=planner, source=source, reward=reward, **chosen)
    rival = replace(settings, planner=against, source=against_source or source) if against else None
    video, report = (path and path.expanduser() for path in (video, report))
    with joined() as team:
        figures = evaluation.drive(settings, episodes, seed, driver, rival, video, filmed, team=team, html=report)
    show(figures, as_json)


@app.command()
def attack(
    store: Scenes,
    out: Annotated[Path, Argument(metavar="OUT", help="The store to write. A killed search is resumed.")],
    planner: PlannerName = PLANNER,
    source: Annotated[str, Option(help="flowsim, or a predictor's path.")] = "flowsim",
    protocol: Protocol = None,
    traffic: Traffic = None,
    horizon_s: float = 6.0,
    rollouts: Annotated[int, Option(min=2, help="The most for each scene.")] = 256,
    starts: Annotated[int, Option(min=1, max=32, help="How many of a scene's anchors to try.")] = 4,
    scenes: Annotated[int | None, Option(min=1, help="Attack only this many, evenly spread.")] = None,
    search: Annotated[str, Option(help="guided, or the baseline: random.")] = "guided",
    adversary: Annotated[str | None, Option(help="A learned adversary, to play once at each start instead.")] = None,
    video: Annotated[Path | None, Option(help="An .mp4 file to write, of crashes and their escapes.")] = None,
    report: Report = None,
    filmed: Filmed = 6,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find scenes in which a planner crashes, by its own fault, and the expert would not."""
    from flowsim_gym.adversary import attack as campaign
    from flowsim_gym.adversary.search import Budget
    from flowsim_gym.env.settings import Settings

    chosen = given(protocol=protocol, traffic=traffic, adversary=adversary, device=device)
    settings = Settings(store, planner, source, horizon_s=horizon_s, **chosen)
    budget = Budget(rollouts, starts, scenes, search, seed)
    video, report = (path and path.expanduser() for path in (video, report))
    with joined() as team:
        figures = campaign.attack(settings, out.expanduser(), budget, video, filmed, team, report)
    show(figures, as_json)


@app.command()
def score(
    store: Scenes,
    planner: PlannerName = PLANNER,
    driver: Annotated[str, Option(help="planner, log (the human) or constant-velocity.")] = "planner",
    csv: Annotated[Path | None, Option(help="A file to write, with a row for each token and NAVSIM's columns.")] = None,
    metric: Annotated[str, Option(help="The CSV's: pdms as in NAVSIM v1.1, or epdms as in v2.2.")] = "pdms",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Evaluate a planner in open loop on real latents, as NAVSIM does."""
    from flowsim_gym.evaluation import open_loop

    show(open_loop.score(store, planner, driver, csv and csv.expanduser(), metric, device), as_json)


app.command()(bench.bench)


def main() -> None:
    try:
        app()
    except (FlowSimError, OSError) as error:
        sys.exit(f"Error: {error}")
