"""Predictors on disk."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.latent.flow import FlowPredictor, FlowSizes
from flowsim_gym.planners.checkpoints import read_weights, save_weights


def save_predictor(predictor: FlowPredictor, path: str | os.PathLike[str], **training: Any) -> None:
    save_weights(
        path,
        "predictor",
        predictor,
        architecture=predictor.architecture,
        sizes=asdict(predictor.sizes),
        fingerprint=predictor.fingerprint,
        max_distance_m=predictor.max_distance_m,
        training=training,
    )


def load_predictor(path: str | os.PathLike[str]) -> FlowPredictor:
    header, tensors = read_weights(Path(path).expanduser(), "predictor")
    if header["architecture"] != FlowPredictor.architecture:
        raise InputError(f"{path} holds a {header['architecture']!r} predictor, which this release lacks. Upgrade it.")
    predictor = FlowPredictor(FlowSizes(**header["sizes"]))
    predictor.load_state_dict(tensors)
    predictor.name, predictor.fingerprint, predictor.max_distance_m = (
        str(path),
        header["fingerprint"],
        header["max_distance_m"],
    )
    return predictor.eval().requires_grad_(False)
