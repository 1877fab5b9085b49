"""Fits a predictor to pairs of encoded frames from one log. It sees nothing that a user with real data lacks."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free
from flowsim_gym.imitation.dagger import plan_loss
from flowsim_gym.inference.backends import choose_precision
from flowsim_gym.latent.checkpoints import save_predictor
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.learned import LearnedPredictor, build_predictor
from flowsim_gym.latent.pairs import Batch, Pairs, split_logs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.predictor import CopyAnchor, WarpAnchor
from flowsim_gym.latent.salience import Salience
from flowsim_gym.latent.settings import TrainingSettings
from flowsim_gym.latent.validation import PREFIXES, copying_warning
from flowsim_gym.planners.base import Planner, latent_space, placed_on, plan_afresh
from flowsim_gym.planners.encoder_check import signature_of
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.progress import progress
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.splits import trainable_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.training.optimise import optimise
from flowsim_gym.training.run import finishing
from flowsim_gym.weights.training_logs import record_logs

SURVEYED_PAIRS, PROBED_PAIRS, VALIDATED_PAIRS = 256, 1024, 1024
MOST_MEASURED_VALUES = 2**28  # of latents in each of those: 26 of UniAD's, whose heads are slow
SALIENCE_WEIGHT = 3.0


def train_predictor(
    store: Store,
    planner: Planner,
    out: Path,
    settings: TrainingSettings,
    device: torch.device,
    dist: DistributedContext = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Train a predictor of `planner`'s latents, write it to `out`, and return a report. Processes split each batch."""
    left_out = set(compress(store.logs, ~trainable_scenes(store, settings.allow_test_split)))
    weight = SALIENCE_WEIGHT * planner.has_gradient if settings.salience_weight is None else settings.salience_weight
    precision = choose_precision(settings.precision, device)
    run_settings = asdict(settings) | {"precision": precision, "salience_weight": weight}
    run_settings |= {"store": store.identity, "encoder": planner.fingerprint}
    dist.agree(device, run_settings)
    dist.on_main(lambda: check_free(out))
    planner = placed_on(planner, device)
    latents = open_latents(store, planner, device)
    frames = store.all_frames
    pairs, held_out = _split(
        latents if frames is store else open_latents(frames, planner, device), planner, settings, device, dist, left_out
    )
    torch.manual_seed(settings.seed)
    predictor = build_predictor(planner, settings).to(device)
    predictor.gaps_s, predictor.max_distance_m = pairs.reach()
    predictor.signature = signature_of(latents.on_disk[0], planner, device)
    predictor.training_logs = record_logs(store, np.isin(store.logs, pairs.logs))
    _fit_standardisation(pairs, predictor)
    saliences = _saliences(pairs, planner, predictor) if weight else []

    def losses_at(step: int) -> dict[str, Tensor]:
        """Return one batch's losses. They are summed over processes, so each is weighted by this one's share."""
        batch = pairs.batch(step)
        conditions = predictor.conditions(batch.simulator, batch.anchor)
        anchors, targets, errors = predictor.standardise(batch.anchor.latent), predictor.standardise(batch.target), []
        for network, anchor, target in zip(predictor.networks, anchors, targets, strict=True):
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
                errors.append(network.training_forward(anchor, conditions, target, pairs.noise).float() - target)
        losses = {"latent": pairs.share * _mean_l1(errors)}
        if saliences:
            salient = [salience.loss(error) for salience, error in zip(saliences, errors, strict=True)]
            losses["salient"] = pairs.share * weight * torch.stack(salient).mean()
        return losses

    result = optimise(predictor, losses_at, out, run_settings, lambda: _validate(predictor, planner, held_out), dist)
    # A run that was killed just after its last step has no step left at which to validate.
    result["validation"] = result["validation"] or _validate(predictor.eval(), planner, held_out)
    if dist.is_main:
        with finishing(out):
            save_predictor(predictor, out, **run_settings, **result)
    warning = copying_warning("This predictor", result["validation"])
    if not result["validation"]:
        warning = "No log was held out for validation, so it is unknown whether this predictor beats copying."
    return result | {
        **({"warning": warning} if warning else {}),
        "architecture": predictor.architecture,
        "parameters": sum(weight.numel() for weight in predictor.parameters()),
        "precision": precision,
        "training_logs": len(pairs.logs),
        "validation_logs": len(held_out.logs),
        "logs_left_out": len(left_out),
        "encoded_frames": int(sum(mask.sum() for mask in pairs.pool.dataset.latents.encoded)),
        "gaps_s": predictor.gaps_s,
        "max_distance_m": predictor.max_distance_m,
    }


def _split(
    latents: Latents,
    planner: Planner,
    settings: TrainingSettings,
    device: torch.device,
    dist: DistributedContext = SINGLE_PROCESS,
    left_out: Collection[str] = (),
) -> tuple[Pairs, Pairs]:
    """Return pairs to train on, and pairs from other logs to validate on. The split is the same for every seed."""
    gaps_s = (settings.min_gap_s, settings.max_gap_s)

    def pairs_of(logs: list[str], pool_share: float, seed: int, swap_share: float) -> Pairs:
        pool = Pool(
            Dataset(latents, cameras=latent_space(planner).cameras, edits=False), device, pool_share * settings.pool_mb
        )
        return Pairs(pool, logs, gaps_s, settings.batch, seed, swap_share, dist)

    training, held_out = split_logs(latents, gaps_s, settings.validation_share, left_out)
    return pairs_of(training, 0.9, settings.seed, settings.swap_share), pairs_of(held_out, 0.1, 0, 0)


def _mean_l1(errors: list[Tensor]) -> Tensor:
    """Return the mean absolute error, in which each part of a latent counts alike, whatever its size."""
    return torch.stack([error.abs().mean() for error in errors]).mean()


def _batches(pairs: Pairs, count: int, predictor: LearnedPredictor, title: str) -> Iterator[Batch]:
    """Yield the first batches, until they hold `count` pairs, or fewer of large latents."""
    count = min(count, math.ceil(MOST_MEASURED_VALUES / predictor.space.size))
    return map(pairs.batch, progress(title, "batch", range(math.ceil(count / pairs.size))))


def _fit_standardisation(pairs: Pairs, predictor: LearnedPredictor) -> None:
    """Record each channel's mean and spread in the network that predicts it."""
    space = predictor.space
    moments = [
        [torch.stack(torch.var_mean(image, (0, 2, 3), correction=0)) for image in space.as_images(space.unpack(target))]
        for _, _, target in _batches(pairs, SURVEYED_PAIRS, predictor, "Surveying")
    ]
    for network, own in zip(predictor.networks, zip(*moments, strict=True), strict=True):
        variances, means = torch.stack(own, 1)
        mean = pairs.dist.sum(pairs.share * means.mean(0))
        spread = pairs.dist.sum(pairs.share * (variances + (means - mean).square()).mean(0)).sqrt()
        spread = spread.clamp(min=max(0.05 * float(spread.mean()), 1e-6))
        network.mean, network.spread = mean[:, None, None], spread[:, None, None]


def _saliences(pairs: Pairs, planner: Planner, predictor: LearnedPredictor) -> list[Salience]:
    """Measure d(plan)/d(standardised latent) along random plan directions, for each part of the latent."""
    space, saliences = predictor.space, [Salience() for _ in predictor.networks]
    for batch in _batches(pairs, PROBED_PAIRS, predictor, "Probing the planner"):
        plan = plan_afresh(planner, batch.target.requires_grad_(), batch.simulator.state.status)
        loss = plan_loss(plan, plan.detach() + pairs.noise(torch.randn, *plan.shape[1:]))
        gradient = torch.autograd.grad(loss, batch.target, allow_unused=True)[0] if loss.requires_grad else None
        if gradient is None:
            raise InputError(f"Planner {planner.name} gives no gradient by its latent. Set the salience weight to 0.")
        images = space.as_images(space.unpack(gradient))
        for salience, network, image in zip(saliences, predictor.networks, images, strict=True):
            salience.add(image * network.spread)
    return [salience.finish(pairs.dist) for salience in saliences]


@torch.no_grad()
def _validate(predictor: LearnedPredictor, planner: Planner, held_out: Pairs) -> dict[str, float]:
    """Return the mean errors of the predictor as the env runs it, and of copy and warp, always on the same pairs."""
    if not len(held_out.windows):
        return {}
    space, errors = predictor.space, list[Tensor]()
    rivals = (predictor, CopyAnchor(), WarpAnchor(space).to(held_out.pool.device))
    for simulator, anchor, target in _batches(held_out, VALIDATED_PAIRS, predictor, "Validating"):
        conditions = predictor.conditions(simulator, anchor)
        noise = held_out.noise(torch.randn, *space.shape) if predictor.uses_noise else 0 * target
        given = space.unpack(anchor.latent), conditions, space.unpack(noise)
        true_plan, true_parts = plan_afresh(planner, target, simulator.state.status), predictor.standardise(target)
        for rival in rivals:
            predicted = space.pack(rival.predict(*given), "It")
            plan = plan_afresh(planner, predicted, simulator.state.status)
            apart = [ours - true for ours, true in zip(predictor.standardise(predicted), true_parts, strict=True)]
            errors += _mean_l1(apart), (plan - true_plan)[..., :2].norm(dim=-1).mean()
    names = [prefix + measure for prefix in PREFIXES for measure in ("latent", "plan_ade_m")]
    means = held_out.dist.sum(held_out.share * torch.stack(errors).view(-1, len(names)).mean(0))
    return dict(zip(names, means.tolist(), strict=True))
