"""TransFuser's encoder: two ResNet-34s that trade features at each scale. Names are those of the checkpoints."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTHS = (64, 128, 256, 512)
CAMERA_CELLS, LIDAR_CELLS = (8, 32), (8, 8)
ATTENTION_HEADS, BLOCKS = 4, 2


class FusionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value", "proj")})
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.ln1(tokens)
        query, key, value = (
            self.attn[name](normed).unflatten(2, (ATTENTION_HEADS, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.ln2(tokens))


class Fusion(nn.Module):
    """Lets the cells of the coarse camera and lidar grids attend to each other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.counts = [rows * columns for rows, columns in (CAMERA_CELLS, LIDAR_CELLS)]
        self.pos_emb = nn.Parameter(torch.zeros(1, sum(self.counts), width))
        self.blocks = nn.Sequential(*(FusionBlock(width) for _ in range(BLOCKS)))
        self.ln_f = nn.LayerNorm(width)

    def forward(self, camera: Tensor, lidar: Tensor) -> tuple[Tensor, Tensor]:
        tokens = torch.cat([camera.flatten(2).mT, lidar.flatten(2).mT], 1) + self.pos_emb
        camera, lidar = self.ln_f(self.blocks(tokens)).mT.split(self.counts, 2)
        return camera.unflatten(2, CAMERA_CELLS), lidar.unflatten(2, LIDAR_CELLS)


class Backbone(nn.Module):
    def __init__(self, reads_lidar: bool) -> None:
        super().__init__()
        self.image_encoder = timm.create_model("resnet34", features_only=True)
        self.lidar_encoder = timm.create_model("resnet34", features_only=True, in_chans=1)
        self.transformers = nn.ModuleList(map(Fusion, WIDTHS))
        self.lidar_channel_to_img = nn.ModuleList(nn.Conv2d(width, width, 1) for width in WIDTHS)
        self.img_channel_to_lidar = nn.ModuleList(nn.Conv2d(width, width, 1) for width in WIDTHS)
        self.lidar_latent = None if reads_lidar else nn.Parameter(torch.zeros(1, 1, 256, 256))

    def forward(self, camera: Tensor, lidar: Tensor | None) -> Tensor:
        """Encode a panorama (batch, 3, 256, 1024) and a lidar image (batch, 1, 256, 256), which LTF does not read."""
        cameras, lidars = _stages(self.image_encoder), _stages(self.lidar_encoder)
        cells = lidar if self.lidar_latent is None else self.lidar_latent
        for scale, fuse in enumerate(self.transformers):
            camera, cells = cameras[scale](camera), lidars[scale](cells).expand(len(camera), -1, -1, -1)
            pooled = self.lidar_channel_to_img[scale](functional.adaptive_avg_pool2d(cells, LIDAR_CELLS))
            to_camera, to_lidar = fuse(functional.adaptive_avg_pool2d(camera, CAMERA_CELLS), pooled)
            camera, cells = _add(camera, to_camera), _add(cells, self.img_channel_to_lidar[scale](to_lidar))
        return cells  # type: ignore[return-value]


def _stages(resnet: nn.Module) -> list[nn.Module]:
    """Split a ResNet into its four stages, of which the first includes the stem."""
    parts = list(resnet.children())
    return [nn.Sequential(*parts[:-3]), *parts[-3:]]


def _add(grid: Tensor, coarse: Tensor) -> Tensor:
    coarse = coarse.contiguous(memory_format=torch.channels_last)
    return grid + functional.interpolate(coarse, grid.shape[2:], mode="bilinear")
