"""Adversaries: agents of the scene that are steered from outside, within the physical limits of their kind."""

import math

import numpy as np

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.sim.geometry import (
    MISS,
    Box,
    agent_box,
    clamp,
    clear_row,
    copy_row,
    first_touch,
    norm,
    pose_of,
    route_pose,
    seen_from,
    turn_into,
    wrap,
)
from flowsim_gym.sim.kernels import Array, brief, scalar
from flowsim_gym.sim.polygons import corners_on_road
from flowsim_gym.sim.rows import Row, TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, WindowView, window_in
from flowsim_gym.sim.state import SimState
from flowsim_gym.sim.vehicle import ego_box, extra_nose_m

# For vehicles, cyclists and pedestrians. Nine in ten logged steps of Argoverse and nuScenes keep to these.
TOP_MPS = (20.0, 14.0, 3.0)
BRAKING_MPS2 = (7.0, 4.5, 2.5)
SPEEDING_UP_MPS2 = (4.0, 3.0, 2.5)
LATERAL_MPS2 = (4.5, 3.5, 2.5)
JERK_MPS3 = (10.0, 8.0, 8.0)
CURVATURE = (0.2, 0.25, math.inf)
TURN_RATE = 3.0  # radians a second; it binds only for pedestrians, who can turn on the spot

KERB_M = 0.3  # a box may reach this far over the edge of the road
REACH_M = 45.0  # an agent that will not come this near the ego is never taken over
NIMBLENESS = (3.0, 2.0, 1.0)  # how much more of such a distance each kind can make up than a pedestrian
NEAR_MISS_S, NEAR_MISS_M = 2.0, 0.4


@scalar
def wheels_on_road(window: WindowView, box: Box) -> int:
    inner = Box(box.x, box.y, box.cos, box.sin, max(box.half_length - KERB_M, 0.0), max(box.half_width - KERB_M, 0.0))
    return corners_on_road(window.polygons, window.edges, inner)


@brief
def rate_agents(env: int, slots: SceneArrays, state: SimState, mask: Array, ratings: Array) -> None:
    """Write how far each agent is from getting in the ego's way. Those that cannot be taken over keep infinity."""
    window, ego = window_in(slots, state.slot[env]), state.ego[env]
    lead_m = 6.0 + extra_nose_m(window.vehicle)
    for index in range(len(window.bodies) if mask[env] else 0):
        agent, body = state.agents[env, index], window.bodies[index]
        x, y, vx, vy = np.float64(agent[c.X]), np.float64(agent[c.Y]), agent[c.VX], agent[c.VY]
        if not agent[s.PRESENT] or body[c.KIND] == c.STATIC or body[c.SCRIPTED]:
            continue
        apart_m = math.inf
        for step in range(4, 10):
            time_s = step * c.FRAME_S
            to_x, to_y, _ = route_pose(window.route, ego[c.ROUTE_M] + lead_m + time_s * max(ego[c.SPEED], 3.0))
            apart_m = min(apart_m, norm(x + time_s * vx - to_x, y + time_s * vy - to_y))
        if apart_m > REACH_M:
            continue
        if body[c.KIND] != c.PEDESTRIAN:  # wheels neither skid nor start from a lawn
            skid = norm(vx, vy) - turn_into(pose_of(agent), vx, vy)[0]
            if skid > 1.0 or wheels_on_road(window, agent_box(agent, body)) < 2:
                continue
        behind = seen_from(ego_box(ego, window.vehicle), x, y)[0] < 0
        ratings[env, index] = 3.0 + apart_m / NIMBLENESS[int(body[c.KIND])] + behind * REACH_M


@scalar
def start_adversary(
    adversary: Row[s.Adversary], window: WindowView, frame: int, agent: Row[c.Motion], index: int
) -> None:
    """Start an adversary as an agent is now."""
    body, track = window.bodies[index], window.tracks[index]
    kind, speed = int(body[c.KIND]), norm(np.float64(agent[c.VX]), np.float64(agent[c.VY]))
    clear_row(adversary)
    copy_row(agent, adversary[: c.VY + 1])
    if kind == c.PEDESTRIAN and speed > 0.3:  # annotated headings of people are unreliable
        adversary[c.HEADING] = math.atan2(agent[c.VY], agent[c.VX])
    adversary[s.AGENT], adversary[s.ADVERSARY_KIND], adversary[s.TOP_SPEED] = index, kind, max(TOP_MPS[kind], speed)
    adversary[s.ADVERSARY_SPEED] = max(turn_into(pose_of(adversary), agent[c.VX], agent[c.VY])[0], 0.0)
    if frame > body[c.FIRST]:
        change = (speed - norm(track[frame - 1, c.VX], track[frame - 1, c.VY])) / c.FRAME_S
        adversary[s.ADVERSARY_ACCELERATION] = clamp(change, -BRAKING_MPS2[kind], SPEEDING_UP_MPS2[kind])
    adversary[s.CORNERS] = wheels_on_road(window, agent_box(agent, body))


@brief
def take_over(env: int, slots: SceneArrays, state: SimState, mask: Array, chosen: Array) -> None:
    for number in range(chosen.shape[1] if mask[env] else 0):
        index: int = chosen[env, number]
        if index >= 0:
            window, agent = window_in(slots, state.slot[env]), state.agents[env, index]
            start_adversary(state.adversaries[env, number], window, state.frame[env], agent, index)
            agent[s.DRIVEN] = s.STEERED


@scalar
def sharpest_turn(kind: int, speed: float, new_speed: float) -> float:
    """Return the largest angle, in radians, by which an adversary can turn within one step."""
    by_wheels = math.inf if kind == c.PEDESTRIAN else CURVATURE[kind] * (speed + new_speed) / 2
    return c.FRAME_S * min(by_wheels, LATERAL_MPS2[kind] / max(speed, new_speed, 1e-3), TURN_RATE)


@scalar
def move(adversary: Row[s.Adversary], pedal: float, wheel: float) -> None:
    """Move an adversary by one step.

    The actions are shares of its hardest acceleration or braking, and of its sharpest turn to the left.
    """
    kind, speed, before = (
        int(adversary[s.ADVERSARY_KIND]),
        np.float64(adversary[s.ADVERSARY_SPEED]),
        adversary[s.ADVERSARY_ACCELERATION],
    )
    pedal, wheel, jolt = clamp(pedal, -1.0, 1.0), clamp(wheel, -1.0, 1.0), JERK_MPS3[kind] * c.FRAME_S
    acceleration = pedal * (SPEEDING_UP_MPS2[kind] if pedal > 0 else BRAKING_MPS2[kind])
    acceleration = clamp(acceleration, before - jolt, before + jolt)
    # It eases off before it stops, or the stop itself would break the limit on jerk.
    least = max(-speed / c.FRAME_S, -(speed / c.FRAME_S + jolt) / 2)
    acceleration = clamp(acceleration, least, (adversary[s.TOP_SPEED] - speed) / c.FRAME_S)
    new_speed = speed + acceleration * c.FRAME_S
    turn, moved_m = wheel * sharpest_turn(kind, speed, new_speed), (speed + new_speed) / 2 * c.FRAME_S
    heading = adversary[c.HEADING] + turn
    adversary[c.X] += moved_m * math.cos(heading - turn / 2)
    adversary[c.Y] += moved_m * math.sin(heading - turn / 2)
    adversary[c.HEADING], adversary[s.ADVERSARY_SPEED], adversary[s.ADVERSARY_ACCELERATION] = (
        wrap(heading),
        new_speed,
        acceleration,
    )
    adversary[c.VX], adversary[c.VY] = new_speed * math.cos(heading), new_speed * math.sin(heading)
    lateral = turn * moved_m / c.FRAME_S**2 / LATERAL_MPS2[kind]
    along = acceleration / (SPEEDING_UP_MPS2[kind] if acceleration > 0 else BRAKING_MPS2[kind])
    adversary[s.STRAIN] = (along**2 + lateral**2 + ((acceleration - before) / jolt) ** 2) / 3


@brief
def steer(env: int, slots: SceneArrays, state: SimState, mask: Array, actions: TableBatch[s.Action]) -> None:
    for number in range(actions.shape[1] if mask[env] else 0):
        adversary, action = state.adversaries[env, number], actions[env, number]
        if adversary[s.AGENT] >= 0:
            move(adversary, -0.6 if adversary[s.OUT] else action[s.PEDAL], 0.0 if adversary[s.OUT] else action[s.WHEEL])


@scalar
def leaves_road(window: WindowView, adversary: Row[s.Adversary], box: Box) -> bool:
    """Return whether fewer of an adversary's corners are on the road than have been. Pedestrians may go anywhere."""
    if adversary[s.ADVERSARY_KIND] == c.PEDESTRIAN:
        return False
    corners = wheels_on_road(window, box)
    adversary[s.CORNERS] = max(adversary[s.CORNERS], corners)
    return corners < adversary[s.CORNERS]


@scalar
def runs_into(
    own_before: Row[c.Pose],
    own: Row[c.Pose],
    body: Row[c.Body],
    before: Row[c.Pose],
    other: Row[c.Pose],
    other_body: Row[c.Body],
) -> bool:
    """Return whether two agents that were apart touch during a step. Logs are full of boxes that overlap all along."""
    move_x = np.float64(own[c.X] - own_before[c.X] - other[c.X] + before[c.X])
    move_y = np.float64(own[c.Y] - own_before[c.Y] - other[c.Y] + before[c.Y])
    reach_m = abs(move_x) + abs(move_y) + (body[c.LENGTH] + other_body[c.LENGTH]) / 2 + other_body[c.WIDTH]
    if abs(own[c.X] - other[c.X]) > reach_m or abs(own[c.Y] - other[c.Y]) > reach_m:
        return False
    if first_touch(agent_box(own, body), -move_x, -move_y, agent_box(other, other_body)) == MISS:
        return False
    return first_touch(agent_box(own_before, body), 0.0, 0.0, agent_box(before, other_body)) == MISS


@scalar
def near_miss(ego: Row[c.Ego], vehicle: Row[c.EgoVehicle], adversary: Row[s.Adversary], box: Box) -> float:
    """Return, from 0 to 1, how soon the ego's front would hit the adversary if both kept going.

    A slow ego counts for less.
    """
    own, speed = ego_box(ego, vehicle), max(ego[c.SPEED], 0.0)
    if seen_from(own, box.x, box.y)[0] < own.half_length:
        return 0.0
    move_x, move_y = speed * own.cos - adversary[c.VX], speed * own.sin - adversary[c.VY]
    wider = Box(own.x, own.y, own.cos, own.sin, own.half_length + NEAR_MISS_M, own.half_width + NEAR_MISS_M)
    share = first_touch(wider, NEAR_MISS_S * move_x, NEAR_MISS_S * move_y, box)
    return max(1 - share, 0.0) * min(speed / 4, 1.0)


@scalar
def judge(env: int, slots: SceneArrays, state: SimState, mask: Array, all_before: TableBatch[s.Agent]) -> None:
    """Record what each adversary did in the step that began with the agents as in `all_before`."""
    window, ego, events = window_in(slots, state.slot[env]), state.ego[env], state.events[env]
    agents, before = state.agents[env], all_before[env]
    for number in range(state.adversaries.shape[1] if mask[env] else 0):
        adversary = state.adversaries[env, number]
        own = int(adversary[s.AGENT])
        if own < 0 or adversary[s.OUT]:
            clear_row(adversary[s.LEFT_ROAD :])
            continue
        body, hit = window.bodies[own], False
        box = agent_box(adversary, body)
        for other in range(len(window.bodies)):
            if other != own and agents[other, s.PRESENT] and before[other, s.PRESENT]:
                hit |= runs_into(before[own], adversary, body, before[other], agents[other], window.bodies[other])
        # Ramming is a contact that is not the ego's fault, or one that it came towards faster than the ego did.
        car = ego_box(state.past[env, -1], window.vehicle)
        ahead, left = seen_from(car, np.float64(before[own, c.X]), np.float64(before[own, c.Y]))
        along, across = turn_into(car, np.float64(adversary[c.VX]), np.float64(adversary[c.VY]))
        faster = -(along * ahead + across * left) > events[s.CONTACT_MPS] * ahead
        rammed = events[s.CONTACT_AGENT] == own and (events[s.STRUCK] > 0 or faster)
        left_road = leaves_road(window, adversary, box)
        adversary[s.LEFT_ROAD], adversary[s.HIT_OTHER], adversary[s.RAMMED] = left_road, hit, rammed
        adversary[s.NEAR_MISS] = near_miss(ego, window.vehicle, adversary, box)
        adversary[s.OUT] = left_road or hit or rammed
