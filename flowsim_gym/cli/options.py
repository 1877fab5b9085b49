"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Scenes = Annotated[str, Argument(metavar="STORE", help="A store's path, builtin:train or builtin:test.")]
NewStore = Annotated[Path, Argument(metavar="STORE", help="The folder to write. An unfinished one is resumed.")]
NewModel = Annotated[Path, Argument(metavar="OUT", help="The .safetensors file to write. A killed run is resumed.")]
PlannerName = Annotated[
    str, Option(help="A shipped planner, transfuser, ltf, a checkpoint, FILE.py:FUNCTION, or a worker's .toml file.")
]
SourceName = Annotated[str, Option(help="flowsim, warp, copy, sensor, or a predictor's path.")]
Protocol = Annotated[str | None, Option(help="nearest (the default), anchored or autoregressive.")]
Traffic = Annotated[str | None, Option(help="reactive (the default) or log.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, CUDA where it works.")]
Precision = Annotated[str, Option(help="float32, bfloat16, or auto: bfloat16 on GPUs that have it.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1)]
Count = Annotated[int, Option(min=1)]
Filmed = Annotated[int, Option(min=1, max=50, help="How many episodes to film.")]
Report = Annotated[Path | None, Option(help="An .html file to write, with tables, plots and episodes to play.")]
Tuning = Annotated[int | None, Option(min=1, help="By default, as for the shipped weights or the preset.")]
AllowTest = Annotated[bool, Option("--allow-test-split", help="Train even on a store of a validation or test split.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
PLANNER = "compact-sparse"


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
