"""Rewards. Each is a function of a batch of steps that returns named terms, which are summed."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from flowsim_gym.scenes.columns import FRAME_S, SPEED
from flowsim_gym.scenes.scene import ROUTE_END_M, ROUTE_REACH_M
from flowsim_gym.sim import state as s
from flowsim_gym.sim.scoring.comfort import HIGHEST, LOWEST
from flowsim_gym.sim.scoring.scorer import SCORES

# NAVSIM's comfort bounds. They are applied to the real lateral acceleration, which NAVSIM takes to be zero.
MAX_ACCELERATION, MAX_BRAKING, MAX_LATERAL, MAX_JERK = HIGHEST[0], -LOWEST[0], HIGHEST[1], HIGHEST[3]
SAFE_GAP_S = 1.0
# No episode of up to 8 s can earn either back.
FAILURE, RED_LIGHT = 20.0, 16.0
ATTACK, FOUL = 10.0, 3.0  # what the ego's failure pays an adversary, and what its own foul costs


class Step(NamedTuple):
    """What happened in one step. Each value is a tensor (envs,)."""

    collision: Tensor  # bool: a contact that is the ego's fault
    struck: Tensor  # bool: any other contact
    off_road: Tensor  # bool
    strayed: Tensor  # bool: the ego is over 10 m from its route
    ran_red: Tensor  # bool
    progress_m: Tensor  # along the route
    wrong_way_m: Tensor  # travelled against the lane, which includes reversing
    route_offset_m: Tensor  # to the left
    time_gap_s: Tensor  # to a road user going the same way ahead; at most 2
    speed_mps: Tensor
    limit_mps: Tensor
    acceleration_mps2: Tensor  # this and the next two are peaks within the step
    braking_mps2: Tensor
    lateral_mps2: Tensor
    jerk_mps3: Tensor
    scores: dict[str, Tensor]  # of the plan, as in `score_plans`; computed only for the rewards "pdms" and "epdms"


def read_step(sim: s.SimState, scores: dict[str, Tensor]) -> tuple[Step, Tensor]:
    """The step, and whether the ego has come to the end of the map, where a missing road is not its fault."""
    events = sim.events.T.clone(memory_format=torch.contiguous_format)
    flags, values = events.bool().unbind(), events.unbind()
    at_map_edge = values[s.ROUTE_LEFT_M] < ROUTE_END_M
    step = Step(
        collision=flags[s.COLLISION],
        struck=flags[s.STRUCK],
        off_road=flags[s.OFF_ROAD] & ~at_map_edge,
        strayed=values[s.ROUTE_OFFSET_M].abs() > ROUTE_REACH_M,
        ran_red=flags[s.RAN_RED],
        progress_m=values[s.PROGRESS_M],
        wrong_way_m=values[s.WRONG_WAY_M],
        route_offset_m=values[s.ROUTE_OFFSET_M],
        time_gap_s=values[s.TIME_GAP_S],
        speed_mps=sim.ego[:, SPEED].float(),
        limit_mps=values[s.LIMIT_MPS],
        acceleration_mps2=values[s.PEAK_ACCELERATION],
        braking_mps2=values[s.PEAK_BRAKING],
        lateral_mps2=values[s.PEAK_LATERAL],
        jerk_mps3=values[s.JERK],
        scores=scores,
    )
    return step, at_map_edge


Reward: TypeAlias = Callable[[Step], Tensor | dict[str, Tensor]]


def discomfort(step: Step) -> Tensor:
    """The summed relative excess over NAVSIM's comfort bounds."""
    return (
        (step.acceleration_mps2 / MAX_ACCELERATION - 1).relu()
        + (step.braking_mps2 / MAX_BRAKING - 1).relu()
        + (step.lateral_mps2 / MAX_LATERAL - 1).relu()
        + (step.jerk_mps3.abs() / MAX_JERK - 1).relu()
    )


def dense(step: Step) -> dict[str, Tensor]:
    """At most 1 a step, for lawful and smooth progress. Standing still earns 0, and every way of failing less."""
    full_step_m = step.limit_mps * FRAME_S
    return {
        "progress": (step.progress_m / full_step_m).clamp(-1, 1),
        "speeding": -(4 * (step.speed_mps.abs() / step.limit_mps - 1)).clamp(0, 2),
        "comfort": -(discomfort(step) / 2).clamp(max=2),
        "tailgating": -2 * (1 - step.time_gap_s / SAFE_GAP_S).relu(),
        "wrong_way": -2 * (step.wrong_way_m / full_step_m).clamp(max=1),
        "red_light": -RED_LIGHT * step.ran_red,
        # Straying only truncates. It costs as much as a crash, or it would be a free way out of a bad spot.
        "failure": -FAILURE * (step.collision | step.off_road | step.strayed),
    }


def pdms(step: Step) -> dict[str, Tensor]:
    return {"pdms": step.scores["pdms"]}


def epdms(step: Step) -> dict[str, Tensor]:
    return {"epdms": step.scores["epdms"]}


def adversary_terms(sim: s.SimState) -> dict[str, Tensor]:
    """What each adversary earned in the last step. Any foul forfeits the pay for a failure. (envs, seats) each"""
    step, seats = read_step(sim, {})[0], sim.adversaries.unbind(-1)
    playing = (seats[s.AGENT] >= 0) & (seats[s.OUT] == 0)
    return {
        "failure": ATTACK * (playing & (step.collision | step.off_road)[:, None]),
        "near_miss": 0.5 * seats[s.NEAR_MISS] * playing,
        "ramming": -FOUL * seats[s.RAMMED],
        "off_road": -FOUL * seats[s.LEFT_ROAD],
        "hit_other": -FOUL * seats[s.HIT_OTHER],
        "implausible": -(0.1 * seats[s.STRAIN] + (seats[s.SPEED] / step.limit_mps[:, None] - 1.3).relu()) * playing,
    }


REWARDS: dict[str, Reward] = {"dense": dense, "pdms": pdms, "epdms": epdms}
# The rewards that score the plan, with the sub-scores that `info` then reports.
PLAN_REWARDS = {name: [key for key in SCORES if key.startswith(v)] for name, v in [("pdms", "v1"), ("epdms", "v2")]}
