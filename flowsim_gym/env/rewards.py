"""Rewards. Each is a function of a batch of steps that returns named terms, which are summed."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from flowsim_gym.env.ends import failed, strayed
from flowsim_gym.env.step import Step
from flowsim_gym.errors import InputError
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import Array, brief, launch, scalar
from flowsim_gym.sim.rows import Table
from flowsim_gym.sim.scoring.comfort import HIGHEST, LOWEST
from flowsim_gym.sim.scoring.scorer import SCORES

# NAVSIM's comfort bounds. They are applied to the real lateral acceleration, which NAVSIM takes to be zero.
MAX_ACCELERATION, MAX_BRAKING, MAX_LATERAL, MAX_JERK = HIGHEST[0], -LOWEST[0], HIGHEST[1], HIGHEST[3]
SAFE_GAP_S = 1.0
# No episode of up to 8 s can earn either back.
FAILURE, RED_LIGHT = 20.0, 16.0
ATTACK, FOUL = 10.0, 3.0  # what the ego's failure pays an adversary, and what its own foul costs
DENSE_TERMS = ("progress", "speeding", "comfort", "tailgating", "wrong_way", "red_light", "failure")

type RewardFunction = Callable[[Step], Tensor | dict[str, Tensor]]


class Reward(NamedTuple):
    function: RewardFunction
    sub_scores: tuple[str, ...] = ()  # those of NAVSIM's that `info` reports; without any, plans are not scored

    def terms(self, step: Step) -> dict[str, Tensor]:
        """Return the function's result as named terms, under their keys in `info`."""
        terms, envs = self.function(step), step.speed_mps.shape
        terms = terms if isinstance(terms, dict) else {"custom": terms}
        if not terms or not all(isinstance(term, Tensor) and term.shape == envs for term in terms.values()):
            raise InputError(
                "A reward function must return a tensor with one value per env, or a dict of such tensors."
            )
        return {f"reward_{name}": term for name, term in terms.items()}


def dense(step: Step) -> dict[str, Tensor]:
    """Pay at most 1 a step, for lawful and smooth progress. Standing still earns 0, and every way of failing less."""
    terms = step.events.new_empty(len(step.events), len(DENSE_TERMS))
    launch(write_dense, len(terms), terms.device, step.events, step.speed_mps, terms)
    return dict(zip(DENSE_TERMS, terms.unbind(1), strict=True))


@brief
def write_dense(env: int, all_events: Table[s.Event], speeds_mps: Array, terms: Array) -> None:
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
    terms[env, 6] = -FAILURE if failed(events) or strayed(events) else 0.0


@scalar
def _excess(value: float, bound: float) -> float:
    return max(value / bound - 1, 0.0)


def pdms(step: Step) -> dict[str, Tensor]:
    return {"pdms": step.scores["pdms"]}


def epdms(step: Step) -> dict[str, Tensor]:
    return {"epdms": step.scores["epdms"]}


def adversary_terms(sim: s.SimState) -> dict[str, Tensor]:
    """Return what each adversary earned in the last step (envs, slots). Any foul forfeits the pay for a failure."""
    step, columns = Step(sim), sim.adversaries.unbind(-1)
    playing = (columns[s.AGENT] >= 0) & (columns[s.OUT] == 0)
    return {
        "failure": ATTACK * (playing & step.failed[:, None]),
        "near_miss": 0.5 * columns[s.NEAR_MISS] * playing,
        "ramming": -FOUL * columns[s.RAMMED],
        "off_road": -FOUL * columns[s.LEFT_ROAD],
        "hit_other": -FOUL * columns[s.HIT_OTHER],
        "implausible": -(0.1 * columns[s.STRAIN] + (columns[s.ADVERSARY_SPEED] / step.limit_mps[:, None] - 1.3).relu())
        * playing,
    }


REWARDS = {
    "dense": Reward(dense),
    "pdms": Reward(pdms, tuple(key for key in SCORES if key.startswith("v1"))),
    "epdms": Reward(epdms, tuple(key for key in SCORES if key.startswith("v2"))),
}
