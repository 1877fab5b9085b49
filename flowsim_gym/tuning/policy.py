"""A planner as a stochastic policy that knows how far it has moved from where it began."""

import copy
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import MEMORY, Planner, Tensors, latent_space
from flowsim_gym.planners.perturbations import MODES, Perturbations
from flowsim_gym.weights.training_logs import merge_logs

GENTLE_NOISE = 0.4  # for the env's rewards: more, drawn anew at each step, jolts the ego enough to lose comfort
STRAY_M = 0.1  # a change of this much that no perturbation makes counts as one usual perturbation


class PlanPolicy(nn.Module):
    """Trains a copy of `pretrained`, and starts as exactly that. Observations are tensors, batched.

    It explores with the planner's own `sample` and `log_prob` if it has both, and else with Gaussian amounts of
    `Perturbations`, of standard deviation `noise`.
    """

    def __init__(self, pretrained: Planner, noise: float = 1.0) -> None:
        super().__init__()
        if not 0 < noise < 100:
            raise InputError(f"noise must be above 0 and below 100, not {noise!r}.")
        self.planner, self.pretrained = copy.deepcopy(pretrained), copy.deepcopy(pretrained).requires_grad_(False)
        self.planner.training_logs = merge_logs(pretrained.training_logs, None)  # until a trainer names its own
        self.noise, self._own = noise, hasattr(pretrained, "sample") and hasattr(pretrained, "log_prob")
        self._draws = False
        self._free_heads()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, since dropout and batch statistics would make the plan differ from the planner's."""
        return super().train(False)

    def forward(self, observation: Tensors) -> Tensor:
        """Return the plans, without exploration. (batch, poses, 3)"""
        return self._plan(self.planner, observation)

    def original(self, observation: Tensors) -> Tensor:
        """Return the pretrained planner's plans. (batch, poses, 3)"""
        return self._plan(self.pretrained, observation)

    @torch.no_grad()
    def sample(
        self, observation: Tensors, count: int = 1, normal: Callable[..., Tensor] = torch.randn
    ) -> tuple[Tensor, Tensor]:
        """Draw plans (batch, count, poses, 3), with their log-probabilities. Perturbations come in opposite pairs.

        `normal` draws them, given a shape.
        """
        if self._own:
            own: Any = self.planner
            plans = own.sample(*_repeated(own, observation, count), None).unflatten(0, (-1, count))
            return plans, _own_log_prob(own, observation, plans)
        around = Perturbations(self(observation))
        amounts = self.noise * normal(len(around.plans), (count + 1) // 2, MODES).to(around.plans.device)
        plans = around.apply(torch.cat([amounts, -amounts], 1)[:, :count])
        return plans, self._log_prob(around, plans)

    @torch.no_grad()
    def counterpart(self, observation: Tensors, plans: Tensor) -> Tensor:
        """Return other plans that are as likely as these (batch, poses, 3), whose worth is a baseline for theirs."""
        return self.sample(observation)[0][:, 0] if self._own else 2 * self(observation) - plans

    def evaluate(self, observation: Tensors, plans: Tensor, original: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of plans (batch, count, poses, 3), and the drift from `pretrained` (batch,).

        Drift is the KL divergence at a noise of 1, plus a charge for changes that exploration cannot judge. Giving
        the `original` plans saves computing them.
        """
        if self._own:
            log_prob = _own_log_prob(self.planner, observation, plans)
            log_ratio = _own_log_prob(self.pretrained, observation, plans) - log_prob
            return log_prob, (log_ratio.clamp(max=10).expm1() - log_ratio).mean(1)
        around = Perturbations(self(observation))
        amounts, rest_m2 = around.measure((self.original(observation) if original is None else original)[:, None])
        return self._log_prob(around, plans), (amounts.square().sum(-1) + rest_m2 / STRAY_M**2)[:, 0] / 2

    def _plan(self, planner: Planner, observation: Tensors) -> Tensor:
        """Plan. A planner that draws noise gets one observation at a time, so that it draws the same in any batch."""
        generator = torch.Generator(observation["status"].device)
        if not self._draws:
            return planner.plan(*_inputs(planner, observation), generator)[0]
        plans = []
        for row, status in enumerate(observation["status"].cpu().numpy()):
            alone = {key: values[row : row + 1] for key, values in observation.items()}
            plans.append(planner.plan(*_inputs(planner, alone), generator.manual_seed(zlib.crc32(status.tobytes())))[0])
        return torch.cat(plans)

    def _log_prob(self, around: Perturbations, plans: Tensor) -> Tensor:
        """Return the log-probabilities of plans, but for a constant."""
        return -(around.measure(plans)[0] / self.noise).square().sum(-1) / 2

    @torch.enable_grad()
    def _free_heads(self) -> None:
        """Make only what the plan depends on trainable, so that the encoder and its fingerprint stay as they are."""
        weights = [weight.requires_grad_() for weight in self.planner.parameters() if weight.is_floating_point()]
        device = weights[0].device if weights else None
        shapes = latent_space(self.planner).observation_shapes | {"status": (8,)}
        observation = {key: torch.zeros(2, *shape, device=device) for key, shape in shapes.items()}
        state = self.planner.initial_state(2, observation["status"].device)
        observation |= {MEMORY + name: part for name, part in state.items()}
        generator = torch.Generator(observation["status"].device)
        unused = generator.get_state()
        self.eval().pretrained.plan(*_inputs(self.pretrained, observation), generator)
        self._draws = not generator.get_state().equal(unused)
        result = self.evaluate(observation, self.sample(observation)[0])[0]
        if not result.requires_grad:
            raise InputError(
                f"Planner {self.planner.name} has no weights that its plan has a gradient by. "
                "Train a policy on top of it instead, with actions='residual'."
            )
        for weight, gradient in zip(
            weights, torch.autograd.grad(result.sum(), weights, allow_unused=True), strict=True
        ):
            weight.requires_grad_(gradient is not None)


def _inputs(planner: Planner, observation: Tensors) -> tuple[Any, Tensor, Tensors]:
    latent = latent_space(planner).from_observation(observation)
    state = planner.initial_state(1, observation["status"].device)
    if any(MEMORY + name not in observation for name in state):
        raise InputError(
            f"Planner {planner.name} has a memory, which a policy must see. Give the env show_memory=True."
        )
    memory = {name: observation[MEMORY + name].to(part.dtype).view(-1, *part.shape[1:]) for name, part in state.items()}
    return latent, observation["status"], memory


def _repeated(planner: Planner, observation: Tensors, count: int) -> tuple[Any, Tensor, Tensors]:
    return _inputs(planner, {key: values.repeat_interleave(count, 0) for key, values in observation.items()})


def _own_log_prob(planner: Any, observation: Tensors, plans: Tensor) -> Tensor:
    return planner.log_prob(plans.flatten(0, 1), *_repeated(planner, observation, plans.shape[1])).view(plans.shape[:2])
