import numpy as np
import pytest
import torch
from support.conditions import sense
from support.roads import agent, road_scene, simulate

from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.roadmap import lanes_of
from flowsim_gym.scenes.scene import track_rows
from flowsim_gym.sim import raster
from flowsim_gym.world import labels, sensor
from flowsim_gym.world.generator import generate_scenes
from flowsim_gym.world.opening import open_scenes


def test_a_scene_depends_only_on_its_seed_and_index(store):
    (alone,) = generate_scenes(7, [11])
    np.testing.assert_array_equal(alone.ego, store[11].ego)
    np.testing.assert_array_equal(alone.tracks, store[11].tracks)
    assert not np.array_equal(generate_scenes(8, [11])[0].route, alone.route)


def test_the_test_scenes_are_many_crowded_and_varied():
    scenes = list(open_scenes("builtin:test"))
    crowd = [
        (np.linalg.norm(s.tracks[track_rows(s.bodies)[1] == 16, :2] - s.ego[16, :2], axis=1) < 51).sum() for s in scenes
    ]
    assert len(scenes) >= 500 and np.median(crowd) >= 16  # the median of the Argoverse logs
    turns = np.array([np.unwrap(s.ego[:, c.HEADING])[-1] - s.ego[0, c.HEADING] for s in scenes])
    assert (turns > 1).mean() > 0.03 and (turns < -1).mean() > 0.03
    assert np.mean([(s.light_states == c.RED).any() for s in scenes]) > 0.3
    assert {c.VEHICLE, c.CYCLIST, c.PEDESTRIAN, c.STATIC} == {kind for s in scenes for kind in s.bodies[:, c.KIND]}


def shown(scene, channel, x, y):
    """The ink near a point, averaged over noise."""
    images = sense(simulate(*[scene] * 16), torch.arange(16))
    return images[:, channel, 32 + x - 4 : 32 + x + 4, 32 + y - 3 : 32 + y + 3].sum().item() / 16


def test_a_car_hides_a_pedestrian_behind_it():
    walker = agent(22, kind=c.PEDESTRIAN)
    assert shown(road_scene(walker), raster.VULNERABLE, 22, 0) > 3
    assert shown(road_scene(walker, agent(10)), raster.VULNERABLE, 22, 0) < 0.1


def test_the_sensor_shows_position_and_velocity_in_the_egos_frame():
    scene = road_scene(agent(0, 12, vx=10), heading=np.pi / 2, speed=0)
    assert shown(scene, raster.VELOCITY_Y, 12, 0) == pytest.approx(-shown(scene, raster.SOLID, 12, 0), rel=0.05)
    assert shown(scene, raster.SOLID, 12, 0) > 8


def test_noise_follows_the_key_and_scenery_the_scene():
    images = sense(
        simulate(*[road_scene(agent(15))] * 3, road_scene(agent(15), name="other")), torch.tensor([1, 2, 1, 1])
    )
    assert torch.equal(images[0], images[2]) and not torch.equal(images[0], images[1])
    buildings = images[:, sensor.BUILDING]
    assert (buildings[0] - buildings[1]).abs().sum() < 2 < (buildings[0] - buildings[3]).abs().sum()


def test_labels_show_the_road_and_the_agents():
    simulator = simulate(road_scene(agent(15, 3.5), agent(50), agent(9, kind=c.STATIC)))
    classes = labels.true_segmentation(simulator, 1)[0]
    found = [classes[47, 35], classes[20, 33], classes[41, 32]]
    assert found == [labels.VEHICLE_CLASS, labels.ROAD, labels.STATIC_CLASS]
    assert labels.ROAD not in classes[:, :29] and labels.ROAD not in classes[:, 42:]
    boxes, real, _ = labels.true_boxes(simulator, 4)
    assert boxes[real].tolist() == [[15, 3.5, 0, 4.5, 2]]


def test_labels_give_the_bare_map_and_motion_in_the_egos_frame():
    simulator = simulate(road_scene(agent(15, 3.5, vx=6)), frame=22)
    simulator.state.ego[0, c.HEADING] = np.pi / 2
    steps, logged = labels.true_motion(simulator, torch.tensor([[0]]), 3)
    np.testing.assert_allclose(steps[0, 0, :2], [[0, -3], [0, -3]], atol=1e-4)
    assert logged[0, 0].tolist() == [True, True, False]
    classes = labels.true_segmentation(simulator, 1, map_only=True)
    assert classes.unique().tolist() == [labels.BACKGROUND, labels.ROAD, labels.CENTRE_LINE]


def test_generated_lanes_join_up_and_each_light_stands_where_its_lanes_begin():
    scenes = generate_scenes(5, range(0, 48, 8))
    assert any(len(scene.guarded_lanes) > len(scene.lights) for scene in scenes)
    for scene in scenes:
        lanes = lanes_of(scene.road)
        for lane in lanes.values():
            assert all(np.linalg.norm(lanes[n].centre[0] - lane.centre[-1]) < 0.01 for n in lane.successors)
            assert all(lanes[n].outline.distance(lane.outline) < 0.2 for n in lane.neighbours)
        for light, number in scene.guarded_lanes:
            assert number not in lanes or np.linalg.norm(lanes[number].centre[0] - scene.lights[light, :2]) < 1.1
