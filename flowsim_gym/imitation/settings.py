"""The settings of imitation, which are also the options of `flowsim imitate`."""

from dataclasses import dataclass
from typing import Annotated

from flowsim_gym.training.options import AllowTestSplit, OptimiserName, Seed


@dataclass(frozen=True)
class ImitationSettings:
    architecture: Annotated[str, "compact-sparse or compact-dense."] = "compact-sparse"
    steps: Annotated[int, "How many updates.", {"min": 1}] = 15_000
    batch: Annotated[int, "Samples in an update.", {"min": 1}] = 64
    optimiser: OptimiserName = "muon"
    learning_rate: Annotated[float, "The highest rate, which suits either optimiser.", {"min": 0}] = 2e-3
    seed: Seed = 0
    allow_test_split: AllowTestSplit = False
