"""Rewards. Each is a function of a batch of steps that returns named terms, which are summed."""

from collections.abc import Callable

from torch import Tensor

from flowsim_gym.env.step import Step, off_road, strayed
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import Array, brief, launch, scalar
from flowsim_gym.sim.scoring.comfort import HIGHEST, LOWEST
from flowsim_gym.sim.scoring.scorer import SCORES

# NAVSIM's comfort bounds. They are applied to the real lateral acceleration, which NAVSIM takes to be zero.
MAX_ACCELERATION, MAX_BRAKING, MAX_LATERAL, MAX_JERK = HIGHEST[0], -LOWEST[0], HIGHEST[1], HIGHEST[3]
SAFE_GAP_S = 1.0
# No episode of up to 8 s can earn either back.
FAILURE, RED_LIGHT = 20.0, 16.0
ATTACK, FOUL = 10.0, 3.0  # what the ego's failure pays an adversary, and what its own foul costs
DENSE_TERMS = ("progress", "speeding", "comfort", "tailgating", "wrong_way", "red_light", "failure")

type Reward = Callable[[Step], Tensor | dict[str, Tensor]]


def dense(step: Step) -> dict[str, Tensor]:
    """At most 1 a step, for lawful and smooth progress. Standing still earns 0, and every way of failing less."""
    terms = step.events.new_empty(len(step.events), len(DENSE_TERMS))
    launch(write_dense, len(terms), terms.device, step.events, step.speed_mps, terms)
    return dict(zip(DENSE_TERMS, terms.unbind(1), strict=True))


@brief
def write_dense(env: int, all_events: Array, speeds_mps: Array, terms: Array) -> None:
    events = all_events[env]
    full_step_m = events[s.LIMIT_MPS] * FRAME_S
    discomfort = (
        _excess(events[s.PEAK_ACCELERATION], MAX_ACCELERATION)
        + _excess(events[s.PEAK_BRAKING], MAX_BRAKING)
        + _excess(events[s.PEAK_LATERAL], MAX_LATERAL)
        + _excess(abs(events[s.JERK]), MAX_JERK)
    )
    terms[env, 0] = min(max(events[s.PROGRESS_M] / full_step_m, -1.0), 1.0)
    terms[env, 1] = -min(4 * _excess(abs(speeds_mps[env]), events[s.LIMIT_MPS]), 2.0)
    terms[env, 2] = -min(discomfort / 2, 2.0)
    terms[env, 3] = -2 * max(1 - events[s.TIME_GAP_S] / SAFE_GAP_S, 0.0)
    terms[env, 4] = -2 * min(events[s.WRONG_WAY_M] / full_step_m, 1.0)
    terms[env, 5] = -RED_LIGHT if events[s.RAN_RED] else 0.0
    # Straying only truncates. It costs as much as a crash, or it would be a free way out of a bad spot.
    terms[env, 6] = -FAILURE if events[s.COLLISION] or off_road(events) or strayed(events) else 0.0


@scalar
def _excess(value: float, bound: float) -> float:
    return max(value / bound - 1, 0.0)


def pdms(step: Step) -> dict[str, Tensor]:
    return {"pdms": step.scores["pdms"]}


def epdms(step: Step) -> dict[str, Tensor]:
    return {"epdms": step.scores["epdms"]}


def adversary_terms(sim: s.SimState) -> dict[str, Tensor]:
    """What each adversary earned in the last step. Any foul forfeits the pay for a failure. (envs, seats) each"""
    step, adversary_slots = Step(sim), sim.adversaries.unbind(-1)
    playing = (adversary_slots[s.AGENT] >= 0) & (adversary_slots[s.OUT] == 0)
    return {
        "failure": ATTACK * (playing & (step.collision | step.off_road)[:, None]),
        "near_miss": 0.5 * adversary_slots[s.NEAR_MISS] * playing,
        "ramming": -FOUL * adversary_slots[s.RAMMED],
        "off_road": -FOUL * adversary_slots[s.LEFT_ROAD],
        "hit_other": -FOUL * adversary_slots[s.HIT_OTHER],
        "implausible": -(
            0.1 * adversary_slots[s.STRAIN] + (adversary_slots[s.SPEED] / step.limit_mps[:, None] - 1.3).relu()
        )
        * playing,
    }


REWARDS: dict[str, Reward] = {"dense": dense, "pdms": pdms, "epdms": epdms}
# The rewards that score the plan, with the sub-scores that `info` then reports.
PLAN_REWARDS = {name: [key for key in SCORES if key.startswith(v)] for name, v in [("pdms", "v1"), ("epdms", "v2")]}
