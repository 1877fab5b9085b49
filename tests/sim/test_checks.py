from dataclasses import replace

import numpy as np
import pytest
import torch
from support.roads import JOINT_X, agent, road_scene, simulate, store_of, straight

from flowsim_gym import score_plans
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.scene import in_contact
from flowsim_gym.scenes.vehicle import ZOE
from flowsim_gym.sim import state as s

EVENTS = {"collision": s.COLLISION, "struck": s.STRUCK, "off_road": s.OFF_ROAD, "ran_red": s.RAN_RED}


def first_event(scene, plan=None, steps=12):
    simulator = simulate(scene)
    for _ in range(steps):
        simulator.step(torch.tensor(straight(scene.ego[0, c.SPEED]) if plan is None else plan)[None])
        for name, column in EVENTS.items():
            if simulator.state.events[0, column]:
                return name
    return None


CASES = {
    "an empty road is clean": (lambda: road_scene(), None),
    "passing in the next lane is clean": (lambda: road_scene(agent(20, 3.5, vx=3), agent(60, 7, vx=-9)), None),
    "hitting a parked car is at fault": (lambda: road_scene(agent(30)), "collision"),
    "hitting a cone is at fault": (lambda: road_scene(agent(30, 1, kind=c.STATIC)), "collision"),
    "rear-ending a slower car is at fault": (lambda: road_scene(agent(20, vx=4)), "collision"),
    "rear-ended while stopped is not": (lambda: road_scene(agent(-20, vx=8), speed=0), "struck"),
    "hit head-on while stopped is not": (lambda: road_scene(agent(20, vx=-8), speed=0), "struck"),
    "rear-ended while moving is not": (lambda: road_scene(agent(-15, vx=16)), "struck"),
    "side-swiped within the lane is not": (lambda: road_scene(agent(0, 4, vx=10, vy=-1)), "struck"),
    "side-swiped astride two lanes is": (lambda: road_scene(agent(0, 5.5, vx=10, vy=-1), y=1.5), "collision"),
    "side-swiped on the joint of two lanes is not": (
        lambda: road_scene(agent(JOINT_X - 3.5, 4, vx=1, vy=-1), x=JOINT_X - 3.2, speed=1),
        "struck",
    ),
    "reversing into a moving car is at fault": (lambda: road_scene(agent(-15, vx=1), speed=-3), "collision"),
    "an agent that appears on top of the ego is not": (lambda: road_scene(agent(22, first=4)), "struck"),
    "a corner over the kerb is off road": (lambda: road_scene(heading=-0.05), "off_road"),
    "crossing a red stop line is seen": (lambda: road_scene(red_at=30), "ran_red"),
    "the next lane's red light is not ours": (lambda: road_scene(red_at=30, y=3.5), None),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict(case):
    scene, expected = CASES[case]
    assert first_event(scene()) == expected


@pytest.mark.parametrize("offset_m", np.linspace(0, 9, 7))
def test_fast_agents_do_not_pass_through_between_substeps(offset_m):
    cone_at_speed = agent(60 + offset_m, vx=-70, kind=c.PEDESTRIAN)
    assert first_event(road_scene(cone_at_speed, speed=25, frames=8), steps=4) == "collision"


@pytest.mark.parametrize(("y", "speed", "wrong"), [(0, 10, False), (3.5, 10, False), (7, 10, True), (0, -3, True)])
def test_wrong_way_follows_the_direction_of_travel(y, speed, wrong):
    simulator = simulate(road_scene(y=y, speed=speed))
    simulator.step(torch.tensor(straight(speed))[None])
    assert simulator.state.events[0, s.WRONG_WAY_M] == pytest.approx(abs(speed) / 2 * wrong, abs=0.05)
    assert simulator.state.events[0, s.PROGRESS_M] == pytest.approx(speed / 2, abs=0.05)


@pytest.mark.parametrize(("y", "heading", "command"), [(0, 0, 1), (3.5, 0, 2), (0, -0.2, 0), (0, 0.2, 2)])
def test_the_command_points_to_the_route_from_where_the_ego_is(y, heading, command):
    status = simulate(road_scene(y=y, heading=heading, frames=2)).state.status[0]
    assert status.tolist() == [*np.eye(4)[command], 10, 0, 0, 0]


def test_the_zoe_gets_through_where_the_pacifica_does_not(tmp_path):
    tight = [road_scene(agent(30, 2.05), name="gap"), road_scene(y=-1.45, name="kerb")]
    zoes = [replace(scene, name=f"zoe-{scene.name}", vehicle=ZOE.as_array()) for scene in tight]
    scenes = tight + zoes
    assert [first_event(scene) for scene in scenes] == ["collision", "off_road", None, None]
    touching = [in_contact(scene.ego, scene.bodies, scene.tracks, scene.vehicle).any() for scene in scenes[::2]]
    assert touching == [True, False]
    plans = np.tile(straight(10), (4, 1, 1, 1))
    scores = score_plans(store_of(tmp_path, scenes), [(number, 2) for number in range(4)], plans)
    assert (scores["pdms"][:, 0] > 0).tolist() == [False, False, True, True]
