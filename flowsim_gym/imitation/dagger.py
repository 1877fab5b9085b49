"""Imitation of the expert on the states that the planner reaches itself (DAgger)."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from flowsim_gym.errors import unknown
from flowsim_gym.files import check_free
from flowsim_gym.imitation.dense import DenseLesson
from flowsim_gym.imitation.settings import ImitationSettings
from flowsim_gym.imitation.sparse import SparseLesson
from flowsim_gym.planners.loading import save_planner
from flowsim_gym.planners.sensor_inputs import true_latents
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import cut_window, window_spans
from flowsim_gym.sim import state as s
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.splits import trainable_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.training.optimise import noise_like, optimise
from flowsim_gym.training.run import finishing
from flowsim_gym.weights.training_logs import record_logs

LESSONS: dict[str, type[SparseLesson | DenseLesson]] = {"compact-sparse": SparseLesson, "compact-dense": DenseLesson}
SIMULATORS = 48  # each has a batch of episodes; they take turns, so that one step's samples are unlike the last's
LATENT_NOISE = 0.15  # keeps the heads from leaning on differences too small to mean anything


def plan_loss(plan: Tensor, target: Tensor) -> Tensor:
    """Return an L1 loss that is weighted towards what the tracker acts on: the first poses, and the sideways error."""
    by_time = 2 / torch.arange(1.0, plan.shape[1] + 1, device=plan.device).clamp(min=2)
    return ((plan - target).abs() * by_time[:, None] * plan.new_tensor([1.0, 2.0, 10.0])).sum(-1).mean()


def imitate(store: Store, out: Path, settings: ImitationSettings, device: torch.device) -> dict[str, float]:
    """Train a planner on a store's scenes, write it to `out`, and return the final losses."""
    if settings.architecture not in LESSONS:
        raise unknown("architecture", settings.architecture, LESSONS)
    trainable = trainable_scenes(store, settings.allow_test_split)
    check_free(out)
    torch.manual_seed(settings.seed)
    lesson = LESSONS[settings.architecture]()
    planner = lesson.planner.to(device)
    planner.training_logs = record_logs(store, trainable)
    scenes = map(store.__getitem__, np.flatnonzero(trainable).tolist())
    scene_batch = SceneBatch(
        device, [cut_window(scene, *span) for scene in scenes for span in window_spans(len(scene.ego))]
    )
    odds = _window_odds(store, trainable, device)
    sims = [Simulator(scene_batch, settings.batch, planner.poses) for _ in range(SIMULATORS)]
    for sim in sims:
        _restart(sim, torch.ones(settings.batch, dtype=torch.bool, device=device), odds)

    def losses_at(step: int) -> dict[str, Tensor]:
        sim = sims[step % SIMULATORS]
        latent = true_latents(planner, sim, torch.randint(2**31, (sim.envs,), device=device))
        plans, losses = lesson(latent + LATENT_NOISE * noise_like(latent), sim)
        expert = sim.expert_plans()
        own_turn = torch.rand(sim.envs, 1, 1, device=device) < min(10 * step / settings.steps, 0.9)
        sim.step(plans.where(own_turn, expert))
        _restart(sim, _over(sim), odds)
        return {"plan": plan_loss(plans, expert)} | losses

    record = {"scenes": len(store), "store": store.identity, **asdict(settings)}
    result = optimise(planner, losses_at, out, record)
    for module in list(planner.modules()):  # weights that a lesson learns in other units become plain ones
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)
    with finishing(out):
        save_planner(planner, out, **record)
    return result["losses"]


def _over(sim: Simulator) -> Tensor:
    """Mark episodes that have failed, strayed or run out of log, and others at random, standing ones most often."""
    state = sim.state
    failed = state.events[:, [s.COLLISION, s.STRUCK, s.OFF_ROAD]].any(1) | (state.events[:, s.ROUTE_OFFSET_M].abs() > 3)
    ended = state.frame + 1 >= sim.scene_batch.frames(state.slot)
    chance = torch.where(state.ego[:, c.SPEED].abs() < 0.3, 0.3, 0.1)
    return failed | ended | (torch.rand_like(chance) < chance)


def _window_odds(store: Store, trainable: np.ndarray, device: torch.device) -> Tensor | None:
    """Return each window's chance in a mixture of stores, and None for one store, whose windows are equally likely."""
    members = store.member_of[trainable].repeat([len(window_spans(n)) for n in store.summary.frames[trainable]])
    odds = store.weights[members] / np.bincount(members)[members]
    return torch.from_numpy(odds).to(device) if len(store.members) > 1 else None


def _restart(sim: Simulator, mask: Tensor, odds: Tensor | None) -> None:
    """Start new episodes at random logged frames, with the ego knocked out of its logged state."""
    slots = sim.scene_batch.slots
    if odds is None:
        slot = torch.randint(len(slots.rows), (sim.envs,), device=sim.device)
    else:
        slot = odds.multinomial(sim.envs, replacement=True)
    frame = (torch.rand(sim.envs, device=sim.device) * (sim.scene_batch.frames(slot) - 1)).long()
    ego = slots.padded.ego[slot, frame]
    knock = torch.randn(5, sim.envs, device=sim.device) * torch.rand(sim.envs, device=sim.device)
    ego[:, c.X] -= 0.7 * knock[0] * ego[:, c.HEADING].sin()
    ego[:, c.Y] += 0.7 * knock[0] * ego[:, c.HEADING].cos()
    ego[:, c.HEADING] += 0.09 * knock[1]
    ego[:, c.SPEED] = (ego[:, c.SPEED] + 3.5 * knock[2] + 0.5).clamp(0, 17)
    ego[:, c.ACCELERATION] += knock[3]
    ego[:, c.STEERING] += 0.03 * knock[4]
    sim.start(slot, frame, mask, ego)
