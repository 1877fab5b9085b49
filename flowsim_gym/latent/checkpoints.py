"""Predictors on disk."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.latent.flow import FlowPredictor
from flowsim_gym.latent.network import Network, Sizes
from flowsim_gym.latent.unet import UNetPredictor
from flowsim_gym.planners.checkpoints import SHIPPED_PLANNERS, WEIGHTS, put_weights, read_weights, save_weights

LARGEST_SIZE = 8192
SHIPPED_PREDICTORS = {f"{name}-flowsim": WEIGHTS / f"{name}-flowsim.safetensors" for name in SHIPPED_PLANNERS}
ARCHITECTURES: dict[str, Any] = {kind.architecture: kind for kind in (FlowPredictor, UNetPredictor)}


def save_predictor(predictor: Network, path: str | os.PathLike[str], **training: Any) -> None:
    save_weights(
        path,
        "predictor",
        predictor.state_dict(),
        architecture=predictor.architecture,
        sizes=asdict(predictor.sizes),
        fingerprint=predictor.fingerprint,
        gaps_s=predictor.gaps_s,
        max_distance_m=predictor.max_distance_m,
        training=training,
    )


def load_predictor(path: str | os.PathLike[str]) -> Network:
    header, tensors = read_weights(Path(path).expanduser(), "predictor")
    if header["architecture"] not in ARCHITECTURES:
        raise InputError(f"{path} holds a {header['architecture']!r} predictor, which this release lacks. Upgrade it.")
    try:
        predictor = ARCHITECTURES[header["architecture"]](_sizes(header["sizes"]))
        earliest_s, latest_s = map(float, header["gaps_s"])
        if not (earliest_s <= latest_s and header["max_distance_m"] > 0):
            raise ValueError("it is for no gap or no distance")
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a valid predictor ({error}). Train it again.") from error
    put_weights(predictor, tensors, path)
    predictor.name, predictor.fingerprint = str(path), header["fingerprint"]
    predictor.gaps_s, predictor.max_distance_m = (earliest_s, latest_s), header["max_distance_m"]
    predictor.trained_on = header["training"].get("store")
    return predictor.eval().requires_grad_(False)


def _sizes(given: dict[str, Any]) -> Sizes:
    """The picture's size and reach go to a kernel."""
    sizes = Sizes(**given)
    channels, rows, columns = sizes.latent_shape
    counts = channels, rows, columns, sizes.width, sizes.blocks, sizes.pixels, sizes.attention_every, sizes.passes
    if not (
        all(type(count) is int and 0 < count <= LARGEST_SIZE for count in (*counts, sizes.agents + 1))
        and {type(sizes.association), type(sizes.aligned)} == {bool}
        and abs(sizes.latent_ahead_m) < LARGEST_SIZE
        and 1 <= sizes.latent_reach_m < LARGEST_SIZE
    ):
        raise ValueError("one of its sizes is of a wrong type, or out of range")
    return sizes
