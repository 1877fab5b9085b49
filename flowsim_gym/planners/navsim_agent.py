"""Any agent of the official `navsim` package as a `Planner`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Frame, Planner, Tensors, fingerprint_of
from flowsim_gym.planners.latent_spec import LatentSpec
from flowsim_gym.planners.transfuser.planner import TransFuser, backbone_fingerprint, backbone_inputs
from flowsim_gym.readers.navsim.logs import LIDAR
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.sensors import SensorLog

HISTORY = 4  # frames in an agent's input, the present one last
OUTPUTS = {
    "trajectory": "plan",
    "agent_states": "boxes",
    "agent_labels": "box_logits",
    "bev_semantic_map": "segmentation",
}


class NavsimAgent(Planner):
    """Cuts an initialised NAVSIM agent in two. An agent on TransFuser's backbone needs no other argument.

    Args:
        agent: Its own sensor configuration and feature builders make its inputs.
        encode: `encode(agent, features)` gives the latents of a batch of features.
        decode: `decode(agent, latent, status)` gives the trajectories, or a dict as the agent's `forward` does.
        latent_shape: For a square top-down grid of ±32 m: its channels, rows running ahead, and columns running left.
        encoder: The part of the agent that `encode` runs. Without it, any fine-tuning changes the fingerprint.
        latent_spec: For any other latent: a `Grid`, `Views` or `Tokens`, or a dict of them. By default TransFuser's.
    """

    def __init__(
        self,
        agent: Any,
        encode: Callable[[Any, Tensors], Any] | None = None,
        decode: Callable[[Any, Any, Tensor], Tensors | Tensor] | None = None,
        latent_shape: tuple[int, int, int] | None = None,
        encoder: nn.Module | None = None,
        latent_spec: LatentSpec | None = None,
    ) -> None:
        super().__init__()
        if (encode is None) != (decode is None):
            raise InputError("Give both `encode` and `decode`, or neither for an agent on TransFuser's backbone.")
        self.agent, self.name = agent, agent.name()
        own_grid = latent_shape and (encode or tuple(latent_shape) != TransFuser.latent_shape)
        self.latent_spec = latent_spec or (None if own_grid else TransFuser.latent_spec)
        if own_grid:
            self.latent_shape = latent_shape
        self._encode, self._decode = encode or _encode_backbone, decode or _decode_backbone
        if encode is None:  # the same as TransFuser's, so that the two share latents and predictors
            self._fingerprint = backbone_fingerprint(_backbone(agent).state_dict())
        else:
            self._fingerprint = fingerprint_of(agent if encoder is None else encoder)
        sampling = getattr(agent, "_trajectory_sampling", None)  # without one, it plans NAVSIM's 8 poses
        self._stride = 1 if sampling is None else round(c.FRAME_S / sampling.interval_length)
        if sampling is not None:
            if abs(self._stride * sampling.interval_length - c.FRAME_S) > 1e-6:
                raise InputError(f"{self.name} has poses every {sampling.interval_length} s. Make that divide 0.5 s.")
            self.poses = sampling.num_poses // self._stride
        self._config, self._builders = agent.get_sensor_config(), agent.get_feature_builders()
        self.sensors: dict[str, list[int]] = {}
        for step in range(HISTORY):
            for sensor in self._config.get_sensors_at_iteration(step):
                name = LIDAR if sensor == "lidar_pc" else sensor.upper()
                self.sensors.setdefault(name, []).append(step + 1 - HISTORY)
        self.eval()

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def read_sensors(self, log: SensorLog, frame: int) -> Tensors:
        from navsim.common.dataclasses import AgentInput

        frames = [_frame(log, max(at, 0)) for at in range(frame + 1 - HISTORY, frame + 1)]
        try:
            given = AgentInput.from_scene_dict_list(frames, log.folder, HISTORY, self._config)
        except (OSError, RuntimeError, ValueError, LookupError) as error:
            raise InputError(
                f"NAVSIM could not read the sensor files of frame {frame} of {log.scene.name}, such as "
                f"{log.path(LIDAR, frame)} ({error}). Download them again."
            ) from error
        return {name: value for builder in self._builders for name, value in builder.compute_features(given).items()}

    def encode(self, sensors: Tensors) -> Any:
        return self._encode(self.agent, sensors)

    def decode(
        self, latent: Any, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        with _drawing_from(generator):
            return self._renamed(self._decode(self.agent, latent, status)), state

    def uncut(self, frames: Sequence[Frame]) -> list[Tensors]:
        outputs = []
        for frame in frames:
            with _drawing_from(frame.generator):
                outputs.append(self._renamed(self.agent(frame.sensors)))
        return outputs

    def official_weights(self) -> Tensors:
        return self.agent.state_dict(prefix="agent.")

    def _renamed(self, outputs: Tensors | Tensor) -> Tensors:
        outputs = outputs if isinstance(outputs, Mapping) else {"trajectory": outputs}
        outputs = {ours: outputs[theirs] for theirs, ours in OUTPUTS.items() if theirs in outputs}
        return outputs | {"plan": outputs["plan"][:, self._stride - 1 :: self._stride]}


def _frame(log: SensorLog, frame: int) -> dict[str, Any]:
    """Return a frame as NAVSIM's log pickles hold it, with just the fields from which an agent's input is made."""
    ego = log.scene.ego[frame].astype(float)
    cameras = {
        name: {key: np.array(value) for key, value in mounting.items()} | {"data_path": log.files[name][frame]}
        for name, mounting in log.rig.items()
    }
    return {
        "ego2global_translation": [*(ego[:2] + log.scene.origin), 0.0],
        "ego2global_rotation": [np.cos(ego[c.HEADING] / 2), 0.0, 0.0, np.sin(ego[c.HEADING] / 2)],
        "ego_dynamic_state": ego[[c.SPEED, c.SIDE_SPEED, c.ACCELERATION, c.SIDE_ACCELERATION]],
        "driving_command": np.eye(4, dtype=int)[log.scene.recording.commands[frame]],
        "cams": cameras,
        "lidar_path": log.files[LIDAR][frame],
    }


def _backbone(agent: nn.Module) -> Any:
    for module in agent.modules():
        if all(hasattr(module, part) for part in ("image_encoder", "lidar_encoder", "top_down")):
            return module
    raise InputError(f"{type(agent).__name__} is not built on TransFuser's backbone. Give `encode` and `decode`.")


def _encode_backbone(agent: nn.Module, features: Tensors) -> Tensor:
    return _backbone(agent)(*backbone_inputs(features))[1]


def _decode_backbone(agent: nn.Module, latent: Tensor, status: Tensor) -> Tensors:
    """Run the agent's own forward pass, with a backbone that returns `latent` and the top-down features of it."""
    backbone, unused = _backbone(agent), latent.new_empty(len(latent), 0)
    with patch.object(backbone, "forward", lambda *_, **__: (backbone.top_down(latent), latent, None)):
        return agent({"camera_feature": unused, "lidar_feature": unused, "status_feature": status})


@contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Make torch's global generator, from which agents such as DiffusionDrive draw, continue the env's."""
    if generator is None:
        yield
        return
    on_gpu = generator.device.type == "cuda"
    shared = torch.cuda.default_generators[generator.device.index or 0] if on_gpu else torch.default_generator
    before = shared.get_state()
    shared.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(shared.get_state())
        shared.set_state(before)
