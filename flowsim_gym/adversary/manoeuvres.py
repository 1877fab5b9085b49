"""What the search lets an adversary do: leave its logged path, get in the ego's way, and then go on or stop.

A manoeuvre is aimed at where the ego drove when it was not attacked. It is a list of actions, and does not react.
A draft is a manoeuvre that has been played only against that recorded drive, which needs no planner.
"""

import math
from typing import Any, NamedTuple, NewType

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import adversaries, checks
from flowsim_gym.sim import state as s
from flowsim_gym.sim.geometry import (
    MISS,
    Axes,
    agent_box,
    clamp,
    copy_row,
    first_touch,
    norm,
    placed,
    pose_of,
    project,
    route_pose,
    route_row,
    seen_from,
)
from flowsim_gym.sim.kernels import launch, scalar
from flowsim_gym.sim.rows import Row, Table, TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, SceneBatch, WindowView, window_in
from flowsim_gym.sim.vehicle import ego_box, planning_outline

# A manoeuvre's genes, each from 0 to 1.
Gene = NewType("Gene", int)
(
    MEET,  # when the ego would come to the meeting point
    LEAD,  # how much sooner the adversary is there
    ASIDE,  # how far that point is from the middle of the ego's way
    START,  # when it leaves its logged pace
    TURN,  # and its logged path
    THEN_PATH,  # from the meeting point it follows the ego's route, goes straight on, or returns to its own path
    THEN_PACE,
    EFFORT,  # the share of its limits that it uses
) = map(Gene, range(8))
GENES = 8
Place = NewType("Place", int)
IN_SLOT, AT_FRAME, AS_AGENT, AGAINST_DRIVE = map(Place, range(4))
SPEEDING = 1.2  # of the road's limit, at most
LEAST_THREAT_MPS = 2.0


class Drafts(NamedTuple):
    actions: TableBatch[s.Action] | Any  # (drafts, steps, 2)
    threatens: Any  # (drafts,), bool: it commits no foul, and an ego that took no notice would drive into it
    work: TableBatch[s.Adversary] | Any  # (drafts, 2, 17), the adversary after and before a step


def draft(scene_batch: SceneBatch, places: Tensor, genes: Tensor, drives: Tensor, last_step: int) -> Drafts:
    """Return the actions of the manoeuvres that `genes` (drafts, 8) describe, and which of them threaten the ego.

    `drives` (drives, steps + 1, 11) holds the ego's states in the unattacked episodes. Each row of `places` (drafts, 4)
    is a slot, a frame, an agent, and an index into `drives`.
    """
    drafts = Drafts(
        actions=torch.zeros(len(places), drives.shape[1] - 1, 2, device=scene_batch.device),
        threatens=torch.zeros(len(places), dtype=torch.bool, device=scene_batch.device),
        work=torch.zeros(len(places), 2, s.STRAIN + 1, device=scene_batch.device),
    )
    launch(write_draft, len(places), scene_batch.device, scene_batch.slots, places, genes, drives, last_step, drafts)
    return drafts


@scalar
def _on_own_path(track: Table[c.Track], frame: int, last: int, own: Axes, ahead_m: float) -> tuple[float, float]:
    """Return the first logged place that is far enough ahead, or else a point straight on, in the adversary's frame."""
    for row in range(frame + 1, last + 1):
        ahead, left = seen_from(own, np.float64(track[row, c.X]), np.float64(track[row, c.Y]))
        if ahead > ahead_m:
            return ahead, left
    return ahead_m, 0.0


@scalar
def _on_route(route: Table[c.Route], near_m: float, aside_m: float, own: Axes, ahead_m: float) -> tuple[float, float]:
    along, _, heading = project(route, own.x, own.y, near_m - 60, near_m + 60)
    sense = 1.0 if own.cos * math.cos(heading) + own.sin * math.sin(heading) > 0 else -1.0
    x, y, heading = route_pose(route, along + sense * ahead_m)
    return seen_from(own, x - aside_m * math.sin(heading), y + aside_m * math.cos(heading))


@scalar
def _pursue(
    adversary: Row[s.Adversary], ahead: float, left: float, wanted_mps: float, effort: float, action: Row[s.Action]
) -> None:
    kind, speed = int(adversary[s.ADVERSARY_KIND]), np.float64(adversary[s.ADVERSARY_SPEED])
    if kind == c.PEDESTRIAN:
        turn = math.atan2(left, ahead)
        change = (wanted_mps * max(math.cos(turn), 0.0) - speed) / c.FRAME_S
    else:
        turn = 2 * left / (ahead**2 + left**2 + 1e-6) * max(speed, 0.5) * c.FRAME_S
        change = (wanted_mps - speed) / (c.FRAME_S if wanted_mps == 0 else 0.8)
    limit = adversaries.SPEEDING_UP_MPS2[kind] if change > 0 else adversaries.BRAKING_MPS2[kind]
    action[s.PEDAL] = clamp(change / limit, -effort, effort)
    action[s.WHEEL] = clamp(turn / adversaries.sharpest_turn(kind, max(speed, 0.5), max(speed, 0.5)), -1.0, 1.0)


@scalar
def _hits_someone(window: WindowView, frame: int, index: int, before: Row[c.Pose], adversary: Row[s.Adversary]) -> bool:
    """Return whether the adversary runs into a logged agent that is ahead of it. Those behind it will brake."""
    body, own = window.bodies[index], pose_of(before)
    for other in range(len(window.bodies)):
        track, its = window.tracks[other], window.bodies[other]
        exists = other != index and its[c.FIRST] <= frame < its[c.LAST] and not its[c.HIDDEN]
        ahead = exists and seen_from(own, np.float64(track[frame, c.X]), np.float64(track[frame, c.Y]))[0] > 0
        if ahead and adversaries.runs_into(before, adversary, body, track[frame], track[frame + 1], its):
            return True
    return False


@scalar
def _contact(
    vehicle: Row[c.EgoVehicle],
    ego_before: Row[c.Ego],
    ego: Row[c.Ego],
    before: Row[c.Pose],
    adversary: Row[s.Adversary],
    body: Row[c.Body],
) -> int:
    """Return whose fault it would be if the ego and the adversary touch in this step."""
    start, end, other = ego_box(ego_before, vehicle), ego_box(ego, vehicle), agent_box(adversary, body)
    move_x, move_y = end.x - start.x - other.x + before[c.X], end.y - start.y - other.y + before[c.Y]
    other = placed(other, np.float64(before[c.X]), np.float64(before[c.Y]))
    share = first_touch(start, move_x, move_y, other)
    if share == MISS:
        return checks.NO_CONTACT
    touching = placed(start, start.x + share * move_x, start.y + share * move_y)
    other_speed = np.float64(adversary[s.ADVERSARY_SPEED])
    return checks.blame(touching, vehicle[c.AXLE_TO_CENTRE], ego_before[c.SPEED], other, other_speed, 0.01)


@scalar
def write_draft(
    item: int,
    slots: SceneArrays,
    places: Table[Place],
    all_genes: Table[Gene],
    drives: TableBatch[c.Ego],
    last_step: int,
    drafts: Drafts,
) -> None:
    """Steer one adversary to the meeting point that its genes name, and write its actions and whether it threatens."""
    place, genes = places[item], all_genes[item]
    window, first, index = window_in(slots, place[IN_SLOT]), int(place[AT_FRAME]), int(place[AS_AGENT])
    drive, track, body = drives[int(place[AGAINST_DRIVE])], window.tracks[index], window.bodies[index]
    adversary, before, last = drafts.work[item, 0], drafts.work[item, 1], int(body[c.LAST])
    adversaries.start_adversary(adversary, window, first, track[first], index)

    meeting = 3 + genes[MEET] * (last_step - 3.001)
    then, later, share = drive[int(meeting)], drive[int(meeting) + 1], meeting - int(meeting)
    _, width_m, _, nose_m = planning_outline(window.vehicle)
    flank_m = 1.1 + (width_m - c.EGO_WIDTH_M) / 2  # just inside the ego's side
    (x, y, cos, sin), aside_m = pose_of(then), (2 * genes[ASIDE] - 1) * (flank_m + body[c.WIDTH] / 2)
    reach_m = nose_m + body[c.LENGTH] / 2 + share * norm(later[c.X] - x, later[c.Y] - y)
    point_x, point_y = x + reach_m * cos - aside_m * sin, y + reach_m * sin + aside_m * cos
    arrive_s = max(meeting * c.FRAME_S - 2.5 * genes[LEAD], c.FRAME_S)
    start_s = 0.8 * genes[START] ** 2 * arrive_s
    turn_s = start_s + 0.7 * genes[TURN] * (arrive_s - start_s) * (body[c.KIND] != c.PEDESTRIAN)
    top_mps = max(
        SPEEDING * window.route[route_row(window.route, then[c.ROUTE_M]), c.LIMIT], adversary[s.ADVERSARY_SPEED]
    )

    then_mps, contact, threat, fouled = -1.0, checks.NO_CONTACT, False, False
    for step in range(len(drive) - 1):
        time_s, frame, own, speed = (
            step * c.FRAME_S,
            first + step,
            pose_of(adversary),
            np.float64(adversary[s.ADVERSARY_SPEED]),
        )
        to_ahead, to_left = seen_from(own, point_x, point_y)
        apart_m, look_m = norm(to_ahead, to_left), 3.0 + speed
        passed = to_ahead < 0 and (body[c.KIND] != c.PEDESTRIAN or apart_m < 1.5)
        if then_mps < 0 and time_s >= start_s and (passed or apart_m < 0.7 * max(speed, 1.0)):
            then_mps = max(2 * genes[THEN_PACE] - 0.8, 0.0) * speed
        ahead, left = _on_own_path(track, frame, last, own, look_m)
        if then_mps >= 0:
            wanted_mps = then_mps
            if body[c.KIND] == c.PEDESTRIAN or genes[THEN_PATH] > 0.7:
                ahead, left = look_m, 0.0
            elif genes[THEN_PATH] < 0.5:
                ahead, left = _on_route(window.route, then[c.ROUTE_M], aside_m, own, look_m)
        elif time_s >= start_s:
            wanted_mps = apart_m / max(arrive_s - time_s, c.FRAME_S)
            ahead, left = (to_ahead, to_left) if time_s >= turn_s else (ahead, left)
        else:
            wanted_mps = norm(track[min(frame + 1, last), c.VX], track[min(frame + 1, last), c.VY])
        action = drafts.actions[item, step]
        _pursue(adversary, ahead, left, min(wanted_mps, top_mps), 0.4 + 0.6 * genes[EFFORT], action)
        copy_row(adversary, before)
        adversaries.move(adversary, action[s.PEDAL], action[s.WHEEL])

        fouled = fouled or adversaries.leaves_road(window, adversary, agent_box(adversary, body))
        fouled = fouled or _hits_someone(window, frame, index, before, adversary)
        if contact == checks.NO_CONTACT and step < last_step:
            contact = _contact(window.vehicle, drive[step], drive[step + 1], before, adversary, body)
            threat = contact == checks.AT_FAULT and drive[step, c.SPEED] > LEAST_THREAT_MPS
    drafts.threatens[item] = threat and not fouled
