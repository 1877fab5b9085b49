"""What an adversary observes: the symbolic scene in its own frame, scaled to about ±1."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.sim.geometry import Box, agent_box, clamp, project, route_pose, seen_from, turn_into
from flowsim_gym.sim.kernels import Array, scalar
from flowsim_gym.sim.polygons import layers, polygon_at
from flowsim_gym.sim.scene_batch import SceneArrays, window_in
from flowsim_gym.sim.state import SimState
from flowsim_gym.sim.vehicle import ego_box

# Where each part starts; docs/adversaries.md lists their columns.
OWN, EGO, ON_ROUTE, ROUTE, ROAD, NEIGHBOURS = 0, 9, 18, 26, 34, 43
ROUTE_POINTS, NEIGHBOUR_COUNT, BODY_FEATURES = 4, 4, 9
FEATURES = NEIGHBOURS + NEIGHBOUR_COUNT * BODY_FEATURES
UNIT_M, UNIT_MPS, UNIT_S, SIZE_M, LARGEST = 20.0, 10.0, 8.0, 2.5, 10.0


@scalar
def _write_body(view: Array, own: Box, box: Box, vx: float, vy: float) -> None:
    ahead, left = seen_from(own, box[0], box[1])
    view[0], view[1], view[2] = 1.0, ahead / UNIT_M, left / UNIT_M
    view[3], view[4] = turn_into(own, box[2], box[3])
    view[5], view[6] = turn_into(own, vx / UNIT_MPS, vy / UNIT_MPS)
    view[7], view[8] = box[4] / SIZE_M, box[5] / SIZE_M


@scalar
def write_views(env: int, slots: SceneArrays, state: SimState, steps_left: Array, views: Array) -> None:
    """`views` (envs, seats, 79) starts as zeros, and stays so for a seat that is empty or out."""
    window, ego, agents = window_in(slots, state.slot[env]), state.ego[env], state.agents[env]
    road, car = window.polygons[layers(window.polygons, c.DRIVABLE, c.DRIVABLE)], ego_box(ego, window.vehicle)
    for number in range(views.shape[1]):
        adversary, view = state.adversaries[env, number], views[env, number]
        index, speed = int(adversary[s.AGENT]), np.float64(adversary[s.SPEED])
        if index < 0 or adversary[s.OUT]:
            continue
        own = agent_box(adversary, window.bodies[index])
        view[OWN], view[OWN + 1 + int(adversary[s.KIND])] = 1.0, 1.0
        view[OWN + 4], view[OWN + 5] = own[4] / SIZE_M, own[5] / SIZE_M
        view[OWN + 6], view[OWN + 7] = speed / UNIT_MPS, adversary[s.ACCELERATION] / 4
        view[OWN + 8] = steps_left[env] * c.FRAME_S / UNIT_S
        _write_body(view[EGO:], own, car, ego[c.SPEED] * car[2], ego[c.SPEED] * car[3])

        along, left, heading = project(window.route, own[0], own[1], ego[c.ROUTE_M] - 30, ego[c.ROUTE_M] + 90)
        gap_m, turn = along - ego[c.ROUTE_M], adversary[c.HEADING] - heading
        view[ON_ROUTE], view[ON_ROUTE + 1], view[ON_ROUTE + 2] = gap_m / UNIT_M, left / UNIT_M, math.tanh(left / 3)
        view[ON_ROUTE + 3], view[ON_ROUTE + 4] = math.cos(turn), math.sin(turn)
        view[ON_ROUTE + 5], view[ON_ROUTE + 6] = ego[c.SPEED] / UNIT_MPS, ego[c.ACCELERATION] / 4
        view[ON_ROUTE + 7] = math.tanh(gap_m / max(ego[c.SPEED], 1.0) / 4)
        for point in range(ROUTE_POINTS):
            x, y, _ = route_pose(window.route, ego[c.ROUTE_M] + 4 + (point + 1) * max(ego[c.SPEED], 2.0))
            x, y = seen_from(own, x, y)
            view[ROUTE + 2 * point], view[ROUTE + 2 * point + 1] = x / UNIT_M, y / UNIT_M
        for probe in range(NEIGHBOURS - ROAD):
            ahead, aside = own[4] + (probe // 3) * (2 + 0.7 * speed), (probe % 3 - 1) * (own[5] + 1)
            x, y = own[0] + ahead * own[2] - aside * own[3], own[1] + ahead * own[3] + aside * own[2]
            view[ROAD + probe] = polygon_at(road, window.edges, -1, x, y) >= 0

        nearer, x, y = -1.0, own[0] + speed * own[2], own[1] + speed * own[3]  # nearest to where it is heading
        for rank in range(NEIGHBOUR_COUNT):
            nearest, least = -1, (2 * UNIT_M) ** 2
            for other in range(len(window.bodies)):
                squared = (agents[other, c.X] - x) ** 2 + (agents[other, c.Y] - y) ** 2
                if nearer < squared < least and agents[other, s.PRESENT] and other != index:
                    nearest, least = other, squared
            if nearest >= 0:
                agent, at = agents[nearest], NEIGHBOURS + rank * BODY_FEATURES
                _write_body(view[at:], own, agent_box(agent, window.bodies[nearest]), agent[c.VX], agent[c.VY])
            nearer = least
        for column in range(len(view)):
            view[column] = clamp(view[column], -LARGEST, LARGEST)
