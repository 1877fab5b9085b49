import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from support.roads import straight

from flowsim_gym.env.ends import END_NAMES
from flowsim_gym.errors import InputError

ID = "FlowSim-NavSim-v0"


def assert_alike(ours, theirs):
    """Equal up to float32's dependence on the batch size, where Gymnasium's masks say that there is a value."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            mask = ... if isinstance(ours[key], dict) else ours.get(f"_{key}", ...)
            assert_alike(*((ours[key], theirs[key]) if mask is ... else (ours[key][mask], theirs[key][mask])))
    elif isinstance(ours, tuple) or (isinstance(ours, np.ndarray) and ours.dtype == object):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 if torch.cuda.is_available() else 1e-4)
    else:
        assert ours == theirs


@pytest.mark.parametrize("source", ["flowsim", "sensor"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_it_matches_sync_vector_env_over_single_envs(store, mode, source):
    keywords = {"scenes": store, "source": source, "horizon_s": (1, 4), "precision": "float32"}
    ours = gym.make_vec(ID, 4, autoreset_mode=mode, **keywords)
    theirs = SyncVectorEnv([lambda: gym.make(ID, **keywords)] * 4, autoreset_mode=mode)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    result, ends = ours.reset(seed=11), set()
    assert_alike(result, theirs.reset(seed=11))
    for _ in range(30):
        actions = ours.plan(result[0])
        actions[0] = straight(12, -20)
        result = ours.step(actions)
        assert_alike(result, theirs.step(actions))
        ends |= set(result[4].get("final_info", result[4])["end"])
        if mode is AutoresetMode.DISABLED and (done := result[2] | result[3]).any():
            result = ours.reset(options={"reset_mask": done})
            assert_alike(result, theirs.reset(options={"reset_mask": done}))
    assert {"horizon", "off_road"} <= ends


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_tensors_give_what_numpy_gives(store, mode):
    arrays, tensors = (gym.make_vec(ID, 33, scenes=store, tensors=flag, autoreset_mode=mode) for flag in (False, True))
    obs, tensor_obs = arrays.reset(seed=0)[0], tensors.reset(seed=0)[0]
    for _ in range(20):
        obs, *values, info = arrays.step(arrays.plan(obs))
        tensor_obs, *tensor_values, tensor_info = tensors.step(tensors.plan(tensor_obs))
        for array, tensor in zip([*obs.values(), *values], [*tensor_obs.values(), *tensor_values], strict=True):
            np.testing.assert_array_equal(array, tensor.cpu().numpy(), strict=True)
        assert [END_NAMES[code] for code in tensor_info["end"]] == list(info["end"])
        assert [store.names[index] for index in tensor_info["scene"]] == list(info["scene"])
        for env in np.flatnonzero(info.get("_final_obs", [])):
            np.testing.assert_array_equal(
                info["final_obs"][env]["latent"], tensor_info["final_obs"]["latent"][env].cpu()
            )


def test_returned_tensors_are_never_overwritten(store):
    envs = gym.make_vec(ID, 3, scenes=store, tensors=True, horizon_s=1)
    envs.reset(seed=0)
    obs, reward, terminated, truncated, info = envs.step(envs.expert_plan())
    kept = [*obs.values(), reward, terminated, truncated, *info.values()]
    copies = [tensor.clone() for tensor in kept]
    for _ in range(4):
        envs.step(envs.expert_plan())
    assert all(map(torch.equal, kept, copies))


def test_a_store_larger_than_the_pool_is_covered_reproducibly_and_rightly(store):
    envs = gym.make_vec(ID, 32, scenes=store, source="copy", pool_mb=6, horizon_s=(2, 8))
    speeds = {scene.name: scene.ego[:, 3] for scene in store}

    def run(steps):
        envs.reset(seed=4)
        infos = []
        for _ in range(steps):
            info = envs.step(envs.expert_plan())[4]
            infos.append(info)
            engine = envs.engine
            for env, (scene, frame) in enumerate(zip(info["scene"], info["frame"], strict=True)):
                assert (
                    engine.simulator.scene_batch.slots.padded.ego[engine.simulator.state.slot[env], frame, 3]
                    == speeds[scene][frame]
                )
        return infos

    first = run(260)
    assert len({scene for info in first for scene in info["scene"]}) == len(store) > envs.engine.pool_windows
    assert data_equivalence(first[:80], run(80), exact=True)
    assert set(envs.reset(options={"scene": 5})[1]["scene"]) == {store.names[5]}


@pytest.mark.parametrize("tensors", [False, True])
def test_a_nan_action_is_named_and_nobody_moves(store, tensors):
    envs = gym.make_vec(ID, 3, scenes=store, tensors=tensors, device="cpu")
    frames = envs.reset(seed=0)[1]["frame"]
    with pytest.raises(InputError, match=r"NaN or infinity for envs 1\. "):
        envs.step(np.stack([straight(1), straight(np.nan), straight(1)]))
    with pytest.raises(InputError, match=r"\(3, 8, 3\)"):
        envs.step(straight(1))
    assert (envs.step(envs.log_plan())[4]["frame"] == frames + 1).all()


def test_without_autoreset_an_ended_env_must_be_reset(store):
    envs = gym.make_vec(ID, 2, scenes=store, autoreset_mode="Disabled", horizon_s=0.5)
    envs.reset(seed=0)
    envs.step(envs.log_plan())
    with pytest.raises(ResetNeeded, match="reset_mask"):
        envs.step(envs.log_plan())


def test_gymnasiums_vector_wrappers_work(store):
    envs = RecordEpisodeStatistics(gym.make_vec(ID, 2, scenes=store, horizon_s=1))
    envs.reset(seed=0)
    results = [envs.step(envs.unwrapped.log_plan()) for _ in range(2)]
    np.testing.assert_allclose(results[1][4]["episode"]["r"], results[0][1] + results[1][1], atol=1e-6)


def test_single_envs_work_in_forked_processes(store):
    envs = gym.make_vec(ID, 2, vectorization_mode="async", scenes=store.path, device="cpu")
    try:
        envs.reset_async(seed=0)
        envs.reset_wait(timeout=60)
        envs.step_async(np.stack([straight(5)] * 2))
        assert (envs.step_wait(timeout=60)[4]["progress_m"] > 0).all()
    finally:
        envs.close(terminate=True)
