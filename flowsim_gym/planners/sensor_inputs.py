"""Finds and reads what a planner's encoder is given at a logged frame."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Planner, Tensors, builtin_sensor, encode_packed, latent_space
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.sensors import SensorLog, names_in
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.store import Store


class FrameEncoder:
    """Encodes single frames of one scene, from whichever source of sensors the planner has."""

    def __init__(self, planner: Planner, scene: Scene, folder: Path | None, device: torch.device) -> None:
        self.planner, self.scene, self.device = planner, scene, device
        self.log = None if folder is None else SensorLog(scene, folder)

    def usable(self) -> np.ndarray:
        """Return whether each frame has all that the planner reads. (frames,)"""
        if self.log:
            return recorded(self.log, self.planner)
        if self.planner.reads_builtin_sensor:
            return np.ones(len(self.scene.ego), bool)
        return self.planner.encode_log(self.scene, range(len(self.scene.ego)), self.device)[0]

    def inputs(self, frames: range, previous: Tensor | None = None) -> Tensors:
        """Return `encode`'s inputs at the first of `frames`, or none if the planner has its own `encode_log`.

        The other frames are those of the same batch, on which the built-in sensor's noise depends.
        """
        if self.log:
            read = self.planner.read_sensors(self.log, frames.start)
            return encoder_inputs(self.planner, [read], previous, self.device)
        if self.planner.reads_builtin_sensor and type(self.planner).encode_log is Planner.encode_log:
            rendered = builtin_sensor(self.planner).render_log(self.scene, frames, self.device)
            return {name: values[:1] for name, values in rendered.items()}
        return {}

    def encode(self, frames: range, inputs: Tensors) -> Tensor:
        """Return the packed latent of the first of `frames`, given its `inputs`, as a batch of one."""
        if inputs:
            return encode_packed(self.planner, {name: values.clone() for name, values in inputs.items()}).float()
        return encode_logged(self.planner, self.scene, frames, self.device)[1][:1]


def true_latents(planner: Planner, simulator: Simulator, keys: Tensor, rows: Tensor | None = None) -> Tensor:
    """Render the planner's built-in sensor for every env, or of those in `rows`, and encode that."""
    return encode_packed(planner, builtin_sensor(planner).render(simulator, keys, rows))


def encode_logged(planner: Planner, scene: Scene, frames: range, device: torch.device) -> tuple[np.ndarray, Tensor]:
    """Return those of `frames` that the planner's `encode_log` gives a latent, and those latents, packed."""
    mask, latents = planner.encode_log(scene, frames, device)
    found = frames.start + np.flatnonzero(mask)
    return found, latent_space(planner).pack(latents, f"The encoder of planner {planner.name}", len(found)).float()


def encoder_inputs(
    planner: Planner, read: list[Tensors], previous: Tensor | np.ndarray | None, device: torch.device
) -> Tensors:
    """Stack what `read_sensors` gave, and add the packed latent of the frame before if the planner reads that."""
    inputs = {name: torch.stack([each[name] for each in read]).to(device) for name in read[0]}
    if planner.reads_previous_latent:
        space = latent_space(planner)
        inputs["has_previous"] = torch.tensor([previous is not None], device=device)
        previous = torch.zeros(1, *space.shape) if previous is None else torch.as_tensor(previous)
        for name, part in space.split(previous.to(device, torch.float32, copy=True)).items():
            inputs[f"previous_{name}" if space.named else "previous"] = part
    return inputs


def sensor_folder(store: Store, planner: Planner, given: str | os.PathLike[str] | None) -> Path | None:
    """Return the folder of the store's sensor files, or None for a planner that reads no files."""
    if planner.sensors is None:
        if planner.reads_previous_latent:
            raise InputError(f"Planner {planner.name} reads its previous latent, which needs `sensors`. Name them.")
        return None
    if store.sensor_folder is None:
        raise InputError(
            f"Planner {planner.name} reads real sensors, and the {store.origin} scenes of {store.label} have none. "
            "Give a store from `flowsim convert csv`, `navsim` or `nuscenes`, or choose a compact planner."
        )
    return Path(given or store.sensor_folder).expanduser()


def missing_file(log: SensorLog, planner: Planner, frame: int) -> Path | None:
    """Return a file that the planner reads at this frame and that is absent. A log without the sensor is refused."""
    sensors = planner.sensors or {}
    if lacking := sensors.keys() - log.files.keys():
        raise InputError(
            f"Planner {planner.name} reads {min(lacking)}, but the log has only {', '.join(log.files) or 'no sensor'}. "
            "Name the store's sensors in the planner's `sensors`."
        )
    paths = (log.path(sensor, frame + offset) for sensor, at in sensors.items() for offset in at)
    return next((path for path in paths if not path.is_file()), None)


def recorded(log: SensorLog, planner: Planner, listing: Callable[[Path], set[str]] = names_in) -> np.ndarray:
    """Return whether each frame has every file that the planner reads. (frames,)"""
    frames, sensors = np.arange(len(log.scene.ego))[:, None], planner.sensors or {}
    if sensors.keys() - log.files.keys():
        return np.zeros(len(frames), bool)
    present = [log.present(name, listing)[(frames + offsets).clip(0)] for name, offsets in sensors.items()]
    return np.all(np.hstack([frames >= 0, *present]), 1)
