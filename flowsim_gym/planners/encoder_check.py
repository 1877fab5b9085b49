"""Makes sure that stored latents are what a planner's encoder computes today."""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch

from flowsim_gym.errors import MismatchError
from flowsim_gym.inference.budget import rows_that_fit
from flowsim_gym.planners.base import Planner, Tensors, latent_space, placed_on
from flowsim_gym.planners.compact import CompactPlanner
from flowsim_gym.planners.sensor_inputs import FrameEncoder, missing_file, sensor_folder
from flowsim_gym.planners.signature import (
    Signature,
    Sketch,
    check_signature,
    check_sketch,
    sketch,
    take_signature,
    tolerance,
)
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.store import Store

BATCH_FRAMES = 64
SEARCHED_SHARDS = 16  # for a stored frame whose sensor files are still there

type Folder = str | os.PathLike[str] | None


def most_frames(planner: Planner, device: torch.device) -> int:
    """Return how many frames are encoded at a time, at most."""
    return rows_that_fit(latent_space(planner).size, device, BATCH_FRAMES)


def encode_command(store: Store, planner: Planner) -> str:
    return shlex.join(["flowsim", "encode", store.label, "--planner", planner.name])


@torch.no_grad()
def check_latents(latents: Latents, planner: Planner, device: torch.device, sensors: Folder = None) -> bool:
    """Refuse stored latents that the planner would now compute differently, and return whether that could be told.

    A stored frame is encoded again where its sensor data is at hand. Otherwise the latents' signature is compared.
    """
    if not (frames := latents.some_frames(SEARCHED_SHARDS)):
        return True
    store, space, signature = latents.store, latent_space(planner), stored_signature(latents)
    made = f"it encoded {store.label}"
    cure = (
        f"To encode the store anew, delete {latents.folder} and run: {encode_command(store, planner)}. To keep both, "
        'give the planner another fingerprint, such as fingerprint_of(encoder, "preprocessing 2").'
    )
    if (shape := latents.read(frames[0][0], 0, 0).shape[1:]) != space.shape:
        raise MismatchError(f"Planner {planner.name} declares {space}, but had the shape {shape} when {made}. {cure}")
    if signature is None and type(planner).encode is CompactPlanner.encode:
        return True  # its fingerprint covers its preprocessing
    # For the built-in sensor, a signature tells all that a frame would, and needs no kernel.
    signature_suffices = planner.reads_builtin_sensor and planner.sensors is None and signature and signature.made_up
    if not signature_suffices and (found := _first_at_hand(store, placed_on(planner, device), frames, device, sensors)):
        scene, frame, encoder, inputs = found
        stored = sketch(planner, torch.from_numpy(latents.read(scene, frame, frame + 1)))
        # These inputs were read just now, so an error shows that the encoder cannot run, and not that it has changed.
        attempts = _encode_again(encoder, frame, inputs)
        if check_sketch(planner, stored, attempts, tolerance(signature, device), made, cure, excused=Exception):
            return True
    return signature is not None and check_signature(planner, signature, device, made, cure)


def stored_signature(latents: Latents) -> Signature | None:
    return Signature(**latents.signature) if latents.signature else None


@torch.no_grad()
def sign_encoder(
    store: Store, planner: Planner, frames: Iterable[tuple[int, int]], device: torch.device, sensors: Folder = None
) -> Signature | None:
    """Take the encoder's signature at the first of these scenes and frames that is at hand, if the encoder can run."""
    if found := _first_at_hand(store, planner, frames, device, sensors):
        scene, frame, encoder, inputs = found
        with suppress(Exception):  # only encoding needs the encoder, and it says what is wrong with it
            latents = [encoder.encode(range(frame, frame + 1), inputs).clone() for _ in range(2)]
            if len(latents[0]):
                return take_signature(planner, inputs, f"{store.summary.checksums[scene]}:{frame}", latents)
    return None


def signature_of(latents: Latents, planner: Planner, device: torch.device) -> Signature | None:
    """Return the signature of checked latents. Those that were stored without one get the planner's present one."""
    frames = latents.some_frames(SEARCHED_SHARDS)
    return stored_signature(latents) or sign_encoder(latents.store, planner, frames, device)


def _first_at_hand(
    store: Store, planner: Planner, frames: Iterable[tuple[int, int]], device: torch.device, sensors: Folder
) -> tuple[int, int, FrameEncoder, Tensors] | None:
    """Return the first of these scenes and frames whose sensor data can be read, with its encoder and its inputs."""
    for scene, frame in frames:
        with suppress(Exception):  # only encoding needs the files, and it says what is wrong with them
            encoder = FrameEncoder(planner, store[scene], sensor_folder(store, planner, sensors), device)
            if not (encoder.log and missing_file(encoder.log, planner, frame)):
                return scene, frame, encoder, encoder.inputs(range(frame, frame + 1))
    return None


def _encode_again(encoder: FrameEncoder, frame: int, inputs: Tensors) -> Iterator[Sketch]:
    """Yield a frame's latent twice, and then as it comes out of the batches in which it may have been encoded."""
    planner, frames = encoder.planner, range(len(encoder.scene.ego))
    for _ in range(2):
        if not len(latent := encoder.encode(frames[frame : frame + 1], inputs)):
            raise FileNotFoundError("The planner's `encode_log` no longer finds this frame.")
        yield sketch(planner, latent)
    if encoder.log is None:
        usual = most_frames(planner, encoder.device)
        others = range(2, len(frames) + 1)[: 4 * BATCH_FRAMES] if inputs else ()
        for size in (usual, *others):
            batch = frames[frame - frame % size :][:size]
            yield sketch(planner, encoder.encode(batch, encoder.inputs(batch)))
