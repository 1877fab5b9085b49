"""Lets UniAD's map head run on a CPU.

That head's deformable attention is set up for four feature levels, and is given one. mmcv's CPU code refuses this. Its
CUDA kernel takes the number of levels from the features, and so reads the first quarter of the locations and weights
as if that were all of them. UniAD was trained that way.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor


def read_levels_as_cuda_does() -> None:
    from mmcv.ops import multi_scale_deform_attn as module

    attend = module.multi_scale_deformable_attn_pytorch

    def attend_as_cuda(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Any:
        def read(tensor: Tensor) -> Tensor:
            shape = tensor[:, :, :, : len(shapes)].shape
            return tensor.flatten()[: shape.numel()].view(shape)

        return attend(value, shapes, read(locations), read(weights))

    module.multi_scale_deformable_attn_pytorch = attend_as_cuda
