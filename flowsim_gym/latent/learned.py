"""The predictor that `flowsim train` fits: one network for each part of a planner's latent."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from flowsim_gym.inference.backends import replayable
from flowsim_gym.latent.conditions import Conditions
from flowsim_gym.latent.flow import FlowNetwork
from flowsim_gym.latent.network import Network, Sizes
from flowsim_gym.latent.predictor import Predictor, conditions_for
from flowsim_gym.latent.recipes import network_sizes
from flowsim_gym.latent.scene_conditions import Layout
from flowsim_gym.latent.settings import TrainingSettings
from flowsim_gym.latent.unet import UNet
from flowsim_gym.planners.base import Planner, latent_space, sensor_range_m
from flowsim_gym.planners.latent_spec import Grid, LatentSpace, Part
from flowsim_gym.planners.signature import Signature

ARCHITECTURES: dict[str, type[Network]] = {"sparse": FlowNetwork, "dense": UNet}
FEWEST_PIXELS, MOST_PIXELS, LARGEST_PIXEL_M = 64, 512, 1.0


class LearnedPredictor(Predictor):
    """Its networks all read the same conditions, and each predicts its own part. `sizes` has an entry for each part."""

    signature: Signature | None = None  # of the encoder that made its training latents

    def __init__(self, space: LatentSpace, layout: Layout, sizes: Sequence[Sizes]) -> None:
        super().__init__()
        self.space, self.layout = space, layout
        self.conditions = conditions_for(self, space)
        self.networks: Any = nn.ModuleList(
            ARCHITECTURES[own.architecture](part, own, layout, space.cameras)
            for part, own in zip(space.parts.values(), sizes, strict=True)
        )
        self.uses_noise = any(network.uses_noise for network in self.networks)

    @property
    def architecture(self) -> str:
        return ", ".join(network.sizes.architecture for network in self.networks)

    def standardise(self, packed: Tensor) -> list[Tensor]:
        """Return each part of a packed batch as its network reads and writes it. (batch, C, H, W) each"""
        images = self.space.as_images(self.space.unpack(packed))
        return [network.standardise(image) for network, image in zip(self.networks, images, strict=True)]

    @replayable
    def predict(self, anchor: Any, conditions: Conditions, noise: Any) -> Any:
        given = zip(self.networks, self.space.as_images(anchor), self.space.as_images(noise), strict=True)
        return self.space.from_images(
            [each.restore(each.predict(each.standardise(image), conditions, own)) for each, image, own in given]
        )


def build_predictor(planner: Planner, settings: TrainingSettings) -> LearnedPredictor:
    """Return an untrained predictor of `planner`'s latents, whose conditions reach as far as its sensors see."""
    space, range_m = latent_space(planner), sensor_range_m(planner)
    grids = [part for part in space.parts.values() if isinstance(part, Grid)]
    reach_m = max([range_m, *(abs(edge) for grid in grids for edge in grid.x_m + grid.y_m)])
    cells_m = [
        _length(ends) / cells for grid in grids for ends, cells in [(grid.x_m, grid.rows), (grid.y_m, grid.columns)]
    ]
    pixels = 2 * math.ceil(round(reach_m / min([LARGEST_PIXEL_M, *cells_m]), 6))
    layout = Layout(min(max(pixels, FEWEST_PIXELS), MOST_PIXELS), reach_m, settings.agents)
    sizes = [
        Sizes(**network_sizes(settings, part, space), **_pictures(part, settings.aligned, range_m))
        for part in space.parts.values()
    ]
    predictor = LearnedPredictor(space, layout, sizes)
    predictor.fingerprint = planner.fingerprint
    return predictor


def _pictures(part: Part, aligned: bool, range_m: float) -> dict[str, Any]:
    """Size a part's pictures. A grid gets one cell by cell, and map tokens too if its sensors see beyond it."""
    if not aligned or not isinstance(part, Grid):
        return {"grid_pixels": 0, "map_pixels": FEWEST_PIXELS}
    shows_all = round(min(_length(part.x_m), _length(part.y_m)) - 2 * range_m, 6) >= 0
    return {"grid_pixels": max(FEWEST_PIXELS, part.rows, part.columns), "map_pixels": 0 if shows_all else FEWEST_PIXELS}


def _length(ends: tuple[float, float]) -> float:
    return ends[1] - ends[0]
