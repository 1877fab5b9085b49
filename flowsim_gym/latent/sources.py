"""Where observations come from: a predictor, or the true sensors."""

import math
import os
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MismatchError, unknown
from flowsim_gym.latent.checkpoints import SHIPPED_PREDICTORS, load_predictor
from flowsim_gym.latent.conditions import Anchor, Conditions, build_conditions
from flowsim_gym.latent.predictor import CopyAnchor, Predictor, WarpAnchor
from flowsim_gym.latent.recipes import kind_for
from flowsim_gym.planners.base import Planner, placed_on
from flowsim_gym.planners.checkpoints import names_a_file
from flowsim_gym.planners.inference import Inference, count_parts, is_replayable
from flowsim_gym.sim.raster import CHANNELS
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
    """The predictor runs on `device`, wherever the simulator is."""

    def __init__(self, predictor: Predictor, planner: Planner, device: torch.device, precision: str) -> None:
        self.predictor, self.name, self._device = placed_on(predictor, device), predictor.name, device
        self.gaps_s, self.max_distance_m = predictor.gaps_s, predictor.max_distance_m
        size = math.prod(planner.latent_shape)
        self._values = size + predictor.layout.pixels**2 * CHANNELS
        self._run = partial(_predict, self.predictor, _noise_table(size, device) if predictor.uses_noise else None)
        self._inference = None
        if is_replayable(predictor.predict):
            self._inference = Inference(self._run, self.predictor, device, precision)

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        parts = count_parts(simulator.envs if rows is None else len(rows), self._values, self._device)
        if parts > 1:  # here, so that the conditions of a large batch never exist all at once
            rows = torch.arange(simulator.envs, device=simulator.device) if rows is None else rows
            return torch.cat([self(simulator, anchor, keys, part) for part in rows.tensor_split(parts)])
        latent, keys = anchor.latent, noise_keys(simulator, keys)
        if rows is not None:
            latent, keys = latent.index_select(0, rows), keys.index_select(0, rows)
        return self.predict(latent, build_conditions(simulator, anchor, self.predictor.layout, rows), keys)

    def predict(self, anchor: Tensor, conditions: Conditions, keys: Tensor) -> Tensor:
        """With the noise that these `noise_keys` name."""
        if self._inference is not None:
            return self._inference(anchor, keys, *conditions)
        return self._run(*(tensor.to(self._device) for tensor in (anchor, keys, *conditions))).to(anchor.device)


def noise_keys(simulator: Simulator, keys: Tensor) -> Tensor:
    """For the present frame of episodes with these keys, which are hashes already."""
    return keys.add(simulator.state.frame, alpha=FRAME_STRIDE)


def _noise_table(size: int, device: torch.device) -> Tensor:
    """Noise is a slice of one fixed table, so it costs one copy and depends only on where the slice starts."""
    return torch.randn(NOISE_OFFSETS + size, generator=torch.Generator().manual_seed(0)).to(device).unfold(0, size, 1)


def _predict(predictor: Predictor, table: Tensor | None, anchor: Tensor, keys: Tensor, *conditions: Tensor) -> Tensor:
    if table is None:
        noise = anchor.new_zeros(()).expand_as(anchor)
    else:
        noise = table.index_select(0, keys % NOISE_OFFSETS).view(anchor.shape)
    return predictor.predict(anchor, Conditions(*conditions), noise)


class Sensed:
    name, gaps_s, max_distance_m = "sensor", (-math.inf, math.inf), math.inf

    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.planner.encode({"bev": sense(simulator, keys, rows)})


def open_source(
    source: str | os.PathLike[str] | Predictor, planner: Planner, device: torch.device, precision: str = "float32"
) -> Source:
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
        predictor = load_predictor(SHIPPED_PREDICTORS[f"compact-{kind_for(planner.latent_shape)}-flowsim"])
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
    return Predicted(predictor, planner, device, precision)
