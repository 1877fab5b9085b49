"""The sensor model: a lossy top-down view of any scene, from any pose.

It has limited range, occlusion and noise. It also shows what the symbolic state lacks: buildings, clutter, and each
scene's own contrast and haze.
"""

import math

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import raster
from flowsim_gym.sim.geometry import Axes, Box, agent_box, norm, placed, pose_of, turn_into
from flowsim_gym.sim.kernels import Array, scalar
from flowsim_gym.sim.noise import jitter, mix, uniform
from flowsim_gym.sim.polygons import corners_on_road
from flowsim_gym.sim.raster import BEARINGS, REACH_M, VEHICLES, WALLS, box_seen_from, cast_shadow
from flowsim_gym.sim.scene_batch import SceneArrays, WindowView, window_in
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import PRESENT, SimState
from flowsim_gym.world.sensing import Sensor

VERSION = 1  # part of the fingerprint of every encoder that reads this sensor
PIXELS = 64
BUILDING, CLUTTER = raster.CHANNELS, raster.CHANNELS + 1
CHANNELS = raster.CHANNELS + 2
GHOSTS = 12
MARKS_PER_PLOT = 8  # of kerb, for each place where a building may stand


class TopDownSensor(Sensor):
    """Renders `sensors["bev"]`, of shape (envs, 12, 64, 64)."""

    def render(self, simulator: Simulator, keys: Tensor, rows: Tensor | None = None) -> dict[str, Tensor]:
        count = simulator.envs if rows is None else len(rows)
        images = torch.zeros(count, PIXELS, PIXELS, CHANNELS, device=simulator.device)
        depths = torch.full((count, 2, BEARINGS), 2 * REACH_M, device=simulator.device)
        simulator.run_on(rows, render_sensors, keys, depths, images)
        return {"bev": images.permute(0, 3, 1, 2)}


@scalar
def scenery(window: WindowView, mark: int, origin: Axes) -> tuple[int, Box]:
    """Return what stands behind a kerb mark, as a channel (-1 for nothing in sight) and a box in the ego's frame."""
    x, y = np.float64(window.marks[mark, c.X]), np.float64(window.marks[mark, c.Y])
    nothing = (-1, Box(0.0, 0.0, 1.0, 0.0, 0.0, 0.0))
    if window.marks[mark, c.LINE] != c.KERB or (x - origin.x) ** 2 + (y - origin.y) ** 2 > (1.6 * REACH_M) ** 2:
        return nothing
    key = mix(mix(window.look[0], int(x * 4)), int(y * 4))
    plot = int(window.marks[mark, c.DETAIL]) % MARKS_PER_PLOT == 0
    if uniform(key, 0) > (uniform(window.look[0], 0) if plot else 0.08):
        return nothing
    if plot:
        half_length, half_depth, behind_m = 3 + 4 * uniform(key, 1), 3.5, 7.5 + 5 * uniform(key, 2)
    else:
        half_length, half_depth, behind_m = 0.3 + 0.5 * uniform(key, 1), 0.4, 1.2 + 5 * uniform(key, 2)
    dx, dy = np.float64(window.marks[mark, c.DX]), np.float64(window.marks[mark, c.DY])
    length_m = norm(dx, dy) + 1e-9
    x, y = x + behind_m * dy / length_m, y - behind_m * dx / length_m
    box = Box(x, y, dx / length_m, dy / length_m, half_length, half_depth)
    if corners_on_road(window.polygons, window.edges, box) > 0:
        return nothing
    return BUILDING if plot else CLUTTER, box_seen_from(origin, box)


@scalar
def render_sensors(
    row: int, envs: Array, slots: SceneArrays, state: SimState, keys: Array, all_depths: Array, images: Array
) -> None:
    env: int = envs[row]
    window, agents, origin = window_in(slots, state.slot[env]), state.agents[env], pose_of(state.ego[env])
    image, depths, look = images[row], all_depths[row], window.look[0]
    key = mix(mix(look, keys[env]), state.frame[env])
    contrast, haze_m = 0.75 + 0.5 * uniform(look, 1), 60 + 140 * uniform(look, 2)

    for mark in range(len(window.marks)):
        channel, box = scenery(window, mark, origin)
        if channel >= 0:
            raster.draw_box(image, REACH_M, box, channel, 0.5 * contrast, 0.0, 0.0)
        if channel == BUILDING:
            cast_shadow(depths[WALLS], box)
    for drawing in range(2):  # first every shadow, then every agent
        for index in range(len(window.bodies)):
            agent, kind = agents[index], int(window.bodies[index, c.KIND])
            box = box_seen_from(origin, agent_box(agent, window.bodies[index]))
            if not agent[PRESENT] or max(abs(box.x), abs(box.y)) > REACH_M + box.half_length:
                continue
            if not drawing:
                if kind == c.VEHICLE:
                    cast_shadow(depths[VEHICLES], box)
                continue
            shown = raster.box_visibility(depths, box)
            if shown <= 0.5 and kind != c.VEHICLE:  # too low to show over a car
                continue
            range_m, own_key = norm(box.x, box.y), mix(key, index)
            blur_m = 0.03 + 0.003 * range_m
            box = placed(box, box.x + blur_m * jitter(own_key, 0), box.y + blur_m * jitter(own_key, 1))
            vx, vy = turn_into(origin, np.float64(agent[c.VX]), np.float64(agent[c.VY]))
            vx, vy = vx + 0.15 * jitter(own_key, 2), vy + 0.15 * jitter(own_key, 3)
            raster.draw_agent(image, REACH_M, box, kind, shown * math.exp(-range_m / haze_m), vx, vy)
    raster.draw_map(image, REACH_M, window, state.frame[env], state.ego[env], depths, contrast)
    for ghost in range(GHOSTS):
        own_key = mix(key, -1 - ghost)
        x, y = REACH_M * (2 * uniform(own_key, 0) - 1), REACH_M * (2 * uniform(own_key, 1) - 1)
        raster.splat(image, REACH_M, x, y, mix(own_key, 2) % CHANNELS, (0.4 * uniform(own_key, 3),))
