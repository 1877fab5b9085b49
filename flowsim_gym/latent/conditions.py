"""The interface of conditions: what a predictor is told about the present, besides its anchor's latent."""

from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from flowsim_gym.sim.simulator import Simulator

type Conditions = Any  # a named tuple of the tensors of all the conditions that a predictor reads


class Anchor(NamedTuple):
    """What a prediction starts from: a logged frame of the env's window, or a moment that was simulated."""

    latent: Tensor  # packed, with a row for each env
    frame: Tensor  # (envs,)
    simulated: tuple[Tensor, Tensor] | None = None  # `ego` and `agents` of the simulator's state at that moment


class Condition(ABC):
    """Computes some tensors from the simulator's state. A predictor lists those that it wants as its `reads`."""

    names: tuple[str, ...]  # of its tensors, as attributes of the `conditions` that `predict` is given
    size: int = 0  # about how many values it makes for one env, which limits the batch

    @abstractmethod
    def __call__(self, simulator: Simulator, anchor: Anchor, rows: Tensor | None = None) -> Sequence[Tensor]:
        """Return a tensor for each of its names, with a row for every env or for each of those in `rows`."""


class Calibration(Condition):
    """Gives `cameras` (envs, cameras, 2, 3, 4), for the planner's `Views`; see `planners.calibration`."""

    names = ("cameras",)

    def __call__(self, simulator: Simulator, anchor: Anchor, rows: Tensor | None = None) -> Sequence[Tensor]:
        slot = simulator.state.slot
        return [simulator.scene_batch.cameras.index_select(0, slot if rows is None else slot[rows])]


class ConditionSet:
    """Builds several conditions as one named tuple."""

    def __init__(self, conditions: Sequence[Condition]) -> None:
        self._conditions, self.size = conditions, sum(each.size for each in conditions)
        self._names = tuple(name for each in conditions for name in each.names)

    def __call__(self, simulator: Simulator, anchor: Anchor, rows: Tensor | None = None) -> Conditions:
        return self.named(*(tensor for each in self._conditions for tensor in each(simulator, anchor, rows)))

    def named(self, *tensors: Tensor) -> Conditions:
        return _tuple_of(self._names)(*tensors)


@cache
def _tuple_of(names: tuple[str, ...]) -> Any:
    return namedtuple("Conditions", names)
