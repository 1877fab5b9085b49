"""What happened in a step, as reward functions read it."""

from collections.abc import Callable

from torch import Tensor

from flowsim_gym.env import ends
from flowsim_gym.scenes.columns import SPEED
from flowsim_gym.sim import state as s


class _Fact:
    """An attribute of `Step` that is computed from its events (events, envs) only when it is read."""

    def __init__(self, compute: Callable[[Tensor], Tensor]) -> None:
        self._compute = compute

    def __get__(self, step: "Step", kind: type) -> Tensor:
        return self if step is None else self._compute(step.events.T)


def _value(column: int) -> _Fact:
    return _Fact(lambda events: events[column])


def _flag(column: int) -> _Fact:
    return _Fact(lambda events: events[column] > 0)


class Step:
    """Describes the last 0.5 s of a batch of envs. Each attribute is a tensor (envs,)."""

    failed = _Fact(ends.failed)  # `collision` or `off_road`
    collision = _flag(s.COLLISION)  # a contact that is the ego's fault
    struck = _flag(s.STRUCK)  # any other contact
    ran_red = _flag(s.RAN_RED)
    off_road = _Fact(ends.off_road)
    strayed = _Fact(ends.strayed)  # the ego is over 10 m from its route
    at_map_edge = _Fact(ends.at_map_edge)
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
