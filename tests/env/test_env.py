import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3 import PPO
from support.paths import ROOT
from support.roads import agent, road_scene, store_of, straight

from flowsim_gym.env.settings import Settings, read_settings
from flowsim_gym.errors import FlowSimError, InputError
from flowsim_gym.latent.predictor import CopyAnchor
from flowsim_gym.planners.compact_sparse import CompactSparse
from flowsim_gym.storage.latents import Latents

ID = "FlowSim-NavSim-v0"


@pytest.fixture
def env(store):
    return gym.make(ID, scenes=store.path)


def episode(env, action=None, **reset):
    obs, info = env.reset(**reset)
    steps = [(obs, 0.0, False, False, info)]
    while steps[-1][-1]["end"] is None:
        steps.append(env.step(env.unwrapped.plan(steps[-1][0]) if action is None else action))
    return steps


@pytest.mark.filterwarnings("ignore:.*normalized space")
@pytest.mark.parametrize("name", [ID, "FlowSim-NuScenes-v0"])
def test_gymnasiums_checker_passes(store, name):
    check_env(gym.make(name, scenes=store.path, render_mode="rgb_array").unwrapped)


def test_ppo_runs_as_is(env):
    model = PPO("MultiInputPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(64)
    assert len(model.ep_info_buffer) > 0


@pytest.mark.parametrize("source", ["flowsim", "sensor", "copy"])
def test_a_seed_reproduces_an_episode_exactly(store, source):
    env = gym.make(ID, scenes=store.path, source=source)
    first = episode(env, seed=3)
    assert not data_equivalence(first, episode(env), exact=True)
    assert data_equivalence(first, episode(env, seed=3), exact=True)
    assert data_equivalence(first, episode(pickle.loads(pickle.dumps(env)), seed=3), exact=True)


def test_two_envs_do_not_disturb_each_other_nor_torchs_generator(env, store):
    alone, other = episode(env, seed=1), gym.make(ID, scenes=store.path, planner=env.unwrapped.engine.planner)
    rng = torch.get_rng_state()
    obs, _ = env.reset(seed=1)
    for expected in alone[1:]:
        action = env.unwrapped.plan(obs)
        other.reset(seed=2)
        other.step(straight(3))
        obs, *rest = env.step(action)
        assert data_equivalence((obs, *rest), expected, exact=True)
    assert torch.equal(rng, torch.get_rng_state())


def test_what_was_returned_is_never_overwritten_and_changing_it_is_harmless(env):
    expected = copy.deepcopy(episode(env, straight(4), seed=5))
    kept = [env.reset(seed=5)[0], env.step(straight(4))[0]]
    episode(env, seed=6)
    assert data_equivalence(kept, [step[0] for step in expected[:2]], exact=True)
    for value in env.reset(seed=5)[0].values():
        value[:] = np.nan
    assert data_equivalence(env.step(straight(4)), expected[1], exact=True)


def test_a_reset_starts_from_the_logged_frames_own_latent(env, store, planner):
    obs, info = env.reset(options={"scene": store.names[4], "frame": 9, "horizon_s": 3})
    np.testing.assert_array_equal(obs["latent"], Latents(store, planner.fingerprint).read(4, 9, 10)[0])
    assert (info["scene"], info["frame"], obs["status"][4]) == (store.names[4], 9, store[4].ego[9, 3])


def test_horizons_vary_and_fit_the_log(env):
    infos = [env.reset(seed=seed)[1] for seed in range(120)]
    assert {info["horizon_s"] for info in infos} == set(np.arange(4, 8.5, 0.5))
    assert max(info["frame"] + 2 * info["horizon_s"] for info in infos) == 32
    assert len({info["scene"] for info in infos}) > 25


class ShortRange(CopyAnchor):
    max_distance_m = 22.0


@pytest.mark.parametrize(
    ("end", "terminal", "scene", "action", "keywords"),
    [
        ("horizon", False, {}, straight(10), {}),
        ("collision", True, {"agents": [agent(30)]}, straight(10), {}),
        ("off_road", True, {}, straight(10, -15), {}),
        ("struck", False, {"agents": [agent(-12, vx=10)]}, straight(0), {"traffic": "log"}),
        ("out_of_range", False, {}, straight(10), {"source": ShortRange(), "protocol": "anchored"}),
        ("out_of_range", False, {"x": 80, "speed": 1, "length": 130}, straight(14), {}),
    ],
)
def test_each_end_is_reported(tmp_path, planner, end, terminal, scene, action, keywords):
    store = store_of(tmp_path, [road_scene(*scene.pop("agents", []), **scene)], planner)
    steps = episode(gym.make(ID, scenes=store, **keywords), action, options={"scene": 0, "frame": 0, "horizon_s": 6})
    *_, terminated, truncated, info = steps[-1]
    assert (info["end"], terminated, truncated) == (end, terminal, not terminal)
    assert (len(steps) == 13) == (end == "horizon")
    assert all(
        step[1] == pytest.approx(sum(v for k, v in step[4].items() if k.startswith("reward_")), abs=1e-5)
        for step in steps
    )


def test_a_long_log_plays_from_any_frame(tmp_path, planner):
    env = gym.make(ID, scenes=store_of(tmp_path, [road_scene(agent(30, vx=10), frames=150, length=900)], planner))
    for frame in (0, 39, 40, 79, 109):
        info = episode(env, straight(10), options={"scene": 0, "frame": frame, "horizon_s": 20})[-1][-1]
        assert (info["end"], info["frame"]) == ("horizon", frame + 40)
        assert info["progress_m"] == pytest.approx(200, abs=0.1) and info["anchor_distance_m"] < 0.1


class Counting(CompactSparse):
    """Plans at a speed that counts its steps, with some noise."""

    def initial_state(self, batch, device):
        return {"steps": torch.zeros(batch, device=device)}

    def plan(self, latent, status, state, generator):
        speed = state["steps"] + 0.1 * torch.rand(len(latent), generator=generator, device=latent.device)
        return latent.new_tensor(straight(1.0)) * speed[:, None, None], {"steps": state["steps"] + 1}


def test_a_planners_memory_moves_on_with_steps_and_not_with_plans(store, planner):
    counting = Counting()
    counting.load_state_dict(planner.state_dict())
    env = gym.make(ID, scenes=store, planner=counting)
    for _ in range(2):
        obs, _ = env.reset(seed=0)
        for step in range(3):
            plan = env.unwrapped.plan(obs)
            assert int(plan[1, 0]) == step and np.array_equal(plan, env.unwrapped.plan(obs))
            obs, *_ = env.step(env.unwrapped.log_plan())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (straight(np.nan), "NaN"),
        (np.zeros((6, 3)), r"shape \(8, 3\), not \(6, 3\)"),
        ("left", "numbers"),
        (None, "shape"),
    ],
)
def test_a_bad_action_is_named_and_changes_nothing(env, action, message):
    expected = episode(env, straight(4), seed=0)[1]
    env.reset(seed=0)
    with pytest.raises(InputError, match=message):
        env.step(action)
    assert data_equivalence(env.step(straight(4).tolist()), expected, exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scene": "s7-0001"}, "Unknown scene 's7-0001'. Did you mean"),
        ({"scene": 99}, "no scene 99"),
        ({"frame": 3}, "needs the option 'scene'"),
        ({"scene": 0, "frame": 99}, "frame 99"),
        ({"scene": 0, "frame": 30}, "too long"),
        ({"horizon_s": 1.2}, "multiple of 0.5"),
        ({"horizon": 4}, "Did you mean 'horizon_s'"),
    ],
)
def test_a_bad_reset_is_named_and_the_episode_goes_on(env, options, message):
    expected = episode(env, straight(4), seed=0)[1]
    env.reset(seed=0)
    with pytest.raises(InputError, match=message):
        env.reset(options=options)
    assert data_equivalence(env.step(straight(4)), expected, exact=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trafic": "log"}, "Unknown keyword 'trafic'. Did you mean 'traffic'"),
        ({"traffic": "idm"}, "Unknown traffic"),
        ({"planner": "compact-spars"}, "Did you mean 'compact-sparse'"),
        ({"planner": "nowhere/planner.safetensors"}, "no planner file"),
        ({"source": "flow"}, "Unknown source"),
        ({"scenes": "nowhere"}, "no scene store"),
        ({"scenes": "builtin:val"}, "builtin:test"),
        ({"device": "tpu"}, "Unknown device"),
        ({"horizon_s": (8, 4)}, "horizon_s"),
        ({"horizon_s": 19}, "too long"),
        ({"reward": lambda step: 1.0}, "one value per env"),
        ({"config": "nowhere.toml"}, "no config file"),
    ],
)
def test_a_bad_keyword_is_named(store, keywords, message):
    with pytest.raises(FlowSimError, match=message):
        gym.make(ID, **{"scenes": store} | keywords).reset()


def test_stepping_past_the_end_is_refused(env):
    episode(env, seed=0)
    with pytest.raises(ResetNeeded, match="has ended"):
        env.step(straight(1))


def test_the_id_chooses_the_planner_unless_a_config_file_does(store):
    dense = gym.make("FlowSim-NuScenes-v0", scenes=store)
    assert dense.observation_space["latent"].shape == (16, 32, 32) and dense.action_space.shape == (6, 3)
    configured = gym.make_vec("FlowSim-NuScenes-v0", 2, scenes=store, config=ROOT / "envs/builtin.toml")
    assert configured.engine.planner.name == "compact-sparse"


def test_a_config_file_gives_keywords(tmp_path):
    assert read_settings(ROOT / "envs/builtin.toml", horizon_s=(4, 8)) == Settings()
    (tmp_path / "task.toml").write_text('scenes = "my störe"\ntraffic = "log"\n', "utf-8-sig", newline="\r\n")
    assert read_settings(tmp_path / "task.toml", horizon_s=2) == Settings(
        tmp_path / "my störe", traffic="log", horizon_s=2
    )


def test_a_reset_with_a_short_horizon_works_on_logs_too_short_for_the_usual_one(tmp_path, planner):
    env = gym.make(ID, scenes=store_of(tmp_path, [road_scene(frames=5)], planner), source="copy")
    assert env.reset(seed=0, options={"horizon_s": 1})[1]["horizon_s"] == 1
    with pytest.raises(InputError, match="too long"):
        env.reset()
