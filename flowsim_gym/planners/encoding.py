"""Adds a planner's latents to a store, and finds them again."""

import os
import shlex
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flowsim_gym.errors import InputError, MismatchError, MissingError
from flowsim_gym.planners.base import Planner, Tensors, placed_on
from flowsim_gym.progress import progress
from flowsim_gym.scenes.edits import EditedLatents, EditedStore
from flowsim_gym.scenes.latents import Latents, encoders
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.scenes.store import Store
from flowsim_gym.world.generator import BUILTIN

BATCH_FRAMES = 64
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
) -> Latents:
    """Encode every frame that has sensor data and no latent yet.

    Real sensor files are read from the folder `sensors`, or from where the data set had them, by `workers` threads.
    """
    if isinstance(store, EditedStore):
        return EditedLatents(store, encode_store(store.parent, planner, device, sensors, batch, workers))
    planner, latents = placed_on(planner, device), Latents(store, planner.fingerprint)
    if planner.sensors is None:
        latents.write(
            lambda scene, _: _encode_log(store, scene, planner, device, batch or BATCH_FRAMES),
            planner.latent_shape,
            planner.name,
        )
        return latents

    folder = _sensor_folder(store, planner, sensors)
    offered = [_recorded(SensorLog(scene, folder), planner) for scene in progress("Finding sensors", "scene", store)]
    if not any(mask.any() for mask in offered) and not any(latents.folder.glob("*.safetensors")):
        file = _missing_file(SensorLog(store[0], folder), planner, 0)
        raise MissingError(
            f"No frame of {store.label} has all the files that {planner.name} reads; for one, {file} is missing. "
            "Give the folder of the split's sensor files with --sensors."
        )
    with ThreadPoolExecutor(workers) as readers:

        def encode(scene: int, frames: np.ndarray) -> Batches:
            log, size = SensorLog(store[scene], folder), batch or RECORDED_BATCH[device.type]
            reading: dict[int, Future[Tensors]] = {}
            for first in range(0, len(frames), size):
                for frame in set(frames[first : first + 3 * size].tolist()) - reading.keys():
                    reading[frame] = readers.submit(planner.read_sensors, log, frame)
                read = [reading.pop(frame).result() for frame in frames[first : first + size].tolist()]
                inputs = {name: torch.stack([each[name] for each in read]).to(device) for name in read[0]}
                yield frames[first : first + size], planner.encode(inputs).float().cpu().numpy()

        latents.write(encode, planner.latent_shape, planner.name, offered)
    return latents


def describe_gaps(latents: Latents, planner: Planner, sensors: str | os.PathLike[str] | None) -> dict[str, Any]:
    """How many of the split's tokens are left without a latent, and a file that the first of them lacks."""
    store = latents.store
    lacking = [(scene, frame) for scene, frame in store.tokens.values() if not latents.encoded[scene][frame]]
    if not lacking or not planner.sensors:
        return {}
    file = _missing_file(
        SensorLog(store[lacking[0][0]], _sensor_folder(store, planner, sensors)), planner, lacking[0][1]
    )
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


def _sensor_folder(store: Store, planner: Planner, given: str | os.PathLike[str] | None) -> Path:
    if store.sensor_folder is None:
        raise InputError(
            f"Planner {planner.name} reads real sensors, and the {store.origin} scenes of {store.label} have none. "
            "Give a store from `flowsim convert navsim`, or choose a compact planner."
        )
    return Path(given or store.sensor_folder).expanduser()


def _missing_file(log: SensorLog, planner: Planner, frame: int) -> Path | None:
    paths = (log.path(sensor, frame + offset) for sensor, at in (planner.sensors or {}).items() for offset in at)
    return next((path for path in paths if not path.exists()), None)


def _recorded(log: SensorLog, planner: Planner) -> np.ndarray:
    """Whether each frame has every file that the planner reads. (frames,)"""
    frames, sensors = np.arange(len(log.scene.ego))[:, None], planner.sensors or {}
    if lacking := sensors.keys() - log.files.keys():
        raise InputError(f"Planner {planner.name} reads {min(lacking)}, but the log has only {', '.join(log.files)}.")
    present = [log.present(name)[(frames + offsets).clip(0)] for name, offsets in sensors.items()]
    return np.all(np.hstack([frames >= 0, *present]), 1)
