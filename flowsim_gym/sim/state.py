"""The simulator's whole state, as a struct of arrays."""

from typing import Any, NamedTuple

import torch

from flowsim_gym.scenes.columns import EGO_COLUMNS

# An agent's columns go on from X, Y, HEADING, VX, VY.
# CLOCK is the frame of its own log that it has reached. A DRIVEN agent has left the log's timing and follows IDM.
PRESENT, CLOCK, DRIVEN = range(5, 8)
STEERED = 2  # in DRIVEN: an adversary has taken it over

# So do an adversary's. AGENT is the one that it has taken over, or -1. CORNERS is the most that it has had on the road.
# One that is OUT has committed a foul, and brakes to a stop. The rest tell of the last step; `adversaries` says how.
AGENT, KIND, SPEED, ACCELERATION, TOP_MPS, CORNERS, OUT = range(5, 12)
LEFT_ROAD, HIT_OTHER, RAMMED, NEAR_MISS, STRAIN = range(12, 17)

# What happened in the last step.
(
    COLLISION,  # a contact that is the ego's fault
    STRUCK,  # any other contact
    OFF_ROAD,
    RAN_RED,
    WRONG_WAY_M,  # driven against the lane
    PROGRESS_M,
    ROUTE_OFFSET_M,
    ROUTE_LEFT_M,
    TIME_GAP_S,
    LIMIT_MPS,
    PEAK_ACCELERATION,
    PEAK_BRAKING,
    PEAK_LATERAL,
    JERK,  # longitudinal, averaged over the step
    CONTACT_AGENT,  # the one that the ego touched first, or -1
    CONTACT_MPS,  # the ego's speed then
    IMPACT_MPS,  # and the speed of the one relative to the other
) = range(17)


class SimState(NamedTuple):
    """Tensors outside kernels, arrays inside."""

    slot: Any  # (envs,), the window's place in the bank
    frame: Any  # (envs,), within the window
    ego: Any  # (envs, 11), float64
    past: Any  # (envs, 3, 11), the ego at the three frames before, the oldest first
    agents: Any  # (envs, agents, 8)
    status: Any  # (envs, 8): command one-hot (left, straight, right, unknown), vx, vy, ax, ay
    events: Any  # (envs, 17)
    adversaries: Any  # (envs, adversaries, 17)


@torch.inference_mode(False)
def empty_state(envs: int, device: torch.device, adversaries: int = 0) -> SimState:
    return SimState(
        slot=torch.zeros(envs, dtype=torch.int64, device=device),
        frame=torch.zeros(envs, dtype=torch.int64, device=device),
        ego=torch.zeros(envs, EGO_COLUMNS, dtype=torch.float64, device=device),
        past=torch.zeros(envs, 3, EGO_COLUMNS, dtype=torch.float64, device=device),
        agents=torch.zeros(envs, 0, DRIVEN + 1, device=device),
        status=torch.zeros(envs, 8, device=device),
        events=torch.zeros(envs, IMPACT_MPS + 1, device=device),
        adversaries=torch.zeros(envs, adversaries, STRAIN + 1, device=device),
    )
