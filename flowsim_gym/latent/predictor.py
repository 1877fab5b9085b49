"""The interface of whatever predicts latents, and the two baselines that need no training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from flowsim_gym.latent.conditions import Calibration, Condition, Conditions, ConditionSet
from flowsim_gym.latent.scene_conditions import Layout, SceneConditions
from flowsim_gym.latent.warping import warp_for
from flowsim_gym.planners.latent_spec import LatentSpace
from flowsim_gym.weights.training_logs import TrainingLogs


class Predictor(nn.Module, ABC):
    name: str = "custom"
    fingerprint: str | None = None  # of the encoder whose latents it predicts; None if it suits any
    layout: Layout = Layout()  # of the top-down conditions that it is given by default
    reads: Sequence[Condition] | None = None  # the conditions that it wants in place of those
    uses_noise: bool = True  # if not, it is given zeros
    # What it was trained for. An episode that has no such anchor ends as `out_of_range`.
    gaps_s: tuple[float, float] = (-math.inf, math.inf)  # the least and the most time from the anchor to the present
    max_distance_m: float = math.inf
    trained_on: str | None = None  # the identity of the store that trained it
    training_logs: TrainingLogs | None = None  # None if they are unknown
    validation: Mapping[str, float] = {}  # its errors on held-out logs, and the baselines'

    @abstractmethod
    def predict(self, anchor: Any, conditions: Conditions, noise: Any) -> Any:
        """Return the present latents, given the anchors' and standard normal noise of the same shape.

        All three are batches of the planner's latent: tensors, or dicts of them if its `latent_spec` is a dict.
        """


def conditions_for(predictor: Predictor, space: LatentSpace) -> ConditionSet:
    """Return what builds the conditions that a predictor reads. By default, `Views` come with their calibration."""
    usual = [SceneConditions(predictor.layout), *[Calibration()] * bool(space.cameras)]
    return ConditionSet(usual if predictor.reads is None else predictor.reads)


class CopyAnchor(Predictor):
    name, layout, uses_noise = "copy", Layout(pixels=0, agents=0), False

    def predict(self, anchor: Any, conditions: Conditions, noise: Any) -> Any:
        return anchor


class WarpAnchor(CopyAnchor):
    """Moves a `Grid` in the plane, reprojects `Views`, and copies `Tokens`."""

    name = "warp"

    def __init__(self, space: LatentSpace) -> None:
        super().__init__()
        self.space, self.warps = space, nn.ModuleList(warp_for(part, space.cameras) for part in space.parts.values())

    def predict(self, anchor: Any, conditions: Conditions, noise: Any) -> Any:
        images = zip(self.warps, self.space.as_images(anchor), strict=True)
        return self.space.from_images([warp(image, conditions) for warp, image in images])
