import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.buffers import DictRolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from support.paths import CPU, ROOT
from support.roads import road_scene, store_of
from support.toys import Dawdler

import flowsim_gym
from flowsim_gym.errors import InputError
from flowsim_gym.sb3 import FlowSimVecEnv, LatentRolloutBuffer, PlannerPolicy, make_ppo, make_vec_env
from flowsim_gym.tuning import memory

ID = "FlowSim-NavSim-v0"


@pytest.mark.filterwarnings("ignore:.*(unconventional shape|symmetric and normalized|is an image|1D|CnnPolicy)")
@pytest.mark.parametrize("actions", ["plan", "residual"])
def test_sb3s_checker_passes(store, actions):
    check_env(gym.make(ID, scenes=store, actions=actions).unwrapped)


def test_the_native_vec_env_equals_sb3s_own_over_single_envs(store):
    given = {"scenes": store, "horizon_s": (1, 2), "device": "cpu"}
    native, dummy = FlowSimVecEnv(ID, 3, **given), DummyVecEnv([lambda: gym.make(ID, **given)] * 3)
    for venv in (native, dummy):
        venv.seed(5)
        venv.set_options([{}, {"scene": 4}, {}])
    obs, ends = native.reset(), set()
    np.testing.assert_array_equal(obs["latent"], dummy.reset()["latent"])
    assert native.reset_infos == dummy.reset_infos
    for _ in range(12):
        plans = native.plan(obs)
        plans[0, :, 0] = 15 * np.arange(1, 9)
        (obs, *ours, infos), (expected, *theirs, their_infos) = native.step(plans), dummy.step(plans)
        np.testing.assert_allclose(obs["latent"], expected["latent"], atol=1e-4)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        for info, other in zip(infos, their_infos, strict=True):
            if "terminal_observation" in other:
                np.testing.assert_allclose(
                    *(each.pop("terminal_observation")["latent"] for each in (info, other)), atol=1e-4
                )
                assert info.pop("is_success") == (other["end"] == "horizon")
                ends.add(info["TimeLimit.truncated"])
            assert info == pytest.approx(other, abs=1e-5)
    assert ends == {True, False}


def test_ppo_starts_as_the_planner_is_evaluated_and_loads_as_it_was_saved(store, tmp_path):
    venv, other = (flowsim_gym.sb3.make_vec_env(ID, num_envs=4, seed=0, scenes=store, device="cpu") for _ in range(2))
    model, obs = make_ppo(venv, n_steps=16, batch_size=32, seed=0), venv.reset()
    np.testing.assert_array_equal(model.predict(obs, deterministic=True)[0], venv.plan(obs))
    assert np.abs(model.predict(obs)[0] - venv.plan(obs)).max() > 0.1
    model.learn(128, callback := EvalCallback(other, n_eval_episodes=4, eval_freq=32, log_path=tmp_path, verbose=0))
    tuned = model.predict(obs, deterministic=True)[0]
    assert np.abs(tuned - venv.plan(obs)).max() > 1e-3 and len(model.ep_info_buffer) >= 4
    assert np.isfinite(callback.last_mean_reward) and len(callback.evaluations_successes[0]) == 4
    assert model.policy.planner.fingerprint == venv.engine.planner.fingerprint
    model.save(tmp_path / "model.zip")
    loaded = PPO.load(tmp_path / "model.zip", venv, device="cpu")
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], tuned)
    loaded.learn(64)


def test_the_return_rises(planner, tmp_path):
    road = store_of(tmp_path, [road_scene(speed=8)], planner)
    venv = make_vec_env(ID, 32, scenes=road, planner=Dawdler(), source="copy", horizon_s=4, device="cpu")
    model = make_ppo(venv, learning_rate=2e-3, n_steps=8, batch_size=64, ent_coef=0.0, seed=0)
    before = evaluate_policy(model, venv, 32)[0]
    assert evaluate_policy(model.learn(5000), venv, 32)[0] > 1.05 * before > 0


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_stock_algorithms_train_on_residual_actions(store, algorithm):
    venv = make_vec_env(ID, 4, scenes=store, source="copy", actions="residual", device="cpu")
    sizes = {"n_steps": 8, "n_epochs": 1} if algorithm is PPO else {"buffer_size": 100, "learning_starts": 16}
    model, obs = algorithm("MultiInputPolicy", venv, batch_size=16, seed=0, device="cpu", **sizes), venv.reset()
    before = model.predict(obs, deterministic=True)[0]
    assert before.shape == (4, 5) and (model.learn(32).predict(obs, deterministic=True)[0] != before).any()
    with pytest.raises(InputError, match="actions='plan'"):
        PPO(PlannerPolicy, venv, policy_kwargs={"planner": "compact-sparse"})


def test_the_buffer_gives_the_stock_ones_samples_and_refuses_what_cannot_fit():
    space = gym.spaces.Dict({"latent": gym.spaces.Box(0, 99, (2, 3, 3)), "status": gym.spaces.Box(0, 1, (8,))})
    actions, samples = gym.spaces.Box(-1, 1, (8, 3)), []
    for kind in (LatentRolloutBuffer, DictRolloutBuffer):
        buffer, rng = kind(5, space, actions, "cpu", n_envs=3), np.random.default_rng(0)
        for _ in range(5):
            obs = {"latent": rng.integers(99, size=(3, 2, 3, 3)).astype("f4"), "status": rng.random((3, 8))}
            buffer.add(obs, rng.random((3, 8, 3)), rng.random(3), np.zeros(3), torch.ones(3), torch.zeros(3))
        np.random.seed(0)  # noqa: NPY002, which is what SB3 shuffles with
        samples.append(list(buffer.get(4)))
    torch.testing.assert_close(*samples)
    huge = LatentRolloutBuffer(2048, space, actions, "cpu", 2048)
    with pytest.raises(InputError, match=r"would take 85,899\.3 GB.*Lower n_steps"):
        huge.add({"latent": np.broadcast_to(0, (2048, 256, 200, 200))})


def test_the_memory_check_heeds_a_limit_on_a_cgroup_above_the_process(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {"own": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "max\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    memory.check_room(1e8, CPU, "8 envs", "--envs")
    (tmp_path / "job/memory.max").write_text(f"{psutil.Process().memory_info().rss + 50_000_000}\n")
    with pytest.raises(InputError, match="Lower --envs"):
        memory.check_room(1e8, CPU, "8 envs", "--envs")


def test_the_policy_of_a_planner_from_a_file_is_saved_alone(store, tmp_path):
    venv = make_vec_env(
        ID, 2, scenes=store, source="copy", planner=f"{ROOT / 'tests/support/toys.py'}:Dawdler", device="cpu"
    )
    policy, obs = make_ppo(venv, n_steps=4, batch_size=8).learn(8).policy, venv.reset()
    policy.save(tmp_path / "policy.pt")
    loaded = PlannerPolicy.load(tmp_path / "policy.pt", "cpu")
    np.testing.assert_array_equal(*(each.predict(obs, deterministic=True)[0] for each in (loaded, policy)))


def test_what_would_wreck_the_planner_is_refused(store):
    venv = make_vec_env(ID, 2, scenes=store, source="copy", device="cpu")
    with pytest.raises(InputError, match="norm_obs=False"):
        make_ppo(VecNormalize(venv))
    with pytest.raises(InputError, match="use_rms_prop=False"):
        A2C(PlannerPolicy, venv, policy_kwargs={"planner": "compact-sparse"})
    model = A2C(PlannerPolicy, venv, use_rms_prop=False, seed=0, policy_kwargs={"planner": "compact-sparse"})
    model, obs = model.learn(10), venv.reset()
    assert 0 < np.abs(model.predict(obs, deterministic=True)[0] - venv.plan(obs)).max() < 3
