"""What the engine holds besides the simulator's state, and snapshots of both."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowsim_gym.planners.base import Tensors
from flowsim_gym.sim.state import SimState

# Why an episode ended, by code. The first two terminate; the others truncate.
ENDS = (None, "collision", "off_road", "struck", "out_of_range", "horizon")
RUNNING, COLLISION, OFF_ROAD, STRUCK, OUT_OF_RANGE, HORIZON = range(len(ENDS))
# The columns of `tallies`. The reward's terms and its sub-scores are those from EARNED on.
PROGRESS_M, ANCHOR_DISTANCE_M, EARNED = range(3)


@dataclass
class EpisodeState:
    """Every tensor has the envs as its first axis. Only `draws` and `tallies` are changed in place."""

    episode_specs: Tensor  # (envs, 7); `anchors` names the columns
    latent: Tensor  # packed; see `LatentSpace`
    anchor_frame: Tensor  # (envs,), the frame of its window from which that was read or predicted
    end: Tensor  # (envs,), an index into ENDS
    tallies: Tensor  # (envs, figures): those that `info` reports, which are all 0 at a reset
    trail: Tensor  # (envs, 41, 11), the last plan as tracked, where the reward needs it; else (envs, 0, 0)
    memory: Tensors  # the planner's
    next_memory: Tensors  # what the last call of `plan` made of it; the next step keeps that


class Snapshot(NamedTuple):
    """One moment of some envs. Nothing changes it, so it can be restored any number of times."""

    sim: SimState
    episodes: EpisodeState
    plan_key: int
    task: dict[str, Any]  # what an engine must share with the one that saved it

    @torch.inference_mode(False)
    def take(self, rows: Tensor) -> "Snapshot":
        """A copy of these envs, on the device of `rows`."""

        def pick(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: pick(tensor) for name, tensor in value.items()}
            return value.index_select(0, rows.to(value.device)).to(rows.device)

        episodes = EpisodeState(*(pick(getattr(self.episodes, field.name)) for field in fields(EpisodeState)))
        return self._replace(sim=SimState(*map(pick, self.sim)), episodes=episodes)


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Rows of `chosen` for the envs in `mask`, and of `other` for the rest."""
    return torch.where(mask.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def choose_each(mask: Tensor, chosen: Tensors, other: Tensors) -> Tensors:
    return {name: choose(mask, chosen[name], other[name]) for name in other}
