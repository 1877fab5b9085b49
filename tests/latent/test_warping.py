"""Where latents lie in the world, and how far the conditions reach."""

import logging

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support.conditions import Conditions, build_conditions
from support.rigs import camera, with_rig
from support.roads import CPU, agent, road_scene, simulate
from support.toys import Declared

from flowsim_gym import Grid, Tokens, Views
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.learned import build_predictor
from flowsim_gym.latent.predictor import WarpAnchor
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.sources import open_source
from flowsim_gym.planners.calibration import calibration
from flowsim_gym.planners.latent_spec import LatentSpace
from flowsim_gym.planners.transfuser.planner import TransFuser
from flowsim_gym.sim import raster

ORIGIN = (0.0, 0.0, 0.0)


def warped(part, latent, pose, rig=None):
    change = torch.tensor([[pose[0], pose[1], np.cos(pose[2]), np.sin(pose[2])]]).float()
    cameras = rig and torch.from_numpy(calibration(with_rig(road_scene(), rig), part.cameras))[None]
    anchor = torch.tensor(latent).float()[None]
    return WarpAnchor(LatentSpace(part)).predict(anchor, Conditions(None, None, change, cameras), None)[0].numpy()


def centres(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def in_world(points, pose):
    return Rotation.from_euler("z", pose[2]).apply(points.reshape(-1, 3)).reshape(points.shape) + np.append(pose[:2], 0)


def rays_of(views, rig, pose):
    """Each camera's place in the world, and the direction of each of its cells. (cameras, [rows, columns,] 3)"""
    eyes, rays = [], []
    for name, (left, top, right, bottom) in zip(views.cameras, views.crops, strict=True):
        width, height, intrinsics, mount = rig[name].values()
        u, v = np.meshgrid(width * centres(left, right, views.columns), height * centres(top, bottom, views.rows))
        ray = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(intrinsics).T @ mount[:3, :3].T
        eyes.append(in_world(mount[:3, 3], pose))
        rays.append(in_world(ray / np.linalg.norm(ray, axis=-1, keepdims=True), (0, 0, pose[2])))
    return np.array(eyes), np.array(rays)


@pytest.mark.parametrize("seed", range(5))
def test_any_grid_keeps_each_feature_at_its_place_in_the_world(seed):
    rng = np.random.default_rng(seed)
    (back, right), pose = rng.uniform(-30, 0, 2), rng.uniform(-1, 1, 3) * [5, 3, 0.5]
    grid = Grid(2, 11, 17, (back, back + rng.uniform(30, 90)), (right, right + rng.uniform(30, 90)))
    cells = np.stack(np.meshgrid(centres(*grid.x_m, 11), centres(*grid.y_m, 17), 0.0, indexing="ij"), -1)[:, :, 0]
    expected = in_world(cells, pose)[..., :2]
    inside = ((expected > cells[0, 0, :2]) & (expected < cells[-1, -1, :2])).all(-1)
    found = warped(grid, cells[..., :2].transpose(2, 0, 1), pose).transpose(1, 2, 0)
    assert inside.mean() > 0.4
    np.testing.assert_allclose(found[inside], expected[inside], atol=1e-3)


@pytest.mark.parametrize("pose", [(2, 0, 0), (1, 0.5, 0.1), (-1, -0.2, -0.05)])
def test_reprojected_views_show_the_same_points_of_the_ground(pose):
    rig, views = {"front": camera(4, 6)}, Views(("front",), 2, 60, 90, crop=(0.1, 0.45, 0.95, 1))

    def ground(pose):
        eyes, rays = rays_of(views, rig, pose)
        return (eyes[:, None, None] - rays * eyes[:, None, None, 2:] / rays[..., 2:])[..., :2].transpose(0, 3, 1, 2)

    before, after = ground(ORIGIN), ground(pose)
    errors = [np.abs(found - after)[..., 20:40, 30:60].max() for found in (warped(views, before, pose, rig), before)]
    assert errors[0] < 0.01 and errors[1] > 0.9


def test_after_a_turn_a_view_comes_from_the_camera_that_faced_that_way():
    rig = {name: camera(yaw, at=(0, 0, 1.6)) for name, yaw in {"left": 60, "front": 0, "right": -60}.items()}
    views, pose = Views(("front", "left", "right"), 3, 24, 48), (0, 0, np.radians(50))
    before, after = (rays_of(views, rig, at)[1].transpose(0, 3, 1, 2) for at in (ORIGIN, pose))
    found = warped(views, before, pose, rig)
    np.testing.assert_allclose(found[[0, 2], :, 6:18], after[[0, 2], :, 6:18], atol=0.015)
    # Nothing saw what is now farthest to the left, so it is filled from the left camera's own edge.
    assert np.abs(found[1, :, :, 0, None] - before[1, :, None, :, 0]).sum(0).min(1).max() < 0.05


def test_without_motion_views_stay_and_tokens_always_do():
    rig, views = {"a": camera(), "b": camera(170, at=(-1, 0.3, 1))}, Views(("b", "a"), 4, 5, 7)
    latent = np.random.default_rng(0).normal(size=views.shape)
    np.testing.assert_allclose(warped(views, latent, ORIGIN, rig), latent, atol=1e-4)
    np.testing.assert_array_equal(warped(Tokens(5, 7), latent[0, 0], (5, 1, 1)), latent[0, 0].astype(np.float32))


def seen_by(planner, *agents):
    simulator, predictor = (
        simulate(road_scene(*agents)),
        build_predictor(planner, training_settings(planner, "compact")),
    )
    return predictor, build_conditions(simulator, Anchor(None, simulator.state.frame), predictor.layout)


@pytest.mark.parametrize(("ahead_m", "left_m"), [(2, 12), (14, -20), (30, 4)])
def test_transfusers_conditions_draw_an_object_in_the_cell_from_which_navsim_decodes_it(ahead_m, left_m):
    """NAVSIM's segmentation has 128 rows of 0.25 m from the axle on, and 256 columns, over the latent's 8 × 8 cells."""
    predictor, conditions = seen_by(Declared(latent_spec=TransFuser.latent_spec), agent(ahead_m, left_m))
    ink = predictor.networks[0].picture(conditions)[0, ..., raster.SOLID].view(8, 8, 8, 8).sum((1, 3))
    assert divmod(int(ink.argmax()), 8) == (int(ahead_m / 0.25) // 16, int(left_m / 0.25 + 128) // 32)


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ({"latent_spec": Tokens(4, 4)}, [20, 55]),
        ({"latent_spec": TransFuser.latent_spec}, [20, 55]),
        ({"latent_spec": Tokens(4, 4), "sensor_range_m": 100}, [20, 55, 90]),
        ({"latent_shape": (4, 8, 8), "reads_builtin_sensor": True}, [20]),
    ],
)
def test_the_conditions_reach_as_far_as_the_planners_sensors(declared, told):
    _, conditions = seen_by(Declared(**declared), agent(20, 4), agent(55, -4), agent(90, 8))
    assert [x for x in conditions.agents[0, :, 0].tolist() if x] == pytest.approx(told)


@pytest.mark.parametrize(
    ("now", "advice"),
    [
        ({"latent_spec": Grid(4, 8, 8, (0, 32))}, "keeps its own geometry"),
        ({"latent_shape": (4, 8, 8)}, "nothing beyond 32 m"),
        ({"latent_shape": (4, 8, 8), "sensor_range_m": 32}, None),
    ],
)
def test_a_predictor_keeps_its_geometry_and_advises_retraining_where_that_was_wrong(now, advice, caplog):
    then = Declared(latent_shape=(4, 8, 8), sensor_range_m=32)
    with caplog.at_level(logging.WARNING):
        source = open_source(build_predictor(then, training_settings(then)), Declared(**now), CPU)
    assert source.predictor.space.top_down.x_m == (-32, 32)
    assert advice in caplog.text and "flowsim train" in caplog.text if advice else not caplog.text
