"""Describes a store, a planner or a predictor."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.latent.checkpoints import SHIPPED_PREDICTORS, load_predictor
from flowsim_gym.planners.base import latent_space, sensor_range_m
from flowsim_gym.planners.lightning import HUB
from flowsim_gym.planners.loading import NAMED_PLANNERS, load_planner
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.storage.latents import Latents, encoders
from flowsim_gym.storage.mixed import MixedStore
from flowsim_gym.storage.store import Store
from flowsim_gym.weights.format import read_weights
from flowsim_gym.world.generator import BUILTIN
from flowsim_gym.world.opening import names_a_mixture, open_scenes

HORIZONS_S = (4, 8)


def describe(name: str) -> dict[str, Any]:
    if names_a_mixture(name) and ".py:" not in name:
        return describe_store(open_scenes(name))
    path = SHIPPED_PREDICTORS.get(name) or Path(name).expanduser()
    if name.startswith("builtin:") or path.is_dir():
        return describe_store(open_scenes(name))
    if not (path.is_file() or name in NAMED_PLANNERS or name.startswith(HUB) or ".py:" in name):
        names = ", ".join([*BUILTIN, *NAMED_PLANNERS, *SHIPPED_PREDICTORS])
        raise MissingError(f"There is no store or model at {path}. Check the path, or give one of {names}.")
    with suppress(InputError, MissingError):  # then it is a planner, or loading it as one says what is wrong
        training = read_weights(path, "predictor")[0]["training"]
        predictor = load_predictor(path)
        report: dict[str, Any] = {
            "predictor": name,
            "architecture": predictor.architecture,
            "encoder": predictor.fingerprint,
        }
        report |= {"gaps_s": predictor.gaps_s, "max_distance_m": predictor.max_distance_m}
        report |= {"latent": str(predictor.space), "conditions": predictor.layout._asdict()}
        report |= {"sizes": [asdict(network.sizes) for network in predictor.networks]}
        return report | {"training": training}
    planner = load_planner(name)
    return {
        "planner": name,
        "architecture": getattr(planner, "architecture", type(planner).__name__),
        "encoder": planner.fingerprint,
        "latent": str(latent_space(planner)),
        "latent_shape": planner.latent_shape,
        "sensor_range_m": sensor_range_m(planner),
        "poses": planner.poses,
        "sensors": ", ".join(planner.sensors or ()) or ("built-in" if planner.reads_builtin_sensor else None),
        "parameters": sum(weight.numel() for weight in planner.parameters()) or None,
    }


def describe_store(store: Store) -> dict[str, Any]:
    rows = [
        ({} if member is store else {"store": member.label})
        | {"planner": planner, "encoder": fingerprint}
        | describe_latents(Latents(member, fingerprint))
        for member in store.members
        for fingerprint, planner in encoders(member).items()
    ]
    return store.describe() | {"latents": rows}


def describe_latents(latents: Latents) -> dict[str, Any]:
    """Count the encoded frames, and the anchors from which the env can play episodes of each length."""
    if isinstance(latents.store, MixedStore):
        return {"stores": [{"store": own.store.label} | describe_latents(own) for own in latents.on_disk]}
    store, encoded = latents.store, np.concatenate(latents.encoded)
    steps = np.concatenate([latents.covered_steps(scene) for scene in range(len(store))])
    steps = steps[store.summary.anchors & encoded]
    report = {"encoded_frames": int(encoded.sum()), "encoded_anchors": len(steps)}
    report |= {f"anchors_for_{time_s}_s": int((steps >= time_s / FRAME_S).sum()) for time_s in HORIZONS_S}
    if (frames := store.all_frames) is not store and (recorded := Latents(frames, latents.fingerprint)).complete:
        report["frames_for_training"] = int(np.concatenate(recorded.encoded).sum())
    return report | {"longest_gap_s": latents.longest_gap * FRAME_S}
