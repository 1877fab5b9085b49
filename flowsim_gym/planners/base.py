"""The interface between an end-to-end planner and the env. Workers import it, so it needs only Python 3.8 and torch."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Dict, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError

if TYPE_CHECKING:
    from flowsim_gym.scenes.scene import Scene
    from flowsim_gym.scenes.sensors import SensorLog

Tensors = Dict[str, Tensor]
MEMORY = "memory_"  # in an observation, before the name of each part of the planner's state
ODOMETRY = "odometry"  # the part of a state that `odometry.with_motion` moves on
Module = TypeVar("Module", bound=nn.Module)


class Frame(NamedTuple):
    """What a planner is given at one moment of a log, as a batch of one."""

    sensors: Tensors
    status: Tensor
    odometry: Tensor  # (1, 4): x, y, heading and seconds since the frame before, in the ego's frame then
    generator: torch.Generator


class Planner(nn.Module, ABC):
    """A driving stack, cut in two at its latent. Everything is batched along the first axis."""

    name: str = "custom"
    latent_shape: tuple[int, int, int]  # channels, rows running ahead, columns running to the left
    latent_reach_m: float = 32.0  # the latent's grid covers this far to each side of its centre
    latent_ahead_m: float = 0.0  # how far that centre is ahead of the rear axle
    poses: int = 8  # in a plan, 0.5 s apart
    reads_builtin_sensor: bool = False  # if so, any store can be encoded, and source="sensor" works
    sensors: Mapping[str, Sequence[int]] | None = None  # the real ones that it reads, at frames 0 (now), -1 and so on
    # If so, `encode` gets real frames one at a time, in order, with sensors["previous"] and sensors["has_previous"].
    reads_previous_latent: bool = False
    has_gradient: bool = True  # of the plan by the latent

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Names the encoder, and not the heads; see `fingerprint_of`."""

    @abstractmethod
    def encode(self, sensors: Tensors) -> Tensor:
        """Latents of sensor data. The built-in sensor arrives as `sensors["bev"]`. (batch, *latent_shape)"""

    @abstractmethod
    def decode(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        """Outputs, and the state for the next step. It must not change `state` in place.

        The outputs hold "plan" (batch, poses, 3). Videos and `flowsim agreement` also use these, where given:
        "boxes" (batch, boxes, 5) with "box_logits" (batch, boxes) and their "motion" (batch, boxes, steps, 2);
        "segmentation" (batch, classes, rows, columns); the logits "lanes" and "drivable" (batch, rows, columns).
        Maps have square pixels and end at the grid's front; TransFuser's has half the rows, and starts at the axle.
        """

    def plan(
        self, latent: Tensor, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensors]:
        """The plan alone. Override this where leaving out the other heads saves time."""
        outputs, state = self.decode(latent, status, state, generator)
        return outputs["plan"], state

    def uncut(self, frames: Sequence[Frame]) -> list[Tensors] | None:
        """For `check_planner`: what the model's own forward pass gives on consecutive frames, from a fresh start."""
        return None

    def initial_state(self, batch: int, device: torch.device) -> Tensors:
        """The memory that each episode starts with. The env adds the ego's motion to any part called "odometry"."""
        return {}

    def encode_log(self, scene: Scene, frames: range, device: torch.device) -> tuple[np.ndarray, Tensor]:
        """Which of `frames` have sensor data, and their latents, for a planner with no `sensors`."""
        from flowsim_gym.world.sensor import sense_log

        if not self.reads_builtin_sensor:
            raise NotImplementedError(
                f"{type(self).__name__} needs `sensors`, `encode_log`, or `reads_builtin_sensor = True`."
            )
        return np.ones(len(frames), bool), self.encode({"bev": sense_log(scene, frames, device)})

    def read_sensors(self, log: SensorLog, frame: int) -> Tensors:
        """One frame's input to `encode`, on the CPU and not batched. Several threads call this at once."""
        raise NotImplementedError(f"{type(self).__name__} names `sensors`, so it needs `read_sensors`.")

    def official_weights(self) -> Tensors:
        """The `state_dict` of a checkpoint for the planner's home code."""
        raise InputError(f"Planner {self.name} has no code of its own to go back to. TransFuser and NAVSIM agents do.")


def fresh_start(planner: Planner, latent: Tensor) -> tuple[Tensors, torch.Generator]:
    """A state and a generator with which outputs depend on latent and status alone, so that they can be compared."""
    return planner.initial_state(len(latent), latent.device), torch.Generator(latent.device).manual_seed(0)


def placed_on(module: Module, device: torch.device) -> Module:
    """`module` in eval mode, or a copy if it is on another device, where something else may be using it."""
    if any(tensor.device != device for tensor in chain(module.parameters(), module.buffers())):
        module = copy.deepcopy(module).to(device)
    return module.eval()


def fingerprint_of(encoder: nn.Module | Tensors, preprocessing: str = "") -> str:
    """A digest of an encoder's weights and of a name for what is done to its inputs."""
    digest = hashlib.sha256(preprocessing.encode())
    for name, tensor in sorted((encoder.state_dict() if isinstance(encoder, nn.Module) else encoder).items()):
        digest.update(name.encode() + tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
