"""Egos of other sizes than the Pacifica's, against shapely and the closed form of the kinematic bicycle."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity
from support.roads import SIZES, agent, road_scene, simulate, store_of, straight

from flowsim_gym import score_plans
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.viz import scene as picture

# Length, width, wheelbase, and from the rear axle to the centre.
VEHICLES = {"truck": (12.0, 2.55, 6.5, 3.0), "tiny car": (2.3, 1.2, 1.5, 0.75)}
each_vehicle = pytest.mark.parametrize("vehicle", VEHICLES.values(), ids=VEHICLES)
ROAD = shapely.box(-100, -2.5, 400, 9.5)


def scene_with(vehicle, *agents, **keywords):
    scene = road_scene(*agents, **keywords)
    return replace(scene, vehicle=np.array(vehicle, scene.vehicle.dtype))


def outline(vehicle, x, y, heading):
    length, width, _, centre = vehicle
    box = shapely.box(centre - length / 2, -width / 2, centre + length / 2, width / 2)
    return affinity.translate(affinity.rotate(box, heading, (0, 0), use_radians=True), x, y)


def nose_m(vehicle):
    return vehicle[3] + vehicle[0] / 2


@each_vehicle
def test_contacts_and_leaving_the_road_are_those_of_the_vehicles_own_outline(vehicle, tmp_path):
    rng, scenes, expected = np.random.default_rng(0), [], []
    while len(scenes) < 60:  # at 10 m/s on a straight line, past one cone
        y, heading, side_m = rng.uniform(-2.2, 1), rng.uniform(-0.02, 0.02), SIZES[c.STATIC][0]
        cone = rng.uniform([nose_m(vehicle) + 1, y - 2], [nose_m(vehicle) + 7, y + 2])
        start, step, plan = (
            outline(vehicle, d * np.cos(heading), y + d * np.sin(heading), heading) for d in (1, 5, 40)
        )
        swept = [(start | end).convex_hull for end in (step, plan)]
        obstacle = shapely.box(*cone - side_m / 2, *cone + side_m / 2)
        scenes.append(scene_with(vehicle, agent(*cone, kind=c.STATIC), y=y, heading=heading, name=str(len(scenes))))
        on_road = ROAD.contains(swept[1] | outline(vehicle, 0, y, heading))
        expected.append(
            [swept[0].intersects(obstacle), not ROAD.contains(swept[0]), swept[1].intersects(obstacle), on_road]
        )
    hit, off_road, plan_hits, plan_on_road = np.array(expected).T
    assert min(np.mean(expected, 0)) > 0.1 and max(np.mean(expected, 0)) < 0.9

    simulator, plans = simulate(*scenes), np.tile(straight(10), (len(scenes), 1, 1))
    simulator.step(torch.from_numpy(plans))
    assert simulator.state.events[:, s.COLLISION].bool().tolist() == hit.tolist()
    assert simulator.state.events[:, s.OFF_ROAD].bool().tolist() == off_road.tolist()
    scores = score_plans(store_of(tmp_path, scenes), [(number, 0) for number in range(len(scenes))], plans[:, None])
    assert (scores["v1_nc"][:, 0] < 1).tolist() == plan_hits.tolist()
    assert (scores["v1_dac"][:, 0] == 1).tolist() == plan_on_road.tolist()


@each_vehicle
def test_on_a_circle_the_wheels_settle_at_the_bicycle_models_angle(vehicle):
    radius_m, speed, simulator = 25.0, 5.0, simulate(scene_with(vehicle, speed=5.0, frames=41))
    turns = speed * c.FRAME_S * np.arange(1, 9) / radius_m
    plan = torch.tensor(np.column_stack([radius_m * np.sin(turns), radius_m * (1 - np.cos(turns)), turns]))[None]
    for _ in range(20):
        before = simulator.state.ego[0].tolist()
        simulator.step(plan)
    ego = simulator.state.ego[0].tolist()
    yaw_rate = (ego[c.HEADING] - before[c.HEADING]) % (2 * np.pi) / c.FRAME_S
    assert yaw_rate == pytest.approx(ego[c.SPEED] * np.tan(ego[c.STEERING]) / vehicle[2], rel=0.01)
    assert ego[c.STEERING] == pytest.approx(np.arctan(vehicle[2] / radius_m), rel=0.1)
    assert ego[c.SIDE_ACCELERATION] == pytest.approx(speed * yaw_rate, rel=0.02)


@each_vehicle
def test_the_expert_and_traffic_stop_short_of_the_vehicles_own_bumpers(vehicle):
    scenes = scene_with(vehicle, agent(50), frames=41), scene_with(vehicle, agent(-50, vx=8), speed=0, frames=41)
    simulator = simulate(*scenes, reactive=True)
    for _ in range(36):
        plans = simulator.expert_plans()
        plans[1] = 0
        simulator.step(plans)
        assert not simulator.state.events[:, [s.COLLISION, s.STRUCK]].any()
    egos, cars = simulator.state.ego[:, :3].tolist(), simulator.state.agents[:, 0, :3].tolist()
    for ego, car in zip(egos, cars, strict=True):
        assert 1 < outline(vehicle, *ego).distance(outline((*SIZES[c.VEHICLE], 0, 0), *car)) < 3.3


def test_the_expert_drives_a_tiny_car_through_a_gap_that_stops_a_truck():
    gap = agent(40, 2.2), agent(40, -2.2)  # 2.4 m wide
    simulator = simulate(*(scene_with(vehicle, *gap) for vehicle in VEHICLES.values()))
    for _ in range(16):
        simulator.step(simulator.expert_plans())
        assert not simulator.state.events[:, s.COLLISION].any()
    assert (simulator.state.ego[:, c.X] > 40).tolist() == [False, True]


@each_vehicle
def test_the_ego_is_drawn_at_its_own_size(vehicle):
    simulator = simulate(scene_with(vehicle))
    state = simulator.state
    panel = picture.draw_scene(simulator.scene_batch.get(0), 0, state.ego[0].numpy(), state.agents[0].numpy(), None)
    rows, columns = np.nonzero((panel == picture.EGO).all(2))  # 7 pixels to a metre, inside a dark outline
    assert (224 - rows.min()) / 7 == pytest.approx(nose_m(vehicle), abs=0.35)
    assert (np.ptp([rows, columns], axis=1) + 1) / 7 == pytest.approx(vehicle[:2], abs=0.5)
