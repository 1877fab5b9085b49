"""What happened in a step, as rewards read it, and whether it ended the episode."""

from typing import Any

from torch import Tensor

from flowsim_gym.env import anchors as a
from flowsim_gym.env import state as e
from flowsim_gym.scenes.columns import SPEED
from flowsim_gym.scenes.scene import ROUTE_END_M, ROUTE_REACH_M
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import Array, brief, inlined


# These take one env's events in a kernel, and those of a batch (events, envs) outside.
@inlined
def at_map_edge(events: Array) -> Any:
    return events[s.ROUTE_LEFT_M] < ROUTE_END_M


@inlined
def off_road(events: Array) -> Any:
    """Where the map ends, a missing road is not the ego's fault."""
    return (events[s.OFF_ROAD] > 0) & (at_map_edge(events) == 0)


@inlined
def strayed(events: Array) -> Any:
    return abs(events[s.ROUTE_OFFSET_M]) > ROUTE_REACH_M


def _value(column: int) -> Any:
    return property(lambda step: step.events[:, column])


def _flag(column: int) -> Any:
    return property(lambda step: step.events[:, column] > 0)


def _judged(rule: Any) -> Any:
    return property(lambda step: rule(step.events.T))


class Step:
    """Each value is a tensor (envs,), made when it is asked for."""

    collision = _flag(s.COLLISION)  # a contact that is the ego's fault
    struck = _flag(s.STRUCK)  # any other contact
    ran_red = _flag(s.RAN_RED)
    off_road = _judged(off_road)
    strayed = _judged(strayed)  # the ego is over 10 m from its route
    at_map_edge = _judged(at_map_edge)
    progress_m = _value(s.PROGRESS_M)  # along the route
    wrong_way_m = _value(s.WRONG_WAY_M)  # travelled against the lane, which includes reversing
    route_offset_m = _value(s.ROUTE_OFFSET_M)  # to the left
    time_gap_s = _value(s.TIME_GAP_S)  # to a road user going the same way ahead; at most 2
    limit_mps = _value(s.LIMIT_MPS)
    acceleration_mps2 = _value(s.PEAK_ACCELERATION)  # this and the next two are peaks within the step
    braking_mps2 = _value(s.PEAK_BRAKING)
    lateral_mps2 = _value(s.PEAK_LATERAL)
    jerk_mps3 = _value(s.JERK)

    def __init__(self, sim: s.SimState, scores: dict[str, Tensor] | None = None) -> None:
        self.events: Tensor = sim.events.clone()
        self.speed_mps: Tensor = sim.ego[:, SPEED].float()
        self.scores = scores or {}  # of the plan, as in `score_plans`; only for the rewards "pdms" and "epdms"


@brief
def conclude(
    env: int,
    moving: Array,
    all_events: Array,
    frames: Array,
    episode_specs: Array,
    untrained: Array,
    anchor_distances_m: Array,
    ends: Array,
    tallies: Array,
) -> None:
    """Where several reasons to end apply, the first wins."""
    if not moving[env]:
        return
    events = all_events[env]
    if events[s.COLLISION]:
        ends[env] = e.COLLISION
    elif off_road(events):
        ends[env] = e.OFF_ROAD
    elif events[s.STRUCK]:
        ends[env] = e.STRUCK
    elif strayed(events) or at_map_edge(events) or untrained[env]:
        ends[env] = e.OUT_OF_RANGE
    elif frames[env] - episode_specs[env, a.FRAME] >= episode_specs[env, a.HORIZON]:
        ends[env] = e.HORIZON
    tallies[env, e.PROGRESS_M] += events[s.PROGRESS_M]
    tallies[env, e.ANCHOR_DISTANCE_M] = anchor_distances_m[env]
