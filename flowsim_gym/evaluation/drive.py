"""Closed-loop evaluation. Episode `i` is the one that a single env plays with seed `seed + i`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor

from flowsim_gym.env.anchors import KEY
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.env.state import COLLISION, ENDS, HORIZON, OFF_ROAD, RUNNING
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.progress import progress
from flowsim_gym.sim.baselines import constant_velocity_plans, log_plans
from flowsim_gym.sim.noise import mix

BATCH = 128
KEPT_PACE = 0.85  # of the expert's progress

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
    "planner": lambda engine: engine.plan(engine.state.latent, engine.simulator.state.status),
    "expert": lambda engine: engine.simulator.expert_plans(),
    "log": lambda engine: log_plans(engine.simulator),
    "constant-velocity": lambda engine: constant_velocity_plans(engine.simulator),
    "other-latent": _with_another_latent,
}


class Episodes(NamedTuple):
    """Each is (episodes,)."""

    scene: np.ndarray
    end: np.ndarray
    progress_m: np.ndarray
    total_reward: np.ndarray

    @property
    def failed(self) -> np.ndarray:
        return np.isin(self.end, [COLLISION, OFF_ROAD])


def batch_for(episodes: int) -> int:
    """How many envs play these episodes in equal batches."""
    return -(-episodes // -(-episodes // BATCH))


def play(
    engine: Engine, driver: Driver, episodes: int, seed: int, title: str = "Driving", noise_seed: int | None = None
) -> Episodes:
    """Play episodes to their ends, a batch at a time. With `noise_seed`, they get other sensor and flow noise."""
    results = []
    with progress(title, "episode", total=episodes) as bar:
        for first in range(0, episodes, engine.envs):
            engine.reset(range(seed + first, seed + first + engine.envs))
            if noise_seed is not None:
                engine.state.draws[:, KEY] = mix(engine.state.draws[:, KEY], noise_seed)  # type: ignore[arg-type]
            total = torch.zeros(engine.envs, device=engine.device)
            while (engine.state.end == RUNNING).any():
                plans = driver(engine)
                if not plans[engine.state.end == RUNNING].isfinite().all():
                    raise InputError(
                        f"Planner {engine.planner.name} made a plan with NaN or infinity. Check its weights."
                    )
                engine.step(plans)
                total += engine.reward()
            info = engine.outcome().info
            results.append([values.cpu().numpy() for values in (info["scene"], info["end"], info["progress_m"], total)])
            bar.update(min(engine.envs, episodes - first))
    return Episodes(*(np.concatenate(column)[:episodes] for column in zip(*results, strict=True)))


def drive(settings: Settings, episodes: int = 1000, seed: int = 0, driver: str = "planner") -> dict[str, Any]:
    """How a driver fares, with the expert on the same episodes as the measure of progress."""
    if driver not in DRIVERS:
        raise unknown("driver", driver, DRIVERS)
    if episodes < 1 or seed < 0:
        raise InputError(f"Give 1 or more episodes and a seed of 0 or more, not {episodes} and {seed}.")
    envs = batch_for(episodes)
    engine = Engine(settings, envs)
    played = play(engine, DRIVERS[driver], episodes, seed)
    blind = replace(settings, scenes=engine.store, planner=engine.planner, source="copy")  # the expert needs no latents
    expert = play(Engine(blind, envs), DRIVERS["expert"], episodes, seed, "Expert")

    failures = int(played.failed.sum())
    success = played.end == HORIZON
    return engine.describe() | {
        "driver": driver,
        "reward": settings.reward if isinstance(settings.reward, str) else "custom",
        "horizon_s": settings.horizon_s,
        "seed": seed,
        "episodes": episodes,
        "scenes_driven": len(np.unique(played.scene)),
        "ends": {name: int((played.end == code).sum()) for code, name in enumerate(ENDS) if name},
        "failure_rate": failures / episodes,
        "failure_rate_95": [float(end) for end in binomtest(failures, episodes).proportion_ci(method="wilson")],
        "success_rate": float(success.mean()),
        "success_at_pace_rate": float((success & (played.progress_m >= KEPT_PACE * expert.progress_m)).mean()),
        "progress_m": float(played.progress_m.mean()),
        "expert_progress_m": float(expert.progress_m.mean()),
        "return": float(played.total_reward.mean()),
    }
