"""The commands that write stores and checkpoints."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowsim_gym.cli.options import PLANNER, Device, Json, NewStore, PlannerName, Scenes, Seed
from flowsim_gym.cli.report import show
from flowsim_gym.command_line import given
from flowsim_gym.distributed import distributed_context


class DataSet(StrEnum):
    navsim = "navsim"
    nuscenes = "nuscenes"
    av2 = "av2"
    csv = "csv"


def generate(
    store: NewStore,
    scenes: Annotated[int, Option(min=1, help="How many to write.")] = 1000,
    seed: Seed = 100,
    as_json: Json = False,
) -> None:
    """Write synthetic scenes as a store. Seed 0 trained the shipped models, and seed 1 extends builtin:test."""
    from flowsim_gym.world import generator

    show(generator.generate(store, scenes, seed).describe(), as_json)


def convert(
    data_set: DataSet,
    source: Annotated[
        Path,
        Argument(
            metavar="SRC",
            help="The data set's folder. For navsim, also a split under $OPENSCENE_DATA_ROOT. "
            "For csv, the folder of a drive, or a folder of such folders.",
        ),
    ],
    store: NewStore,
    split: Annotated[
        str | None,
        Option(help="nuscenes: train, val, mini, mini_train or mini_val. Others: by default, the logs' folder's name."),
    ] = None,
    scene_filter: Annotated[
        str | None,
        Option("--filter", help="navsim: a scene filter's YAML file, or its name under $NAVSIM_DEVKIT_ROOT."),
    ] = None,
    maps: Annotated[Path | None, Option(help="navsim: nuPlan's maps. By default $NUPLAN_MAPS_ROOT.")] = None,
    workers: Annotated[int | None, Option(min=1, help="navsim: processes. By default, up to one a core.")] = None,
    ego_length_m: Annotated[float | None, Option(help="csv: the ego's length. By default 5.176 m.")] = None,
    ego_width_m: Annotated[float | None, Option(help="csv: the ego's width. By default 2.297 m.")] = None,
    wheelbase_m: Annotated[float | None, Option(help="csv: the ego's wheelbase. By default 60% of its length.")] = None,
    axle_to_centre_m: Annotated[
        float | None, Option(help="csv: from the rear axle to the ego's centre. By default 47% of the wheelbase.")
    ] = None,
    skip_bad_logs: Annotated[
        bool, Option("--skip-bad-logs", help="Finish without the unreadable logs, and list them.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Read NAVSIM, nuScenes, Argoverse 2 or your own drives' CSV files into a store."""
    from flowsim_gym.files import NUSCENES_DEVKIT, require

    options = given(scene_filter=scene_filter, maps=maps, workers=workers, skip_bad_logs=skip_bad_logs or None)
    vehicle = given(
        ego_length_m=ego_length_m, ego_width_m=ego_width_m, wheelbase_m=wheelbase_m, axle_to_centre_m=axle_to_centre_m
    )
    if vehicle and data_set is not DataSet.csv:
        raise typer.BadParameter("The ego's size and wheelbase are for csv alone. Each data set has its own vehicle.")
    if data_set is DataSet.navsim:
        require("navsim", "Reading NAVSIM", "joblib", "pyogrio", "pyproj", "yaml")
        from flowsim_gym.readers.navsim.convert import convert_navsim

        written = convert_navsim(source, store, split=split, **options)
    elif options.keys() - {"skip_bad_logs"}:
        raise typer.BadParameter("--filter, --maps and --workers are for navsim alone.")
    elif data_set is DataSet.nuscenes:
        require("nuscenes", "Reading nuScenes", "nuscenes", then=f"pip install --no-deps {NUSCENES_DEVKIT}")
        from flowsim_gym.readers.nuscenes.convert import convert_nuscenes

        written = convert_nuscenes(source, store, split, **options)
    elif data_set is DataSet.csv:
        from flowsim_gym.readers.csv.convert import convert_csv

        written = convert_csv(source, store, split, **vehicle, **options)
    else:
        from flowsim_gym.readers.av2 import convert_av2

        written = convert_av2(source, store, split, **options)
    show(written.describe(), as_json)


def encode(
    store: Scenes,
    planner: PlannerName = PLANNER,
    sensors: Annotated[
        Path | None, Option(help="The split's sensor files. By default, where the data set had them.")
    ] = None,
    batch: Annotated[int | None, Option(min=1, help="Frames at a time. By default 32 real ones on a GPU.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Threads that read sensor files.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Add a planner's latents to a store. Run again, it adds the frames whose sensor files have arrived since."""
    from flowsim_gym.evaluation.info import describe_latents
    from flowsim_gym.planners.encoding import describe_gaps, encode_store
    from flowsim_gym.planners.loading import load_planner
    from flowsim_gym.sim.kernels import choose_device
    from flowsim_gym.world.opening import open_scenes

    with distributed_context() as dist:
        scenes, loaded = open_scenes(store), load_planner(planner)
        latents = encode_store(scenes, loaded, choose_device(device), sensors, batch, workers, dist)
    report = {"store": store, "origin": scenes.origin, "planner": planner, "encoder": loaded.fingerprint}
    show(report | describe_latents(latents) | describe_gaps(latents, loaded, sensors), as_json)


def export(
    planner: Annotated[str, Argument(metavar="PLANNER", help="A fine-tuned TransFuser, or FILE.py:FUNCTION.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The .ckpt file to write.")],
    as_json: Json = False,
) -> None:
    """Write a planner as a checkpoint that NAVSIM's own agent loads."""
    from flowsim_gym.planners.lightning import export_planner
    from flowsim_gym.planners.loading import load_planner

    export_planner(loaded := load_planner(planner), out)
    show({"planner": planner, "encoder": loaded.fingerprint, "checkpoint": str(out)}, as_json)
