"""A learned adversary, and its file."""

import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import placed_on
from flowsim_gym.sim.adversary_view import FEATURES
from flowsim_gym.weights.format import read_weights

Adversary = Callable[[Tensor], Tensor]


class AdversaryPolicy(nn.Module):
    """Two stacks of linear layers with tanh between them, as in stable-baselines3's `MlpPolicy`."""

    name = "custom"
    training_logs: dict[str, list[str]] | None = None

    def __init__(self, actor: Sequence[nn.Module], critic: Sequence[nn.Module]) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(*[part for layer in layers for part in (nn.Tanh(), layer)][1:]) for layers in (actor, critic)
        )
        self.widths = [[layer.out_features for layer in layers] for layers in (actor, critic)]

    def forward(self, views: Tensor) -> Tensor:
        return self.actor(views)


def load_adversary(adversary: str | os.PathLike[str] | Adversary, device: torch.device) -> Adversary:
    if callable(adversary):
        return placed_on(adversary, device) if isinstance(adversary, nn.Module) else adversary
    if not isinstance(adversary, str | os.PathLike):
        raise InputError(f"adversary must be a saved adversary's path or a function, not {adversary!r}.")
    header, weights = read_weights(Path(adversary).expanduser(), "adversary")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"{adversary} holds NaN or infinity, so its training diverged. Train it again.")
    policy = AdversaryPolicy(*([nn.Linear(*sizes) for sizes in pairwise([FEATURES, *own])] for own in header["widths"]))
    policy.load_state_dict(weights)
    policy.name, policy.training_logs = str(adversary), header["logs"]
    return policy.to(device).requires_grad_(False)
