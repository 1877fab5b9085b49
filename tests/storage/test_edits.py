import gymnasium as gym
import numpy as np
import pytest
import torch
from support.conditions import build_conditions, sense_log
from support.paths import CPU
from support.roads import agent, road_scene, simulate, store_of, straight

from flowsim_gym import SceneEdit, save_edits, score_plans
from flowsim_gym.errors import InputError
from flowsim_gym.latent import scene_conditions as cond
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.training import train_predictor
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s

ID = "FlowSim-NavSim-v0"


@pytest.fixture(scope="module")
def log(tmp_path_factory, planner):
    return store_of(
        tmp_path_factory.mktemp("log"), [road_scene(agent(20, vx=10), agent(9, 3.5, vx=8, first=4))], planner
    )


def played(edit, frame):
    """x, y and vx of the agents that the simulator has at a frame, sorted."""
    agents = simulate(edit.scene(), frame=frame).state.agents[0]
    return sorted(agents[agents[:, s.PRESENT] > 0][:, [c.X, c.Y, c.VX]].round(decimals=3).tolist())


@pytest.mark.parametrize(
    ("change", "frame", "expected"),
    [
        (lambda edit: edit, 6, [[33, 3.5, 8], [50, 0, 10]]),
        (lambda edit: edit.remove(0), 6, [[33, 3.5, 8]]),
        (lambda edit: edit.move(0, ahead_m=5, left_m=7), 6, [[33, 3.5, 8], [55, 7, 10]]),
        (lambda edit: edit.retime(0, delay_s=1), 0, [[10, 0, 10]]),
        (lambda edit: edit.retime(1, delay_s=1.5), 6, [[50, 0, 10]]),
        (lambda edit: edit.retime(1, rate=0.5), 6, [[29, 3.5, 4], [50, 0, 10]]),
        (lambda edit: edit.set_trajectory(0, [45, 0, 0], first_frame=5), 6, [[33, 3.5, 8], [45, 0, 0]]),
        (lambda edit: edit.set_trajectory(0, [45, 0, 0], first_frame=5), 3, [[35, 0, 10]]),
        (
            lambda edit: edit.add([[70, 7, 3], [68, 7, 3]], "cyclist", first_frame=1).move(2),
            2,
            [[30, 0, 10], [68, 7, -4]],
        ),
    ],
)
def test_the_simulator_plays_the_edit(log, change, frame, expected):
    assert played(change(SceneEdit(log, 0)), frame) == expected


def test_source_frame_agents_come_from_the_unedited_log(log):
    scene = SceneEdit(log, 0).move(0, left_m=7).add([55, -2, 0]).remove(1).scene()
    anchor = Anchor(None, torch.tensor([2]))
    moved, added = build_conditions(simulate(scene, frame=6), anchor, cond.Layout()).agents[0, :2]
    assert (moved[:2].tolist(), moved[cond.THEN : cond.THEN + 2].tolist(), moved[cond.MATCHED]) == ([20, 7], [20, 0], 1)
    assert (added[:2].tolist(), added[cond.MATCHED]) == ([25, -2], 0)


def test_the_first_observation_is_predicted_only_where_the_edit_touches(log):
    edit = SceneEdit(log, 0).add([60, 3.5, 0], first_frame=8)
    plain, edited = gym.make(ID, scenes=log), gym.make_vec(ID, 1, scenes=edit)
    for frame, touched in [(7, False), (8, True)]:
        first, second = (env.reset(options={"scene": 0, "frame": frame})[0]["latent"] for env in (plain, edited))
        assert (np.abs(first - second).max() > 0.1) == touched


def test_traffic_and_scores_see_the_edit(log):
    blocked = SceneEdit(log, 0).add([38, 0, 0], first_frame=1).remove(0)
    assert [score_plans(scenes, [(0, 1)], [straight(10)])["v1_nc"][0] for scenes in (log, blocked)] == [1, 0]
    simulator = simulate(SceneEdit(log, 0).add([80, 3.5, 0]).scene(), reactive=True)
    for _ in range(24):
        simulator.step(torch.tensor(straight(10))[None])
    assert 65 < simulator.state.agents[0, 1, c.X] < 75.5


def test_saved_edits_keep_the_latents_and_can_be_edited_further(log, tmp_path):
    edit = SceneEdit(log, 0, "mine").move(0, left_m=7).add([90, -2, 0], "static").remove(1)
    saved = save_edits(tmp_path, [edit, SceneEdit(log, 0)])
    results = []
    for scenes in (edit, saved.path):
        env = gym.make(ID, scenes=scenes)
        env.reset(seed=0, options={"scene": "mine", "frame": 3})
        results.append(env.step(straight(10))[0]["latent"])
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(SceneEdit(saved, "mine").poses, edit.poses)


def test_encoding_and_training_see_only_the_log(log, tmp_path, planner):
    saved = save_edits(tmp_path / "edited", [SceneEdit(log, 0).move(0, left_m=7).remove(1).add([40, -2, 0])])
    assert torch.equal(sense_log(saved[0], range(25), CPU), sense_log(log[0], range(25), CPU))
    settings = training_settings(planner, steps=3, batch=8, width=16, blocks=1)
    losses = [train_predictor(store, planner, tmp_path / str(n), settings, CPU) for n, store in enumerate([log, saved])]
    assert losses[0] == losses[1]


def test_a_frame_is_no_anchor_while_an_edit_touches_the_ego_there(log, tmp_path):
    saved = save_edits(tmp_path, SceneEdit(log, 0).add([26.5, 0, 0]))
    assert np.flatnonzero(~saved.anchors[0]).tolist() == [5]
    assert SceneEdit(saved, 0).remove(2).scene().anchors.all()


def test_an_edited_agent_brakes_for_logged_ones(tmp_path):
    log = store_of(tmp_path, [road_scene(agent(20, vx=10), agent(70, 3.5))])
    simulator = simulate(SceneEdit(log, 0).move(0, left_m=3.5).scene(), reactive=True)
    for _ in range(20):
        simulator.step(torch.tensor(straight(10))[None])
    assert 55 < simulator.state.agents[0, 2, c.X] < 65.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda edit: edit.remove(2), "no agent 2"),
        (lambda edit: edit.remove(0).move(0, 1), "has been removed"),
        (lambda edit: edit.add([1, 2]), "x, y and heading"),
        (lambda edit: edit.add([1, 2, np.nan]), "finite"),
        (lambda edit: edit.add([4e6, 2, 0]), "origin"),
        (lambda edit: edit.add([50, 2500, 0]), "2,500 m from the route"),
        (lambda edit: edit.add([[50, 0, 0], [50, 20_000, 0]]), "20,000 m from the route"),
        (lambda edit: edit.move(0, left_m=2500), "off its map"),
        (lambda edit: edit.retime(0, delay_s=500), "off its map"),
        (lambda edit: edit.set_trajectory(0, [50, 2500, 0], first_frame=5), "off its map"),
        (lambda edit: edit.add([1, 2, 0], "truck"), "Unknown kind"),
        (lambda edit: edit.add([1, 2, 0], first_frame=25), "first_frame"),
        (lambda edit: edit.retime(0, rate=0), "above 0"),
    ],
)
def test_a_bad_edit_is_named(log, change, message):
    with pytest.raises(InputError, match=message):
        change(SceneEdit(log, 0))
