"""Fits a predictor to pairs of encoded frames from one log. It sees nothing that a user with real data lacks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free
from flowsim_gym.latent.checkpoints import ARCHITECTURES, save_predictor
from flowsim_gym.latent.conditions import build_conditions
from flowsim_gym.latent.network import Network, Sizes
from flowsim_gym.latent.pairs import Batch, Pairs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.recipes import TrainingSettings
from flowsim_gym.latent.salience import Salience
from flowsim_gym.planners.base import Planner, fresh_start, placed_on
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.imitation.dagger import plan_loss
from flowsim_gym.planners.optimise import optimise
from flowsim_gym.planners.run import checkpoint_path
from flowsim_gym.scenes.store import Store

MOST_VALIDATION_LOGS = 256
SURVEYED_PAIRS, PROBED_PAIRS, VALIDATED_PAIRS = 256, 1024, 1024
MOST_MEASURED_VALUES = 2**28  # of latents in each of those: 26 of UniAD's, whose heads are slow
SALIENCE_WEIGHT = 3.0


def build_predictor(planner: Planner, settings: TrainingSettings) -> Network:
    """An untrained predictor of `planner`'s latents."""
    longest = max(planner.latent_shape[1:])
    shared = {field.name: getattr(settings, field.name) for field in fields(Sizes) if hasattr(settings, field.name)}
    shared |= {"pixels": max(64, longest), "latent_ahead_m": planner.latent_ahead_m}
    sizes = Sizes(planner.latent_shape, planner.latent_reach_m, **shared)
    predictor = ARCHITECTURES[settings.architecture](sizes)
    predictor.fingerprint = planner.fingerprint
    return predictor


def train_predictor(
    store: Store, planner: Planner, out: Path, settings: TrainingSettings, device: torch.device
) -> dict[str, Any]:
    """Train a predictor of `planner`'s latents, write it to `out`, and return a report."""
    store.check_trainable(settings.allow_test_split)
    check_free(out)
    planner = placed_on(planner, device)
    pairs, held_out = _split(store, planner, settings, device)
    torch.manual_seed(settings.seed)
    predictor = build_predictor(planner, settings).to(device)
    predictor.gaps_s, predictor.max_distance_m = pairs.reach()
    _survey(pairs, predictor, settings.batch)
    weight = SALIENCE_WEIGHT * planner.has_gradient if settings.salience_weight is None else settings.salience_weight
    salience = Salience(_gradients(pairs, planner, predictor, settings.batch)) if weight else None
    precision = _precision(settings.precision, device)

    def losses_at(step: int) -> dict[str, Tensor]:
        batch = pairs.batch(step)
        conditions = build_conditions(batch.simulator, batch.anchor, predictor.layout)
        anchor, target = predictor.standardise(batch.anchor.latent), predictor.standardise(batch.target)
        swapped = torch.rand(len(anchor), 1, 1, 1, device=device) < settings.swap_share
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            predicted = predictor.attempt(anchor.roll(1, 0).where(swapped, anchor), conditions, target)
        error = predicted.float() - target
        losses = {"latent": error.abs().mean()}
        if salience:
            losses["salient"] = weight * salience.loss(error)
        return losses

    recipe = asdict(settings) | {"precision": precision, "salience_weight": weight}
    recipe |= {"store": store.identity, "encoder": planner.fingerprint}
    result = optimise(
        predictor,
        losses_at,
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        out=out,
        recipe=recipe,
        validate=lambda: _validate(predictor, planner, held_out, settings.batch),
    )
    save_predictor(predictor, out, **recipe, **result)
    checkpoint_path(out).unlink(missing_ok=True)
    return result | {
        "architecture": settings.architecture,
        "parameters": sum(weight.numel() for weight in predictor.parameters()),
        "precision": precision,
        "training_logs": len(pairs.logs),
        "validation_logs": len(held_out.logs),
        "gaps_s": predictor.gaps_s,
        "max_distance_m": predictor.max_distance_m,
    }


def _split(store: Store, planner: Planner, settings: TrainingSettings, device: torch.device) -> tuple[Pairs, Pairs]:
    """Pairs to train on, and pairs from other logs to validate on. The split is the same for every seed."""
    latents, gaps_s = open_latents(store, planner), (settings.min_gap_s, settings.max_gap_s)

    def pairs_of(logs: Sequence[str] | np.ndarray, share: float, seed: int) -> Pairs:
        return Pairs(Pool(latents, device, share * settings.pool_mb, edits=False), logs, gaps_s, settings.batch, seed)

    logs = np.random.default_rng(0).permutation(pairs_of(store.logs, 1, 0).logs)
    if not len(logs):
        raise InputError(
            f"No log in {store.label} has two encoded frames with a gap of {gaps_s[0]:g} to {gaps_s[1]:g} s. "
            "Encode more frames, or allow other gaps."
        )
    held = min(math.ceil(settings.validation_share * len(logs)), MOST_VALIDATION_LOGS, len(logs) - 1)
    return pairs_of(logs[held:], 0.9, settings.seed), pairs_of(logs[:held], 0.1, 0)


def _precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native else "float32"


def _steps(pairs: int, predictor: Network, batch: int) -> range:
    """The batches that hold this many pairs, or fewer of large latents."""
    return range(math.ceil(min(pairs, MOST_MEASURED_VALUES / math.prod(predictor.sizes.latent_shape)) / batch))


def _survey(pairs: Pairs, predictor: Network, batch: int) -> None:
    """Record each channel's mean and spread."""
    targets = (pairs.batch(step).target for step in _steps(SURVEYED_PAIRS, predictor, batch))
    variances, means = torch.stack([torch.stack(torch.var_mean(t, (0, 2, 3), correction=0)) for t in targets], 1)
    spread = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    spread = spread.clamp(min=max(0.05 * float(spread.mean()), 1e-6))
    predictor.mean, predictor.spread = means.mean(0)[:, None, None], spread[:, None, None]


def _gradients(pairs: Pairs, planner: Planner, predictor: Network, batch_size: int) -> Iterator[Tensor]:
    """Of the plan by the standardised latent."""
    for step in _steps(PROBED_PAIRS, predictor, batch_size):
        batch = pairs.batch(step)
        plan = _plan(planner, batch.target.requires_grad_(), batch)
        loss = plan_loss(plan, plan.detach() + torch.randn_like(plan))
        gradient = torch.autograd.grad(loss, batch.target, allow_unused=True)[0] if loss.requires_grad else None
        if gradient is None:
            raise InputError(f"Planner {planner.name} gives no gradient by its latent. Set the salience weight to 0.")
        yield gradient * predictor.spread


def _plan(planner: Planner, latent: Tensor, batch: Batch) -> Tensor:
    return planner.plan(latent, batch.simulator.state.status, *fresh_start(planner, latent))[0]


@torch.no_grad()
def _validate(predictor: Network, planner: Planner, held_out: Pairs, batch_size: int) -> dict[str, float]:
    """Mean errors of the predictor as the env runs it, on the same pairs every time."""
    if not len(held_out.windows):
        return {}
    errors = []
    for step in _steps(VALIDATED_PAIRS, predictor, batch_size):
        batch = held_out.batch(step)
        conditions = build_conditions(batch.simulator, batch.anchor, predictor.layout)
        predicted = predictor.predict(batch.anchor.latent, conditions, torch.randn_like(batch.target))
        apart_m = (_plan(planner, predicted, batch) - _plan(planner, batch.target, batch))[..., :2].norm(dim=-1)
        errors.append(torch.stack([((predicted - batch.target) / predictor.spread).abs().mean(), apart_m.mean()]))
    return dict(zip(("latent", "plan_ade_m"), torch.stack(errors).mean(0).tolist(), strict=True))
