"""Fits a predictor to pairs of encoded frames from one log. It sees nothing that a user with real data lacks."""

import math
from collections.abc import Iterator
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
from flowsim_gym.latent.pairs import Batch, Pairs, paired_logs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.recipes import TrainingSettings
from flowsim_gym.latent.salience import Salience
from flowsim_gym.planners.base import Planner, fresh_start, placed_on
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.imitation.dagger import plan_loss
from flowsim_gym.planners.inference import choose_precision
from flowsim_gym.planners.optimise import optimise
from flowsim_gym.planners.run import finishing
from flowsim_gym.progress import progress
from flowsim_gym.scenes.store import Store
from flowsim_gym.team import ALONE, Team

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
    store: Store, planner: Planner, out: Path, settings: TrainingSettings, device: torch.device, team: Team = ALONE
) -> dict[str, Any]:
    """Train a predictor of `planner`'s latents, write it to `out`, and return a report. A team shares each batch."""
    store.check_trainable(settings.allow_test_split)
    weight = SALIENCE_WEIGHT * planner.has_gradient if settings.salience_weight is None else settings.salience_weight
    precision = choose_precision(settings.precision, device)
    recipe = asdict(settings) | {"precision": precision, "salience_weight": weight}
    recipe |= {"store": store.identity, "encoder": planner.fingerprint}
    team.agree(device, recipe)
    team.lead(lambda: check_free(out))
    planner = placed_on(planner, device)
    pairs, held_out = _split(store, planner, settings, device, team)
    torch.manual_seed(settings.seed)
    predictor = build_predictor(planner, settings).to(device)
    predictor.gaps_s, predictor.max_distance_m = pairs.reach()
    _survey(pairs, predictor)
    salience = Salience(_gradients(pairs, planner, predictor), team) if weight else None

    def losses_at(step: int) -> dict[str, Tensor]:
        batch = pairs.batch(step)
        conditions = build_conditions(batch.simulator, batch.anchor, predictor.layout)
        anchor, target = predictor.standardise(batch.anchor.latent), predictor.standardise(batch.target)
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            predicted = predictor.attempt(anchor, conditions, target, pairs.noise)
        error = predicted.float() - target
        losses = {"latent": pairs.share * error.abs().mean()}
        if salience:
            losses["salient"] = pairs.share * weight * salience.loss(error)
        return losses

    result = optimise(
        predictor,
        losses_at,
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        out=out,
        recipe=recipe,
        validate=lambda: _validate(predictor, planner, held_out),
        team=team,
    )
    if team.leads:
        with finishing(out):
            save_predictor(predictor, out, **recipe, **result)
    return result | {
        "architecture": settings.architecture,
        "parameters": sum(weight.numel() for weight in predictor.parameters()),
        "precision": precision,
        "training_logs": len(pairs.logs),
        "validation_logs": len(held_out.logs),
        "gaps_s": predictor.gaps_s,
        "max_distance_m": predictor.max_distance_m,
    }


def _split(
    store: Store, planner: Planner, settings: TrainingSettings, device: torch.device, team: Team = ALONE
) -> tuple[Pairs, Pairs]:
    """Pairs to train on, and pairs from other logs to validate on. The split is the same for every seed."""
    latents, gaps_s = open_latents(store, planner), (settings.min_gap_s, settings.max_gap_s)

    def pairs_of(logs: np.ndarray, share: float, seed: int, swap_share: float) -> Pairs:
        pool = Pool(latents, device, share * settings.pool_mb, edits=False)
        return Pairs(pool, logs, gaps_s, settings.batch, seed, swap_share, team)

    logs = np.random.default_rng(0).permutation(paired_logs(latents, gaps_s))
    if not len(logs):
        raise InputError(
            f"No log in {store.label} has two encoded frames with a gap of {gaps_s[0]:g} to {gaps_s[1]:g} s. "
            "Encode more frames, or allow other gaps."
        )
    held = min(math.ceil(settings.validation_share * len(logs)), MOST_VALIDATION_LOGS, len(logs) - 1)
    return pairs_of(logs[held:], 0.9, settings.seed, settings.swap_share), pairs_of(logs[:held], 0.1, 0, 0)


def _batches(pairs: Pairs, count: int, predictor: Network, title: str) -> Iterator[Batch]:
    """The first that hold this many pairs, or fewer of large latents."""
    count = min(count, math.ceil(MOST_MEASURED_VALUES / math.prod(predictor.sizes.latent_shape)))
    return map(pairs.batch, progress(title, "batch", range(math.ceil(count / pairs.size))))


def _survey(pairs: Pairs, predictor: Network) -> None:
    """Record each channel's mean and spread."""
    targets = (batch.target for batch in _batches(pairs, SURVEYED_PAIRS, predictor, "Surveying"))
    variances, means = torch.stack([torch.stack(torch.var_mean(t, (0, 2, 3), correction=0)) for t in targets], 1)
    mean = pairs.team.sum(pairs.share * means.mean(0))
    spread = pairs.team.sum(pairs.share * (variances + (means - mean).square()).mean(0)).sqrt()
    spread = spread.clamp(min=max(0.05 * float(spread.mean()), 1e-6))
    predictor.mean, predictor.spread = mean[:, None, None], spread[:, None, None]


def _gradients(pairs: Pairs, planner: Planner, predictor: Network) -> Iterator[Tensor]:
    """Of the plan by the standardised latent."""
    for batch in _batches(pairs, PROBED_PAIRS, predictor, "Probing the planner"):
        plan = _plan(planner, batch.target.requires_grad_(), batch)
        loss = plan_loss(plan, plan.detach() + pairs.noise(torch.randn, *plan.shape[1:]))
        gradient = torch.autograd.grad(loss, batch.target, allow_unused=True)[0] if loss.requires_grad else None
        if gradient is None:
            raise InputError(f"Planner {planner.name} gives no gradient by its latent. Set the salience weight to 0.")
        yield gradient * predictor.spread


def _plan(planner: Planner, latent: Tensor, batch: Batch) -> Tensor:
    return planner.plan(latent, batch.simulator.state.status, *fresh_start(planner, latent))[0]


@torch.no_grad()
def _validate(predictor: Network, planner: Planner, held_out: Pairs) -> dict[str, float]:
    """Mean errors of the predictor as the env runs it, on the same pairs every time."""
    if not len(held_out.windows):
        return {}
    errors = []
    for batch in _batches(held_out, VALIDATED_PAIRS, predictor, "Validating"):
        conditions = build_conditions(batch.simulator, batch.anchor, predictor.layout)
        noise = held_out.noise(torch.randn, *batch.target.shape[1:]) if predictor.uses_noise else 0 * batch.target
        predicted = predictor.predict(batch.anchor.latent, conditions, noise)
        apart_m = (_plan(planner, predicted, batch) - _plan(planner, batch.target, batch))[..., :2].norm(dim=-1)
        errors.append(torch.stack([((predicted - batch.target) / predictor.spread).abs().mean(), apart_m.mean()]))
    means = held_out.team.sum(held_out.share * torch.stack(errors).mean(0))
    return dict(zip(("latent", "plan_ade_m"), means.tolist(), strict=True))
