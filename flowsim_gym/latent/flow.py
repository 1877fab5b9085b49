"""The sparse predictor: conditional flow matching from noise to the present latent."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flowsim_gym.latent.conditions import Conditions
from flowsim_gym.latent.network import Block, Network, Noise, Sizes, blend, picture_reader, resized
from flowsim_gym.latent.scene_conditions import Layout
from flowsim_gym.planners.latent_spec import Part, Tokens
from flowsim_gym.sim import raster

ONE_PASS_START_SHARE = 0.9  # of training samples sit at the start of the flow, which is all that one pass uses


class FlowNetwork(Network):
    """Outputs the end of the flow, from which its velocity follows; so one pass already gives a latent."""

    uses_noise = True

    def __init__(self, part: Part, sizes: Sizes, layout: Layout, cameras: Sequence[str]) -> None:
        (channels, rows, columns), width, every = part.image_shape, sizes.width, sizes.attention_every
        super().__init__(part, sizes, layout, cameras)
        if sizes.grid_pixels:
            self.read_picture = picture_reader(raster.CHANNELS, width)
        self.read_latents = nn.Linear(2 * channels + (channels + 1) * sizes.aligned, width, bias=False)
        self.read_latents.weight.data *= 0.2  # the picture should lead, and its values are small
        self.positions = nn.Parameter(0.1 * torch.randn(rows, columns, width) * (not sizes.grid_pixels))
        self.blocks = nn.ModuleList(
            Block(width, (block + 1) % every == 0 or block == sizes.blocks - 1, not isinstance(part, Tokens))
            for block in range(sizes.blocks)
        )
        self.write = nn.Linear(width, channels * (1 + sizes.aligned))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, noisy: Tensor, time: Tensor, anchor: Tensor, conditions: Conditions) -> Tensor:
        """Return where the flow through `noisy` at `time` (envs,) ends. (envs, C, H, W)"""
        noisy = noisy * (0.1 + time[:, None, None, None])  # it tells the less, the earlier it is
        latents, cells = [anchor.permute(0, 2, 3, 1), noisy.permute(0, 2, 3, 1)], self.positions[None]
        if self.sizes.aligned:
            latents.append(self.warped(anchor, conditions))
        if self.sizes.grid_pixels:
            cells = cells + resized(self.read_picture(self.picture(conditions)), anchor.shape[2:])
        cells = cells + self.read_latents(torch.cat(latents, -1))
        tokens, context = self.read(anchor, conditions, time)
        for block in self.blocks:
            cells = block(cells, tokens, context)
        return blend(self.write(cells), latents[-1]) if self.sizes.aligned else self.write(cells).permute(0, 3, 1, 2)

    def training_forward(self, anchor: Tensor, conditions: Conditions, target: Tensor, noise: Noise) -> Tensor:
        at_start = ONE_PASS_START_SHARE if self.sizes.passes == 1 else 1 / self.sizes.passes
        time = ((noise(torch.rand) - at_start) / (1 - at_start)).clamp(min=0)
        noisy = noise(torch.randn, *target.shape[1:]).lerp(target, time[:, None, None, None])
        return self(noisy, time, anchor, conditions)

    def predict(self, anchor: Tensor, conditions: Conditions, noise: Tensor) -> Tensor:
        latent, passes = noise, self.sizes.passes
        for step in range(passes):
            end = self(latent, anchor.new_full((len(anchor),), step / passes), anchor, conditions)
            latent = end if step == passes - 1 else latent.lerp(end.float(), 1 / (passes - step))
        return latent
