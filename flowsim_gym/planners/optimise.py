"""The training loop that planners and predictors share."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.planners.run import Run
from flowsim_gym.sim.noise import mix

WARM_UP_STEPS, DECAY_SHARE = 100, 0.6
WEIGHT_DECAY = 0.02
LOG_STEPS, VALIDATION_STEPS = 20, 1000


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


def noise_like(latent: Tensor) -> Tensor:
    """Standard normal, channels last. `randn_like` is seven times slower on such a tensor."""
    return torch.randn(latent.movedim(1, -1).shape, device=latent.device).movedim(-1, 1)


def optimise(
    model: nn.Module,
    losses_at: Callable[[int], dict[str, Tensor]],
    *,
    steps: int,
    learning_rate: float,
    out: Path,
    recipe: dict[str, Any],
    validate: Callable[[], dict[str, float]] = dict,
) -> dict[str, dict[str, float]]:
    """Minimise the sum of `losses_at(step)`. Returns their last running means, and the last validation.

    A checkpoint beside `out` lets a killed run go on, if its `recipe` is the same. Each step has its own seed, so the
    run goes on exactly if `losses_at` keeps no state.
    """
    hidden = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 12]
    others = [p for p in model.parameters() if not any(p is q for q in hidden)]
    optimisers = [
        Muon([{"params": hidden}], {"lr": learning_rate}),
        torch.optim.AdamW(others, learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]
    validation: dict[str, float] = {}
    with Run(out, recipe, [model, *optimisers], steps) as run:
        means = {name: mean.to(others[0].device) for name, mean in run.notes.items()}
        for step in range(run.done, steps):
            torch.manual_seed(mix(mix(0, recipe.get("seed", 0)), step))
            model.train().zero_grad()
            losses = losses_at(step)
            torch.stack(list(losses.values())).sum().backward()
            if not nn.utils.clip_grad_norm_(hidden + others, 2.0, foreach=True).isfinite():
                raise InputError(f"Training diverged at step {step}. Lower the learning rate, or use float32.")
            rate = learning_rate * min((step + 1) / WARM_UP_STEPS, 1, (steps - step) / (DECAY_SHARE * steps))
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = rate
                optimiser.step()
            means = {name: means.get(name, loss).lerp(loss, 0.02).detach() for name, loss in losses.items()}

            done = step + 1
            if done % VALIDATION_STEPS == 0 or done == steps:
                model.eval()
                validation = validate()
                run.log(done, {f"validation/{name}": value for name, value in validation.items()}, shown=False)
            if done % LOG_STEPS == 0 or done == steps:
                run.log(done, {"learning_rate": rate}, shown=False)
                run.log(done, {f"loss/{name}": mean for name, mean in means.items()})
            run.advance(done, means)
    return {"losses": {name: float(mean) for name, mean in means.items()}, "validation": validation}
