"""Fills in a predictor's training settings: a preset sets its size, and `--recipe` its method."""

import math
from dataclasses import fields
from typing import Any

from flowsim_gym.errors import InputError, unknown
from flowsim_gym.latent.settings import TrainingSettings
from flowsim_gym.planners.base import Planner, latent_space
from flowsim_gym.planners.latent_spec import Grid, LatentSpace, Part, Tokens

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


def network_sizes(settings: TrainingSettings, part: Part, space: LatentSpace) -> dict[str, Any]:
    """Return the sizes of one part's network. A part that suits the other architecture gets that one's preset."""
    names = "architecture", "width", "blocks", "attention_every", "passes", "association", "aligned"
    sizes = {name: getattr(settings, name) for name in names}
    if (architecture := architecture_for(part)) != settings.architecture and part != largest_part(space):
        preset = PRESETS[settings.preset][architecture]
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
    """Return settings in which `given` wins over the recipe, and that over the preset that suits the planner."""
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
