"""Where observations come from: a predictor, or the true sensors."""

import math
import os
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MismatchError, unknown
from flowsim_gym.inference.backends import Inference, count_parts, is_replayable
from flowsim_gym.latent.checkpoints import SHIPPED_PREDICTORS, load_predictor
from flowsim_gym.latent.conditions import Anchor, Conditions, ConditionSet
from flowsim_gym.latent.learned import LearnedPredictor
from flowsim_gym.latent.predictor import CopyAnchor, Predictor, WarpAnchor, conditions_for
from flowsim_gym.latent.recipes import architecture_for, largest_part
from flowsim_gym.latent.validation import copying_warning
from flowsim_gym.planners.base import Planner, latent_space, placed_on, sensor_range_m
from flowsim_gym.planners.encoder_check import stored_signature
from flowsim_gym.planners.latent_spec import LatentSpace
from flowsim_gym.planners.sensor_inputs import true_latents
from flowsim_gym.planners.signature import check_signature, distance, tolerance
from flowsim_gym.progress import say_once
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.latents import Latents
from flowsim_gym.weights.format import names_a_file

SOURCES = ("flowsim", "warp", "copy", "sensor")
NOISE_OFFSETS, FRAME_STRIDE = 2**20, 648_047


class Source(Protocol):
    """Gives the env its latents. `gaps_s` and `max_distance_m` limit its anchors, as a `Predictor`'s do."""

    name: str
    gaps_s: tuple[float, float]
    max_distance_m: float
    is_custom: bool  # whether a user's code makes its latents

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the packed present latent of each env, or of those in `rows`. `keys` (envs,) fix the noise."""


class Predicted:
    """Serves a predictor's latents. It runs on `device`, wherever the simulator is."""

    def __init__(self, predictor: Predictor, planner: Planner, device: torch.device, precision: str) -> None:
        self.predictor, self.name, self._device = placed_on(predictor, device), predictor.name, device
        self.gaps_s, self.max_distance_m = predictor.gaps_s, predictor.max_distance_m
        self.is_custom = type(predictor) not in (CopyAnchor, WarpAnchor, LearnedPredictor)
        space = latent_space(planner)
        self.conditions = conditions_for(self.predictor, space)
        self._values = space.size + self.conditions.size
        table = _noise_table(space.size, device) if predictor.uses_noise else None
        # This is `predict` without an inference back end. It takes and returns tensors on `device`.
        self.run = partial(_predict, self.predictor, space, self.conditions, table)
        self._inference = None
        if is_replayable(predictor.predict):
            self._inference = Inference(self.run, self.predictor, device, precision)

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        parts = count_parts(simulator.envs if rows is None else len(rows), self._values, self._device)
        if parts > 1:  # split a large batch here, so that its conditions never exist all at once
            rows = torch.arange(simulator.envs, device=simulator.device) if rows is None else rows
            return torch.cat([self(simulator, anchor, keys, part) for part in rows.tensor_split(parts)])
        latent, keys = anchor.latent, noise_keys(simulator, keys)
        if rows is not None:
            latent, keys = latent.index_select(0, rows), keys.index_select(0, rows)
        return self.predict(latent, self.conditions(simulator, anchor, rows), keys)

    def predict(self, anchor: Tensor, conditions: Conditions, keys: Tensor) -> Tensor:
        """Predict packed latents, with the noise that these `noise_keys` name."""
        if self._inference is not None:
            return self._inference(anchor, keys, *conditions)
        return self.run(*(tensor.to(self._device) for tensor in (anchor, keys, *conditions))).to(anchor.device)


def noise_keys(simulator: Simulator, keys: Tensor) -> Tensor:
    """Return the keys of the noise at the present frame of episodes with these keys, which are hashes already."""
    return keys.add(simulator.state.frame, alpha=FRAME_STRIDE)


def _noise_table(size: int, device: torch.device) -> Tensor:
    """Return overlapping slices of one fixed run of noise, so that a draw costs one copy and follows from its key."""
    return torch.randn(NOISE_OFFSETS + size, generator=torch.Generator().manual_seed(0)).to(device).unfold(0, size, 1)


def _predict(
    predictor: Predictor,
    space: LatentSpace,
    builder: ConditionSet,
    table: Tensor | None,
    anchor: Tensor,
    keys: Tensor,
    *conditions: Tensor,
) -> Tensor:
    if table is None:
        noise = anchor.new_zeros(()).expand_as(anchor)
    else:
        noise = table.index_select(0, keys % NOISE_OFFSETS).view(anchor.shape)
    predicted = predictor.predict(space.unpack(anchor), builder.named(*conditions), space.unpack(noise))
    return space.pack(predicted, f"Predictor {predictor.name}", len(anchor))


class Sensed:
    """Serves the true latents of the planner's built-in sensor."""

    name, gaps_s, max_distance_m, is_custom = "sensor", (-math.inf, math.inf), math.inf, True

    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    def __call__(self, simulator: Simulator, anchor: Anchor, keys: Tensor, rows: Tensor | None = None) -> Tensor:
        return true_latents(self.planner, simulator, keys, rows)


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
        predictor = WarpAnchor(latent_space(planner))
    elif source == "flowsim":
        architecture = architecture_for(largest_part(latent_space(planner)))
        predictor = load_predictor(SHIPPED_PREDICTORS[f"compact-{architecture}-flowsim"])
        predictor.name = "flowsim"
    elif names_a_file(source):
        predictor = load_predictor(source)
    else:
        raise InputError(f"{unknown('source', source, SOURCES)} Or give a predictor's path, or a Predictor.")
    _check_fit(predictor, planner, device)
    if warning := copying_warning(f"Predictor {predictor.name}", predictor.validation):
        say_once(warning)
    return Predicted(predictor, planner, device, precision)


def check_same_latents(source: Source, latents: Latents, planner: Planner) -> None:
    """Refuse a predictor whose training store has since been encoded anew, with another result."""
    learned = source.predictor if isinstance(source, Predicted) else None
    then = learned.signature if isinstance(learned, LearnedPredictor) else None
    for stored in latents.on_disk:
        if not (then and (now := stored_signature(stored)) and then.frame == now.frame):
            continue
        allowed = max(tolerance(then, torch.device(now.device)), 3 * then.noise)
        if distance(now.logged, then.logged) > allowed:
            raise MismatchError(
                f"Predictor {source.name} was trained on other latents than {stored.store.label} now has of the same "
                f"frames. Has the planner's preprocessing changed? {_retraining_advice(planner)}"
            )


def _retraining_advice(planner: Planner) -> str:
    return f"Fit a predictor with `flowsim train STORE OUT --planner {planner.name}`, and give OUT as the source."


def _check_fit(predictor: Predictor, planner: Planner, device: torch.device) -> None:
    """Refuse a predictor of other latents. One that only places them wrongly goes on as it was trained."""
    cure, space = _retraining_advice(planner), latent_space(planner)
    if predictor.fingerprint not in (None, planner.fingerprint):
        raise MismatchError(
            f"Predictor {predictor.name} is for encoder {predictor.fingerprint}, but planner {planner.name} "
            f"has encoder {planner.fingerprint}. {cure}"
        )
    if not isinstance(predictor, LearnedPredictor):
        return
    differs = f"Predictor {predictor.name} was trained for {predictor.space}, but planner {planner.name} has {space}."
    if _form(predictor.space) != _form(space):
        raise MismatchError(f"{differs} {cure}")
    if predictor.signature:
        check_signature(planner, predictor.signature, device, f"predictor {predictor.name} was trained", cure)
    if predictor.space.parts != space.parts:
        say_once(f"{differs} It keeps its own geometry, but a new one would do better. {cure}")
    elif predictor.layout.reach_m < sensor_range_m(planner):
        say_once(
            f"Predictor {predictor.name} is told of nothing beyond {predictor.layout.reach_m:g} m, but planner "
            f"{planner.name} sees {sensor_range_m(planner):g} m, so a new one would do better. {cure}"
        )


def _form(space: LatentSpace) -> tuple[object, ...]:
    return space.named, space.cameras, {name: (part.kind, part.shape) for name, part in space.parts.items()}
