"""Fits a predictor to pairs of encoded frames from one log. It sees nothing that a user with real data lacks."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free
from flowsim_gym.latent.checkpoints import save_predictor
from flowsim_gym.latent.conditions import build_conditions
from flowsim_gym.latent.flow import FlowPredictor, FlowSizes
from flowsim_gym.latent.pool import Pool
from flowsim_gym.planners.base import Planner, placed_on
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.imitation import plan_loss
from flowsim_gym.planners.optimise import checkpoint_path, optimise
from flowsim_gym.scenes.store import Store
from flowsim_gym.sim.simulator import Simulator

POOL_MB = 4000
MAX_GAP_FRAMES = 16  # to either side
NOISE_ONLY_SHARE = 0.8  # of samples sit at the start of the flow, which is all that a single pass uses
SURVEY_PAIRS = 4096
RANGE_QUANTILE = 0.998


@dataclass(frozen=True)
class TrainingSettings:
    steps: int = 15_000
    batch: int = 64
    learning_rate: float = 3e-3
    plan_weight: float = 0.3  # of the loss on the plan that the frozen heads decode; 0 is the paper's recipe
    width: int = 64
    blocks: int = 4
    passes: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.width % 4:
            raise InputError(f"The width must be a multiple of 4, not {self.width}.")


def train_predictor(
    store: Store, planner: Planner, out: Path, settings: TrainingSettings, device: torch.device
) -> dict[str, float]:
    """Train a predictor of `planner`'s latents, write it to `out`, and return the final losses."""
    check_free(out)
    planner = placed_on(planner, device)
    pool = Pool(open_latents(store, planner), device, POOL_MB, edits=False)
    paired = [_has_pair(pool.source.encoded[scene][start:stop]) for scene, start, stop in pool.spans]
    if not any(paired):
        raise InputError(
            f"No log in {store.label} has two encoded frames within 8 s of each other. Encode more frames."
        )
    pool.stock(np.flatnonzero(paired), settings.seed)
    torch.manual_seed(settings.seed)
    sizes = FlowSizes(
        planner.latent_shape, planner.latent_reach_m, settings.width, settings.blocks, passes=settings.passes
    )
    predictor = FlowPredictor(sizes).to(device)
    predictor.fingerprint = planner.fingerprint
    _survey(pool, predictor)
    simulator = Simulator(pool.bank, settings.batch, planner.poses)
    memory = planner.initial_state(settings.batch, device)

    def losses_at(step: int) -> dict[str, Tensor]:
        pool.tick()
        slot, frame, anchor_frame = _draw_pairs(pool, settings.batch)
        simulator.start(slot, frame)
        truth = pool.latent_at(slot, frame)
        target, anchor = predictor.standardise(truth), predictor.standardise(pool.latent_at(slot, anchor_frame))
        time = ((torch.rand(settings.batch, device=device) - NOISE_ONLY_SHARE) / (1 - NOISE_ONLY_SHARE)).clamp(min=0)
        noisy = torch.randn_like(target).lerp(target, time[:, None, None, None])
        predicted = predictor(noisy, time, anchor, build_conditions(simulator, anchor_frame))
        losses = {"latent": (predicted - target).abs().mean()}
        if settings.plan_weight:
            with torch.no_grad():
                wanted, _ = planner.plan(truth, simulator.state.status, memory, None)
            plan, _ = planner.plan(predictor.restore(predicted), simulator.state.status, memory, None)
            losses["plan"] = settings.plan_weight * plan_loss(plan, wanted)
        return losses

    recipe = {"scenes": len(store), "first_scene": store.names[0], "encoder": predictor.fingerprint, **asdict(settings)}
    losses = optimise(
        predictor, losses_at, steps=settings.steps, learning_rate=settings.learning_rate, out=out, recipe=recipe
    )
    save_predictor(predictor, out, **recipe)
    checkpoint_path(out).unlink(missing_ok=True)
    return losses


def _has_pair(encoded: np.ndarray) -> bool:
    return bool((np.diff(np.flatnonzero(encoded)) <= MAX_GAP_FRAMES).any())


def _draw_pairs(pool: Pool, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Slots, target frames and anchor frames. Anchors lie before or after their targets, more often near than far."""
    first = next(iter(pool.drawable.values()))  # drawable slots are consecutive
    slot = torch.randint(first, first + len(pool.drawable), (count,), device=pool.device)
    encoded = pool.encoded[slot].float()
    frames = torch.arange(encoded.shape[1], device=pool.device)
    gaps = (frames[:, None] - frames).abs()
    odds = ((gaps > 0) & (gaps <= MAX_GAP_FRAMES)) / (1.0 + gaps)
    frame = (encoded * (encoded @ odds > 0)).multinomial(1)[:, 0]
    return slot, frame, (odds[frame] * encoded).multinomial(1)[:, 0]


def _survey(pool: Pool, predictor: FlowPredictor) -> None:
    """Record the latents' scale, and how far from the anchor the training pairs reach."""
    slot, frame, anchor_frame = _draw_pairs(pool, SURVEY_PAIRS)
    poses = pool.bank.slots.padded.ego[..., :2]
    predictor.max_distance_m = float(
        (poses[slot, frame] - poses[slot, anchor_frame]).norm(dim=1).quantile(RANGE_QUANTILE)
    )
    spread, mean = torch.std_mean(pool.latent_at(slot[:256], frame[:256]), (0, 2, 3))
    predictor.mean, predictor.spread = mean[:, None, None], spread.clamp(min=0.05 * spread.mean())[:, None, None]
