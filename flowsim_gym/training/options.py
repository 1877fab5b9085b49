"""The settings that every trainer has, with their help. This imports no torch, so that `--help` is quick."""

from typing import Annotated, Literal

AllowTestSplit = Annotated[bool, "Train even on logs of a validation, test or unknown split."]
OptimiserName = Annotated[Literal["muon", "adamw"], "What updates the weights."]
Seed = Annotated[int, "Fixes all that is random.", {"min": 0, "max": 2**32 - 1}]
