"""Adds a planner's latents to a store, and finds them again."""

import math
import os
import shlex
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MismatchError, MissingError
from flowsim_gym.planners.base import Planner, Tensors, placed_on
from flowsim_gym.progress import progress
from flowsim_gym.scenes.edited import EditedLatents, EditedStore
from flowsim_gym.scenes.latents import Latents, encoders
from flowsim_gym.scenes.sensors import SensorLog, names_in
from flowsim_gym.scenes.store import Store
from flowsim_gym.team import ALONE, Team
from flowsim_gym.world.generator import BUILTIN

BATCH_FRAMES, ENCODED_VALUES = 64, 2**25  # of latents at a time, which is 3 of UniAD's
RECORDED_BATCH = {"cpu": 2, "cuda": 32}  # a CPU is fastest on what fits its cache

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


@torch.no_grad()
def encode_store(
    store: Store,
    planner: Planner,
    device: torch.device,
    sensors: str | os.PathLike[str] | None = None,
    batch: int | None = None,
    workers: int | None = None,
    team: Team = ALONE,
) -> Latents:
    """Encode every frame that has sensor data and no latent yet.

    Real sensor files are read from the folder `sensors`, or from where the data set had them, by `workers` threads.
    """
    if isinstance(store, EditedStore):
        return EditedLatents(store, encode_store(store.parent, planner, device, sensors, batch, workers, team))
    team.agree(device, {"store": store.identity, "encoder": planner.fingerprint})
    planner, latents = placed_on(planner, device), Latents(store, planner.fingerprint)
    most = max(ENCODED_VALUES // math.prod(planner.latent_shape), 1)
    if planner.sensors is None:
        if planner.reads_previous_latent:
            raise InputError(f"Planner {planner.name} reads its previous latent, which needs `sensors`. Name them.")
        latents.write(
            lambda scene, _: _encode_log(store, scene, planner, device, batch or min(BATCH_FRAMES, most)),
            planner.latent_shape,
            planner.name,
            team=team,
        )
        return latents

    folder = sensor_folder(store, planner, sensors)
    listing = lru_cache(32)(names_in)  # nuScenes' logs share their folders
    offered = team.lead(
        lambda: [
            recorded(SensorLog(log, folder), planner, listing) for log in progress("Finding sensors", "scene", store)
        ]
    )
    if not any(mask.any() for mask in offered) and not any(latents.folder.glob("*.safetensors")):
        file = missing_file(SensorLog(store[0], folder), planner, 0)
        raise MissingError(
            f"No frame of {store.label} has all the files that {planner.name} reads; for one, {file} is missing. "
            "Give the folder of the split's sensor files with --sensors."
        )
    size = 1 if planner.reads_previous_latent else batch or min(RECORDED_BATCH[device.type], most)
    with ThreadPoolExecutor(workers) as readers:

        def encode(scene: int, frames: np.ndarray) -> Batches:
            log = SensorLog(store[scene], folder)
            reading: dict[int, Future[Tensors]] = {}
            previous: Tensor | np.ndarray | None = None
            for first in range(0, len(frames), size):
                for frame in set(frames[first : first + 3 * size].tolist()) - reading.keys():
                    reading[frame] = readers.submit(planner.read_sensors, log, frame)
                read = [reading.pop(frame).result() for frame in frames[first : first + size].tolist()]
                if planner.reads_previous_latent and (not first or frames[first - 1] != frames[first] - 1):
                    previous = latents.find(scene, frames[first] - 1)  # from an earlier run, if there is one
                previous = latent = planner.encode(encoder_inputs(planner, read, previous, device))
                yield frames[first : first + size], latent.float().cpu().numpy()

        latents.write(
            encode, planner.latent_shape, planner.name, offered, chained=planner.reads_previous_latent, team=team
        )
    return latents


def encoder_inputs(
    planner: Planner, read: list[Tensors], previous: Tensor | np.ndarray | None, device: torch.device
) -> Tensors:
    """A batch of what `read_sensors` gave, and the latent of the frame before where the planner reads that."""
    inputs = {name: torch.stack([each[name] for each in read]).to(device) for name in read[0]}
    if planner.reads_previous_latent:
        inputs["has_previous"] = torch.tensor([previous is not None], device=device)
        previous = torch.zeros(1, *planner.latent_shape) if previous is None else torch.as_tensor(previous)
        inputs["previous"] = previous.to(device).float()
    return inputs


def describe_gaps(latents: Latents, planner: Planner, sensors: str | os.PathLike[str] | None) -> dict[str, Any]:
    """How many of the split's tokens are left without a latent, and a file that the first of them lacks."""
    store = latents.store
    lacking = [(scene, frame) for scene, frame in store.tokens.values() if not latents.encoded[scene][frame]]
    if not lacking or not planner.sensors:
        return {}
    file = missing_file(SensorLog(store[lacking[0][0]], sensor_folder(store, planner, sensors)), planner, lacking[0][1])
    return {"tokens_without_sensors": len(lacking), "first_missing_file": str(file)}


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


def _encode_log(store: Store, index: int, planner: Planner, device: torch.device, batch: int) -> Batches:
    scene = store[index]
    for first in range(0, len(scene.ego), batch):
        mask, latents = planner.encode_log(scene, range(len(scene.ego))[first : first + batch], device)
        yield first + np.flatnonzero(mask), latents.float().cpu().numpy()


def sensor_folder(store: Store, planner: Planner, given: str | os.PathLike[str] | None) -> Path:
    if store.sensor_folder is None:
        raise InputError(
            f"Planner {planner.name} reads real sensors, and the {store.origin} scenes of {store.label} have none. "
            "Give a store from `flowsim convert navsim` or `nuscenes`, or choose a compact planner."
        )
    return Path(given or store.sensor_folder).expanduser()


def missing_file(log: SensorLog, planner: Planner, frame: int) -> Path | None:
    paths = (log.path(sensor, frame + offset) for sensor, at in (planner.sensors or {}).items() for offset in at)
    return next((path for path in paths if not path.exists()), None)


def recorded(log: SensorLog, planner: Planner, listing: Callable[[Path], set[str]] = names_in) -> np.ndarray:
    """Whether each frame has every file that the planner reads. (frames,)"""
    frames, sensors = np.arange(len(log.scene.ego))[:, None], planner.sensors or {}
    if lacking := sensors.keys() - log.files.keys():
        raise InputError(f"Planner {planner.name} reads {min(lacking)}, but the log has only {', '.join(log.files)}.")
    present = [log.present(name, listing)[(frames + offsets).clip(0)] for name, offsets in sensors.items()]
    return np.all(np.hstack([frames >= 0, *present]), 1)
