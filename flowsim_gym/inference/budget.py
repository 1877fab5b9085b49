"""How large a batch of latents may be."""

import torch

MOST_VALUES = {"cpu": 2**24, "cuda": 2**29}
GPU_BYTES_PER_VALUE = 128  # the full-size predictors work in 30 for each value of their inputs


def rows_that_fit(values_per_row: int, device: torch.device, wanted: int) -> int:
    """Return `wanted`, or as many rows of this size as a network on `device` can be given at once; at least one."""
    most = MOST_VALUES[device.type]
    if device.type == "cuda":
        most = min(most, torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_VALUE)
    return max(min(most // max(values_per_row, 1), wanted), 1)
