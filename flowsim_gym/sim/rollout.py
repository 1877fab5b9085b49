"""The one loop that plays a batch of episodes, for driving, agreement, attacks, videos and generating scenes."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple, Protocol

from torch import Tensor


class World(Protocol):
    """An `Engine`, or a bare `Simulator` where no latents are needed."""

    @property
    def running(self) -> Tensor:
        """Return whether each env's episode goes on. (envs,)"""

    def step(self, plans: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> None: ...


class Transition(NamedTuple):
    number: int  # of the step, from 0
    moved: Tensor  # (envs,), bool: the envs that took it
    plans: Tensor  # (envs, poses, 3)


def rollout[W: World](
    world: W,
    policy: Callable[[W], Tensor],
    max_steps: int | None = None,
    adversary: Callable[[int], Tensor] | None = None,
) -> Iterator[Transition]:
    """Step the running envs with `policy`'s plans until none runs, and yield after each step.

    `adversary` is given a step's number, and returns the adversaries' actions in it. (envs, adversaries, 2)
    """
    for number in count() if max_steps is None else range(max_steps):
        if not (running := world.running).any():
            return
        plans = policy(world)
        world.step(plans, running, adversary(number) if adversary else None)
        yield Transition(number, running, plans)
