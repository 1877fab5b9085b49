import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from support.roads import road_scene, store_of

from flowsim_gym.errors import InputError, MismatchError

ID = "FlowSim-NavSim-v0"


def roll(env, steps=5):
    return [env.step(env.unwrapped.expert_plan()) for _ in range(steps)]


@pytest.mark.parametrize("keywords", [{}, {"source": "sensor", "reward": "epdms"}], ids=["default", "sensor-epdms"])
def test_a_restored_episode_goes_on_exactly_as_it_did(store, keywords):
    env = gym.make(ID, scenes=store, horizon_s=8, **keywords)
    env.reset(seed=2)
    obs, *_, info = roll(env, 3)[-1]
    saved = env.unwrapped.save_state()
    expected = roll(env)
    for state in (saved, saved, pickle.loads(pickle.dumps(saved))):
        env.reset()
        assert data_equivalence(env.unwrapped.restore_state(state), (obs, info), exact=True)
        assert data_equivalence(roll(env), expected, exact=True)


def test_one_moment_starts_many_rollouts_even_after_the_pool_has_moved_on(store):
    env, envs = gym.make(ID, scenes=store, horizon_s=8), gym.make_vec(ID, 3, scenes=store, pool_mb=1)
    env.reset(seed=2)
    roll(env, 3)
    saved = env.unwrapped.save_state()
    expected = roll(env)[-1]
    envs.reset(seed=0)
    for _ in range(70):
        envs.step(envs.log_plan())
    envs.restore_state(saved)
    obs, reward, *_, info = roll(envs)[-1]
    np.testing.assert_allclose(obs["latent"], [expected[0]["latent"]] * 3, atol=2e-3)
    np.testing.assert_allclose(reward, expected[1], atol=1e-3)
    assert set(info["scene"]) == {expected[4]["scene"]}


def test_forks_share_their_noise_unless_reseeded_and_part_ways_after_the_episode(store):
    envs = gym.make_vec(ID, 4, scenes=store, source="sensor", horizon_s=3)
    envs.reset(seed=0)
    before = roll(envs, 2)[-1][0]
    obs, _ = envs.fork([2, 2, 0, 0])
    np.testing.assert_array_equal(obs["latent"], before["latent"][[2, 2, 0, 0]])
    latent = roll(envs, 1)[-1][0]["latent"]
    np.testing.assert_allclose(latent[0], latent[1], atol=1e-4)
    envs.fork([0, 1, 2, 3], seed=5)
    results = roll(envs, 4)
    assert np.abs(results[0][0]["latent"][0] - results[0][0]["latent"][1]).max() > 0.05
    assert len({*zip(results[-1][4]["scene"], results[-1][4]["frame"], strict=True)}) == 4


def test_a_state_of_another_task_or_size_is_refused(store, tmp_path, planner):
    envs, other = (
        gym.make_vec(ID, 2, scenes=store),
        gym.make_vec(ID, 3, scenes=store_of(tmp_path, [road_scene()], planner)),
    )
    envs.reset(seed=0), other.reset(seed=0)
    with pytest.raises(InputError, match="Give `rows`"):
        envs.restore_state(other.save_state())
    with pytest.raises(MismatchError, match="other scenes"):
        envs.restore_state(other.save_state(), rows=[0, 1])
    for rows, seed in [([0, 2], None), ("a", None), ([0, 1], 1.5)]:
        with pytest.raises(InputError, match="whole number"):
            envs.fork(rows, seed)
    replay = gym.make_vec(ID, 2, scenes=store, traffic="log")
    replay.plan(replay.reset(seed=np.int64(0))[0])
    with pytest.raises(MismatchError, match="other traffic"):
        replay.restore_state(envs.save_state())
