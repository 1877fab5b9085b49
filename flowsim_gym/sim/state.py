"""The simulator's whole state, as a struct of arrays."""

from typing import Any, NamedTuple, NewType

import torch

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.rows import RowBatch, TableBatch

AgentColumn = NewType("AgentColumn", int)
AdversaryColumn = NewType("AdversaryColumn", int)
Action = NewType("Action", int)
Status = NewType("Status", int)
Event = NewType("Event", int)
type Agent = c.Motion | AgentColumn
type Adversary = c.Motion | AdversaryColumn

# An agent's columns go on from X, Y, HEADING, VX, VY.
# CLOCK is the frame of its own log that it has reached. A DRIVEN agent has left the log's timing and follows IDM.
PRESENT, CLOCK, DRIVEN = map(AgentColumn, range(5, 8))
STEERED = 2  # in DRIVEN: an adversary has taken it over

# So do an adversary's. AGENT is the one that it has taken over, or -1. CORNERS is the most that it has had on the road.
# One that is OUT has committed a foul, and brakes to a stop. The rest tell of the last step; `adversaries` says how.
AGENT, ADVERSARY_KIND, ADVERSARY_SPEED, ADVERSARY_ACCELERATION, TOP_SPEED = map(AdversaryColumn, range(5, 10))
CORNERS, OUT, LEFT_ROAD, HIT_OTHER, RAMMED, NEAR_MISS, STRAIN = map(AdversaryColumn, range(10, 17))
PEDAL, WHEEL = map(Action, range(2))  # an adversary's action

# The status that a planner is given starts with the one-hot command.
STATUS_VX, STATUS_VY, STATUS_AX, STATUS_AY = map(Status, range(4, 8))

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
) = map(Event, range(17))


class SimState(NamedTuple):
    """The state of every env. The fields are tensors outside kernels, and arrays inside them."""

    slot: Any  # (envs,), the window's place in the scene batch
    frame: Any  # (envs,), within the window
    ego: RowBatch[c.Ego] | Any  # (envs, 11), float64
    past: TableBatch[c.Ego] | Any  # (envs, 3, 11), the ego at the three frames before, the oldest first
    agents: TableBatch[Agent] | Any  # (envs, agents, 8)
    status: RowBatch[Status] | Any  # (envs, 8): command one-hot (left, straight, right, unknown), vx, vy, ax, ay
    events: RowBatch[Event] | Any  # (envs, 17)
    adversaries: TableBatch[Adversary] | Any  # (envs, adversaries, 17)


@torch.inference_mode(False)
def empty_state(envs: int, device: torch.device, adversaries: int = 0) -> SimState:
    return SimState(
        slot=torch.zeros(envs, dtype=torch.int64, device=device),
        frame=torch.zeros(envs, dtype=torch.int64, device=device),
        ego=torch.zeros(envs, c.EGO_COLUMNS, dtype=torch.float64, device=device),
        past=torch.zeros(envs, 3, c.EGO_COLUMNS, dtype=torch.float64, device=device),
        agents=torch.zeros(envs, 0, DRIVEN + 1, device=device),
        status=torch.zeros(envs, 8, device=device),
        events=torch.zeros(envs, IMPACT_MPS + 1, device=device),
        adversaries=torch.zeros(envs, adversaries, STRAIN + 1, device=device),
    )
