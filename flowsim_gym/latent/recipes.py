"""The settings of a predictor's training, and the presets and recipes that fill them in."""

import math
from dataclasses import dataclass, fields
from typing import Any

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.inference.backends import PRECISIONS
from flowsim_gym.planners.base import Planner, latent_space
from flowsim_gym.planners.latent_spec import Grid, LatentSpace, Part, Tokens
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import MAX_STEPS

MOST_SPARSE_CELLS, FEWEST_FULL_CHANNELS = 256, 128

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "compact": {
        "sparse": dict(width=64, blocks=3, attention_every=3, agents=24, steps=24_000, batch=64, learning_rate=6e-3),
        "dense": dict(width=32, blocks=2, agents=24, steps=16_000, batch=16, learning_rate=6e-3),
    },
    "full": {
        "sparse": dict(width=256, blocks=6, agents=48, steps=40_000, batch=128, learning_rate=1e-3),
        "dense": dict(width=112, blocks=3, agents=96, steps=48_000, batch=8, learning_rate=1e-3),
    },
}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    # The paper gives no number of passes.
    "paper": dict(
        aligned=False, attention_every=1, passes=4, min_gap_s=0.5, max_gap_s=4.0, salience_weight=0.0, swap_share=0.0
    ),
}


@dataclass(frozen=True)
class TrainingSettings:
    """Make one with `training_settings`. `network.Sizes` describes the fields that it shares.

    The architecture, its width and its blocks are those for the largest part of the latent.
    """

    architecture: str
    width: int
    blocks: int
    agents: int
    steps: int
    batch: int
    learning_rate: float
    attention_every: int = 1
    passes: int = 1
    association: bool = True
    aligned: bool = True
    min_gap_s: float = -8.0  # from the anchor to the target; below 0, the anchor is the later frame
    max_gap_s: float = 8.0
    # Of the loss that favours what moves the plan, beside plain L1. None is 3, or 0 if the planner has no gradient.
    salience_weight: float | None = None
    swap_share: float = 0.2  # of samples get another's anchor, which teaches that the conditions come first
    validation_share: float = 0.05  # of the logs
    precision: str = "auto"
    pool_mb: float = 4000.0
    seed: int = 0
    allow_test_split: bool = False
    preset: str = "compact"

    def __post_init__(self) -> None:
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

    def network_for(self, part: Part, space: LatentSpace) -> dict[str, Any]:
        """Return the sizes for one part. A part that suits the other architecture gets that one's preset."""
        names = "architecture", "width", "blocks", "attention_every", "passes", "association", "aligned"
        sizes = {name: getattr(self, name) for name in names}
        if (architecture := architecture_for(part)) != self.architecture and part != largest_part(space):
            preset = PRESETS[self.preset][architecture]
            sizes |= {"architecture": architecture, "width": preset["width"], "blocks": preset["blocks"]}
        # The agents reach a grid in the picture too, but any other part only through attention.
        return sizes if isinstance(part, Grid) else sizes | {"attention_every": 1}


def architecture_for(part: Part) -> str:
    """Return the architecture that suits one part of a latent. Only a flow has no notion of neighbouring cells."""
    return "sparse" if isinstance(part, Tokens) or math.prod(part.image_shape[1:]) <= MOST_SPARSE_CELLS else "dense"


def largest_part(space: LatentSpace) -> Part:
    return max(space.parts.values(), key=lambda part: math.prod(part.shape))


def training_settings(
    planner: Planner, preset: str | None = None, recipe: str = "default", **given: Any
) -> TrainingSettings:
    """What is `given` wins over the recipe, and that over the preset. The latent's largest part decides the rest."""
    largest = largest_part(latent_space(planner))
    preset = preset or ("full" if largest.image_shape[0] >= FEWEST_FULL_CHANNELS else "compact")
    architecture = given.setdefault("architecture", architecture_for(largest))
    names: list[tuple[str, str, Any]] = [
        ("preset", preset, PRESETS),
        ("recipe", recipe, RECIPES),
        ("architecture", architecture, PRESETS["full"]),
        *(("setting", name, [field.name for field in fields(TrainingSettings)]) for name in given),
    ]
    for what, name, known in names:
        if name not in known:
            raise unknown(what, name, known)
    if architecture == "dense" and given.get("passes", 1) != 1:
        raise InputError("The dense predictor is not a flow, so it takes one pass. Leave out passes.")
    if architecture == "dense" and isinstance(largest, Tokens):
        raise InputError("The dense predictor would take tokens for a map. Choose the architecture 'sparse'.")
    return TrainingSettings(**PRESETS[preset][architecture] | RECIPES[recipe] | given, preset=preset)
