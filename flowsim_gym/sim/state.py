"""The simulator's whole state, as a struct of arrays."""

from typing import Any, NamedTuple

import torch

from flowsim_gym.scenes.columns import EGO_COLUMNS

# An agent's columns go on from X, Y, HEADING, VX, VY.
# CLOCK is the frame of its own log that it has reached. A DRIVEN agent has left the log's timing and follows IDM.
PRESENT, CLOCK, DRIVEN = range(5, 8)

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
) = range(14)


class SimState(NamedTuple):
    """Tensors outside kernels, arrays inside."""

    slot: Any  # (envs,), the window's place in the bank
    frame: Any  # (envs,), within the window
    ego: Any  # (envs, 10), float64
    past: Any  # (envs, 3, 10), the ego at the three frames before, the oldest first
    agents: Any  # (envs, agents, 8)
    status: Any  # (envs, 8): command one-hot (left, straight, right, unknown), vx, vy, ax, ay
    events: Any  # (envs, 14)


@torch.inference_mode(False)
def empty_state(envs: int, device: torch.device) -> SimState:
    return SimState(
        slot=torch.zeros(envs, dtype=torch.int64, device=device),
        frame=torch.zeros(envs, dtype=torch.int64, device=device),
        ego=torch.zeros(envs, EGO_COLUMNS, dtype=torch.float64, device=device),
        past=torch.zeros(envs, 3, EGO_COLUMNS, dtype=torch.float64, device=device),
        agents=torch.zeros(envs, 0, DRIVEN + 1, device=device),
        status=torch.zeros(envs, 8, device=device),
        events=torch.zeros(envs, JERK + 1, device=device),
    )
