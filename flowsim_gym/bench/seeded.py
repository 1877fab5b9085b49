"""Full-size networks with seeded weights, which cost what trained ones do, and need no data set."""

import math
from abc import ABC
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.inference.backends import replayable
from flowsim_gym.latent.learned import build_predictor
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.planners.base import CAMERA_RANGE_M, Planner, Tensors
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.planners.transfuser.heads import HeadSizes, TransFuserHeads, TransFuserPlanner
from flowsim_gym.planners.transfuser.planner import TransFuser
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.mixed import refuse_mixture
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import write_store
from flowsim_gym.world.sensor import CHANNELS

POOLS = 4  # the store's latents would fill this many, if it has scenes enough


class _Seeded(Planner, ABC):
    """Its latent is the built-in sensor's picture, stretched. It coasts, since seeded weights would go nowhere."""

    reads_builtin_sensor = True

    @property
    def fingerprint(self) -> str:
        return type(self).name  # one that is loaded as FILE.py:CLASS is renamed

    def encode(self, sensors: Tensors) -> Tensor:
        channels = torch.arange(self.latent_shape[0], device=sensors["bev"].device) % CHANNELS
        return functional.interpolate(sensors["bev"], self.latent_shape[1:])[:, channels]

    def coasting(self, status: Tensor) -> Tensor:
        return functional.pad((status[:, None, 4:5] * FRAME_S).expand(-1, self.poses, 1).cumsum(1), (0, 2))


class FullSparse(_Seeded, TransFuserPlanner):
    """Has TransFuser's latent and heads."""

    name, latent_spec, sensor_range_m = "full-sparse", TransFuser.latent_spec, CAMERA_RANGE_M

    def __init__(self) -> None:
        super().__init__()
        self.heads = TransFuserHeads(HeadSizes())

    @replayable
    def plan(self, latent: Tensor, status: Tensor, state: Tensors, generator: Any) -> tuple[Tensor, Tensors]:
        return self.coasting(status) + 0.01 * super().plan(latent, status, state, generator)[0], state


class FullDense(_Seeded):
    """Has UniAD's latent, but none of its heads."""

    name, latent_shape, latent_reach_m, poses, has_gradient = "full-dense", (256, 200, 200), 51.2, 6, False
    sensor_range_m = latent_reach_m

    def decode(self, latent: Tensor, status: Tensor, state: Tensors, generator: Any) -> tuple[Tensors, Tensors]:
        return {"plan": self.coasting(status)}, state

    @replayable
    def plan(self, latent: Tensor, status: Tensor, state: Tensors, generator: Any) -> tuple[Tensor, Tensors]:
        return self.coasting(status), state


class FullDenseWithTracks(FullDense):
    """Adds a memory as large as UniAD's."""

    def initial_state(self, batch: int, device: torch.device) -> Tensors:
        return {"tracks": torch.zeros(batch, 300, 1555, device=device)}


SEEDED: dict[str, type[_Seeded]] = {kind.name: kind for kind in (FullSparse, FullDense)}


def seeded_networks(name: str) -> tuple[Planner, nn.Module]:
    """Return the planner, and the predictor that `flowsim train` would build for it."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        planner = SEEDED[name]()
        predictor = build_predictor(planner, training_settings(planner))
    predictor.name = "seeded"
    return planner.eval().requires_grad_(False), predictor.eval().requires_grad_(False)


def seeded_task(name: str, store: Store, folder: Path, pool_mb: float, device: torch.device) -> dict[str, Any]:
    """Encode a copy of the store's first scenes in `folder`, and return the env's keywords for driving on them."""
    refuse_mixture(store, "A planner with seeded weights is timed on a copy of one store.")
    planner, predictor = seeded_networks(name)
    sizes_mb = store.summary.frames.cumsum() * 2e-6 * math.prod(planner.latent_shape)
    scenes = copy_scenes(store, int(sizes_mb.searchsorted(POOLS * pool_mb)) + 1, folder)
    encode_store(scenes, planner, device)
    return {"scenes": scenes, "planner": planner, "source": predictor}


def copy_scenes(store: Store, count: int, folder: Path, change: Callable[[Scene], Scene] = replace) -> Store:
    """Write the store's first `count` scenes to `folder`, after `change` and without their latents."""

    def read(indices: Iterable[int]) -> list[Scene]:
        return [change(store[index]) for index in indices]

    copy = write_store(folder, store.names[:count], read, origin=store.origin, split="train", recipe={})
    copy.label = store.label
    return copy
