"""Says what a rollout would need, before memory runs out."""

from pathlib import Path

import psutil
import torch

from flowsim_gym.errors import InputError

USABLE_SHARE = 0.8  # of what is free; training needs the rest
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_room(needed_bytes: float, device: torch.device, what: str, knobs: str) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_on_host()
    if needed_bytes > USABLE_SHARE * free:
        raise InputError(
            f"The latents of {what} would take {needed_bytes / 1e9:,.1f} GB on {device}, where {free / 1e9:,.1f} GB "
            f"are free. Lower {knobs} by a factor of {needed_bytes / (USABLE_SHARE * free):,.1f} or more."
        )


def _free_on_host() -> int:
    """Return the free bytes. Containers and job schedulers limit a process through its cgroup (v2) or one above."""
    own = GROUPS / OWN_GROUPS.read_text().partition("0::/")[2].strip() if OWN_GROUPS.exists() else GROUPS
    limits = [file.read_text().strip() for group in (own, *own.parents) for file in group.glob("memory.max")]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(int(limit) - used for limit in limits if limit != "max")])
