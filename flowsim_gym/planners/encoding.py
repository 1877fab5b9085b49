"""Adds a planner's latents to a store, and finds them again."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import MismatchError, MissingError
from flowsim_gym.planners.base import Planner, Tensors, encode_packed, latent_space, placed_on
from flowsim_gym.planners.calibration import calibration
from flowsim_gym.planners.encoder_check import check_latents, encode_command, most_frames, sign_encoder
from flowsim_gym.planners.sensor_inputs import encode_logged, encoder_inputs, missing_file, recorded, sensor_folder
from flowsim_gym.progress import progress
from flowsim_gym.scenes.sensors import SensorLog, names_in
from flowsim_gym.storage.edited import EditedStore
from flowsim_gym.storage.latents import Latents, encoders
from flowsim_gym.storage.mixed import MixedStore, refuse_mixture
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.view import ViewLatents
from flowsim_gym.world.generator import BUILTIN

RECORDED_BATCH = {"cpu": 2, "cuda": 32}  # a CPU is fastest on what fits its cache
CPU = torch.device("cpu")

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


@torch.no_grad()
def encode_store(
    store: Store,
    planner: Planner,
    device: torch.device,
    sensors: str | os.PathLike[str] | None = None,
    batch: int | None = None,
    workers: int | None = None,
    dist: DistributedContext = SINGLE_PROCESS,
) -> Latents:
    """Encode every frame that has sensor data and no latent yet, also those between the 0.5 s ticks.

    Real sensor files are read from the folder `sensors`, or from where the data set had them, by `workers` threads.
    """
    if sensors and store.sensor_folder is None:
        refuse_mixture(store, "Its stores do not have one folder of sensor files that --sensors could replace.")
    if isinstance(store, EditedStore | MixedStore):
        parents = [encode_store(parent, planner, device, sensors, batch, workers, dist) for parent in store.parents]
        return ViewLatents(store, parents)
    dist.agree(device, {"store": store.identity, "encoder": planner.fingerprint})
    planner, latents = placed_on(planner, device), Latents(store, planner.fingerprint)
    space, folder = latent_space(planner), sensor_folder(store, planner, sensors)
    offered = dist.on_main(lambda: _find_sensors(latents, planner, folder) if folder else None)
    signature = dist.on_main(lambda: _check_and_sign(latents, planner, offered, device, sensors))
    with ThreadPoolExecutor(workers) as readers:

        def encode(scene: int, frames: np.ndarray) -> Batches:
            if space.cameras:  # refuse now what the env would refuse after hours of encoding
                calibration(store[scene], space.cameras)
            if folder is None:
                return _encode_log(store, scene, planner, device, batch or most_frames(planner, device))
            size = batch or min(RECORDED_BATCH[device.type], most_frames(planner, device))
            log, size = SensorLog(store[scene], folder), 1 if planner.reads_previous_latent else size
            return _encode_files(latents, scene, log, frames, planner, device, size, readers)

        chained = planner.reads_previous_latent
        latents.write(encode, space.shape, planner.name, offered, chained=chained, signature=signature, dist=dist)
    if store.all_frames is not store:
        encode_store(store.all_frames, planner, device, sensors, batch, workers, dist)
    return latents


def describe_gaps(latents: Latents, planner: Planner, sensors: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Count the split's tokens that are left without a latent, and name a file that the first of them lacks."""
    gaps: dict[str, Any] = {}
    for stored in latents.on_disk:
        store = stored.store
        lacking = [(scene, frame) for scene, frame in store.tokens.values() if not stored.encoded[scene][frame]]
        if lacking and (folder := sensor_folder(store, planner, sensors)):
            gaps["tokens_without_sensors"] = gaps.get("tokens_without_sensors", 0) + len(lacking)
            file = missing_file(SensorLog(store[lacking[0][0]], folder), planner, lacking[0][1])
            gaps.setdefault("first_missing_file", str(file))
    return gaps


def open_latents(store: Store, planner: Planner, device: torch.device = CPU) -> Latents:
    """Return a planner's latents of a store, after checking on `device` that its encoder still computes them.

    Built-in scenes are encoded on first use. A user's store is never written to.
    """
    if isinstance(store, EditedStore | MixedStore):
        return ViewLatents(store, [open_latents(parent, planner, device) for parent in store.parents])
    latents = Latents(store, planner.fingerprint)
    if latents.complete:
        check_latents(latents, planner, device)
        return latents
    if store.label in BUILTIN:  # on the CPU, so that the cache is the same whichever device asked first
        return encode_store(store, planner, CPU)
    others = ", ".join(f"{name} ({fingerprint})" for fingerprint, name in encoders(store).items())
    raise MismatchError(
        f"{store.label} has no latents from planner {planner.name} (encoder {planner.fingerprint})"
        + (f", only from {others}. " if others else ". ")
        + f"Run: {encode_command(store, planner)}"
    )


def _find_sensors(latents: Latents, planner: Planner, folder: Path) -> list[np.ndarray]:
    """Return, for each scene, which frames have all the files that the planner reads."""
    store, listing = latents.store, lru_cache(32)(names_in)  # nuScenes' logs share their folders
    offered = [
        recorded(SensorLog(log, folder), planner, listing) for log in progress("Finding sensors", "scene", store)
    ]
    if not any(mask.any() for mask in offered) and not any(latents.folder.glob("*.safetensors")):
        file = missing_file(SensorLog(store[0], folder), planner, 0)
        raise MissingError(
            f"No frame of {store.label} has all the files that {planner.name} reads; for one, {file} is missing. "
            "Give the folder of the split's sensor files with --sensors."
        )
    return offered


def _check_and_sign(
    latents: Latents,
    planner: Planner,
    offered: Sequence[np.ndarray] | None,
    device: torch.device,
    sensors: str | os.PathLike[str] | None,
) -> dict[str, Any] | None:
    """Return the signature to store. Earlier latents that have none get one only if they could be checked."""
    if not check_latents(latents, planner, device, sensors) or latents.signature:
        return latents.signature
    masks = enumerate(offered or [np.ones(1, bool)])
    frames = ((scene, int(mask.argmax())) for scene, mask in masks if mask.any())
    signature = sign_encoder(latents.store, planner, frames, device, sensors)
    return signature._asdict() if signature else None


def _encode_log(store: Store, index: int, planner: Planner, device: torch.device, batch: int) -> Batches:
    scene = store[index]
    for first in range(0, len(scene.ego), batch):
        frames, latents = encode_logged(planner, scene, range(len(scene.ego))[first : first + batch], device)
        yield frames, latents.cpu().numpy()


def _encode_files(
    latents: Latents,
    scene: int,
    log: SensorLog,
    frames: np.ndarray,
    planner: Planner,
    device: torch.device,
    batch: int,
    readers: ThreadPoolExecutor,
) -> Batches:
    """Encode frames of one scene, while `readers` read the files of the next batches."""
    reading: dict[int, Future[Tensors]] = {}
    previous: Tensor | np.ndarray | None = None
    for first in range(0, len(frames), batch):
        for frame in set(frames[first : first + 3 * batch].tolist()) - reading.keys():
            reading[frame] = readers.submit(planner.read_sensors, log, frame)
        read = [reading.pop(frame).result() for frame in frames[first : first + batch].tolist()]
        if planner.reads_previous_latent and (not first or frames[first - 1] != frames[first] - 1):
            previous = latents.find(scene, frames[first] - 1)  # from an earlier run, if there is one
        previous = latent = encode_packed(planner, encoder_inputs(planner, read, previous, device))
        yield frames[first : first + batch], latent.float().cpu().numpy()
