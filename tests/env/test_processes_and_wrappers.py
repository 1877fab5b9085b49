import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

ID = "flowsim_gym:FlowSim-NavSim-v0"
PLAN = np.outer(np.arange(1, 9), [2.5, 0, 0]).astype(np.float32)
STEPS = 5  # through two ends


@pytest.fixture
def make(store):
    return partial(gym.make, ID, scenes=str(store.path), horizon_s=1, device="cpu")


def play(envs):
    """Observations, rewards and truncations of a Gymnasium vector env."""
    envs.reset(seed=3)
    steps = [envs.step(np.stack([PLAN] * envs.num_envs)) for _ in range(STEPS)]
    envs.close()
    return [(obs, reward, truncated) for obs, reward, _, truncated, _ in steps]


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=0, check_dtype=False)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_forks_of_a_process_that_has_used_threads_play_the_native_vector_envs_episodes(make, mode):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = play(gym.make_vec(ID, 2, autoreset_mode=mode, **make.keywords))
        envs = AsyncVectorEnv([make] * 2, context="fork", autoreset_mode=mode)
        envs.reset_async()
        envs.reset_wait(timeout=120)  # or a child that waits for its parent's threads would hang the tests
        assert_alike(play(envs), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_stable_baselines3s_subprocesses_play_the_episodes_of_this_process(make, method):
    def play(envs):
        envs.seed(3)
        envs.reset()
        steps = [envs.step(PLAN[None])[:3] for _ in range(STEPS)]
        envs.close()
        return steps

    assert_alike(play(SubprocVecEnv([make], method)), play(DummyVecEnv([make])))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_copy_of_a_vector_env_has_its_settings(make, duplicate):
    envs = gym.make_vec(ID, 2, traffic="log", **make.keywords)
    assert_alike(play(duplicate(envs)), play(envs))


def test_gymnasiums_usual_wrappers_stack(make):
    bare, env = make(), make()
    for wrapper in (
        wrappers.RecordEpisodeStatistics,
        partial(wrappers.TimeLimit, max_episode_steps=9),
        partial(wrappers.RescaleAction, min_action=np.float32(-1), max_action=np.float32(1)),
        wrappers.ClipAction,
        partial(wrappers.FilterObservation, filter_keys=["latent", "status"]),
        wrappers.FlattenObservation,
        wrappers.NormalizeObservation,
        wrappers.TimeAwareObservation,
        partial(wrappers.FrameStackObservation, stack_size=2),
        wrappers.NormalizeReward,
        wrappers.Autoreset,
    ):
        env = wrapper(env)
    bare.reset(seed=3), env.reset(seed=3)
    steps = [env.step(PLAN / bare.action_space.high) for _ in range(3)]
    assert all(obs in env.observation_space for obs, *_ in steps)
    assert steps[1][4]["episode"]["r"] == pytest.approx(bare.step(PLAN)[1] + bare.step(PLAN)[1], abs=1e-3)
    assert [step[4]["end"] for step in steps] == [None, "horizon", None]


def test_the_vector_wrappers_stack(make):
    bare, envs = (gym.make_vec(ID, 2, **make.keywords) for _ in range(2))
    for name in ("ClipAction", "FlattenObservation", "NormalizeObservation", "NormalizeReward", "DictInfoToList"):
        envs = getattr(wrappers.vector, name)(envs)
    bare.reset(seed=3), envs.reset(seed=3)
    for _ in range(STEPS):
        (obs, *_, infos), info = envs.step(np.stack([PLAN] * 2)), bare.step(np.stack([PLAN] * 2))[4]
        assert obs in envs.observation_space
        assert [(each["end"], each["progress_m"]) for each in infos] == list(
            zip(info["end"], info["progress_m"], strict=True)
        )
