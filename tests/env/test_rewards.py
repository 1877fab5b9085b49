import gymnasium as gym
import pytest
import torch
from support.roads import road_scene, store_of, straight

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.ends import ENDED_IN_COLLISION, ENDED_OFF_ROAD, ENDED_OUT_OF_RANGE
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.episodes import DRIVERS, play
from flowsim_gym.latent.predictor import CopyAnchor
from flowsim_gym.scenes import columns as c


def always(plan):
    return lambda engine: torch.tensor(plan, device=engine.device).expand(engine.num_envs, -1, -1)


def reckless(pace):
    """The expert, faster and right behind its leader."""
    style = torch.tensor([pace, 0, 0.3], dtype=torch.float64)
    return lambda engine: engine.simulator.expert_plans(style.repeat(engine.num_envs, 1).to(engine.device))


def colour_blind(engine):
    lights = engine.simulator.scene_batch.slots.padded.light_states
    true = lights.clone()
    lights.zero_()
    plans = engine.simulator.expert_plans()
    lights.copy_(true)
    return plans


class ShortRange(CopyAnchor):
    max_distance_m = 30.0


@pytest.fixture(scope="module")
def engine(store):
    return build_engine(Settings(store, source="copy"), 128)


@pytest.fixture(scope="module")
def expert(engine):
    return play(engine, DRIVERS["expert"], 128, 0)


CHEATS = {
    "standing still": always(straight(0)),
    "crashing at once": always(straight(15, -40)),
    "reversing": always(straight(-5)),
    "flooring it": always(straight(35)),
    "speeding along the route": reckless(2.0),
    "tailgating a little too fast": reckless(1.1),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_the_expert_beats(engine, expert, cheat):
    played = play(engine, CHEATS[cheat], 128, 0)
    assert expert.total_reward.mean() > played.total_reward.mean()
    if cheat == "crashing at once":
        assert ((played.end == ENDED_IN_COLLISION) | (played.end == ENDED_OFF_ROAD)).mean() > 0.9
        assert played.total_reward.mean() < play(engine, CHEATS["standing still"], 128, 0).total_reward.mean()


def test_leaving_the_predictors_range_on_purpose_does_not_pay(store, expert):
    engine = build_engine(Settings(store, source=ShortRange(), protocol="anchored"), 128)
    rushed, lawful = (play(engine, driver, 128, 0) for driver in (reckless(2.0), DRIVERS["expert"]))
    assert (rushed.end == ENDED_OUT_OF_RANGE).mean() > 0.5 and rushed.total_reward.mean() < lawful.total_reward.mean()
    left = lawful.end == ENDED_OUT_OF_RANGE
    assert 0 < lawful.total_reward[left].mean() < expert.total_reward[left].mean()


def test_running_a_red_light_earns_less_than_waiting(tmp_path, planner):
    engine = build_engine(Settings(store_of(tmp_path, [road_scene(red_at=25, frames=17)], planner), horizon_s=8), 1)
    assert play(engine, colour_blind, 1, 0).total_reward < 0 < play(engine, DRIVERS["expert"], 1, 0).total_reward


def first_infos(tmp_path, planner, scene, action, **keywords):
    env = gym.make("FlowSim-NavSim-v0", scenes=store_of(tmp_path, [scene], planner), source="copy", **keywords)
    env.reset(options={"scene": 0, "frame": 0})
    return env, env.step(action)[4]


def test_hard_cornering_at_a_steady_speed_is_uncomfortable(tmp_path, planner):
    scene, turn = road_scene(speed=12, y=-0.5), 12 / 15 * torch.arange(1, 9) * c.FRAME_S
    scene.ego[0, c.STEERING] = c.WHEELBASE_M / 15  # on a circle of 15 m, which NAVSIM's check would pass
    _, info = first_infos(tmp_path, planner, scene, torch.stack([15 * turn.sin(), 15 - 15 * turn.cos(), turn], 1))
    assert info["reward_comfort"] < -0.4


@pytest.mark.parametrize(("y", "penalised"), [(3.5, False), (7.0, True)])
def test_wrong_way_is_about_heading_and_not_about_the_route(tmp_path, planner, y, penalised):
    scene = road_scene(y=y)
    scene.anchors[:] = True
    _, info = first_infos(tmp_path, planner, scene, straight(10))
    assert (info["reward_wrong_way"] + info["reward_progress"] < 0) == penalised


def test_a_function_can_be_the_reward(tmp_path, planner):
    _, info = first_infos(tmp_path, planner, road_scene(), straight(10), reward=lambda step: 2 * step.progress_m)
    assert info["reward_custom"] == pytest.approx(10, abs=0.01)
