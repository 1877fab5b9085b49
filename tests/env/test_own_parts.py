"""A user's own traffic model, sensor and condition."""

import re
import runpy

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.paths import CPU, ROOT
from support.roads import agent, road_scene, store_of, straight

from flowsim_gym import Condition, Predictor, TrafficModel, check_planner
from flowsim_gym.errors import InputError, MismatchError
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.state import PRESENT

ID = "FlowSim-NavSim-v0"
EXAMPLE = ROOT / "examples/own_traffic.py"


class Drifting(TrafficModel):
    """Its agents go left by one metre more at each step, plus some noise. It keeps what it was last shown."""

    def __init__(self, noise_m=0.0):
        self.noise_m = noise_m

    def initial_state(self, envs, agents, device):
        return {"steps": torch.zeros(envs, agents, device=device)}

    def predict(self, view, state):
        self.view, moved = view, view.history[:, :, -1].clone()
        moved[..., c.Y] += state["steps"] + 1 + self.noise_m * view.uniform(moved.shape[1])
        return moved, {"steps": state["steps"] + 1}


def agents_of(envs):
    return envs.unwrapped.engine.simulator.state.agents.clone()


@pytest.fixture(scope="module")
def road(tmp_path_factory, planner):
    others = agent(60, 4, vx=6), agent(80, -6, kind=c.STATIC), agent(70, -3.2)
    return store_of(tmp_path_factory.mktemp("road"), [road_scene(*others)], planner)


def test_a_model_sees_the_logs_past_and_then_its_own_moves(road):
    env = gym.make(ID, scenes=road, source="copy", traffic=(model := Drifting()))
    env.reset(seed=0, options={"scene": 0, "frame": 2})
    env.step(straight(10))
    assert model.view.valid[0, 0].tolist() == [False, True, True, True]
    assert model.view.history[0, 0, :, c.X].tolist() == [0, 60, 63, 66]
    assert model.view.ego[0, 1:, c.X].tolist() == [0, 5, 10]
    env.step(straight(10))
    assert model.view.history[0, 0, :, :2].tolist() == [[60, 4], [63, 4], [66, 4], [66, 5]]
    assert agents_of(env)[0, :3, c.Y].tolist() == pytest.approx([7, -6, -0.2])  # the static object stays


def test_the_ego_collides_with_an_agent_where_the_model_has_put_it(road):
    class Blocking(Drifting):
        def predict(self, view, state):
            return view.history[:, :, -1] * torch.tensor([1, 0, 1, 0, 0]), state

    ends = []
    for traffic in ("reactive", Blocking()):
        env, info = gym.make(ID, scenes=road, source="copy", traffic=traffic), {"end": None}
        env.reset(seed=0, options={"scene": 0, "frame": 0, "horizon_s": 8})
        while info["end"] is None:
            info = env.step(straight(10))[-1]
        ends.append(info["end"])
    assert ends == ["horizon", "collision"]


def test_a_models_history_state_and_noise_are_forked_saved_and_reset(store):
    envs = gym.make_vec(ID, 3, scenes=store, source="copy", traffic=Drifting(noise_m=0.5))
    envs.reset(seed=0)

    def after_a_step():
        envs.step(envs.log_plan())
        return agents_of(envs)

    first, saved = after_a_step(), envs.save_state()
    expected = after_a_step()
    envs.restore_state(saved)
    envs.fork([1, 1, 1])
    assert after_a_step().equal(expected[[1, 1, 1]])
    envs.restore_state(saved, rows=[1, 1, 1], seed=4)
    assert not (apart := after_a_step())[0].equal(apart[1])
    envs.reset(seed=0)
    assert after_a_step().equal(first)
    plain = gym.make_vec(ID, 3, scenes=store, source="copy")
    plain.reset(seed=0)
    with pytest.raises(MismatchError, match="other traffic"):
        plain.restore_state(saved)


def test_a_model_goes_on_when_a_more_crowded_window_is_loaded(tmp_path, planner):
    crowd = [agent(30 + 8 * number, 7) for number in range(9)]
    scenes = store_of(tmp_path, [road_scene(agent(60, 4), name="few"), road_scene(*crowd, name="many")], planner)
    env, other = (gym.make(ID, scenes=scenes, source="copy", traffic=Drifting()).unwrapped for _ in range(2))
    env.reset(seed=0, options={"scene": "few", "frame": 0})
    env.step(straight(10))
    other.reset(seed=0, options={"scene": "many", "frame": 0})
    other.step(straight(10))
    assert agents_of(other)[0, :, c.Y].tolist() == [8] * 9
    other.restore_state(env.save_state())
    other.step(straight(10))
    assert agents_of(other)[0, 0, c.Y] == 7 and agents_of(other)[0, :, PRESENT].sum() == 1


@pytest.mark.parametrize(("spoil", "complaint"), [(lambda x: x[..., :3], "shape"), (lambda x: x / 0 * 0, "NaN")])
def test_a_bad_prediction_is_refused_and_nothing_moves(road, spoil, complaint):
    class Broken(Drifting):
        def predict(self, view, state):
            return spoil(view.history[:, :, -1]), state

    env = gym.make(ID, scenes=road, source="copy", traffic=Broken())
    env.reset(seed=0)
    before = agents_of(env)
    with pytest.raises(InputError, match=complaint):
        env.step(straight(10))
    assert agents_of(env).equal(before)


def test_drive_takes_the_examples_model_and_attack_refuses_it(store, flowsim):
    traffic = "--traffic", f"{EXAMPLE}:Dawdlers"
    own, usual = (flowsim("drive", store.path, "--episodes", 12, *given) for given in (traffic, ()))
    assert own["traffic"] == traffic[1] and own["return"] != usual["return"]
    assert "cannot record a traffic model" in flowsim("attack", store.path, "out", *traffic)
    assert "Did you mean 'reactive'" in flowsim("drive", store.path, "--traffic", "reactiv")


def test_the_examples_sensor_serves_the_checker_the_store_and_the_env(tmp_path):
    planner = runpy.run_path(str(ROOT / "examples/own_sensor.py"))["Cautious"]()
    scenes = store_of(tmp_path, [road_scene(agent(35), agent(10, 12))])
    check_planner(planner, scenes)
    encode_store(scenes, planner, CPU)
    env = gym.make(ID, scenes=scenes, planner=planner, source="sensor")
    logged_m = 60 * env.reset(seed=0, options={"scene": 0, "frame": 2})[0]["latent"][:, 0]
    assert logged_m[[0, 4, 8]] == pytest.approx([25, 12, 60], abs=0.02)
    assert 60 * env.step(straight(10))[0]["latent"][0, 0] == pytest.approx(20, abs=0.1)


def test_a_predictor_is_given_the_conditions_that_it_lists(store):
    class Speed(Condition):
        names = ("speed_mps",)

        def __call__(self, simulator, anchor, rows=None):
            return [simulator.state.ego[slice(None) if rows is None else rows, c.SPEED].float()]

    class Speedometer(Predictor):
        reads = (Speed(),)

        def predict(self, anchor, conditions, noise):
            assert conditions._fields == ("speed_mps",)
            return conditions.speed_mps[:, None, None, None].expand_as(anchor)

    envs = gym.make_vec(ID, 3, scenes=store, source=Speedometer())
    envs.reset(seed=0)
    observation = envs.step(envs.log_plan())[0]
    np.testing.assert_array_equal(observation["latent"][:, 5, 2, 2], observation["status"][:, 4])


def test_nothing_outside_the_env_package_touches_the_engines_internals():
    internals = re.compile(r"engine\._|flowsim_gym\.env\.(state|reset_sampler|failure_rates|frozen_planner)\b")
    files = [file for folder in ("flowsim_gym", "agents", "examples") for file in (ROOT / folder).rglob("*.py")]
    outside = [file for file in files if file.parent != ROOT / "flowsim_gym/env"]
    assert len(outside) > 100 and not [file for file in outside if internals.search(file.read_text("utf-8"))]
