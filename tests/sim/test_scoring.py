"""What `score_plans` and the rewards made of it promise, beyond the recorded cases."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.roads import agent, road_scene, store_of, straight

from flowsim_gym import score_plans
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation import score as score_module
from flowsim_gym.evaluation.episodes import DRIVERS, play
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.scoring.comfort import extended_comfort
from flowsim_gym.sim.scoring.scorer import fit_length
from flowsim_gym.storage.store import Store

ID = "FlowSim-NavSim-v0"


def random_plans(rng, *shape):
    speeds, asides = rng.uniform(0, 14, shape).ravel(), rng.normal(0, 3, shape).ravel()
    return np.stack([*map(straight, speeds, asides)]).reshape(*shape, 8, 3)


def test_a_score_does_not_depend_on_the_batch_the_order_or_the_cache(store, monkeypatch):
    rng = np.random.default_rng(0)
    anchors, plans = rng.integers([0, 1], [len(store), 22], (12, 2)), random_plans(rng, 12, 5)
    together = score_plans(store.path, anchors, plans, previous_plans=plans[:, ::-1])
    assert 0.1 < together["pdms"].mean() < 0.9
    for row, column in rng.integers([12, 5], size=(8, 2)):
        alone = score_plans(store, anchors[[row]], plans[[row], column], previous_plans=plans[[row], 4 - column])
        assert {key: value[0] for key, value in alone.items()} == {k: v[row, column] for k, v in together.items()}
    monkeypatch.setattr(score_module, "KEPT_WINDOWS", 2)
    monkeypatch.setattr(score_module, "CHUNK_PLANS", {"cpu": 3, "cuda": 3})
    chunked = score_plans(Store(store.path), anchors, plans, previous_plans=plans[:, ::-1])
    np.testing.assert_equal(chunked, together)


def test_tensors_give_tensors_and_names_work_as_indices_do(store):
    plans = random_plans(np.random.default_rng(1), 2)
    arrays = score_plans(store, [(store.names[3], 4), (store.names[1], 9)], plans, device="cpu")
    tensors = score_plans(store, torch.tensor([[3, 4], [1, 9]]), torch.tensor(plans, requires_grad=True))
    np.testing.assert_equal({key: value.numpy() for key, value in tensors.items()}, arrays)
    assert arrays["pdms"].shape == (2,) and np.isnan(arrays["v2_ec"]).all()


def test_a_long_log_scores_alike_in_every_window(tmp_path):
    store = store_of(tmp_path, [road_scene(agent(40, vx=10), frames=150, length=1200)])
    plans = np.tile([straight(10), straight(22), straight(3)], (4, 1, 1, 1))
    scores = score_plans(store, [(0, frame) for frame in (5, 40, 79, 139)], plans)
    assert scores["v1_nc"][0].tolist() == [1, 0, 1]
    np.testing.assert_allclose(
        scores["epdms"], scores["epdms"][[0] * 4], atol=1e-3
    )  # the reference heeds the route's end


def test_a_short_plan_goes_on_at_its_final_speed_and_curvature():
    turn = 0.15 * torch.arange(1, 9)
    arc = torch.stack([30 * turn.sin(), 30 - 30 * turn.cos(), turn], 1)
    for poses in (1, 2, 6):
        torch.testing.assert_close(fit_length(arc[:poses]), arc, atol=1e-4, rtol=0)


def test_extended_comfort_counts_only_where_there_is_a_previous_plan(tmp_path):
    store, plans = store_of(tmp_path, [road_scene()]), np.stack([straight(10)] * 3)[None]
    previous = np.stack([straight(10), straight(2), straight(np.nan) + np.nan])[None]
    scores = score_plans(store, [(0, 5)], plans, previous_plans=previous)
    np.testing.assert_equal(scores["v2_ec"], [[1, 0, np.nan]])
    steady, jerky, first = scores["epdms"][0]
    assert (steady, jerky) == pytest.approx([(14 * first + 2) / 16, 14 * first / 16])


def test_parity_of_extended_comfort_with_the_official_function():
    official = pytest.importorskip("navsim.planning.simulation.planner.pdm_planner.scoring.pdm_comfort_metrics")
    if not hasattr(official, "ego_is_two_frame_extended_comfort"):
        pytest.skip("this NAVSIM is older than v2")
    rng, states, trails = np.random.default_rng(0), np.zeros((2, 2000, 41, 11)), torch.zeros(2, 2000, 41, 10).double()
    for theirs, ours, scale in [(2, c.HEADING, 0.004), (5, c.ACCELERATION, 0.25), (6, c.SIDE_ACCELERATION, 0.1)]:
        states[..., theirs] = (rng.normal(0, scale, (2, 2000, 41)) * rng.random((2000, 1))).cumsum(-1) + np.pi
        states[..., 2] = (states[..., 2] + np.pi) % (2 * np.pi) - np.pi
        trails[..., ours] = torch.from_numpy(states[..., theirs])
    expected = official.ego_is_two_frame_extended_comfort(states[0, :, :-5], states[1, :, 5:], np.arange(36) * 0.1)
    print(f"{expected.mean():.0%} of {len(expected)} cases are comfortable")
    assert 0.2 < expected.mean() < 0.8
    np.testing.assert_array_equal(extended_comfort(*trails), expected)


@pytest.mark.parametrize(
    ("anchors", "plans", "keywords", "message"),
    [
        ([(0, 23)], [straight(1)], {}, "needs 5 s of log"),
        ([(0, -1)], [straight(1)], {}, "Frame -1"),
        ([("nowhere", 3)], [straight(1)], {}, "Unknown scene"),
        ([(0, 1.5)], [straight(1)], {}, "whole numbers"),
        ([0, 3], [straight(1)], {}, "pairs"),
        ([(0, 3)], straight(1), {}, r"shape \(1, poses, 3\)"),
        ([(0, 3), (0, 4)], [straight(1), straight(np.nan)], {}, "NaN or infinity, first at anchor 1"),
        ([(0, 0)], [straight(1)], {"previous_plans": [straight(1)]}, "first frame"),
        ([(0, 3)], [straight(1)], {"reference_progress_m": [1, 2, 3]}, "reference_progress_m"),
    ],
)
def test_bad_input_is_named(store, anchors, plans, keywords, message):
    with pytest.raises(InputError, match=message):
        score_plans(store, anchors, plans, **keywords)


@pytest.mark.parametrize("reward", ["pdms", "epdms"])
def test_on_the_log_the_reward_is_the_plans_score(tmp_path, planner, reward):
    store = store_of(tmp_path, [road_scene(agent(60, vx=6), red_at=99)], planner)
    env = gym.make(ID, scenes=store, source="copy", reward=reward)
    env.reset(options={"scene": 0, "frame": 4})
    first, second = (env.step(straight(speed))[1] for speed in (10, 8))
    assert first == pytest.approx(score_plans(store, [(0, 4)], [straight(10)])[reward][0])
    assert second == pytest.approx(
        score_plans(store, [(0, 5)], [straight(8)], previous_plans=[straight(10)])[reward][0]
    )
    assert 0 < second < first


def test_the_human_filter_applies_only_at_the_anchor(tmp_path, planner):
    env = gym.make(ID, scenes=store_of(tmp_path, [road_scene(agent(35))], planner), source="copy", reward="epdms")
    env.reset(options={"scene": 0, "frame": 0})
    assert [env.step(straight(10))[4]["v2_nc"] for _ in range(2)] == [1, 0]


def test_scored_episodes_end_5_s_before_the_log(store):
    env = gym.make(ID, scenes=store, source="copy", reward="pdms")
    assert max((info := env.reset(seed=seed)[1])["frame"] + 2 * info["horizon_s"] for seed in range(60)) == 32 - 10
    with pytest.raises(InputError, match="looks ahead"):
        env.reset(options={"horizon_s": 12})


@pytest.mark.parametrize("reward", ["pdms", "epdms"])
def test_scores_favour_neither_standing_still_nor_ending_early(store, reward):
    engine = build_engine(Settings(store, source="copy", reward=reward), 64)
    expert = play(engine, DRIVERS["expert"], 64, 0).total_reward.mean()
    always_about_to_leave = straight(0)
    always_about_to_leave[:, 0] = 1.1 * (np.arange(1, 9) / 2 - 1.5).clip(0) ** 2
    for plan in (straight(0), straight(15, -40), always_about_to_leave):
        plans = torch.tensor(plan, device=engine.device).expand(64, -1, -1)
        assert expert > 1.2 * play(engine, lambda _, plans=plans: plans, 64, 0).total_reward.mean()


def test_calls_under_inference_mode_do_not_spoil_later_ones(store):
    fresh, env = Store(store.path), gym.make(ID, scenes=store, reward="pdms")
    results = []
    for inference, scenes in [(True, [0, 1]), (False, [1, 2])]:
        with torch.inference_mode(inference):
            results.append(score_plans(fresh, [(scene, 3) for scene in scenes], [straight(5)] * 2)["pdms"])
            env.reset(seed=scenes[0])
            env.unwrapped.restore_state(env.unwrapped.save_state())
            env.step(straight(5))
    assert results[0][1] == results[1][0]
