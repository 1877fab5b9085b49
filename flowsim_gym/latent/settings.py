"""The settings of a predictor's training, which are also the options of `flowsim train`."""

import math
from dataclasses import dataclass
from typing import Annotated

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.training.options import AllowTestSplit, OptimiserName, Seed


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """Make one with `recipes.training_settings`, which takes the fields that have no default here from a preset.

    The architecture, its width and its blocks are those for the largest part of the latent.
    """

    preset: Annotated[str, "compact or full. By default, full from 128 channels on."]
    architecture: Annotated[str, "sparse (a flow) or dense (a U-Net). By default, sparse up to 256 cells."]
    width: Annotated[int, "Channels of the flow, or of the U-Net's finest scale."]
    blocks: Annotated[int, "The flow's blocks, or the U-Net's halvings."]
    agents: Annotated[int, "How many of the nearest agents the predictor is given."]
    attention_every: Annotated[int, "One in this many of the flow's blocks attends; some presets raise it."] = 1
    passes: Annotated[int, "Steps of the flow for one latent."] = 1
    association: Annotated[bool, "Pair each agent with itself at the anchor, as is the default."] = True
    aligned: Annotated[bool, "Let each cell choose how much of the warped anchor to keep, as is the default."] = True
    steps: Annotated[int, "How many updates. By default, the preset's.", {"min": 1}]
    batch: Annotated[int, "Samples in an update. By default, the preset's.", {"min": 1}]
    optimiser: OptimiserName = "muon"
    learning_rate: Annotated[float, "The highest rate. By default, the preset's."]
    min_gap_s: Annotated[float, "Least time from anchor to target; below 0, the anchor is the later frame."] = -8.0
    max_gap_s: Annotated[float, "Most time from anchor to target."] = 8.0
    salience_weight: Annotated[
        float | None, "Weight of errors that move the plan. By default 3, or 0 if the planner has no gradient."
    ] = None
    # Such samples teach the predictor that the conditions come first.
    swap_share: Annotated[float, "Share of samples that get another's anchor."] = 0.2
    validation_share: Annotated[float, "Share of the logs to hold out."] = 0.05
    precision: Annotated[str, "float32, bfloat16, or auto: bfloat16 on GPUs that have it."] = "auto"
    pool_mb: Annotated[float, "Memory for data; a larger store streams."] = 4000.0
    seed: Seed = 0
    allow_test_split: AllowTestSplit = False

    def __post_init__(self) -> None:
        from flowsim_gym.inference.backends import PRECISIONS  # late, since these two would slow `--help`
        from flowsim_gym.scenes.window import MAX_STEPS

        for name in ("width", "blocks", "agents", "steps", "batch", "attention_every", "passes"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InputError(f"{name} must be a whole number of 1 or more, not {value!r}.")
        for name in ("learning_rate", "pool_mb"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} must be a number above 0, not {value!r}.")
        if not 0 <= (self.salience_weight or 0) < math.inf:
            raise InputError(f"salience_weight must be a number of 0 or more, not {self.salience_weight!r}.")
        for name in ("swap_share", "validation_share"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must be at least 0 and below 1, not {value!r}.")
        longest_s = MAX_STEPS * FRAME_S
        if not (-longest_s <= self.min_gap_s <= self.max_gap_s and FRAME_S <= self.max_gap_s <= longest_s):
            raise InputError(
                f"max_gap_s must be from {FRAME_S} to {longest_s:g}, and min_gap_s from {-longest_s:g} to max_gap_s, "
                f"not {self.max_gap_s:g} and {self.min_gap_s:g}."
            )
        if self.precision not in PRECISIONS:
            raise unknown("precision", self.precision, PRECISIONS)
