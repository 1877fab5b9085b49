"""Adds a planner's latents to a store, and finds them again."""

import shlex

import numpy as np
import torch

from flowsim_gym.errors import MismatchError
from flowsim_gym.planners.base import Planner, placed_on
from flowsim_gym.scenes.edits import EditedLatents, EditedStore
from flowsim_gym.scenes.latents import Latents, encoders
from flowsim_gym.scenes.store import Store
from flowsim_gym.world.generator import BUILTIN

BATCH_FRAMES = 64


@torch.no_grad()
def encode_store(store: Store, planner: Planner, device: torch.device) -> Latents:
    """Encode every frame that has sensor data. What is already encoded is kept."""
    if isinstance(store, EditedStore):
        return EditedLatents(store, encode_store(store.parent, planner, device))
    planner = placed_on(planner, device)

    def encode_scene(index: int) -> tuple[np.ndarray, np.ndarray]:
        scene = store[index]
        frames = range(len(scene.ego))
        parts = [planner.encode_log(scene, frames[at : at + BATCH_FRAMES], device) for at in frames[::BATCH_FRAMES]]
        return np.concatenate([mask for mask, _ in parts]), torch.cat([part for _, part in parts]).float().cpu().numpy()

    latents = Latents(store, planner.fingerprint)
    latents.write(encode_scene, planner.name)
    return latents


def open_latents(store: Store, planner: Planner) -> Latents:
    """A planner's latents of a store. Built-in scenes are encoded on first use; a user's store is never written to."""
    if isinstance(store, EditedStore):
        return EditedLatents(store, open_latents(store.parent, planner))
    latents = Latents(store, planner.fingerprint)
    if latents.complete:
        return latents
    if store.label in BUILTIN:  # on the CPU, so that the cache is the same whichever device asked first
        return encode_store(store, planner, torch.device("cpu"))
    others = ", ".join(f"{name} ({fingerprint})" for fingerprint, name in encoders(store).items())
    raise MismatchError(
        f"{store.label} has no latents from planner {planner.name} (encoder {planner.fingerprint})"
        + (f", only from {others}. " if others else ". ")
        + f"Run: {shlex.join(['flowsim', 'encode', store.label, '--planner', planner.name])}"
    )
