"""The commands that drive, attack and measure."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowsim_gym.cli.options import (
    PLANNER,
    PLANNERS,
    SOURCES,
    Device,
    Duration,
    Filmed,
    Json,
    PlannerName,
    Precision,
    Protocol,
    Report,
    Scenes,
    Seed,
    Traffic,
)
from flowsim_gym.cli.report import show
from flowsim_gym.command_line import given
from flowsim_gym.distributed import distributed_context


def demo(
    video: Annotated[
        Path | None, Option(help="An .mp4 or .gif file to write. By default demo.mp4, or else demo-2.mp4 and so on.")
    ] = None,
    episodes: Annotated[int, Option(min=1, help="How many to drive.")] = 100,
    filmed: Filmed = 6,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Drive the built-in scenes and write a video. It needs no data set or GPU."""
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


def agreement(
    store: Scenes,
    planner: PlannerName = PLANNER,
    source: Annotated[
        list[str] | None,
        Option(help="flowsim (the default), a predictor's path, or a folder of SCENE/FRAME.npy. Repeat to compare."),
    ] = None,
    horizon_s: Annotated[
        list[float] | None, Option(help="Seconds to predict ahead; repeat for more. By default 0.5 to 4.")
    ] = None,
    anchors: Annotated[int, Option(min=2, help="How many logged frames to predict from, at most.")] = 1000,
    episodes: Annotated[int, Option(min=0, help="For each policy in closed loop, the slow part; 0 skips it.")] = 1000,
    episode_s: Duration = None,
    only_on_log: Annotated[bool, Option("--only-on-log", help="Leave out all that needs the built-in sensor.")] = False,
    plot: Annotated[Path | None, Option(help="A .png, .svg or .pdf file to write.")] = None,
    report: Report = None,
    filmed: Filmed = 6,
    seed: Seed = 0,
    precision: Precision = "auto",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure how far predicted latents can be trusted.

    It compares what the planner's heads decode from them and from real ones: on the log, off it, and in closed loop.
    """
    from flowsim_gym.evaluation.agreement import report as evaluation
    from flowsim_gym.viz.agreement import check_plot, plot_agreement

    if plot:
        check_plot(plot := plot.expanduser())
    chosen = given(
        sources=source or None, horizons_s=horizon_s or None, episode_s=episode_s, precision=precision, device=device
    )
    chosen |= {"anchors": anchors, "episodes": episodes, "only_on_log": only_on_log, "seed": seed}
    show(figures := evaluation.agreement(store, planner, html=report, filmed=filmed, **chosen), as_json)
    if plot:
        plot_agreement(figures, plot)


def drive(
    store: Scenes,
    planner: Annotated[str | None, Option(help=f"{PLANNERS} By default {PLANNER}.")] = None,
    source: Annotated[str | None, Option(help=f"{SOURCES} By default flowsim.")] = None,
    driver: Annotated[
        str, Option(help="Who drives: planner, or a baseline: expert, log, constant-velocity, other-latent.")
    ] = "planner",
    protocol: Protocol = None,
    traffic: Traffic = None,
    reward: Annotated[str, Option(help="What the return sums: dense, or NAVSIM's pdms or epdms.")] = "dense",
    horizon_s: Duration = None,
    episodes: Annotated[int | None, Option(min=1, help="How many to drive. By default 1,000.")] = None,
    adversary: Annotated[str | None, Option(help="A learned adversary's file. It takes over one road user.")] = None,
    against: Annotated[str | None, Option(help="Another planner, to compare with on the same episodes.")] = None,
    against_source: Annotated[str | None, Option(help="That planner's --source, if it needs another.")] = None,
    video: Annotated[Path | None, Option(help="An .mp4 or .gif file to write, of the worst episodes.")] = None,
    report: Report = None,
    filmed: Filmed = 6,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="The first episode's. By default 0.")] = None,
    precision: Precision = "auto",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Evaluate a planner in closed loop.

    A store from `flowsim attack` is replayed: each crash once, and by default with the planner, source, seed, horizon
    and traffic of the search.
    """
    from flowsim_gym.env.settings import read_settings
    from flowsim_gym.evaluation import drive as evaluation

    chosen = given(planner=planner, source=source, protocol=protocol, traffic=traffic, horizon_s=horizon_s)
    chosen |= given(adversary=adversary, precision=precision, device=device)
    settings = read_settings(scenes=store, reward=reward, **chosen)
    rival = replace(settings, planner=against, source=against_source or settings.source) if against else None
    video, report = (path and path.expanduser() for path in (video, report))
    with distributed_context() as dist:
        figures = evaluation.drive(settings, episodes, seed, driver, rival, video, filmed, dist=dist, html=report)
    show(figures, as_json)


def attack(
    store: Scenes,
    out: Annotated[Path, Argument(metavar="OUT", help="The store of crashes to write. A killed search is resumed.")],
    planner: PlannerName = PLANNER,
    source: Annotated[str, Option(help="flowsim (the shipped predictor), or a predictor's path.")] = "flowsim",
    protocol: Protocol = None,
    traffic: Traffic = None,
    horizon_s: Annotated[float, Option(help="Seconds in an episode.")] = 6.0,
    rollouts: Annotated[int, Option(min=2, help="The most episodes to try in a scene.")] = 256,
    starts: Annotated[int, Option(min=1, max=32, help="How many of a scene's frames to start from.")] = 4,
    scenes: Annotated[int | None, Option(min=1, help="How many to attack, evenly spread. By default all.")] = None,
    search: Annotated[str, Option(help="guided, or the baseline: random.")] = "guided",
    adversary: Annotated[
        str | None, Option(help="A learned adversary's file, to play once from each start in place of a search.")
    ] = None,
    video: Annotated[Path | None, Option(help="An .mp4 or .gif file to write, of crashes and escapes.")] = None,
    report: Report = None,
    filmed: Filmed = 6,
    seed: Seed = 0,
    precision: Precision = "auto",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find crashes of a planner that a good driver would avoid.

    It steers one road user of each scene, and keeps a crash if it is the planner's fault and the rule-based expert
    escapes it. Replay them with `flowsim drive OUT`.
    """
    from flowsim_gym.adversary import attack as campaign
    from flowsim_gym.adversary.search import Budget
    from flowsim_gym.env.settings import Settings

    chosen = given(protocol=protocol, traffic=traffic, adversary=adversary, precision=precision, device=device)
    settings = Settings(store, planner, source, horizon_s=horizon_s, **chosen)
    budget = Budget(rollouts, starts, scenes, search, seed)
    video, report = (path and path.expanduser() for path in (video, report))
    with distributed_context() as dist:
        figures = campaign.attack(settings, out.expanduser(), budget, video, filmed, dist, report)
    show(figures, as_json)


def score(
    store: Scenes,
    planner: PlannerName = PLANNER,
    driver: Annotated[str, Option(help="Who drives: planner, log (the human) or constant-velocity.")] = "planner",
    csv: Annotated[Path | None, Option(help="A file to write, with a row for each token and NAVSIM's columns.")] = None,
    metric: Annotated[str, Option(help="The CSV's score: pdms as in NAVSIM v1.1, or epdms as in v2.2.")] = "pdms",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Evaluate a planner in open loop, as NAVSIM does. It plans once from each real latent."""
    from flowsim_gym.evaluation import open_loop

    show(open_loop.score(store, planner, driver, csv and csv.expanduser(), metric, device), as_json)
