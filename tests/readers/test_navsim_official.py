"""The official code, v1.1 or v2.2, run beside ours on the same files."""

import inspect
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import shapely
import torch
from support.openscene import CAMERAS, LOCATIONS, write_filter, write_sensors
from support.paths import CPU

from flowsim_gym import NavsimAgent, check_planner, load_planner, score_plans
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.open_loop import SHEETS
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.planners.lightning import export_planner
from flowsim_gym.readers.navsim.city import City
from flowsim_gym.readers.navsim.convert import convert_navsim
from flowsim_gym.readers.navsim.routes import find_course
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.courses import SCORED_HISTORY, scoring_window
from flowsim_gym.scenes.polyline import wrap
from flowsim_gym.scenes.sensors import SensorLog

pytestmark = [pytest.mark.navsim, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", params=["download", "town"])
def sample(request, tmp_path_factory):
    """Every Argoverse token, or every seventh of the town's, as both codes load them."""
    from support.official_data import Official

    root, logs = request.getfixturevalue(request.param)
    tokens = [frame["token"] for frames in logs.values() for frame in frames[:: 7 if request.param == "town" else 1]]
    chosen = write_filter(tmp_path_factory.mktemp("filter") / "split.yaml", tokens=tokens)
    store = convert_navsim(root, tmp_path_factory.mktemp("store"), chosen)
    return SimpleNamespace(root=root, store=store, official=Official(root, chosen))


def test_ego_states_commands_and_agents_equal_the_official_loaders(sample, planner):
    assert sorted(sample.store.tokens) == sorted(sample.official.loader.tokens)
    env = gym.make(
        "FlowSim-NavSim-v0", scenes=encode_store(sample.store, planner, CPU).store, source="copy", horizon_s=1
    )
    for token, (index, frame) in sample.store.tokens.items():
        scene, scenario = sample.store[index], sample.official.scenario(token)
        window, ego = scoring_window(scene, frame), scenario.initial_ego_state
        np.testing.assert_allclose(
            scene.ego[frame, :3] + np.append(scene.origin, 0), ego.rear_axle.serialize(), 0, 1e-4
        )
        if scene.anchors[frame]:
            given = sample.official.loader.get_agent_input_from_token(token).ego_statuses[-1]
            status = [*given.driving_command, *given.ego_velocity, *given.ego_acceleration]
            assert env.reset(options={"anchor": token})[0]["status"].tolist() == status
        for step in (0, 10):
            now = min(frame, SCORED_HISTORY) + step
            seen, objects = window.tracks[:, now, c.ANNOTATED] > 0, scenario.get_tracked_objects_at_iteration(step)
            assert seen.sum() == len(objects.tracked_objects)
            for each in objects.tracked_objects:
                apart = window.tracks[seen, now, :5] - [
                    *each.center.array - scene.origin,
                    each.center.heading,
                    *each.velocity.array,
                ]
                apart[:, c.HEADING] = wrap(apart[:, c.HEADING])
                assert np.abs(apart).max(1).min() < 1e-3
                size = window.bodies[seen][np.abs(apart).max(1).argmin(), :2]
                assert step or np.allclose(size, [each.box.length, each.box.width])


def test_routes_and_centre_lines_equal_the_official_ones(sample):
    for token, (index, frame) in sample.store.tokens.items():
        scene, cache = sample.store[index], sample.official.cache(token)
        window = scoring_window(scene, frame)
        line = shapely.LineString(window.centre_line[:, :2] + scene.origin)
        assert line.hausdorff_distance(cache.centerline.linestring) < 2e-3, token
        ours = window.polygons[window.polygons[:, c.LAYER] == c.ROUTE_LANE, :4] + np.tile(scene.origin, 2)
        road, near = cache.drivable_area_map, cache.ego_state.car_footprint.geometry.buffer(80)
        theirs = np.reshape([road[lane].bounds for lane in cache.route_lane_ids if lane in road.tokens], (-1, 4))
        apart = np.abs(ours[:, None] - theirs).max(2)
        unmatched = ours[apart.min(1, initial=1) > 2e-3]
        assert (apart.min(0, initial=1) < 2e-3).all() and not near.contains(shapely.box(*unmatched.T)).any(), token


def test_route_repair_equals_the_official_on_random_routes_and_poses(sample):
    city = City(sample.root / "maps" / LOCATIONS[0] / "9.1/map.gpkg")
    names, rng, repaired = {n: name for name, n in city.block_named.items()}, np.random.default_rng(0), 0
    for lane in rng.integers(len(city.lanes), size=150):
        walk = [city.block_of[lane]]
        while len(walk) < 16 and city.blocks[walk[-1]].onward:
            walk.append(int(rng.choice(city.blocks[walk[-1]].onward)))
        route = [block for block in walk[rng.integers(5) :] if rng.random() < 0.7] or walk
        place = rng.integers(len(centre := city.lanes[lane].centre) - 1)
        pose = np.array([*centre[place], np.arctan2(*(centre[place + 1] - centre[place])[::-1])])
        pose += rng.normal(0, [1, 1, 0.2]) * rng.choice([0.5, 5])
        course = find_course(city, route, pose)
        blocks, line = sample.official.course([names[block] for block in route], pose)
        assert [names[block] for block in dict.fromkeys(city.block_of[n] for n in course.route)] == blocks
        np.testing.assert_allclose(np.vstack([city.lanes[n].centre for n in course.line]), line, 0, 1e-6)
        repaired += course.route != course.logged
    assert repaired > 50


def test_parity_of_scores_on_converted_files(sample):
    official, tokens, rng = sample.official, list(sample.store.tokens), np.random.default_rng(0)
    human = np.array([official.loader.get_scene_from_token(token).get_future_trajectory(8).poses for token in tokens])
    plans = human[:, None] * np.array([1, 1.3, 0.5, 1, 1, 1.2])[:, None, None]
    plans[..., 2] = human[:, None, :, 2]
    bends = rng.normal(0, 0.015, (len(tokens), 3, 1))
    plans[:, 3:, :, 1] += bends * plans[:, 3:, :, 0] ** 2 / 2
    plans[:, 3:, :, 2] += np.arctan(bends * plans[:, 3:, :, 0])
    plans = plans.astype(np.float32)
    rows = [[official.score(token, plan) for plan in each] for token, each in zip(tokens, plans, strict=True)]
    given = score_plans(sample.store, tokens, plans, reference_progress_m=[official.reference_m(t) for t in tokens])
    columns = {ours: theirs for ours, theirs in SHEETS[official.metric].columns.items() if ours != "v2_ec"}
    for ours, theirs in columns.items():
        expected = np.array([[row[theirs] for row in each] for each in rows])
        differs = np.abs(given[ours] - expected) > 1e-3
        print(f"{theirs}: {differs.size - differs.sum()} of {differs.size} agree; {(expected < 1).sum()} are below 1")
        assert not differs.any(), [(tokens[a], b, given[ours][a, b], expected[a, b]) for a, b in np.argwhere(differs)]
    apart = score_plans(sample.store, tokens, plans)[official.metric] - expected
    print(f"with our own reference: {apart.mean():+.4f} on average, {np.abs(apart).mean():.4f} in absolute terms")
    assert np.abs(apart).mean() < 0.01


@pytest.fixture
def recorded(download, tmp_path):
    """One Argoverse token with all its sensors, and both codes' views of it."""
    from support.official_data import Official

    name, frames = list(download[1].items())[1]
    write_sensors(tmp_path, frames[5], cameras=CAMERAS)
    chosen, sensors = (
        write_filter(tmp_path / "split.yaml", [name], [frames[5]["token"]]),
        tmp_path / "sensor_blobs/trainval",
    )

    def agent_input(agent):
        loader = Official(download[0], chosen, sensors, agent.get_sensor_config()).loader
        return loader.get_agent_input_from_token(frames[5]["token"])

    return SimpleNamespace(
        store=convert_navsim(download[0], tmp_path / "store", chosen), sensors=sensors, input=agent_input
    )


def first_plan(recorded, planner):
    encode_store(recorded.store, planner, CPU, recorded.sensors)
    latent = torch.from_numpy(open_latents(recorded.store, planner).read(0, 5, 6)).float()
    scene = recorded.store[0]
    motion = scene.ego[5, [c.SPEED, c.SIDE_SPEED, c.ACCELERATION, c.SIDE_ACCELERATION]]
    status = torch.tensor([[*np.eye(4)[scene.recording.commands[5]], *motion]]).float()
    with torch.no_grad():
        return planner.plan(latent, status, {}, torch.Generator().manual_seed(0))[0][0].numpy()


@pytest.mark.parametrize("model", ["transfuser", "ltf"])
def test_the_official_agent_gives_our_plan_from_our_export(recorded, checkpoints, tmp_path, model):
    from support.official_data import official_agent

    planner = load_planner(checkpoints[model])
    untuned = first_plan(recorded, planner)
    for weight in planner.parameters():
        weight += 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    export_planner(planner, tmp_path / "tuned.ckpt")
    agent = official_agent(tmp_path / "tuned.ckpt", model == "ltf")
    if model == "ltf" and "self._config.latent" not in inspect.getsource(type(agent._transfuser_model)):
        pytest.skip("this version of NAVSIM cannot run Latent TransFuser")
    plan, features = (
        agent.compute_trajectory(recorded.input(agent)).poses,
        agent.get_feature_builders()[0].compute_features(recorded.input(agent)),
    )
    ours = planner.read_sensors(SensorLog(recorded.store[0], recorded.sensors), 5)
    assert (ours.pop("camera") / 255).equal(features["camera_feature"])
    assert all(value.equal(features[f"{name}_feature"]) for name, value in ours.items())
    print(f"plans are at most {np.abs(first_plan(recorded, planner) - plan).max():.1e} apart")
    np.testing.assert_allclose(first_plan(recorded, planner), plan, atol=2e-3)  # latents are stored as float16
    assert np.abs(untuned - plan).max() > 0.1


@torch.no_grad()
def test_an_agent_on_the_backbone_is_cut_with_nothing_stale(recorded, checkpoints, tmp_path):
    from support.official_data import official_agent

    agent = official_agent(checkpoints["transfuser"], False)
    adapted, ours = NavsimAgent(agent), load_planner(checkpoints["transfuser"])
    assert adapted.fingerprint == ours.fingerprint and adapted.sensors.keys() >= ours.sensors.keys()
    np.testing.assert_allclose(
        first_plan(recorded, adapted), agent.compute_trajectory(recorded.input(agent)).poses, atol=2e-3
    )
    other, status = torch.randn(2, 512, 8, 8), torch.rand(2, 8)
    expected = ours.decode(other, status, {}, None)[0]
    torch.testing.assert_close(adapted.decode(other, status, {}, None)[0], expected, atol=1e-4, rtol=1e-4)
    export_planner(adapted, tmp_path / "adapted.ckpt")
    assert load_planner(tmp_path / "adapted.ckpt").fingerprint == ours.fingerprint


def test_an_agent_passes_the_checker_unless_its_top_down_features_go_stale(recorded, download, checkpoints, tmp_path):
    from support.official_data import official_agent

    write_sensors(tmp_path, list(download[1].values())[1][6], cameras=CAMERAS)
    agent, left = official_agent(checkpoints["transfuser"], False), []
    report = check_planner(NavsimAgent(agent), recorded.store, recorded.sensors)
    assert {row["result"] for row in report["checks"]} == {"passed"}

    def encode(agent, features):
        left[:] = agent._transfuser_model._backbone(features["camera_feature"], features["lidar_feature"])
        return left[1]

    def decode(agent, latent, status):
        features = left[0].expand(len(latent), -1, -1, -1), latent, None
        with mock.patch.object(agent._transfuser_model._backbone, "forward", return_value=features):
            return agent({"camera_feature": latent, "lidar_feature": latent, "status_feature": status})

    with pytest.raises(InputError, match="nothing stale: segmentation"):
        check_planner(NavsimAgent(agent, encode, decode), recorded.store, recorded.sensors)


def test_any_agent_is_cut_by_two_functions_and_its_noise_is_the_envs(recorded, flowsim):
    Path("agent.py").write_text(
        "import torch, flowsim_gym\n"
        "from navsim.agents.ego_status_mlp_agent import EgoStatusMLPAgent\n"
        "from nuplan.planning.simulation.trajectory.trajectory_sampling import TrajectorySampling\n"
        "def make():\n"
        "    torch.manual_seed(0)\n"
        "    agent = EgoStatusMLPAgent(hidden_layer_dim=16, lr=0, trajectory_sampling=TrajectorySampling(8, 4))\n"
        "    encode = lambda agent, features: agent._mlp[:2](features['ego_status'].float()).view(-1, 4, 2, 2)\n"
        "    def decode(agent, latent, status):\n"
        "        return agent._mlp[2:](latent.flatten(1)).view(-1, 8, 3) + 1e-4 * torch.randn(8, 3)\n"
        "    return flowsim_gym.NavsimAgent(agent, encode, decode, (4, 2, 2), encoder=agent._mlp[0])\n"
    )
    planner = load_planner("agent.py:make")
    expected = planner.agent.compute_trajectory(recorded.input(planner.agent)).poses
    np.testing.assert_allclose(first_plan(recorded, planner), expected, atol=2e-3)
    assert (first_plan(recorded, planner) == first_plan(recorded, planner)).all()
    assert flowsim("score", recorded.store.path, "--planner", "agent.py:make")["scored"] == 1
    planner.agent._trajectory_sampling = SimpleNamespace(interval_length=0.1, num_poses=30)
    fine = NavsimAgent(planner.agent, print, lambda *_: torch.arange(1.0, 31)[None, :, None].expand(1, 30, 3))
    assert fine.poses == 6 and fine.plan(None, None, {}, None)[0][0, :, 0].tolist() == [5, 10, 15, 20, 25, 30]
    with pytest.raises(InputError, match="Give `encode` and `decode`"):
        NavsimAgent(planner.agent)
