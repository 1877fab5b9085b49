"""Predictors on disk."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.latent.learned import ARCHITECTURES, LearnedPredictor
from flowsim_gym.latent.network import Sizes
from flowsim_gym.latent.scene_conditions import Layout
from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.latent_spec import Grid, LatentSpace
from flowsim_gym.planners.loading import SHIPPED_PLANNERS
from flowsim_gym.planners.signature import Signature
from flowsim_gym.weights.format import WEIGHTS, put_weights, read_weights, save_weights

LARGEST_SIZE = 8192
SHIPPED_PREDICTORS = {f"{name}-flowsim": WEIGHTS / f"{name}-flowsim.safetensors" for name in SHIPPED_PLANNERS}


def save_predictor(predictor: LearnedPredictor, path: str | os.PathLike[str], **training: Any) -> None:
    save_weights(
        path,
        "predictor",
        predictor.state_dict(),
        predictor.training_logs,
        latent=predictor.space.to_json(),
        layout=predictor.layout._asdict(),
        networks=[asdict(network.sizes) for network in predictor.networks],
        fingerprint=predictor.fingerprint,
        signature=predictor.signature and predictor.signature._asdict(),
        gaps_s=predictor.gaps_s,
        max_distance_m=predictor.max_distance_m,
        training=training,
    )


def load_predictor(path: str | os.PathLike[str]) -> LearnedPredictor:
    header, tensors = read_weights(Path(path).expanduser(), "predictor")
    try:
        if header["version"] == 1:
            header, tensors = _from_version_1(header, tensors)
        predictor = _build(header)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{path} is not a valid predictor ({error}). Train it again.") from error
    put_weights(predictor, tensors, path)
    predictor.name = str(path)
    return predictor.eval().requires_grad_(False)


def _build(header: dict[str, Any]) -> LearnedPredictor:
    """Check the sizes first, since the picture's go to a kernel and the others decide what is allocated."""
    space, layout = LatentSpace.from_json(header["latent"]), Layout(**header["layout"])
    networks = [Sizes(**sizes) for sizes in header["networks"]]
    counts = [layout.pixels, layout.agents + 1, *(length for part in space.parts.values() for length in part.shape)]
    for sizes in networks:
        if sizes.architecture not in ARCHITECTURES:
            raise ValueError(f"this release has no architecture {sizes.architecture!r}; upgrading may bring it")
        counts += sizes.width, sizes.blocks, sizes.attention_every, sizes.passes
        counts += sizes.grid_pixels + 1, sizes.map_pixels + 1
    if not (
        all(type(count) is int and 0 < count <= LARGEST_SIZE for count in counts)
        and all(type(flag) is bool for sizes in networks for flag in (sizes.association, sizes.aligned))
        and 1 <= layout.reach_m < LARGEST_SIZE
    ):
        raise ValueError("one of its sizes is of a wrong type, or out of range")
    earliest_s, latest_s = map(float, header["gaps_s"])
    if not (earliest_s <= latest_s and header["max_distance_m"] > 0):
        raise ValueError("it is for no gap or no distance")
    predictor = LearnedPredictor(space, layout, networks)
    predictor.gaps_s, predictor.max_distance_m = (earliest_s, latest_s), header["max_distance_m"]
    predictor.fingerprint, predictor.trained_on = header["fingerprint"], header["training"].get("store")
    predictor.signature = Signature(**header["signature"]) if header["signature"] else None
    predictor.training_logs = header["logs"]
    predictor.validation = {name: float(error) for name, error in header["training"].get("validation", {}).items()}
    return predictor


def _from_version_1(header: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Convert a file of version 1: one network for one square grid, whose conditions reach as far as that grid."""
    sizes = dict(header["sizes"], architecture=header["architecture"])
    reach_m, pixels = sizes.pop("latent_reach_m"), sizes.pop("pixels")
    grid = Grid.square(sizes.pop("latent_shape"), reach_m, sizes.pop("latent_ahead_m", 0.0))
    layout = {"pixels": pixels, "reach_m": reach_m, "agents": sizes.pop("agents")}
    sizes["grid_pixels"], sizes["map_pixels"] = (pixels, 0) if sizes["aligned"] else (0, pixels)
    header = header | {"latent": LatentSpace(grid).to_json(), "layout": layout, "networks": [sizes], "signature": None}
    return header, {f"networks.0.{name}": tensor for name, tensor in tensors.items()}
