"""The training loop that planners and predictors share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import InputError
from flowsim_gym.sim.noise import mix
from flowsim_gym.training.optimisers import OPTIMISERS
from flowsim_gym.training.run import Run

WARM_UP_STEPS, DECAY_SHARE = 100, 0.6
WEIGHT_DECAY = 0.02
LOG_STEPS, VALIDATION_STEPS = 20, 1000


def noise_like(latent: Tensor) -> Tensor:
    """Return standard normal noise with its channels last. `randn_like` is seven times slower on such a tensor."""
    return torch.randn(latent.movedim(1, -1).shape, device=latent.device).movedim(-1, 1)


def optimise(
    model: nn.Module,
    losses_at: Callable[[int], dict[str, Tensor]],
    out: Path,
    settings: dict[str, Any],
    validate: Callable[[], dict[str, float]] = dict,
    dist: DistributedContext = SINGLE_PROCESS,
) -> dict[str, dict[str, float]]:
    """Minimise the sum of `losses_at(step)`. Return their last running means, and the last validation.

    `settings` holds the `steps`, `optimiser`, `learning_rate` and `seed`, and whatever else decides the result. A
    checkpoint beside `out` lets a killed run with the same settings go on. Each step has its own seed, so the run goes
    on exactly if `losses_at` keeps no state. Under `torchrun`, the losses of all processes are summed.
    """
    steps, learning_rate = settings["steps"], settings["learning_rate"]
    optimiser = OPTIMISERS[settings["optimiser"]](weights := list(model.parameters()), learning_rate, WEIGHT_DECAY)
    validation: dict[str, float] = {}
    with Run(out, settings, [model, optimiser], steps, dist) as run:
        means = {name: mean.to(weights[0].device) for name, mean in run.notes.items()}
        for step in range(run.done, steps):
            torch.manual_seed(mix(mix(0, settings["seed"]), step))
            model.train().zero_grad()
            losses = losses_at(step)
            (parts := torch.stack(list(losses.values()))).sum().backward()
            dist.sum_gradients(weights)
            losses = dict(zip(losses, dist.sum(parts), strict=True))
            if not nn.utils.clip_grad_norm_(weights, 2.0, foreach=True).isfinite():
                raise InputError(f"Training diverged at step {step}. Lower the learning rate, or use float32.")
            rate = learning_rate * min((step + 1) / WARM_UP_STEPS, 1, (steps - step) / (DECAY_SHARE * steps))
            optimiser.set_rate(rate)
            optimiser.step()
            means = {name: means.get(name, loss).lerp(loss, 0.02) for name, loss in losses.items()}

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
