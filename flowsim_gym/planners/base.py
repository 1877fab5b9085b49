"""The interface between an end-to-end planner and the env. Workers import it, so it needs only Python 3.8 and torch."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Dict, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.planners.latent_spec import FARTHEST_M, Grid, LatentSpace, LatentSpec

if TYPE_CHECKING:
    from flowsim_gym.scenes.scene import Scene
    from flowsim_gym.scenes.sensors import SensorLog
    from flowsim_gym.world.sensing import Sensor

Tensors = Dict[str, Tensor]
MEMORY = "memory_"  # in an observation, before the name of each part of the planner's state
ODOMETRY = "odometry"  # the part of a state that `odometry.with_motion` moves on
BUILTIN_RANGE_M, CAMERA_RANGE_M = 32.0, 64.0  # how far sensors see, unless their planner says otherwise
Module = TypeVar("Module", bound=nn.Module)


class Frame(NamedTuple):
    """Holds what a planner is given at one moment of a log, as a batch of one."""

    sensors: Tensors
    status: Tensor
    odometry: Tensor  # (1, 4): x, y, heading and seconds since the frame before, in the ego's frame then
    generator: torch.Generator


class _ShapeOfSpec:
    """Gives `latent_shape` to a planner that sets `latent_spec` instead: a shape, or a dict of shapes."""

    def __get__(self, planner: Planner | None, kind: type[Planner]) -> Any:
        spec = (kind if planner is None else planner).latent_spec
        if isinstance(spec, Mapping):
            return {name: getattr(part, "shape", None) for name, part in spec.items()}
        return getattr(spec, "shape", None)


class Planner(nn.Module, ABC):
    """A driving model, cut in two at its latent: `encode` makes the latent, and `decode` plans from it.

    The env stores the latents of logged frames and predicts all others, so only `decode` runs in closed loop.
    Tensors have the batch first. Poses are the rear axle's: x ahead, y to the left, in metres and radians.

    A subclass defines `latent_spec` (or `latent_shape`), `fingerprint`, `encode` and `decode`. It also gives `encode`
    its inputs in one of three ways: by setting `reads_builtin_sensor`, by setting `sensors` and defining
    `read_sensors`, or by defining `encode_log`. `flowsim_gym.check_planner` then tests it.

    Attributes:
        latent_spec: A `Grid`, `Views` or `Tokens`, or a dict of them.
        latent_shape: The short way to declare one square top-down grid, as (channels, rows running ahead, columns
            running left). A planner that sets `latent_spec` instead finds its shape here, or a dict of shapes.
        latent_reach_m: How far that square reaches to each side of its centre.
        latent_ahead_m: How far that centre is ahead of the rear axle.
        sensor_range_m: How far its sensors see, and so how much of the scene a predictor is told. By default it is
            64 m, or 32 m for the built-in sensor.
        poses: The number of poses in a plan, which are 0.5 s apart.
        reads_builtin_sensor: If true, `encode` reads a simulated sensor, so any store can be encoded and
            `source="sensor"` works.
        builtin_sensor: Which simulated sensor that is. By default it is the top-down one.
        sensors: The real sensors that it reads, each with its frames. {"CAM_F0": (-1, 0)} is that camera's previous
            and present image.
        reads_previous_latent: If true, `encode` gets real frames one at a time and in order. `sensors["previous"]`, or
            "previous_NAME" for each part of a dict, holds the last frame's latent if `sensors["has_previous"]` is true.
        has_gradient: Set this to False if the plan cannot be differentiated with respect to the latent.
        training_logs: The names of the logs that trained it, by their origin, as in {"nuscenes": ["scene-0061"]}.
            Reports count the scenes that are among them. It is None if they are unknown.
    """

    name: str = "custom"
    latent_spec: LatentSpec | None = None
    latent_shape: Any = _ShapeOfSpec()
    latent_reach_m: float = 32.0
    latent_ahead_m: float = 0.0
    sensor_range_m: float | None = None
    poses: int = 8
    reads_builtin_sensor: bool = False
    builtin_sensor: Sensor | None = None
    sensors: Mapping[str, Sequence[int]] | None = None
    reads_previous_latent: bool = False
    has_gradient: bool = True
    training_logs: dict[str, list[str]] | None = None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Return a name for the encoder, under which its latents are stored. `fingerprint_of` makes one.

        It must change when the encoder's weights do, and should not change when only the heads are fine-tuned.
        """

    @abstractmethod
    def encode(self, sensors: Tensors) -> Any:
        """Return the latents of a batch of sensor data: a tensor, or a dict of them if `latent_spec` is a dict.

        `sensors` holds what `read_sensors` returned, stacked. The built-in sensor arrives as `sensors["bev"]`.
        """

    @abstractmethod
    def decode(
        self, latent: Any, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        """Return a dict of the heads' outputs, and the state for the next step. Change no argument in place.

        `status` (batch, 8) is as in NAVSIM: the command as one-hot left, straight, right or unknown; the velocity ahead
        and to the left; and the acceleration in the same two directions. `state` is the episode's memory, which starts
        as `initial_state`. Draw any noise from `generator`.

        The outputs hold "plan" (batch, poses, 3), as x, y and heading in the ego's present frame. Videos and
        `flowsim agreement` also use these, where given: "boxes" (batch, boxes, 5), as x, y, heading, length and width,
        with "box_logits" (batch, boxes) and their "motion" (batch, boxes, steps, 2); "segmentation" (batch, classes,
        rows, columns); and the logits "lanes" and "drivable" (batch, rows, columns).
        Maps have square pixels, span the width of the latent's grid, and end at its front.
        """

    def plan(
        self, latent: Any, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensors]:
        """Return `decode`'s plan and next state. Override this where leaving out the other heads saves time."""
        outputs, state = self.decode(latent, status, state, generator)
        return outputs["plan"], state

    def uncut(self, frames: Sequence[Frame]) -> list[Tensors] | None:
        """Run the original model on consecutive frames from a fresh start, and return its outputs at each.

        This is optional. `check_planner` compares the result with that of `encode` followed by `decode`.
        """
        return None

    def initial_state(self, batch: int, device: torch.device) -> Tensors:
        """Return the memory that episodes start with, as tensors of fixed shapes with the batch first.

        At each step, the env adds the ego's x, y, heading and the seconds to any part called "odometry" (batch, 4).
        """
        return {}

    def encode_log(self, scene: Scene, frames: range, device: torch.device) -> tuple[np.ndarray, Any]:
        """Compute the latents yourself, from the scene and the frame numbers, in a planner with no `sensors`.

        Return a mask of those `frames` that have a latent, and the latents of just those.
        """
        if not self.reads_builtin_sensor:
            raise NotImplementedError(
                f"{type(self).__name__} needs `sensors`, `encode_log`, or `reads_builtin_sensor = True`."
            )
        return np.ones(len(frames), bool), self.encode(builtin_sensor(self).render_log(scene, frames, device))

    def read_sensors(self, log: SensorLog, frame: int) -> Tensors:
        """Read one frame's input to `encode`, on the CPU and not batched. Several threads call this at once.

        `log.path(sensor, frame)` is a sensor's file, and `log.rig[sensor]` its calibration.
        """
        raise NotImplementedError(f"{type(self).__name__} names `sensors`, so it needs `read_sensors`.")

    def official_weights(self) -> Tensors:
        """Return the `state_dict` that `flowsim export` writes, for the planner's original code to load."""
        raise InputError(f"Planner {self.name} has no code of its own to go back to. TransFuser and NAVSIM agents do.")


def latent_space(planner: Planner) -> LatentSpace:
    """Return the latent that a planner declares, through `latent_spec` or through `latent_shape`."""
    spec, shape = planner.latent_spec, planner.latent_shape
    if spec is None:
        if not isinstance(shape, (tuple, list)) or len(shape) != 3:
            raise InputError(
                f"{type(planner).__name__} has the latent_shape {shape!r}, and that name is for a top-down grid of "
                "(channels, rows, columns). Declare any other latent as latent_spec = flowsim_gym.Tokens(...) or "
                "Views(...), or as a dict of those and Grid(...)."
            )
        return LatentSpace(Grid.square(shape, planner.latent_reach_m, planner.latent_ahead_m))
    space = LatentSpace(spec)
    if isinstance(shape, (tuple, list)) and tuple(shape) != space.shape:
        raise InputError(f"{type(planner).__name__} declares both {space} and the latent_shape {shape}. Keep one.")
    return space


def builtin_sensor(planner: Planner) -> Sensor:
    """Return the simulated sensor that the planner reads."""
    from flowsim_gym.world.sensor import TopDownSensor  # which a worker could not import

    return planner.builtin_sensor or TopDownSensor()


def sensor_range_m(planner: Planner) -> float:
    """Return how far from the ego something can be and still show in the planner's latent."""
    if planner.sensor_range_m is None:
        return BUILTIN_RANGE_M if planner.reads_builtin_sensor else CAMERA_RANGE_M
    if not isinstance(planner.sensor_range_m, (int, float)) or not 1 <= planner.sensor_range_m <= FARTHEST_M:
        raise InputError(f"sensor_range_m must be from 1 to {FARTHEST_M:g} metres, not {planner.sensor_range_m!r}.")
    return float(planner.sensor_range_m)


def encode_packed(planner: Planner, sensors: Tensors) -> Tensor:
    """Encode a batch, check the result against the planner's declaration, and return it packed."""
    rows = len(next(iter(sensors.values())))
    return latent_space(planner).pack(planner.encode(sensors), f"The `encode` of planner {planner.name}", rows)


def plan_afresh(planner: Planner, latent: Tensor, status: Tensor) -> Tensor:
    """Return the plans for packed latents at the start of an episode. (batch, poses, 3)"""
    return planner.plan(latent_space(planner).unpack(latent), status, *fresh_start(planner, latent))[0]


def fresh_start(planner: Planner, latent: Tensor) -> tuple[Tensors, torch.Generator]:
    """Return a new state and a seeded generator, so that outputs depend on the latent and the status alone."""
    return planner.initial_state(len(latent), latent.device), torch.Generator(latent.device).manual_seed(0)


def placed_on(module: Module, device: torch.device) -> Module:
    """Return `module` in eval mode. If it is on another device, where it may be in use, return a copy instead."""
    if any(tensor.device != device for tensor in chain(module.parameters(), module.buffers())):
        module = copy.deepcopy(module).to(device)
    return module.eval()


def fingerprint_of(encoder: nn.Module | Tensors, preprocessing: str = "") -> str:
    """Return a digest of an encoder's weights, and of `preprocessing`, any text that says how its inputs are made."""
    digest = hashlib.sha256(preprocessing.encode())
    for name, tensor in sorted((encoder.state_dict() if isinstance(encoder, nn.Module) else encoder).items()):
        digest.update(name.encode() + tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
