"""The training loop that planners and predictors share."""

import io
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.files import write_atomically
from flowsim_gym.progress import progress

WARM_UP_STEPS, DECAY_SHARE = 100, 0.6
WEIGHT_DECAY = 0.02
CHECKPOINT_S = 60.0


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates, for hidden weights.

    torch's own Muon takes no convolutions, and works in bfloat16, which is several times slower on most CPUs.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        rate, by_shape = self.param_groups[0]["lr"], defaultdict(list)
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
                update = weight.grad.lerp(momentum, 0.95).flatten(1)
                by_shape[update.shape].append((weight, update))
        for (rows, columns), pairs in by_shape.items():
            updates = torch.stack([update.T if rows > columns else update for _, update in pairs])
            updates /= updates.norm(dim=(1, 2), keepdim=True) + 1e-12
            for _ in range(5):  # Newton-Schulz, with the published coefficients
                gram = updates @ updates.mT
                updates = updates.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), updates, beta=3.4445)
            for (weight, _), update in zip(pairs, updates.mT if rows > columns else updates, strict=True):
                step = update.reshape(weight.shape)
                weight.mul_(1 - rate * WEIGHT_DECAY).sub_(step, alpha=0.2 * rate * max(rows, columns) ** 0.5)


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.resume")


def optimise(
    model: nn.Module,
    losses_at: Callable[[int], dict[str, Tensor]],
    *,
    steps: int,
    learning_rate: float,
    out: Path,
    recipe: dict[str, Any],
) -> dict[str, float]:
    """Minimise the sum of `losses_at(step)`, and return their last running means.

    A checkpoint beside `out` lets a killed run go on, if its `recipe` is the same.
    """
    hidden = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 12]
    others = [p for p in model.parameters() if not any(p is q for q in hidden)]
    optimisers = [
        Muon(hidden, {"lr": learning_rate}),
        torch.optim.AdamW(others, learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]
    parts: list[Any] = [model, *optimisers]
    checkpoint, first, saved_at = checkpoint_path(out), 0, time.monotonic()
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        if saved["recipe"] != recipe:
            raise InputError(
                f"{checkpoint} is from a run with other settings: {saved['recipe']}. Use those, or delete it."
            )
        for part, state in zip(parts, saved["states"], strict=True):
            part.load_state_dict(state)
        first = saved["step"]

    means: dict[str, Tensor] = {}
    model.train()
    for step in (bar := progress("Training", "step", range(first, steps), initial=first, total=steps)):
        losses = losses_at(step)
        for optimiser in optimisers:
            optimiser.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(hidden + others, 2.0, error_if_nonfinite=True, foreach=True)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate * min(
                (step + 1) / WARM_UP_STEPS, 1, (steps - step) / (DECAY_SHARE * steps)
            )
            optimiser.step()
        means = {name: means.get(name, loss).lerp(loss, 0.02).detach() for name, loss in losses.items()}
        if step % 20 == 0:
            bar.set_postfix({name: f"{mean:.3f}" for name, mean in means.items()}, refresh=False)
        if time.monotonic() - saved_at > CHECKPOINT_S and step + 1 < steps:
            torch.save(
                {"recipe": recipe, "step": step + 1, "states": [p.state_dict() for p in parts]}, file := io.BytesIO()
            )
            write_atomically(checkpoint, file.getvalue())
            saved_at = time.monotonic()
    model.eval()
    return {name: float(mean) for name, mean in means.items()}
