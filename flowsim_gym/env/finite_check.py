"""Refuses NaN and infinity in what users' code gives the env: actions, latents, rewards and other agents' motion."""

import torch
from torch import Tensor

from flowsim_gym.errors import InputError


class FiniteCheck:
    """Raises an error that names the envs whose values are not finite.

    With tensors on a GPU, a step must not wait for the device, so the error is `deferred`. Bad envs are then flagged
    there, and the flags are copied to pinned memory, where a later call finds them.
    """

    def __init__(self, deferred: bool) -> None:
        self.deferred = deferred
        self._flags: dict[str, tuple[Tensor, Tensor]] = {}  # for each culprit, on the device and in pinned memory

    def add(self, bad: Tensor, culprit: str) -> None:
        """Refuse the envs that `bad` marks. The `culprit` begins the message, as in "The action held"."""
        if not self.deferred:
            return self._refuse(bad, culprit)
        if culprit not in self._flags:
            with torch.inference_mode(False):
                self._flags[culprit] = torch.zeros_like(bad), torch.zeros(len(bad), dtype=torch.bool, pin_memory=True)
        flags, seen = self._flags[culprit]
        flags |= bad
        if seen.any():
            self.raise_any()
        seen.copy_(flags, non_blocking=True)

    def raise_any(self) -> None:
        """Wait for the device, and raise the first deferred error. The others are dropped, as they follow from it."""
        found, self._flags = self._flags, {}
        for culprit, (flags, _) in found.items():
            self._refuse(flags, culprit)

    def _refuse(self, bad: Tensor, culprit: str) -> None:
        if bad.any():
            when = " in an earlier step" * self.deferred
            raise InputError(f"{culprit} NaN or infinity for envs {listed(bad)}{when}. Make it give finite numbers.")


def all_finite(batch: Tensor) -> Tensor:
    """Return whether each row is finite. Only a finite number less itself is 0, and this is quicker than `isfinite`."""
    return (batch - batch).flatten(1).sum(1) == 0


def listed(mask: Tensor) -> str:
    envs = mask.nonzero()[:, 0].tolist()
    return ", ".join(map(str, envs[:8])) + (f" and {len(envs) - 8} more" if len(envs) > 8 else "")
