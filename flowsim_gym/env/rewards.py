"""Rewards. Each is a function of a batch of steps that returns named terms, which are summed."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from flowsim_gym.scenes.columns import FRAME_S

# NAVSIM's comfort bounds. They are applied to the real lateral acceleration, which NAVSIM takes to be zero.
MAX_ACCELERATION, MAX_BRAKING, MAX_LATERAL, MAX_JERK = 2.40, 4.05, 4.89, 4.13
TOLERATED_SPEED = 1.1  # times the limit
FAILURE = 10.0


class Step(NamedTuple):
    """What happened in one step. Each field is a tensor (envs,)."""

    collision: Tensor  # bool: a contact that is the ego's fault
    struck: Tensor  # bool: any other contact
    off_road: Tensor  # bool
    strayed: Tensor  # bool: the ego left its route or the predictor's range
    ran_red: Tensor  # bool
    progress_m: Tensor  # along the route
    wrong_way_m: Tensor  # travelled against the lane, which includes reversing
    route_offset_m: Tensor  # to the left
    speed_mps: Tensor
    limit_mps: Tensor
    acceleration_mps2: Tensor  # this and the next two are peaks within the step
    braking_mps2: Tensor
    lateral_mps2: Tensor
    jerk_mps3: Tensor


Reward: TypeAlias = Callable[[Step], Tensor | dict[str, Tensor]]


def dense(step: Step) -> dict[str, Tensor]:
    """At most 1 a step, for lawful and smooth progress. Standing still earns 0, and every way of failing less."""
    full_step_m = step.limit_mps * FRAME_S
    discomfort = (
        (step.acceleration_mps2 / MAX_ACCELERATION - 1).relu()
        + (step.braking_mps2 / MAX_BRAKING - 1).relu()
        + (step.lateral_mps2 / MAX_LATERAL - 1).relu()
        + (step.jerk_mps3.abs() / MAX_JERK - 1).relu()
    )
    return {
        "progress": (step.progress_m / full_step_m).clamp(-1, 1),
        "speeding": -(4 * (step.speed_mps.abs() / step.limit_mps - TOLERATED_SPEED)).clamp(0, 2),
        "comfort": -(discomfort / 2).clamp(max=2),
        "wrong_way": -2 * (step.wrong_way_m / full_step_m).clamp(max=1),
        "red_light": -FAILURE / 2 * step.ran_red,
        # Straying only truncates. It costs as much as a crash, or it would be a free way out of a bad spot.
        "failure": -FAILURE * (step.collision | step.off_road | step.strayed),
    }


REWARDS: dict[str, Reward] = {"dense": dense}
