"""Plays numbered episodes with a driver."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env.ends import END_NAMES, is_failure
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.rewards import dense
from flowsim_gym.env.step import Step
from flowsim_gym.errors import InputError
from flowsim_gym.inference.budget import rows_that_fit
from flowsim_gym.planners.base import Planner, latent_space
from flowsim_gym.progress import progress
from flowsim_gym.sim.baselines import constant_velocity_plans, log_plans
from flowsim_gym.sim.kernels import choose_device
from flowsim_gym.sim.rollout import rollout
from flowsim_gym.storage.attack_record import attack_record
from flowsim_gym.storage.store import Store

BATCH = 128

Driver = Callable[[Engine], Tensor]


def _with_another_latent(engine: Engine) -> Tensor:
    """Plan with each env's own status, but the latent of an episode in another scene."""
    scene = engine.outcome().info["scene"]
    if (scene == scene[0]).all():
        raise InputError("The driver other-latent needs episodes in several scenes. Give more episodes or scenes.")
    others = (torch.arange(engine.num_envs)[:, None] + torch.arange(engine.num_envs)).to(
        engine.device
    ) % engine.num_envs
    other = others.gather(1, (scene[others] != scene[:, None]).byte().argmax(1, keepdim=True))[:, 0]
    return engine.plan(engine.latent[other])


DRIVERS: dict[str, Driver] = {
    "planner": Engine.own_plans,
    "expert": lambda engine: engine.simulator.expert_plans(),
    "log": lambda engine: log_plans(engine.simulator),
    "constant-velocity": lambda engine: constant_velocity_plans(engine.simulator),
    "other-latent": _with_another_latent,
}


class Episodes(NamedTuple):
    """How some episodes went. Each field has a value for each episode."""

    scene: np.ndarray
    first_frame: np.ndarray
    end: np.ndarray
    progress_m: np.ndarray
    total_reward: np.ndarray
    comfort: np.ndarray  # the share of its steps that keep to NAVSIM's bounds
    ran_red: np.ndarray  # bool
    pdms: np.ndarray  # the mean over its steps' plans; NaN unless asked for
    plans: list[np.ndarray]  # (steps, poses, 3) each

    @property
    def failed(self) -> np.ndarray:
        return is_failure(self.end)

    def count_ends(self, store: Store) -> dict[str, int | None]:
        """Count the episodes by how they ended. Leaving the road is None where no scene of theirs has a map."""
        counts: dict[str, int | None] = {
            name: int((self.end == code).sum()) for code, name in enumerate(END_NAMES) if name
        }
        return counts if store.mapped[self.scene].any() else counts | {"off_road": None}


def envs_that_fit(planner: Planner, device: str | torch.device | None, wanted: int) -> int:
    return rows_that_fit(latent_space(planner).size, choose_device(device), wanted)


def batch_for(episodes: int, planner: Planner, device: str | torch.device | None) -> int:
    """Return how many envs play these episodes in equal batches."""
    return math.ceil(episodes / math.ceil(episodes / envs_that_fit(planner, device, BATCH)))


def seeds_of(store: Store, numbers: Sequence[int], seed: int) -> list[int]:
    return [seed + number // (len(store) if attack_record(store) else 1) for number in numbers]


def begin(engine: Engine, numbers: Sequence[int], seed: int) -> None:
    """Start these episodes. Episode `i` is the one that a single env plays with seed `seed + i`.

    A store of crashes is played in order instead, with the next seed each time round.
    """
    anchors, seeds = engine.anchors, seeds_of(engine.store, numbers, seed)
    if not attack_record(engine.store):
        return engine.reset(seeds)
    steps = engine.rules.horizon[0]
    engine.reset_at(seeds, np.concatenate([anchors.select(steps, number % len(engine.store)) for number in numbers]))


def play(
    engine: Engine,
    driver: Driver,
    episodes: int,
    seed: int,
    title: str = "Driving",
    noise_seed: int | None = None,
    scored: bool = False,
    dist: DistributedContext = SINGLE_PROCESS,
) -> Episodes:
    """Play episodes to their ends, a batch at a time. With `noise_seed`, they get other sensor and flow noise.

    Several processes take whole batches by turns, so even what depends on the batch is as in one process.
    """
    job = {"scenes": engine.store.identity, "episodes": episodes, "seed": seed, "batch": engine.num_envs}
    dist.agree(engine.network_device, engine.describe() | job)
    firsts, played = range(0, episodes, engine.num_envs), {}
    with progress(title, "episode", total=episodes) as bar:
        for first in firsts[dist.rank :: dist.size]:
            begin(engine, range(first, first + engine.num_envs), seed)
            if noise_seed is not None:
                engine.change_noise(noise_seed)
            played[first] = _play_batch(engine, driver, scored)
            bar.update(min(dist.size * engine.num_envs, episodes - first))
        batches = ChainMap(*dist.gather(played))
    *columns, plans = zip(*(batches[first] for first in firsts), strict=True)
    kept = [np.concatenate(column)[:episodes] for column in columns]
    return Episodes._make([*kept, [each for batch in plans for each in batch][:episodes]])


def check_plans(engine: Engine, plans: Tensor) -> Tensor:
    if not plans[engine.running].isfinite().all():
        raise InputError(f"Planner {engine.planner.name} made a plan with NaN or infinity. Check its weights.")
    return plans


def _play_batch(engine: Engine, driver: Driver, scored: bool) -> Episodes:
    first_frame, made, sums = engine.outcome().info["frame"], [], torch.zeros(5, engine.num_envs, device=engine.device)
    last_pdms = torch.full_like(sums[0], torch.nan)

    def policy(engine: Engine) -> Tensor:
        plans = check_plans(engine, driver(engine))
        if scored:  # from the state that the plans are about to leave
            last_pdms.copy_(engine.score(plans[:, None])["pdms"][:, 0])
        return plans

    for _, moved, plans in rollout(engine, policy):
        step = Step(engine.simulator.state)
        sums += torch.stack([moved, engine.reward(), dense(step)["comfort"] == 0, step.ran_red, last_pdms]).where(
            moved, 0
        )
        made.append(plans)
    (steps, total, comfortable, reds, pdms), info = sums, engine.outcome().info
    columns = (
        info["scene"],
        first_frame,
        info["end"],
        info["progress_m"],
        total,
        comfortable / steps,
        reds > 0,
        pdms / steps,
    )
    lived = zip(torch.stack(made, 1).cpu().numpy(), steps.long().tolist(), strict=True)
    return Episodes._make([*(column.cpu().numpy() for column in columns), [each[:count] for each, count in lived]])
