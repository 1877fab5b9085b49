"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

STORES = "A store of scenes: its folder, builtin:train or builtin:test. Or a weighted mixture of stores, as a=3,b=1."
Scenes = Annotated[str, Argument(metavar="STORE", help=STORES)]
NewStore = Annotated[Path, Argument(metavar="STORE", help="The folder to write. An unfinished one is resumed.")]
PLANNERS = (
    "compact-sparse, compact-sparse-rl or compact-dense, which are shipped; transfuser or ltf; a checkpoint; "
    "FILE.py:FUNCTION; or a worker's .toml file."
)
PlannerName = Annotated[str, Option(help=PLANNERS)]
SOURCES = (
    "Where latents come from: flowsim (the shipped predictor), a predictor's path, sensor (the true ones), "
    "or a baseline: warp, copy."
)
SourceName = Annotated[str, Option(help=SOURCES)]
Protocol = Annotated[
    str | None,
    Option(
        help="What each latent is predicted from: nearest (the closest logged frame; the default), anchored "
        "(the first frame) or autoregressive (the last latent)."
    ),
]
Traffic = Annotated[
    str | None,
    Option(help="Other road users: reactive (the default), log, or for drive a TrafficModel's FILE.py:FUNCTION."),
]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, CUDA where it works.")]
Precision = Annotated[str, Option(help="float32, bfloat16, or auto: bfloat16 on GPUs that have it.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Fixes all that is random.")]
Duration = Annotated[float | None, Option(help="Seconds in an episode. By default drawn from 4 to 8.")]
Filmed = Annotated[int, Option(min=1, max=50, help="How many episodes to film.")]
Report = Annotated[Path | None, Option(help="An .html file to write, with tables, plots and episodes to play.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
PLANNER = "compact-sparse"
