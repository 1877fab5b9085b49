"""Plays numbered episodes with a driver."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env.anchors import KEY
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.rewards import dense
from flowsim_gym.env.settings import horizon_steps
from flowsim_gym.env.state import COLLISION, ENDS, OFF_ROAD, RUNNING
from flowsim_gym.env.step import Step
from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Planner, latent_space
from flowsim_gym.progress import progress
from flowsim_gym.sim.baselines import constant_velocity_plans, log_plans
from flowsim_gym.sim.noise import mix
from flowsim_gym.storage.store import Store

BATCH, BATCH_VALUES = 128, 2**27  # of latents, which is 13 of UniAD's

Driver = Callable[[Engine], Tensor]


def _with_another_latent(engine: Engine) -> Tensor:
    """The planner with its own status, and the latent of an episode in another scene."""
    scene = engine.outcome().info["scene"]
    if (scene == scene[0]).all():
        raise InputError("The driver other-latent needs episodes in several scenes. Give more episodes or scenes.")
    others = (torch.arange(engine.envs)[:, None] + torch.arange(engine.envs)).to(engine.device) % engine.envs
    other = others.gather(1, (scene[others] != scene[:, None]).byte().argmax(1, keepdim=True))[:, 0]
    return engine.plan(engine.state.latent[other], engine.simulator.state.status)


DRIVERS: dict[str, Driver] = {
    "planner": Engine.own_plans,
    "expert": lambda engine: engine.simulator.expert_plans(),
    "log": lambda engine: log_plans(engine.simulator),
    "constant-velocity": lambda engine: constant_velocity_plans(engine.simulator),
    "other-latent": _with_another_latent,
}


class Episodes(NamedTuple):
    """Each is (episodes,), but for the plans."""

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
        return np.isin(self.end, [COLLISION, OFF_ROAD])

    def count_ends(self, store: Store) -> dict[str, int | None]:
        """Count the episodes by how they ended. Leaving the road is None where no scene of theirs has a map."""
        counts: dict[str, int | None] = {name: int((self.end == code).sum()) for code, name in enumerate(ENDS) if name}
        return counts if store.mapped[self.scene].any() else counts | {"off_road": None}


def most_envs(planner: Planner) -> int:
    """Return how many envs have room for the planner's latents at once."""
    return max(BATCH_VALUES // latent_space(planner).size, 1)


def batch_for(episodes: int, planner: Planner) -> int:
    """How many envs play these episodes in equal batches."""
    return -(-episodes // -(-episodes // min(most_envs(planner), BATCH)))


def seeds_of(store: Store, numbers: Sequence[int], seed: int) -> list[int]:
    return [seed + number // (len(store) if "replay" in store.recipe else 1) for number in numbers]


def begin(engine: Engine, numbers: Sequence[int], seed: int) -> None:
    """Episode `i` is the one that a single env plays with seed `seed + i`.

    A store of failures is played in order instead, with the next seed each time round.
    """
    anchors, seeds = engine.anchors, seeds_of(engine.store, numbers, seed)
    if "replay" not in engine.store.recipe:
        return engine.reset(seeds)
    steps = horizon_steps(engine.settings.horizon_s)[0]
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

    A team's processes take whole batches by turns, so even what depends on the batch is as in one process.
    """
    job = {"scenes": engine.store.identity, "episodes": episodes, "seed": seed}
    dist.agree(engine.network_device, engine.describe() | job)
    firsts, played = range(0, episodes, engine.envs), {}
    with progress(title, "episode", total=episodes) as bar:
        for first in firsts[dist.rank :: dist.size]:
            begin(engine, range(first, first + engine.envs), seed)
            if noise_seed is not None:
                engine.state.episode_specs[:, KEY] = mix(engine.state.episode_specs[:, KEY], noise_seed)  # type: ignore[arg-type]
            played[first] = _play_batch(engine, driver, scored)
            bar.update(min(dist.size * engine.envs, episodes - first))
        batches = ChainMap(*dist.gather(played))
    *columns, plans = zip(*(batches[first] for first in firsts), strict=True)
    kept = [np.concatenate(column)[:episodes] for column in columns]
    return Episodes._make([*kept, [each for batch in plans for each in batch][:episodes]])


def check_plans(engine: Engine, plans: Tensor) -> Tensor:
    if not plans[engine.state.end == RUNNING].isfinite().all():
        raise InputError(f"Planner {engine.planner.name} made a plan with NaN or infinity. Check its weights.")
    return plans


def _play_batch(engine: Engine, driver: Driver, scored: bool) -> Episodes:
    first_frame, made = engine.outcome().info["frame"], []
    sums = torch.zeros(5, engine.envs, device=engine.device)
    while (running := engine.state.end == RUNNING).any():
        made.append(plans := check_plans(engine, driver(engine)))
        pdms = engine.score(plans[:, None])["pdms"][:, 0] if scored else torch.full_like(sums[0], torch.nan)
        engine.step(plans)
        step = Step(engine.simulator.state)
        smooth = dense(step)["comfort"] == 0
        sums += torch.stack([running, engine.reward(), smooth, step.ran_red, pdms]).where(running, 0)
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
