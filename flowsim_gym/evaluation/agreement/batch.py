"""A batch of anchors, each in a copy of its own of its window, which a measurement may change."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env import anchors as a
from flowsim_gym.env.engine import Engine
from flowsim_gym.planners.base import Tensors, encode_packed, fresh_start, plan_afresh
from flowsim_gym.progress import progress
from flowsim_gym.sim.noise import mix
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world.sensor import sense


class EvalBatch:
    def __init__(self, engine: Engine, rows: np.ndarray, seed: int) -> None:
        self.engine, self.pool, self._windows = engine, engine.pool, rows[:, a.WINDOW]
        self.scenes, self.log_frames = engine.anchors.locate(rows)
        self.slot = torch.arange(len(rows), device=engine.device)
        self.frame = torch.tensor(rows[:, a.FRAME], device=engine.device)
        keys = mix(mix(mix(1, seed), self.scenes), self.log_frames)  # type: ignore[arg-type]
        self.keys = torch.tensor(keys, device=engine.device)
        self.restore()
        self.simulator = Simulator(self.pool.scene_batch, len(rows), engine.planner.poses)

    def restore(self) -> None:
        """Undo any change to the windows."""
        self.pool.put(range(len(self.slot)), self._windows)

    def decode(self, latent: Tensor) -> Tensors:
        planner = self.engine.planner
        unpacked = self.engine.space.unpack(latent.float())
        return planner.decode(unpacked, self.simulator.state.status, *fresh_start(planner, latent))[0]

    def plan(self, latent: Tensor) -> Tensor:
        return plan_afresh(self.engine.planner, latent.float(), self.simulator.state.status)

    def sensed(self, draw: int = 0, simulator: Simulator | None = None) -> Tensor:
        """The true latents now, with one of many draws of sensor noise."""
        return encode_packed(self.engine.planner, {"bev": sense(simulator or self.simulator, self.keys + draw)})


def eval_batches(engine: Engine, rows: np.ndarray, count: int, seed: int, title: str) -> Iterator[EvalBatch]:
    """At most `count` different rows of the anchors, at random, in nearly equal batches."""
    rows = np.random.default_rng(seed).permutation(rows)[:count]
    with progress(title, "anchor", total=len(rows)) as bar:
        for batch in np.array_split(rows, -(-len(rows) // engine.envs)):
            yield EvalBatch(engine, batch, seed)
            bar.update(len(batch))
