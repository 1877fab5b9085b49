"""Where observations come from: a predictor, or the true sensors."""

import math
import os
from typing import Protocol

import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MismatchError, unknown
from flowsim_gym.latent.checkpoints import load_predictor
from flowsim_gym.latent.conditions import Anchor, build_conditions
from flowsim_gym.latent.predictor import CopyAnchor, Predictor, WarpAnchor
from flowsim_gym.latent.recipes import kind_for
from flowsim_gym.planners.base import Planner, placed_on
from flowsim_gym.planners.checkpoints import WEIGHTS, names_a_file
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world.sensor import sense

SOURCES = ("flowsim", "warp", "copy", "sensor")
NOISE_OFFSETS, FRAME_STRIDE = 2**20, 648_047


class Source(Protocol):
    name: str
    gaps_s: tuple[float, float]
    max_distance_m: float

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        """The present latent of each env, or of those in `rows`, given all their anchors and keys for noise."""


class Predicted:
    def __init__(self, predictor: Predictor, planner: Planner, device: torch.device) -> None:
        self.predictor, self.name = placed_on(predictor, device), predictor.name
        self.gaps_s, self.max_distance_m = predictor.gaps_s, predictor.max_distance_m
        if predictor.uses_noise:
            # Noise is a slice of one fixed table, so it costs one copy and depends only on where the slice starts.
            size = math.prod(planner.latent_shape)
            table = torch.randn(NOISE_OFFSETS + size, generator=torch.Generator().manual_seed(0))
            self._noises = table.to(device).unfold(0, size, 1)

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        conditions = build_conditions(simulator, anchor, self.predictor.layout, rows)
        latent, noise = anchor.latent, self.noise(simulator, keys, anchor.latent.shape)
        if rows is not None:
            latent, noise = latent[rows], noise[rows]
        return self.predictor.predict(latent, conditions, noise)

    def noise(self, simulator: Simulator, keys: Tensor, shape: torch.Size) -> Tensor:
        if not self.predictor.uses_noise:
            return torch.zeros((), device=keys.device).expand(shape)
        offsets = keys.add(simulator.state.frame, alpha=FRAME_STRIDE) % NOISE_OFFSETS  # keys are hashes already
        return self._noises.index_select(0, offsets).view(shape)


class Sensed:
    name, gaps_s, max_distance_m = "sensor", (-math.inf, math.inf), math.inf

    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.planner.encode({"bev": sense(simulator, keys, rows)})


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
    elif source == "warp":
        predictor = WarpAnchor(planner.latent_reach_m, planner.latent_ahead_m)
    elif source == "flowsim":
        predictor = load_predictor(WEIGHTS / f"compact-{kind_for(planner.latent_shape)}-flowsim.safetensors")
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
