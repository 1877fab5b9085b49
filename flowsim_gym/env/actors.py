"""The interface of whatever moves the other road users, and the two kinds of built-in traffic."""

from typing import Any

from torch import Tensor

from flowsim_gym.env.state import EpisodeSpecs
from flowsim_gym.planners.base import Tensors
from flowsim_gym.sim.simulator import Simulator


class Actor:
    """Controls some agents in every env. Its state is a dict of tensors with the envs first, so that it can be forked.

    The engine holds that state. Agents that no actor controls follow their logs inside the simulator's own kernel.
    That kernel also does the braking of reactive traffic, so the two built-in kinds only set `reactive`.
    """

    role, name = "traffic", "custom"  # how reports list it
    reactive = False  # whether it asks the logged agents to brake for what the log did not have in their way
    adversary_slots = 0  # how many adversaries it asks the simulator to make room for

    def init(self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, state: Tensors) -> Tensors:
        """Return its `state` with the envs of `mask`, whose episodes have just begun, at their start."""
        return state

    def act(
        self, simulator: Simulator, specs: EpisodeSpecs, mask: Tensor, state: Tensors
    ) -> tuple[dict[str, Any], Tensors]:
        """Return keywords for the `Simulator.step` that is about to move the envs of `mask`, and its next state."""
        return {}, state


class LoggedTraffic(Actor):
    """Every agent keeps to its log, whatever the ego does."""

    name = "log"


class ReactiveTraffic(Actor):
    """Agents keep to their logged paths, and follow the intelligent driver model (IDM) once they have had to brake."""

    name, reactive = "reactive", True


TRAFFIC: dict[str, Actor] = {actor.name: actor for actor in (ReactiveTraffic(), LoggedTraffic())}
