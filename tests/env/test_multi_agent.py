"""The multi-agent envs."""

import pickle

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import shapely
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.test import parallel_api_test, parallel_seed_test
from stable_baselines3 import PPO
from support.limits import assert_within_limits
from support.roads import agent, road_scene, simulate, store_of, straight

import flowsim_gym
from flowsim_gym.env.adversary_slots import adversary_views
from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import box_corners
from flowsim_gym.sim import state as s

ID, FIRST = "FlowSim-NavSim-v0", "adversary_0"


@pytest.fixture
def duel(tmp_path, planner):
    """Plays one road scene at a steady 10 m/s, and returns the adversary's summed reward terms and its last info."""

    def play(*agents, action, seat=0):
        store = store_of(tmp_path / str(len(list(tmp_path.iterdir()))), [road_scene(*agents)], planner)
        game = flowsim_gym.parallel_env(scenes=store, source="copy", traffic="log", attacked_share=1)
        game.reset(0, {"scene": 0, "frame": 0, "horizon_s": 5})
        assert game.engine.simulator.state.adversaries[0, 0, s.AGENT] == seat
        infos = []
        while FIRST in game.agents:
            _, rewards, terminated, _, info = game.step({"ego": straight(10), FIRST: action})
            terms = {key[7:]: value for key, value in info[FIRST].items() if key.startswith("reward_")}
            assert rewards[FIRST] == pytest.approx(sum(terms.values()), abs=1e-5)
            infos.append(terms)
        return {key: sum(each[key] for each in infos) for key in terms}, info[FIRST]["end"], terminated[FIRST]

    return play


@pytest.mark.filterwarnings("ignore:Unknown reset option")
@pytest.mark.filterwarnings("error:Live agent", "error:Agent was given")
@pytest.mark.parametrize(("adversaries", "ego"), [(1, "player"), (2, "planner"), (3, "log"), (4, "player")])
def test_pettingzoos_own_tests_pass(store, adversaries, ego):
    def make():
        return pettingzoo.make("parallel", ID, scenes=store.path, adversaries=adversaries, ego=ego)

    parallel_api_test(game := make(), 20)
    parallel_seed_test(make)
    observations, _ = pickle.loads(pickle.dumps(game)).reset(seed=0)
    assert len(observations) == adversaries + (ego == "player")
    assert all(game.observation_space(name).contains(seen) for name, seen in observations.items())


@pytest.mark.filterwarnings("ignore:Unknown reset option", "ignore:No agents present")
@pytest.mark.parametrize("ego", ["player", "planner"])
def test_seats_that_a_scene_cannot_fill_stay_empty(tmp_path, planner, ego):
    lone = road_scene(agent(40, 3.5, 8), agent(45, kind=c.STATIC, y=-2), name="lone")
    store = store_of(tmp_path, [road_scene(name="empty"), lone], planner)
    game = flowsim_gym.parallel_env(scenes=store, adversaries=4, ego=ego)
    parallel_api_test(game, 20)
    parallel_seed_test(lambda: flowsim_gym.parallel_env(scenes=store, adversaries=4, ego=ego))
    for scene, adversaries in [("empty", []), ("lone", [FIRST])]:
        assert list(game.reset(0, {"scene": scene, "frame": 0})[0]) == ["ego"] * (ego == "player") + adversaries


@pytest.mark.parametrize("keywords", [{"adversaries": 0}, {"adversaries": 2, "attacked_share": 0}])
def test_with_no_adversary_the_egos_episode_is_the_gymnasium_envs(store, keywords):
    env, game = gym.make(ID, scenes=store).unwrapped, flowsim_gym.parallel_env(scenes=store, **keywords)
    for seed in (0, None):
        result = env.reset(seed=seed)
        assert data_equivalence(result, tuple(part["ego"] for part in game.reset(seed)), exact=True)
        while game.agents:
            result = env.step(plan := env.plan(result[0]))
            assert data_equivalence(result, tuple(part["ego"] for part in game.step({"ego": plan})), exact=True)
        assert result[-1]["end"]


def test_any_actions_keep_to_the_limits_of_the_kind():
    starts = [(kind, speed) for kind, top in enumerate([26, 14, 3]) for speed in (0, 1, top / 2, top)] * 8
    simulator = simulate(
        *(road_scene(agent(50, 200, speed, kind=kind), speed=0) for kind, speed in starts), adversary_slots=1
    )
    simulator.take_over(torch.zeros(len(starts), 1, dtype=torch.int64))
    generator, poses = torch.Generator().manual_seed(0), [simulator.state.agents[:, 0, :3].clone()]
    actions = (3 * torch.randn(8, len(starts), 1, 2, generator=generator)).repeat_interleave(3, 0)
    for action in actions:
        simulator.step(torch.zeros(len(starts), 8, 3), actions=action)
        poses.append(simulator.state.agents[:, 0, :3].clone())
    peaks = [
        assert_within_limits(track, *start) for track, start in zip(torch.stack(poses, 1).numpy(), starts, strict=True)
    ]
    assert np.max(peaks, 0).min() > 0.9  # and each limit can be reached


def test_fouls_agree_with_shapely(store):
    game = flowsim_gym.parallel_vector_env(64, "log", scenes=store, source="copy", horizon_s=8)
    game.reset(seed=0)
    simulator, rng, seen = game.engine.simulator, np.random.default_rng(0), np.zeros(2, int)
    for _ in range(6):
        before = simulator.state.agents.clone().numpy()
        playing = game._playing()[:, 0].numpy()
        actions = torch.from_numpy(rng.uniform(-1, 1, (64, 1, 2)))
        game.engine.step(torch.from_numpy(game.log_plan()), None, actions)
        for env in np.flatnonzero(playing):
            window, adversary = (
                game.engine.simulator.scene_batch.get(simulator.state.slot[env]),
                simulator.state.adversaries[env, 0],
            )
            own, count = int(adversary[s.AGENT]), len(window.bodies)
            states = before[env, :count], simulator.state.agents[env, :count].numpy()
            boxes = [shapely.polygons(box_corners(each, window.bodies)) for each in states]
            then, now = (shapely.distance(each[own], each) for each in boxes)
            others = (states[0][:, s.PRESENT] * states[1][:, s.PRESENT] > 0) & (then > 0)
            if (now[others] == 0).any() or now[others].min() > 3:
                assert bool(adversary[s.HIT_OTHER]) == (now[others] == 0).any()
                seen[int(adversary[s.HIT_OTHER])] += 1
    assert seen.min() > 3


def test_rewards_pay_for_the_egos_failure_and_charge_for_fouls(duel):
    terms, end, terminated = duel(agent(25, 0, 10), action=[-0.7, 0])
    assert (end, terminated, terms["failure"], terms["ramming"]) == ("collision", True, 10, 0)
    assert terms["near_miss"] > 0.5 > 0 > terms["implausible"]
    terms, end, terminated = duel(agent(25, 0, 10), action=[0, 0])
    assert (end, terminated, sum(terms.values())) == ("horizon", False, 0)

    fouls = {
        "ramming": [(agent(-12, 0, 12), [1, 0]), (agent(60, 0, -14), [0, 0])],  # the second is head on
        "off_road": [(agent(25, 0, 10), [0, -0.5])],
        "hit_other": [(agent(25, 3.5, 10), agent(55, 3.5, kind=c.STATIC), [0, 0])],
    }
    for foul, cases in fouls.items():
        for *agents, action in cases:
            terms, _, terminated = duel(*agents, action=action)
            assert terminated and terms["failure"] == 0 and [name for name in fouls if terms[name]] == [foul]


def test_an_adversary_sees_the_ego_and_the_egos_latent_shows_it(tmp_path, planner):
    store = store_of(tmp_path, [road_scene(agent(22, 0, 10), agent(30, 60, kind=c.STATIC))], planner)
    games = flowsim_gym.parallel_vector_env(2, scenes=store, traffic="log")
    seen = games.reset(0, {"scene": 0, "frame": 0})[0][FIRST][0]
    assert seen[:7] == pytest.approx([1, 1, 0, 0, 0.9, 0.4, 1])
    assert seen[9:16] == pytest.approx([1, (c.AXLE_TO_CENTRE_M - 22) / 20, 0, 1, 0, 1, 0])
    for _ in range(3):
        observations, *_ = games.step({"ego": [straight(10)] * 2, FIRST: [[0, 0], [-1, 0]]})
    behind_steady, behind_braking = games.plan(observations["ego"])[:, -1, 0]
    assert behind_braking < behind_steady - 10


def test_a_batch_plays_the_single_games_and_restarts_them(store):
    keywords = {"scenes": store, "adversaries": 2, "ego": "planner"}
    batch, single = flowsim_gym.parallel_vector_env(3, **keywords), flowsim_gym.parallel_env(**keywords)
    batch.reset(seed=4), single.reset(seed=6)
    while single.agents:
        last, rewards, terminated, truncated, _ = single.step(dict.fromkeys(single.agents, (0.1, 0.02)))
        observations, *results, infos = batch.step(dict.fromkeys(batch.possible_agents, [(0.1, 0.02)] * 3))
        for name in last:
            assert infos[name]["final_obs"][2] == pytest.approx(last[name], abs=1e-3)
            assert [each[name][2] for each in results] == pytest.approx(
                [rewards[name], terminated[name], truncated[name]], abs=1e-3
            )
        assert infos[FIRST]["restarted"][2] == (not single.agents)
    assert observations[FIRST][2] == pytest.approx(single.reset()[0][FIRST], abs=1e-5)


def test_a_restored_game_goes_on_alike(store):
    game = flowsim_gym.parallel_env(scenes=store, ego="planner")
    game.reset(seed=1)
    saved, first = game.save_state(), game.step({FIRST: [0.5, 0.1]})
    game.restore_state(saved)
    assert data_equivalence(first, game.step({FIRST: [0.5, 0.1]}), exact=True)


def test_an_sb3_adversary_takes_its_best_agent_and_steers_alike_in_the_gymnasium_env(store, tmp_path):
    venv = flowsim_gym.sb3.make_adversary_vec_env(4, scenes=store, adversaries=2, source="copy", ego="log")
    model = PPO("MlpPolicy", venv, n_steps=20, batch_size=40, learning_rate=1e-2, seed=0).learn(160)
    assert venv.num_envs == 8 and len(model.ep_info_buffer) >= 8
    flowsim_gym.sb3.save_adversary(model, tmp_path / "foe.safetensors")
    env = gym.make(ID, scenes=store, adversary=tmp_path / "foe.safetensors").unwrapped
    game = flowsim_gym.parallel_env(scenes=store)
    crowd = flowsim_gym.parallel_env(scenes=store, adversaries=8)
    views = np.stack([seen for name, seen in crowd.reset(seed=3)[0].items() if name != "ego"])
    env.reset(seed=3)
    chosen = views[model.policy.predict_values(torch.from_numpy(views)).argmax()]
    assert len(views) > 1 and adversary_views(env.engine.simulator, env.engine.specs)[0, 0].numpy() == pytest.approx(
        chosen
    )
    game.reset(seed=3)
    observations, _ = game.restore_state(env.save_state())
    for _ in range(3):
        action = model.predict(observations[FIRST], deterministic=True)[0]
        observations = game.step({"ego": game.log_plan(), FIRST: action})[0]
        assert env.step(env.log_plan())[0]["latent"] == pytest.approx(observations["ego"]["latent"], abs=1e-3)
    torch.testing.assert_close(*(each.engine.simulator.state.adversaries for each in (env, game)), atol=1e-4, rtol=0)


def test_bad_input_is_refused_and_nothing_moves(store):
    game = flowsim_gym.parallel_env(scenes=store)
    with pytest.raises(ResetNeeded):
        game.step({})
    with pytest.warns(UserWarning, match="Did you mean 'horizon_s'"):
        frame = game.reset(0, {"horizon": 2})[1]["ego"]["frame"]
    plan = game.log_plan()
    for actions, message in [
        ({"ego": plan}, "an entry for each of ego, adversary_0"),
        ({"ego": plan, FIRST: [0, 0], "adversary_1": [0, 0]}, "Unknown agent"),
        ({"ego": plan, FIRST: [0, 0, 0]}, r"adversary_0 must have shape \(2,\)"),
        ({"ego": plan, FIRST: [0, np.nan]}, "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            game.step(actions)
    assert game.step({"ego": plan, FIRST: [0, 0]})[4]["ego"]["frame"] == frame + 1
    for keywords, message in [({"adversaries": 17}, "0 to 16"), ({"ego": "planer"}, "Did you mean 'planner'")]:
        with pytest.raises(InputError, match=message):
            flowsim_gym.parallel_env(scenes=store, **keywords)
    with pytest.raises(InputError, match="use parallel_env"):
        gym.make(ID, scenes=store, adversaries=1)
    env = gym.make(ID, scenes=store, adversary=lambda views: views[:, :2] * torch.nan).unwrapped
    with pytest.raises(InputError, match="adversary's actions hold NaN"):
        env.step(env.plan(env.reset(seed=0)[0]))


def test_without_the_ego_a_reset_always_has_a_player(tmp_path, planner):
    empty, busy = road_scene(name="empty"), road_scene(agent(30, 0, 8), name="busy")
    env = flowsim_gym.parallel_env(ego="log", scenes=store_of(tmp_path / "both", [empty, busy], planner))
    assert [env.reset(seed=seed)[1][FIRST]["scene"] for seed in range(12)] == ["busy"] * 12
    env = flowsim_gym.parallel_env(ego="log", scenes=store_of(tmp_path / "alone", [empty], planner))
    with pytest.raises(InputError, match="nobody plays"):
        env.reset(seed=0)
    assert env.agents == []
