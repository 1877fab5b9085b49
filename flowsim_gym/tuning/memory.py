"""Says what a rollout would need, before memory runs out."""

import psutil
import torch

from flowsim_gym.errors import InputError

USABLE_SHARE = 0.8  # of what is free; training needs the rest


def check_room(needed_bytes: float, device: torch.device, what: str, knobs: str) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed_bytes > USABLE_SHARE * free:
        raise InputError(
            f"The latents of {what} would take {needed_bytes / 1e9:,.1f} GB on {device}, where {free / 1e9:,.1f} GB "
            f"are free. Lower {knobs} by a factor of {needed_bytes / (USABLE_SHARE * free):,.1f} or more."
        )
