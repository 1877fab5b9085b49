"""What an adversary observes: the symbolic scene in its own frame, scaled to about ±1."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.sim.geometry import Box, agent_box, clamp, project, route_pose, seen_from, turn_into, write_at
from flowsim_gym.sim.kernels import Array, scalar
from flowsim_gym.sim.polygons import layers, polygon_at
from flowsim_gym.sim.scene_batch import SceneArrays, window_in
from flowsim_gym.sim.state import SimState
from flowsim_gym.sim.vehicle import ego_box

# Where each part starts; docs/adversaries.md lists their columns.
OWN, OWN_SIZE, EGO, BY_ROUTE, ROUTE, PROBES, NEIGHBOURS = 0, 4, 9, 18, 26, 34, 43
ROUTE_POINTS, NEIGHBOUR_COUNT, BODY_FEATURES = 4, 4, 9
FEATURES = NEIGHBOURS + NEIGHBOUR_COUNT * BODY_FEATURES
UNIT_M, UNIT_MPS, UNIT_S, SIZE_M, LARGEST = 20.0, 10.0, 8.0, 2.5, 10.0


@scalar
def _write_body(view: Array, own: Box, box: Box, vx: float, vy: float) -> None:
    ahead, left = seen_from(own, box.x, box.y)
    cos, sin = turn_into(own, box.cos, box.sin)
    along, across = turn_into(own, vx / UNIT_MPS, vy / UNIT_MPS)
    length, width = box.half_length / SIZE_M, box.half_width / SIZE_M
    write_at(view, 0, (1.0, ahead / UNIT_M, left / UNIT_M, cos, sin, along, across, length, width))


@scalar
def write_views(env: int, slots: SceneArrays, state: SimState, steps_left: Array, views: Array) -> None:
    """Write what each adversary observes into `views` (envs, adversaries, 79), which must start as zeros.

    An adversary that is missing or out keeps its zeros.
    """
    window, ego, agents = window_in(slots, state.slot[env]), state.ego[env], state.agents[env]
    road, car = window.polygons[layers(window.polygons, c.DRIVABLE, c.DRIVABLE)], ego_box(ego, window.vehicle)
    for number in range(views.shape[1]):
        adversary, view = state.adversaries[env, number], views[env, number]
        index, speed = int(adversary[s.AGENT]), np.float64(adversary[s.ADVERSARY_SPEED])
        if index < 0 or adversary[s.OUT]:
            continue
        own = agent_box(adversary, window.bodies[index])
        view[OWN], view[OWN + 1 + int(adversary[s.ADVERSARY_KIND])] = 1.0, 1.0
        acceleration, time_left = np.float64(adversary[s.ADVERSARY_ACCELERATION]), steps_left[env] * c.FRAME_S / UNIT_S
        write_at(
            view,
            OWN_SIZE,
            (own.half_length / SIZE_M, own.half_width / SIZE_M, speed / UNIT_MPS, acceleration / 4, time_left),
        )
        _write_body(view[EGO:], own, car, ego[c.SPEED] * car.cos, ego[c.SPEED] * car.sin)

        along, left, heading = project(window.route, own.x, own.y, ego[c.ROUTE_M] - 30, ego[c.ROUTE_M] + 90)
        gap_m, turn = along - ego[c.ROUTE_M], adversary[c.HEADING] - heading
        place = gap_m / UNIT_M, left / UNIT_M, math.tanh(left / 3), math.cos(turn), math.sin(turn)
        pace = ego[c.SPEED] / UNIT_MPS, ego[c.ACCELERATION] / 4, math.tanh(gap_m / max(ego[c.SPEED], 1.0) / 4)
        write_at(view, BY_ROUTE, place + pace)
        for point in range(ROUTE_POINTS):
            x, y, _ = route_pose(window.route, ego[c.ROUTE_M] + 4 + (point + 1) * max(ego[c.SPEED], 2.0))
            x, y = seen_from(own, x, y)
            view[ROUTE + 2 * point], view[ROUTE + 2 * point + 1] = x / UNIT_M, y / UNIT_M
        for probe in range(NEIGHBOURS - PROBES):
            ahead, aside = own.half_length + (probe // 3) * (2 + 0.7 * speed), (probe % 3 - 1) * (own.half_width + 1)
            x, y = own.x + ahead * own.cos - aside * own.sin, own.y + ahead * own.sin + aside * own.cos
            view[PROBES + probe] = polygon_at(road, window.edges, -1, x, y) >= 0

        nearer, x, y = -1.0, own.x + speed * own.cos, own.y + speed * own.sin  # nearest to where it is heading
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
