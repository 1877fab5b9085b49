"""Tells a predictor the present scene top-down, and how it differs from the anchor's.

The time between the two is left out on purpose: it would tell how fast the logged driver went.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.latent.conditions import Anchor, Condition
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import raster
from flowsim_gym.sim.geometry import Axes, Box, agent_box, norm, pose_of, seen_from, turn_into, wrap, write_at
from flowsim_gym.sim.kernels import Array, inlined, scalar
from flowsim_gym.sim.rows import Row, Table, TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, window_in
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import PRESENT, STATUS_AX, STATUS_AY, STATUS_VX, Agent, SimState

# An agent's state is x, y, cos, sin, length, width, vx, vy. Its features hold the state now, in the ego's frame;
# the state at the anchor, in the anchor's frame; its own motion between the two (x, y, turn); and flags.
NOW, THEN, MOTION, MATCHED, KIND_FLAGS, NEARNESS = 0, 8, 16, 19, 20, 24
AGENT_FEATURES = 25
EGO_FEATURES = 7


class Layout(NamedTuple):
    """Says how much of the scene a predictor is told."""

    pixels: int = 64  # along each side of the picture
    reach_m: float = raster.REACH_M  # to each side of the rear axle; the map and the agents beyond it are left out
    agents: int = 24  # the nearest get a row of features; all are drawn in the picture


class SceneConditions(Condition):
    """Describes the present scene top-down. One kernel makes all three tensors, since they share most of the work.

    `picture` (envs, pixels, pixels, 10) shows the map, the lights and the agents, at half ink behind vehicles; see
    `sim.raster`. `agents` (envs, agents, 25) has a row for each, the nearest first and then rows of zeros. `ego`
    (envs, 7) is its x, y, cos and sin in the anchor's frame, its speed, and its acceleration ahead and to the left.
    """

    names = ("picture", "agents", "ego")

    def __init__(self, layout: Layout) -> None:
        self.layout, self.size = layout, layout.pixels**2 * raster.CHANNELS

    def __call__(self, simulator: Simulator, anchor: Anchor, rows: Tensor | None = None) -> tuple[Tensor, ...]:
        count, device, state = simulator.envs if rows is None else len(rows), simulator.device, simulator.state
        pixels, reach_m, agents = self.layout
        # A CPU thread clears each picture itself, so that it is in its cache to draw on. A GPU thread is too slow.
        clearing = device.type == "cpu"
        picture = (torch.empty if clearing else torch.zeros)(count, pixels, pixels, raster.CHANNELS, device=device)
        agent_rows = torch.zeros(count, agents, AGENT_FEATURES, device=device)
        ego = torch.empty(count, EGO_FEATURES, device=device)
        cleared = picture.flatten(1) if clearing else ego.new_empty(count, 0)
        depths = torch.full((count, 2, raster.BEARINGS), 2.0 * reach_m, device=device)
        then = anchor.frame, anchor.simulated is None, *(anchor.simulated or (state.ego, state.agents))
        simulator.run_on(rows, write_conditions, *then, float(reach_m), depths, cleared, picture, agent_rows, ego)
        return picture, agent_rows, ego


@inlined
def _write_state(features: Array, at: int, box: Box, vx: float, vy: float) -> None:
    write_at(features, at, (box.x, box.y, box.cos, box.sin, 2 * box.half_length, 2 * box.half_width, vx, vy))


@inlined
def _rank(agents: Table[Agent], count: int, ego: Row[c.Ego], index: int) -> int:
    """Return how many present agents are nearer to the ego than this one."""
    own = (agents[index, c.X] - ego[c.X]) ** 2 + (agents[index, c.Y] - ego[c.Y]) ** 2
    rank = 0
    for other in range(count):
        squared = (agents[other, c.X] - ego[c.X]) ** 2 + (agents[other, c.Y] - ego[c.Y]) ** 2
        rank += (agents[other, PRESENT] > 0) & ((squared < own) | ((squared == own) & (other < index)))
    return rank


@inlined
def _associate(
    features: Array, origin: Axes, agent: Row[c.Motion], anchor: Axes, then: Row[c.Motion], body: Row[c.Body]
) -> None:
    vx, vy = turn_into(anchor, np.float64(then[c.VX]), np.float64(then[c.VY]))
    _write_state(features, THEN, raster.box_seen_from(anchor, agent_box(then, body)), vx, vy)
    moved_x, moved_y = np.float64(agent[c.X] - then[c.X]), np.float64(agent[c.Y] - then[c.Y])
    features[MOTION], features[MOTION + 1] = turn_into(origin, moved_x, moved_y)
    features[MOTION + 2], features[MATCHED] = wrap(np.float64(agent[c.HEADING] - then[c.HEADING])), 1.0


@scalar
def write_conditions(
    row: int,
    envs: Array,
    slots: SceneArrays,
    state: SimState,
    anchor_frames: Array,
    logged: bool,
    anchor_egos: Table[c.Ego],
    anchor_agents: TableBatch[Agent],
    reach_m: float,
    all_depths: Array,
    cleared: Array,
    pictures: Array,
    agent_rows: Array,
    changes: Array,
) -> None:
    env: int = envs[row]
    window, ego, agents = window_in(slots, state.slot[env]), state.ego[env], state.agents[env]
    picture, depths, frame, change = pictures[row], all_depths[row], anchor_frames[env], changes[row]
    origin, anchor = pose_of(ego), pose_of(window.viewpoints[frame]) if logged else pose_of(anchor_egos[env])
    status = state.status[env]
    motion = np.float64(status[STATUS_VX]), np.float64(status[STATUS_AX]), np.float64(status[STATUS_AY])
    write_at(change, 0, seen_from(anchor, origin.x, origin.y) + turn_into(anchor, origin.cos, origin.sin) + motion)
    if len(picture) == 0:
        return

    for value in range(cleared.shape[1]):
        cleared[row, np.uint64(value)] = 0.0
    for drawing in range(2):  # first every shadow, then every agent
        for index in range(len(window.bodies)):
            agent, body = agents[index], window.bodies[index]
            if not agent[PRESENT] or abs(agent[c.X] - origin.x) + abs(agent[c.Y] - origin.y) > 2.5 * reach_m:
                continue
            box = raster.box_seen_from(origin, agent_box(agent, body))
            if max(abs(box.x), abs(box.y)) > reach_m + box.half_length:
                continue
            if not drawing:
                if body[c.KIND] == c.VEHICLE:
                    raster.cast_shadow(depths[raster.VEHICLES], box)
                continue
            vx, vy = turn_into(origin, np.float64(agent[c.VX]), np.float64(agent[c.VY]))
            raster.draw_agent(picture, reach_m, box, int(body[c.KIND]), raster.box_visibility(depths, box), vx, vy)
            rank = _rank(agents, len(window.bodies), ego, index)
            if rank >= agent_rows.shape[1]:
                continue
            features = agent_rows[row, rank]
            _write_state(features, NOW, box, vx, vy)
            features[KIND_FLAGS + int(body[c.KIND])], features[NEARNESS] = 1.0, math.exp(-norm(box.x, box.y) / 16)
            original = int(body[c.ORIGINAL])  # a logged latent shows the unedited log
            if not logged:
                if anchor_agents[env, index, PRESENT]:
                    _associate(features, origin, agent, anchor, anchor_agents[env, index], body)
            elif original >= 0 and window.bodies[original, c.FIRST] <= frame <= window.bodies[original, c.LAST]:
                _associate(features, origin, agent, anchor, window.tracks[original, frame], body)
    raster.draw_map(picture, reach_m, window, state.frame[env], ego, depths, 1.0)
