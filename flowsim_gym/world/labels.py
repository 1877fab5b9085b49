"""Ground truth for training perception heads: the nearest boxes, their motion, and a top-down segmentation."""

import math

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.geometry import Box, agent_box, pose_of, seen_from
from flowsim_gym.sim.kernels import Array, launch, scalar
from flowsim_gym.sim.polygons import layers
from flowsim_gym.sim.raster import REACH_M, box_seen_from
from flowsim_gym.sim.scene_batch import SceneArrays, window_in
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import CLOCK, PRESENT, SimState
from flowsim_gym.world.sensor import PIXELS, scenery

# TransFuser's seven classes. Crossings stand in for its walkways, and scenery counts as static.
BACKGROUND, ROAD, WALKWAY, CENTRE_LINE, STATIC_CLASS, VEHICLE_CLASS, PEDESTRIAN_CLASS = range(7)
CLASS_OF_KIND = (VEHICLE_CLASS, PEDESTRIAN_CLASS, PEDESTRIAN_CLASS, STATIC_CLASS)
PIXEL_M = 2 * REACH_M / PIXELS


def true_boxes(simulator: Simulator, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nearest road users in range: x, y, heading, length, width (envs, count, 5); which are real; their
    rows.
    """
    state = simulator.state
    bodies = simulator.scene_batch.slots.padded.bodies[state.slot]
    ego = state.ego[:, None].float()
    offsets = torch.view_as_complex(state.agents[..., :2] - ego[..., :2]) * torch.exp(-1j * ego[..., c.HEADING])
    heading = (state.agents[..., c.HEADING] - ego[..., c.HEADING] + math.pi) % math.tau - math.pi
    boxes = torch.cat([torch.view_as_real(offsets), heading[..., None], bodies[..., :2]], -1)
    in_range = (boxes[..., :2].abs() < REACH_M).all(-1)
    real = (state.agents[..., PRESENT] > 0) & (bodies[..., c.KIND] != c.STATIC) & in_range
    nearest = offsets.abs().where(real, math.inf).argsort(1)[:, :count]
    return boxes.take_along_dim(nearest[..., None], 1), real.gather(1, nearest), nearest


def true_motion(simulator: Simulator, agents: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Return the next logged steps of `agents` (envs, count) in the ego's frame (envs, count, steps, 2), and which
    exist.
    """
    state, windows = simulator.state, simulator.scene_batch.slots.padded
    slot, ahead = state.slot[:, None], torch.arange(steps + 1, device=simulator.device)
    frames = state.agents[..., CLOCK].gather(1, agents).long()[..., None] + ahead
    last = windows.bodies[slot, agents, c.LAST, None].long()
    places = torch.view_as_complex(windows.tracks[slot[..., None], agents[..., None], frames.minimum(last), :2])
    turned = places.diff() * torch.exp(-1j * state.ego[:, c.HEADING].view(-1, 1, 1).float())
    return torch.view_as_real(turned), (frames <= last)[..., 1:]


def true_segmentation(simulator: Simulator, envs: int, map_only: bool = False) -> Tensor:
    """Return the classes on the sensor's grid for the first `envs` envs.

    With `map_only`, only road and lanes show. (envs, 64, 64)
    """
    classes = torch.zeros(envs, PIXELS, PIXELS, dtype=torch.uint8, device=simulator.device)
    launch(render_classes, envs, simulator.device, simulator.scene_batch.slots, simulator.state, map_only, classes)
    return classes.long()


@scalar
def _first_pixel_from(metres: float) -> int:
    return min(max(int(math.ceil((metres + REACH_M) / PIXEL_M - 0.5)), 0), PIXELS)  # noqa: RUF046


@scalar
def _fill_box(classes: Array, box: Box, label: int) -> None:
    reach_m = box.half_length + box.half_width + PIXEL_M
    for row in range(_first_pixel_from(box.x - reach_m), _first_pixel_from(box.x + reach_m)):
        for column in range(_first_pixel_from(box.y - reach_m), _first_pixel_from(box.y + reach_m)):
            along, across = seen_from(box, (row + 0.5) * PIXEL_M - REACH_M, (column + 0.5) * PIXEL_M - REACH_M)
            if abs(along) <= max(box.half_length, 0.6 * PIXEL_M) and abs(across) <= max(box.half_width, 0.6 * PIXEL_M):
                classes[row, column] = label


@scalar
def render_classes(env: int, slots: SceneArrays, state: SimState, map_only: bool, images: Array) -> None:
    window, origin, classes = window_in(slots, state.slot[env]), pose_of(state.ego[env]), images[env]
    # Drivable polygons do not overlap, so flipping each row beyond every edge that crosses it leaves the road set.
    road = window.polygons[layers(window.polygons, c.DRIVABLE, c.DRIVABLE)]
    for polygon in range(len(road)):
        for edge in range(int(road[polygon, c.EDGE_START]), int(road[polygon, c.EDGE_STOP])):
            x0, y0 = seen_from(
                origin, np.float64(window.edges[edge, c.FROM_X]), np.float64(window.edges[edge, c.FROM_Y])
            )
            x1, y1 = seen_from(origin, np.float64(window.edges[edge, c.TO_X]), np.float64(window.edges[edge, c.TO_Y]))
            for row in range(_first_pixel_from(min(x0, x1)), _first_pixel_from(max(x0, x1))):
                y = y0 + (y1 - y0) * ((row + 0.5) * PIXEL_M - REACH_M - x0) / (x1 - x0)
                for column in range(_first_pixel_from(y), PIXELS):
                    classes[row, column] ^= ROAD
    for mark in range(len(window.marks)):
        channel, box = scenery(window, mark, origin)
        if channel >= 0 and not map_only:
            _fill_box(classes, box, STATIC_CLASS)
        line = window.marks[mark]
        if line[c.LINE] == c.LANE_CENTRE or (line[c.LINE] == c.CROSSING and not map_only):
            length_m = math.hypot(np.float64(line[c.DX]), np.float64(line[c.DY])) + 1e-9
            crossing = line[c.LINE] == c.CROSSING
            x, y = np.float64(line[c.X]), np.float64(line[c.Y])
            box = Box(x, y, line[c.DX] / length_m, line[c.DY] / length_m, length_m / 2, 1.5 if crossing else 0.0)
            _fill_box(classes, box_seen_from(origin, box), WALKWAY if crossing else CENTRE_LINE)
    for index in range(len(window.bodies)):
        if state.agents[env, index, PRESENT] and not map_only:
            box = box_seen_from(origin, agent_box(state.agents[env, index], window.bodies[index]))
            _fill_box(classes, box, CLASS_OF_KIND[int(window.bodies[index, c.KIND])])
