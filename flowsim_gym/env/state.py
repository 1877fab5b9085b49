"""What the engine holds besides the simulator's state, and snapshots of both."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowsim_gym.planners.base import Tensors
from flowsim_gym.sim.state import SimState


class EpisodeSpecs(NamedTuple):
    """Which episode each env plays. Each field is an int64 tensor (envs,), or an array inside a kernel."""

    window: Any  # its number in the dataset
    slot: Any  # where the pool holds that window
    first_frame: Any  # within the window
    horizon: Any  # in steps
    key: Any  # from which all its noise follows
    seed: Any  # the env's, which outlasts the episode
    begun: Any  # how many episodes the env has begun since it was seeded


@dataclass
class EpisodeState:
    """Holds the episodes in play, with the envs as each first axis. Only `specs` and `tallies` change in place."""

    specs: EpisodeSpecs
    latent: Tensor  # packed; see `LatentSpace`
    anchor_frame: Tensor  # (envs,), the frame of its window from which that was read or predicted
    end: Tensor  # (envs,), an index into END_NAMES
    tallies: Tensor  # (envs, figures): those that `info` reports, which are all 0 at a reset
    trail: Tensor  # (envs, 41, 11), the last plan as tracked, where the reward needs it; else (envs, 0, 0)
    memory: Tensors  # the planner's
    next_memory: Tensors  # what the last call of `plan` made of it; the next step keeps that
    actors: list[Tensors]  # each actor's own state


class Snapshot(NamedTuple):
    """One moment of some envs. Nothing changes it, so it can be restored any number of times."""

    sim: SimState
    episodes: EpisodeState
    plan_key: int
    task: dict[str, Any]  # what an engine must have in common with the one that saved it

    @torch.inference_mode(False)
    def take(self, rows: Tensor) -> "Snapshot":
        """Return a copy of these envs, on the device of `rows`."""

        def pick(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.index_select(0, rows.to(value.device)).to(rows.device)
            if isinstance(value, dict):
                return {name: pick(each) for name, each in value.items()}
            return getattr(value, "_make", list)(map(pick, value))

        return self._replace(sim=pick(self.sim), episodes=EpisodeState(**pick(vars(self.episodes))))


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Return the rows of `chosen` for the envs in `mask`, and those of `other` for the rest."""
    return torch.where(mask.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def choose_each(mask: Tensor, chosen: Tensors, other: Tensors) -> Tensors:
    return {name: choose(mask, chosen[name], other[name]) for name in other}
