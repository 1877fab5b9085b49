"""TransFuser as a `Planner`, from and to the weights of NAVSIM's agent."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.files import require
from flowsim_gym.planners.base import Tensors, fingerprint_of
from flowsim_gym.planners.latent_spec import Grid
from flowsim_gym.planners.transfuser import features
from flowsim_gym.planners.transfuser.heads import GRID, HeadSizes, TransFuserHeads, TransFuserPlanner
from flowsim_gym.readers.navsim.logs import LIDAR
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.weights.format import differing_tensors

MODEL, BACKBONE = "agent._transfuser_model.", "_backbone."
# The top-down layers belong to the official backbone, but come after the latent.
TOP_DOWN = {"segment.0.": "c5_conv.", "segment.3.": "up_conv5.", "segment.6.": "up_conv4."}
OFFICIAL_NAMES = {
    "project_latent.": "_bev_downscale.",
    "project_status.": "_status_encoding.",
    "positions": "_keyval_embedding.weight",
    "queries": "_query_embedding.weight",
    "layers.": "_tf_decoder.layers.",
    "plan_head.": "_trajectory_head._mlp.",
    "box_head.": "_agent_head._mlp_states.",
    "box_score.": "_agent_head._mlp_label.0.",
    "segment.8.": "_bev_semantic_head.0.",
    "segment.10.": "_bev_semantic_head.2.",
} | {ours: BACKBONE + theirs for ours, theirs in TOP_DOWN.items()}
CONVOLUTION = "project_latent.weight"  # of size 1×1 in the official model


def encoder_weights(backbone: Tensors) -> Tensors:
    """Return those of a backbone's weights that come before the latent."""
    return {name: tensor for name, tensor in backbone.items() if not name.startswith(tuple(TOP_DOWN.values()))}


def backbone_fingerprint(backbone: Tensors) -> str:
    return fingerprint_of(encoder_weights(backbone), "transfuser")


def backbone_inputs(sensors: Tensors) -> tuple[Tensor, Tensor | None]:
    """Return the panorama, from 0 to 1, and the lidar image if there is one.

    `TransFuser` and a `NavsimAgent` on its backbone share latents and predictors. Those record a made-up input under
    the names that either of them uses, so both must accept either.
    """
    camera = sensors["camera"] if "camera" in sensors else sensors["camera_feature"]
    return camera if camera.is_floating_point() else camera / 255, sensors.get("lidar", sensors.get("lidar_feature"))


class _Encoder:
    """Holds the encoder's frozen weights on the host, uncopied, and builds its network only when asked to encode."""

    def __init__(self, weights: Tensors) -> None:
        self.weights, self.reads_lidar = weights, "lidar_latent" not in weights
        self._networks: dict[torch.device, nn.Module] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Encoder":
        return self

    @cached_property
    def fingerprint(self) -> str:
        return backbone_fingerprint(self.weights)

    def on(self, device: torch.device) -> nn.Module:
        if device not in self._networks:
            from flowsim_gym.planners.transfuser.backbone import Backbone

            with torch.device("meta"):
                network = Backbone(self.reads_lidar)
            _check_fit(network.state_dict(), self.weights, "encoder")
            network.load_state_dict(self.weights, assign=True)
            network.to(device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self._networks[device] = network.eval().requires_grad_(False)
        return self._networks[device]


class TransFuser(TransFuserPlanner):
    """Runs TransFuser from the `state_dict` of NAVSIM's agent, or Latent TransFuser if that has a `lidar_latent`.

    Only the heads are among its parameters, so fine-tuning leaves the encoder alone.
    """

    architecture = "transfuser"
    # NAVSIM stretches these 8 rows over a segmentation of 0 to 32 m ahead. It does so even where they come from the
    # lidar branch, whose input covers ±32 m; what lies behind the ego reaches a predictor through attention.
    latent_spec = Grid(HeadSizes.latent_channels, GRID, GRID, x_m=(0, 32), y_m=(-32, 32))

    def __init__(self, official: Tensors) -> None:
        super().__init__()
        weights = {name.removeprefix(MODEL): tensor for name, tensor in official.items()}
        backbone = {name.removeprefix(BACKBONE): weights[name] for name in weights if name.startswith(BACKBONE)}
        if "lidar_encoder.conv1.weight" not in backbone:
            raise InputError("It lacks their backbone. Another NAVSIM agent needs flowsim_gym.NavsimAgent.")
        self._encoder = _Encoder(encoder_weights(backbone))
        for name in self._encoder.weights:
            del weights[BACKBONE + name]
        with torch.device("meta"):
            self.heads = TransFuserHeads(HeadSizes())
        _check_fit(self._official_heads(), weights, "heads")
        ours = {name: weights[_official(name)].view_as(shaped) for name, shaped in self.heads.state_dict().items()}
        self.heads.load_state_dict({name: tensor.float().clone() for name, tensor in ours.items()}, assign=True)
        self.sensors = dict.fromkeys([*features.TRIMMED_COLUMNS, *[LIDAR] * self._encoder.reads_lidar], (0,))

    @property
    def fingerprint(self) -> str:
        return self._encoder.fingerprint

    def read_sensors(self, log: SensorLog, frame: int) -> Tensors:
        require("navsim", "Encoding with TransFuser", "timm", "pypcd4")
        images = {camera: features.read_image(log.path(camera, frame)) for camera in features.TRIMMED_COLUMNS}
        sensors = {"camera": torch.from_numpy(features.camera_feature(images)).permute(2, 0, 1)}
        if self._encoder.reads_lidar:
            sensors["lidar"] = torch.from_numpy(features.lidar_feature(features.read_points(log.path(LIDAR, frame))))
        return sensors

    def encode(self, sensors: Tensors) -> Tensor:
        """Encode "camera" (batch, 3, 256, 1024), as bytes or from 0 to 1, and "lidar" (batch, 1, 256, 256)."""
        camera, lidar = backbone_inputs(sensors)
        return self._encoder.on(camera.device)(camera.contiguous(memory_format=torch.channels_last), lidar)

    def official_weights(self) -> Tensors:
        weights = {BACKBONE + name: tensor for name, tensor in self._encoder.weights.items()} | self._official_heads()
        return {MODEL + name: tensor for name, tensor in weights.items()}

    def _official_heads(self) -> Tensors:
        heads = self.heads.state_dict()
        heads[CONVOLUTION] = heads[CONVOLUTION][..., None, None]
        return {_official(name): tensor for name, tensor in heads.items()}


def _official(name: str) -> str:
    return next(theirs + name.removeprefix(ours) for ours, theirs in OFFICIAL_NAMES.items() if name.startswith(ours))


def _check_fit(expected: Tensors, given: Tensors, part: str) -> None:
    # Counters are never read, and are floats in a checkpoint that was converted to half precision whole.
    if odd := [name for name in differing_tensors(expected, given) if not name.endswith("num_batches_tracked")]:
        raise InputError(
            f"The checkpoint's {part} and TransFuser's differ in {len(odd)} tensors, such as {odd[0]}. "
            "Another agent or configuration needs flowsim_gym.NavsimAgent."
        )
