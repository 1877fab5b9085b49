"""Why an episode ends, and which ends are failures."""

from typing import Any

from flowsim_gym.scenes.scene import ROUTE_END_M, ROUTE_REACH_M
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import inlined
from flowsim_gym.sim.rows import Row

END_NAMES = (None, "collision", "off_road", "struck", "out_of_range", "horizon")
RUNNING, ENDED_IN_COLLISION, ENDED_OFF_ROAD, ENDED_STRUCK, ENDED_OUT_OF_RANGE, ENDED_AT_HORIZON = range(len(END_NAMES))

type Events = Row[s.Event] | Any


def is_failure(end: Any) -> Any:
    """Return whether each end, in an array or a tensor, is one that `failed` causes. Those terminate an episode."""
    return (end == ENDED_IN_COLLISION) | (end == ENDED_OFF_ROAD)


# These take one env's events in a kernel, and those of a batch (events, envs) outside.
@inlined
def failed(events: Events) -> Any:
    """Return whether the ego caused a collision or left the road."""
    return (events[s.COLLISION] > 0) | off_road(events)


@inlined
def at_map_edge(events: Events) -> Any:
    return events[s.ROUTE_LEFT_M] < ROUTE_END_M


@inlined
def off_road(events: Events) -> Any:
    """Return whether the ego left the road. Where the map ends, a missing road is not its fault."""
    return (events[s.OFF_ROAD] > 0) & (at_map_edge(events) == 0)


@inlined
def strayed(events: Events) -> Any:
    return abs(events[s.ROUTE_OFFSET_M]) > ROUTE_REACH_M


@inlined
def end_after(events: Events, no_anchor: bool, steps_left: int) -> int:
    """Return how one env's episode stands after a step. Where several reasons to end apply, the first wins."""
    if failed(events):
        return ENDED_IN_COLLISION if events[s.COLLISION] else ENDED_OFF_ROAD
    if events[s.STRUCK]:
        return ENDED_STRUCK
    if strayed(events) or at_map_edge(events) or no_anchor:
        return ENDED_OUT_OF_RANGE
    return RUNNING if steps_left > 0 else ENDED_AT_HORIZON
