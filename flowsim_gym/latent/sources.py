"""Where observations come from: a predictor, or the true sensors."""

import math
import os
from typing import Protocol

import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MismatchError, unknown
from flowsim_gym.latent.checkpoints import load_predictor
from flowsim_gym.latent.conditions import build_conditions
from flowsim_gym.latent.predictor import CopyAnchor, Predictor
from flowsim_gym.planners.base import Planner, placed_on
from flowsim_gym.planners.checkpoints import WEIGHTS, names_a_file
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world.sensor import sense

SOURCES = ("flowsim", "copy", "sensor")
SHIPPED_PREDICTOR = WEIGHTS / "compact-sparse-flowsim.safetensors"
NOISE_OFFSETS, FRAME_STRIDE = 2**20, 648_047


class Source(Protocol):
    name: str
    max_distance_m: float

    def __call__(self, simulator: Simulator, anchor: Tensor, anchor_frame: Tensor, keys: Tensor) -> Tensor:
        """Each env's present latent, given an anchor's latent, its frame, and the episode's key for noise."""


class Predicted:
    def __init__(self, predictor: Predictor, planner: Planner, device: torch.device) -> None:
        self.predictor, self.name, self.max_distance_m = (
            placed_on(predictor, device),
            predictor.name,
            predictor.max_distance_m,
        )
        # Noise is a slice of one fixed table, so it costs one copy and depends only on where the slice starts.
        size = math.prod(planner.latent_shape)
        table = torch.randn(NOISE_OFFSETS + size, generator=torch.Generator().manual_seed(0))
        self._noises = table.to(device).unfold(0, size, 1)

    def __call__(self, simulator: Simulator, anchor: Tensor, anchor_frame: Tensor, keys: Tensor) -> Tensor:
        offsets = keys.add(simulator.state.frame, alpha=FRAME_STRIDE) % NOISE_OFFSETS  # keys are hashes already
        noise = self._noises.index_select(0, offsets).view_as(anchor)
        return self.predictor.predict(anchor, build_conditions(simulator, anchor_frame), noise)


class Sensed:
    name, max_distance_m = "sensor", math.inf

    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    def __call__(self, simulator: Simulator, anchor: Tensor, anchor_frame: Tensor, keys: Tensor) -> Tensor:
        return self.planner.encode({"bev": sense(simulator, keys)})


def open_source(source: str | os.PathLike[str] | Predictor, planner: Planner, device: torch.device) -> Source:
    if source == "sensor":
        if not planner.reads_builtin_sensor:
            raise InputError(
                f"Planner {planner.name} needs real sensors, so source 'sensor' cannot serve it. Give a predictor."
            )
        return Sensed(planner)
    if isinstance(source, Predictor):
        predictor = source
    elif source == "copy":
        predictor = CopyAnchor()
    elif source == "flowsim":
        predictor = load_predictor(SHIPPED_PREDICTOR)
        predictor.name = "flowsim"
    elif names_a_file(source):
        predictor = load_predictor(source)
    else:
        raise InputError(f"{unknown('source', source, SOURCES)} Or give a predictor's path, or a Predictor.")
    if predictor.fingerprint not in (None, planner.fingerprint):
        raise MismatchError(
            f"Predictor {predictor.name} is for encoder {predictor.fingerprint}, but planner {planner.name} "
            f"has encoder {planner.fingerprint}. Fit one with `flowsim train STORE OUT --planner {planner.name}`, "
            "and give OUT as the source."
        )
    return Predicted(predictor, planner, device)
