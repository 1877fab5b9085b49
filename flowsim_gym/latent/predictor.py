"""The interface of whatever predicts latents, and the baseline that predicts no change."""

import math
from abc import ABC, abstractmethod

from torch import Tensor, nn

from flowsim_gym.latent.conditions import Conditions


class Predictor(nn.Module, ABC):
    name: str = "custom"
    fingerprint: str | None = None  # of the encoder whose latents it predicts; None if it suits any
    max_distance_m: float = math.inf  # from the anchor; an episode that goes farther ends as `out_of_range`

    @abstractmethod
    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        """The present latent, from the anchor's and standard normal noise of the same shape. (envs, C, H, W)"""


class CopyAnchor(Predictor):
    name = "copy"

    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        return anchor
