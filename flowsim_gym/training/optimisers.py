"""The optimisers that a trainer can choose from. Muon is the default."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class AdamW(torch.optim.AdamW):
    """AdamW in which only the hidden weights decay. They are all the matrices and kernels but the thin ones."""

    def __init__(self, weights: Iterable[Tensor], lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        hidden: list[Tensor] = []
        others: list[Tensor] = []
        for weight in weights:
            (hidden if weight.ndim > 1 and min(weight.shape[:2]) >= 12 else others).append(weight)
        groups: list[dict[str, Any]] = [{"params": hidden, "weight_decay": weight_decay}, {"params": others}]
        super().__init__(groups, lr, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    def set_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate


class Muon(AdamW):
    """Gives the hidden weights orthogonalised momentum, scaled to the size of Adam's updates, and the rest Adam.

    torch's own Muon takes no convolutions, and works in bfloat16, which is several times slower on most CPUs.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group, by_shape = self.param_groups[0], defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
                self.state[weight].setdefault("step", torch.zeros(()))  # Adam looks for one when it loads a state
                update, weight.grad = weight.grad.lerp(momentum, 0.95).flatten(1), None  # so that Adam passes it by
                by_shape[update.shape].append((weight, update))
        for (rows, columns), pairs in by_shape.items():
            updates = torch.stack([update.T if rows > columns else update for _, update in pairs])
            updates /= updates.norm(dim=(1, 2), keepdim=True) + 1e-12
            for _ in range(5):  # Newton-Schulz, with the published coefficients
                gram = updates @ updates.mT
                updates = updates.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), updates, beta=3.4445)
            for (weight, _), update in zip(pairs, updates.mT if rows > columns else updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(rows, columns) ** 0.5)
        super().step()


OPTIMISERS = {"muon": Muon, "adamw": AdamW}
