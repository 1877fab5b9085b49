"""UniAD's layout and frames, which need none of its code. test_uniad.py checks the order of its cells."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support.conditions import build_conditions
from support.roads import agent, road_scene, simulate
from support.toys import Declared

from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.learned import build_predictor
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.sources import open_source
from flowsim_gym.planners.uniad import frames
from flowsim_gym.planners.uniad.planner import UniAD
from flowsim_gym.sim import raster
from flowsim_gym.viz.scene import ROAD, draw_decoded

CELL_M = 0.512
PLANNER = Declared(
    latent_shape=(1, 200, 200), latent_reach_m=51.2, latent_ahead_m=UniAD.latent_ahead_m, sensor_range_m=51.2
)
# nuScenes' calibration of the lidar on its Boston car.
LIDAR_TURN = Rotation.from_quat([-0.0153010, 0.0173975, -0.7070847, 0.7067492])
LIDAR_AT = np.array([0.985793, 0.0, 1.84019])


def in_lidar(point, pose):
    """A point of the world at the lidar's height, as the lidar sees it with the rear axle at `pose`."""
    in_ego = Rotation.from_euler("z", pose[2]).inv().apply([*np.subtract(point, pose[:2]), LIDAR_AT[2]])
    return LIDAR_TURN.inv().apply(in_ego - LIDAR_AT)[:2]


def cell_centres():
    """In the order of UniAD's queries: x runs fastest. (cells, 2)"""
    along = (torch.arange(200) + 0.5) * CELL_M - 51.2
    return torch.cartesian_prod(along, along).flip(1)


def blob_at(place):
    return torch.exp(-(cell_centres() - torch.tensor(place)).square().sum(1) / CELL_M**2).float()[:, None, None]


@pytest.mark.parametrize("by", ["warp", "the dense predictor"])
@pytest.mark.parametrize("pose", [(10, 0, 0), (8, 3, math.pi / 2), (6, -2, -0.6)], ids=["ahead", "left", "right"])
def test_a_feature_lands_in_the_cell_where_uniad_would_see_it(pose, by):
    point, simulator = (21.1, 7.4), simulate(road_scene())
    ego = simulator.state.ego.clone()
    ego[0, :3] = torch.tensor(pose)
    simulator.start(simulator.state.slot, simulator.state.frame, ego=ego)
    anchor = Anchor(frames.latent_of(blob_at(in_lidar(point, (0, 0, 0))), 200), simulator.state.frame)
    if by == "warp":
        moved = open_source("warp", PLANNER, simulator.device)(simulator, anchor, simulator.state.slot)
    else:
        predictor = build_predictor(PLANNER, training_settings(PLANNER))
        conditions = build_conditions(simulator, anchor, predictor.layout)
        moved = predictor.networks[0].warped(anchor.latent, conditions)[:, None, ..., 0]
    ink, expected = frames.bev_of(moved).flatten(), in_lidar(point, pose)
    assert ink.argmax() == blob_at(expected).argmax()
    assert (ink @ cell_centres() / ink.sum()).tolist() == pytest.approx(expected, abs=0.06)


def test_the_predictors_picture_lies_on_uniads_grid():
    simulator = simulate(road_scene(agent(30, 7)))
    predictor = build_predictor(PLANNER, training_settings(PLANNER))
    conditions = build_conditions(simulator, Anchor(None, simulator.state.frame), predictor.layout)
    ink = frames.bev_of(predictor.networks[0].picture(conditions)[:, None, ..., raster.SOLID]).flatten()
    assert (ink @ cell_centres() / ink.sum()).tolist() == pytest.approx(in_lidar((30, 7), (0, 0, 0)), abs=0.1)


@pytest.mark.parametrize(("speed", "curvature"), [(10, 0), (25, 0.004), (8, 0.05), (3, -0.15), (1, 0.2)])
def test_a_plan_is_the_axles_poses_given_the_lidars_points(speed, curvature):
    """The car steers into a bend and holds it."""
    time_s = np.linspace(0, 3, 3001)
    heading = np.cumsum(speed * curvature * time_s.clip(0, 1)) / 1000
    axle = np.cumsum(speed * np.stack([np.cos(heading), np.sin(heading)], 1), 0) / 1000
    poses = np.column_stack([axle, heading])[500::500]
    lidars = poses[:, :2] + LIDAR_AT[0] * np.stack([np.cos(poses[:, 2]), np.sin(poses[:, 2])], 1)
    plan = frames.plan_of(torch.tensor(np.array([in_lidar(point, (0, 0, 0)) for point in lidars])))
    # The lidar is not mounted quite straight or level.
    assert plan[:, :2].numpy() == pytest.approx(poses[:, :2], abs=0.02 + 0.005 * speed)
    assert plan[:, 2].numpy() == pytest.approx(poses[:, 2], abs=math.radians(1))


def test_points_that_jitter_around_a_standing_car_do_not_turn_it():
    plan = frames.plan_of(0.02 * torch.randn(6, 2, generator=torch.Generator().manual_seed(0)))
    assert plan.abs().max() < 0.06 and not frames.plan_of(torch.zeros(6, 2)).any()


def test_tracks_follow_the_egos_motion_and_boxes_keep_their_place():
    pose, point = (5.0, 1.0, 0.4), (20.0, -6.0)
    rotation, translation = frames.lidar_motion(torch.tensor([*pose, 0.5]))
    earlier = torch.tensor([*in_lidar(point, pose), 0.0]).float() @ rotation[0] + translation[0]
    assert earlier[:2].tolist() == pytest.approx(in_lidar(point, (0, 0, 0)), abs=0.05)
    centre, nose = (in_lidar(place, (0, 0, 0)) for place in (point, np.add(point, [math.cos(0.3), math.sin(0.3)])))
    yaw = math.atan2(*(nose - centre)[::-1])
    for second, written in {False: yaw, True: -yaw - math.pi / 2}.items():
        box = frames.boxes_of(torch.tensor([[*centre, -1, 1.9, 4.6, 1.5, written]]), second)[0]
        assert box.tolist() == pytest.approx([*point, 0.3, 4.6, 1.9], abs=0.05)


def test_a_map_on_uniads_grid_is_drawn_where_it_is():
    road = frames.latent_of(blob_at(in_lidar((20, 10), (0, 0, 0))), 200)[0, 0].numpy() - 0.1
    outputs = {"plan": np.zeros((6, 3)), "drivable": road, "lanes": np.full_like(road, -5)}
    picture = draw_decoded(outputs, PLANNER.latent_ahead_m + 51.2, (-51.2, 51.2))
    pixels = np.argwhere((picture == ROAD).all(-1)).mean(0) + 0.5
    assert (1 - 2 * pixels / len(picture)) * raster.REACH_M == pytest.approx([20, 10], abs=0.15)
