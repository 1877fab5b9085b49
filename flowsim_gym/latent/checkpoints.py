"""Predictors on disk."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.latent.flow import FlowPredictor
from flowsim_gym.latent.network import Network, Sizes
from flowsim_gym.latent.unet import UNetPredictor
from flowsim_gym.planners.checkpoints import read_weights, save_weights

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
    predictor = ARCHITECTURES[header["architecture"]](Sizes(**header["sizes"]))
    predictor.load_state_dict(tensors)
    predictor.name, predictor.fingerprint = str(path), header["fingerprint"]
    predictor.gaps_s, predictor.max_distance_m = tuple(header["gaps_s"]), header["max_distance_m"]
    return predictor.eval().requires_grad_(False)
