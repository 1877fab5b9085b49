"""Refuses the actions of a batch that hold NaN or infinity."""

import torch
from torch import Tensor

from flowsim_gym.env.engine import Engine
from flowsim_gym.errors import InputError


class NonFiniteActionCheck:
    """Raises an error for them. With tensors on a GPU, a step must not wait for the device, so the error is `deferred`.

    Bad actions are then flagged there, and the flags are copied to pinned memory, where a later call finds them.
    """

    @torch.inference_mode(False)
    def __init__(self, engine: Engine, tensors: bool) -> None:
        on_gpu = engine.device.type == "cuda"
        self.deferred = tensors and on_gpu
        self._flags = torch.zeros(engine.num_envs, dtype=torch.bool, device=engine.device)
        self._seen = torch.zeros(engine.num_envs, dtype=torch.bool, pin_memory=on_gpu)

    def add(self, bad: Tensor) -> None:
        self._flags |= bad
        if self.deferred and not self._seen.any():
            self._seen.copy_(self._flags, non_blocking=True)
        else:
            self.raise_any()

    def raise_any(self) -> None:
        if self._flags.any():
            which, envs = "An earlier action" if self.deferred else "The action", listed(self._flags)
            self._flags.zero_()
            self._seen.zero_()
            raise InputError(f"{which} held NaN or infinity for envs {envs}, which did not move. Give finite numbers.")


def listed(mask: Tensor) -> str:
    envs = mask.nonzero()[:, 0].tolist()
    return ", ".join(map(str, envs[:8])) + (f" and {len(envs) - 8} more" if len(envs) > 8 else "")
