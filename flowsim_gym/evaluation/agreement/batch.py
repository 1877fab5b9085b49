"""Batches of anchors to measure on, each with its own copy of its window, which a measurement may change."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env.engine import Engine
from flowsim_gym.latent.pool import Pool
from flowsim_gym.planners.base import Tensors, plan_afresh
from flowsim_gym.planners.sensor_inputs import true_latents
from flowsim_gym.progress import progress
from flowsim_gym.sim.noise import mix
from flowsim_gym.sim.simulator import Simulator


class EvalSet:
    """Makes batches of an engine's anchors, for its planner and source. They take turns in one pool of their own."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine, self.seed, self.pool = engine, seed, Pool(engine.dataset, engine.device, engine.rules.pool_mb)

    def batches(self, anchors: np.ndarray, count: int, title: str) -> Iterator["EvalBatch"]:
        """Yield at most `count` different ones of the anchors, drawn at random, in nearly equal batches."""
        anchors = anchors[np.random.default_rng(self.seed).permutation(len(anchors))]
        anchors = anchors[self.engine.dataset.interleaved(anchors["scene"])[:count]]
        with progress(title, "anchor", total=len(anchors)) as bar:
            for some in np.array_split(anchors, -(-len(anchors) // self.engine.num_envs)):
                yield EvalBatch(self, some)
                bar.update(len(some))


class EvalBatch:
    def __init__(self, within: EvalSet, anchors: np.ndarray) -> None:
        self.engine, self.pool, device = within.engine, within.pool, within.engine.device
        self.scenes, self.log_frames, self._windows = anchors["scene"], anchors["log_frame"], anchors["window"]
        self.slot, self.frame = (
            torch.arange(len(anchors), device=device),
            torch.tensor(anchors["frame"].copy(), device=device),
        )
        self.keys = torch.tensor(mix(mix(mix(1, within.seed), self.scenes), self.log_frames), device=device)  # type: ignore[arg-type]
        self.restore()
        self.simulator = Simulator(self.pool.scene_batch, len(anchors), self.engine.planner.poses)

    def restore(self) -> None:
        """Undo any change to the windows."""
        self.pool.put(range(len(self.slot)), self._windows)

    def decode(self, latent: Tensor) -> Tensors:
        return self.engine.heads.decode(latent.float(), self.simulator.state.status)

    def plan(self, latent: Tensor) -> Tensor:
        return plan_afresh(self.engine.planner, latent.float(), self.simulator.state.status)

    def sensed(self, draw: int = 0, simulator: Simulator | None = None) -> Tensor:
        """Return the true latents now, with one of many draws of sensor noise."""
        return true_latents(self.engine.planner, simulator or self.simulator, self.keys + draw)
