"""Plans that need no perception: follow the log, or keep going."""

import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import pose_of, seen_from, wrap
from flowsim_gym.sim.kernels import brief
from flowsim_gym.sim.rows import TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, window_in
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState


def log_plans(simulator: Simulator) -> Tensor:
    """Return the logged ego's next poses in the simulated ego's frame, going on straight past the log's end."""
    plans = torch.empty(simulator.envs, simulator.poses, 3, device=simulator.device)
    simulator.run(write_log_plan, plans)
    return plans


def constant_velocity_plans(simulator: Simulator) -> Tensor:
    """Return plans that go straight on at the present speed, as NAVSIM's baseline does. (envs, poses, 3)"""
    plans = torch.zeros(simulator.envs, simulator.poses, 3, device=simulator.device)
    time_s = c.FRAME_S * torch.arange(1, simulator.poses + 1, device=simulator.device)
    plans[..., c.X] = simulator.state.ego[:, c.SPEED, None] * time_s
    return plans


@brief
def write_log_plan(env: int, slots: SceneArrays, state: SimState, plans: TableBatch[c.Pose]) -> None:
    log, ego = window_in(slots, state.slot[env]).ego, state.ego[env]
    for number in range(plans.shape[1]):
        frame, pose = int(state.frame[env]) + number + 1, plans[env, number]
        logged = log[min(frame, len(log) - 1)]
        beyond_m = max(frame - len(log) + 1, 0) * c.FRAME_S * logged[c.SPEED]
        x, y, cos, sin = pose_of(logged)
        pose[c.X], pose[c.Y] = seen_from(pose_of(ego), x + beyond_m * cos, y + beyond_m * sin)
        pose[c.HEADING] = wrap(logged[c.HEADING] - ego[c.HEADING])
