"""Trains compact-sparse to imitate the expert on the states that it reaches itself (DAgger), with boxes and map."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from flowsim_gym.files import check_free
from flowsim_gym.planners.checkpoints import save_planner
from flowsim_gym.planners.compact import SIZES, CompactSparse
from flowsim_gym.planners.optimise import checkpoint_path, optimise
from flowsim_gym.planners.transfuser_heads import BOX_REACH_M, GRID
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.store import Store
from flowsim_gym.scenes.window import cut_window, window_spans
from flowsim_gym.sim import state as s
from flowsim_gym.sim.bank import Bank
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world.labels import true_boxes, true_segmentation
from flowsim_gym.world.sensor import sense

FLEETS = 48  # batches of episodes that take turns, so that one step's samples are unlike the last's
LATENT_NOISE = 0.15  # keeps the heads from leaning on differences too small to mean anything
SEGMENTED = 12  # samples of each batch that train the segmentation head, which is the costly one
CLASS_WEIGHTS = (0.6, 1.0, 1.0, 1.5, 1.0, 2.5, 6.0)


@dataclass(frozen=True)
class ImitationSettings:
    steps: int = 15_000
    batch: int = 64
    learning_rate: float = 2e-3
    seed: int = 0


def plan_loss(plan: Tensor, target: Tensor) -> Tensor:
    """L1, weighted towards what the tracker acts on: the first poses, and the sideways error."""
    by_time = 2 / torch.arange(1.0, plan.shape[1] + 1, device=plan.device).clamp(min=2)
    return ((plan - target).abs() * by_time[:, None] * plan.new_tensor([1.0, 2.0, 10.0])).sum(-1).mean()


def imitate(store: Store, out: Path, settings: ImitationSettings, device: torch.device) -> dict[str, float]:
    """Train a planner on a store's scenes, write it to `out`, and return the final losses."""
    check_free(out)
    torch.manual_seed(settings.seed)
    planner = CompactSparse()
    homes = _ease_learning(planner).to(device)
    planner.to(device)
    bank = Bank(device, [cut_window(scene, *span) for scene in store for span in window_spans(len(scene.ego))])
    fleets = [Simulator(bank, settings.batch) for _ in range(FLEETS)]
    for fleet in fleets:
        _restart(fleet, torch.ones(settings.batch, dtype=torch.bool, device=device))

    def losses_at(step: int) -> dict[str, Tensor]:
        fleet = fleets[step % FLEETS]
        latent = planner.encode({"bev": sense(fleet, torch.randint(2**31, (fleet.envs,), device=device))})
        latent = latent + LATENT_NOISE * torch.randn(latent.shape, device=device)
        outputs, expert = planner.heads(latent, fleet.state.status.clone()), fleet.expert_plans()
        segmentation = planner.heads.segment(latent[:SEGMENTED]), true_segmentation(fleet, min(SEGMENTED, fleet.envs))
        losses = {
            "plan": plan_loss(outputs["plan"], expert),
            "boxes": _box_loss(outputs["boxes"], outputs["box_logits"], *true_boxes(fleet, SIZES.boxes), homes),
            "map": functional.cross_entropy(*segmentation, weight=latent.new_tensor(CLASS_WEIGHTS)),
        }
        own_turn = torch.rand(fleet.envs, 1, 1, device=device) < min(10 * step / settings.steps, 0.9)
        fleet.step(outputs["plan"].where(own_turn, expert))
        _restart(fleet, _over(fleet))
        return losses

    recipe = {"scenes": len(store), "first_scene": store.names[0], **asdict(settings)}
    losses = optimise(
        planner, losses_at, steps=settings.steps, learning_rate=settings.learning_rate, out=out, recipe=recipe
    )
    for module in list(planner.modules()):
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)
    save_planner(planner, out, **recipe)
    checkpoint_path(out).unlink(missing_ok=True)
    return losses


def _over(fleet: Simulator) -> Tensor:
    """Episodes that have failed, strayed or run out of log, and some at random; more of those that stand still."""
    state = fleet.state
    failed = state.events[:, [s.COLLISION, s.STRUCK, s.OFF_ROAD]].any(1) | (state.events[:, s.ROUTE_OFFSET_M].abs() > 3)
    ended = state.frame + 1 >= fleet.bank.frames(state.slot)
    chance = torch.where(state.ego[:, c.SPEED].abs() < 0.3, 0.3, 0.1)
    return failed | ended | (torch.rand_like(chance) < chance)


def _restart(fleet: Simulator, mask: Tensor) -> None:
    """At random logged frames, with the ego knocked out of its logged state."""
    slots = fleet.bank.slots
    slot = torch.randint(len(slots.rows), (fleet.envs,), device=fleet.device)
    frame = (torch.rand(fleet.envs, device=fleet.device) * (fleet.bank.frames(slot) - 1)).long()
    ego = slots.padded.ego[slot, frame]
    knock = torch.randn(5, fleet.envs, device=fleet.device) * torch.rand(fleet.envs, device=fleet.device)
    ego[:, c.X] -= 0.7 * knock[0] * ego[:, c.HEADING].sin()
    ego[:, c.Y] += 0.7 * knock[0] * ego[:, c.HEADING].cos()
    ego[:, c.HEADING] += 0.09 * knock[1]
    ego[:, c.SPEED] = (ego[:, c.SPEED] + 3.5 * knock[2] + 0.5).clamp(0, 17)
    ego[:, c.ACCELERATION] += knock[3]
    ego[:, c.STEERING] += 0.03 * knock[4]
    fleet.start(slot, frame, mask, ego)


def _box_loss(boxes: Tensor, logits: Tensor, truth: Tensor, real: Tensor, homes: Tensor) -> Tensor:
    """Hungarian matching, as in DETR. Each query prefers boxes near its home, which settles the matching early."""
    missing = boxes.shape[1] - truth.shape[1]  # a store may have fewer agents than there are queries
    truth, real = functional.pad(truth, (0, 0, 0, missing)), functional.pad(real, (0, missing))
    centres = truth[..., :2]
    with torch.no_grad():
        cost = torch.cdist(boxes[..., :2], centres) + torch.cdist(homes.expand(len(boxes), -1, -1), centres)
        costs = ((cost - 4 * logits.sigmoid()[..., None]) * real[:, None]).cpu().numpy()
    match = torch.from_numpy(np.stack([linear_sum_assignment(sample)[1] for sample in costs])).to(boxes.device)
    error, real = boxes - truth.take_along_dim(match[..., None], 1), real.gather(1, match)
    size_and_place = (
        error[..., :2].abs().sum(-1) + 0.3 * error[..., 3:].abs().sum(-1) + 2 * (error[..., 2] / 2).sin().abs()
    )
    return 0.15 * (size_and_place * real).sum() / real.sum().clamp(min=1) + functional.binary_cross_entropy_with_logits(
        logits, real.float()
    )


class _Scaled(nn.Module):
    """A weight that is learned in other units: `before @ weight @ after`."""

    def __init__(self, before: Tensor | None = None, after: Tensor | None = None) -> None:
        super().__init__()
        self.before, self.after = before, after

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight if self.before is None else self.before.to(weight) @ weight
        return weight if self.after is None else weight @ self.after.to(weight)


def _ease_learning(planner: CompactSparse) -> Tensor:
    """Choose starting weights and units that need few steps; both fold into TransFuser's plain layers afterwards.

    Returns the box queries' homes. (boxes, 2)
    """
    heads = planner.heads
    # The plan is learned as steps between poses, and the status in units of its usual size.
    steps_to_poses = torch.kron(torch.ones(SIZES.poses, SIZES.poses).tril(), torch.tensor([2.0, 0.4, 0.04]).diag())
    for name in ("weight", "bias"):
        parametrize.register_parametrization(heads.plan_head[-1], name, _Scaled(before=steps_to_poses))
    status_units = torch.tensor([2, 2, 2, 2, 0.8, 0, 0.7, 0.7]).diag()
    parametrize.register_parametrization(heads.project_status, "weight", _Scaled(after=status_units))

    def waves(points: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        phases = points @ torch.randn(2, SIZES.width // 2, generator=generator) / 12
        return math.sqrt(2) * torch.cat([phases.sin(), phases.cos()], 1)

    # Cells and queries start as waves of their position, and attention starts by comparing them.
    cells = (torch.arange(GRID) + 0.5) * 2 * BOX_REACH_M / GRID - BOX_REACH_M
    homes = torch.cartesian_prod(torch.tensor([-20.0, -6, 8, 22]), torch.tensor([-11.0, -2.5, 2.5, 11]))
    with torch.no_grad():
        heads.positions[:-1] = 0.7 * waves(torch.cartesian_prod(cells, cells))
        heads.queries[1:] = waves(homes)
        heads.queries[0] = 0.7 * (waves(torch.tensor([[8.0, 0.0]]))[0] + heads.positions[-1])
        for layer in heads.layers:
            layer.get_parameter("multihead_attn.in_proj_weight")[: 2 * SIZES.width] = 0.9 * torch.eye(
                SIZES.width
            ).repeat(2, 1)
    return homes
