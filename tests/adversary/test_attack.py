import json
import shutil
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import shapely
from support.limits import assert_within_limits
from support.pages import read_page
from support.roads import agent, road_scene, store_of

from flowsim_gym import SceneEdit, open_scenes, save_edits
from flowsim_gym.adversary import attack as campaign
from flowsim_gym.adversary.kinds import KINDS, kinds_of
from flowsim_gym.adversary.search import Budget
from flowsim_gym.env.recorded_models import recall_model, record_model
from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import InputError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import box_corners
from flowsim_gym.scenes.scene import ego_boxes
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.storage.latents import Latents
from flowsim_gym.weights.format import WEIGHTS


@pytest.fixture(scope="module")
def attacked(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("attack") / "out"
    settings, budget = Settings(store, horizon_s=6.0), Budget(64, scenes=12, seed=3)
    report = campaign.attack(settings, out, budget, out.with_suffix(".mp4"), 1, html=out / "report.html")
    return out, report, json.loads((out / "attack.json").read_text())["cases"]


def test_most_scenes_yield_a_crash_and_the_report_adds_up(attacked):
    out, report, cases = attacked
    assert report["scenes"] == 12 == report["attacked"] + report["failures_without_attack"]
    assert len(cases) == report["kept"] == sum(row["kept"] for row in report["kinds"]) >= report["attacked"] / 2
    assert max(case["rollouts"] for case in cases) <= 64 and len(report["kinds"]) > 1
    assert all(case["failure_rate"] > 0.5 and case["detected"] in (True, False) for case in cases)
    assert len(imageio.imread(out.with_suffix(".mp4"))) > 12 and not Path(f"{out}.resume").exists()


def test_the_page_plays_the_hardest_crash_beside_its_escape(attacked):
    out, report, cases = attacked
    page, hardest = read_page(out / "report.html"), max(cases, key=lambda case: case["impact_mps"])
    ((title, (planner, _, expert)),) = page.clips.items()
    assert title.endswith(hardest["scene"]) and len(planner) == 2 * hardest["failure_s"] + 1
    assert planner[-1].endswith("At-fault collision") and expert[-1].endswith("Reached the horizon")
    assert sorted(row["scene"] for row in page.figures["crashes"]) == sorted(case["scene"] for case in cases)
    assert f"{len(cases)} of {report['attacked']} attacked" in page.text and len(open_scenes(out)) == len(cases)


def test_drive_replays_every_failure_and_every_escape(attacked, flowsim):
    out, _, cases = attacked
    planner, expert = (flowsim("drive", out, "--driver", driver) for driver in ("planner", "expert"))
    assert (planner["episodes"], planner["scenes_driven"], planner["seed"]) == (len(cases), len(cases), 3)
    assert planner["failure_rate"] == expert["success_rate"] == 1
    assert flowsim("drive", out, "--source", "sensor")["failure_rate"] >= 0.5
    assert "cover at most 6 s" in flowsim("drive", out, "--horizon-s", 8)


def test_the_env_plays_a_case_as_it_was_recorded(attacked):
    out, _, cases = attacked
    env = gym.make("FlowSim-NavSim-v0", scenes=out).unwrapped
    for case in cases[:3]:
        observation, info = env.reset(seed=3, options={"scene": case["scene"]})
        assert (info["frame"], info["horizon_s"]) == (case["frame"], 6)
        while not info["end"]:
            observation, *_, info = env.step(env.plan(observation))
        assert (info["frame"] - case["frame"]) / 2 == case["failure_s"]
        env.reset(seed=3, options={"scene": case["scene"]})
        for pose in case["escape"][1:]:
            env.step(env.expert_plan())
            assert env.engine.simulator.state.ego[0, :3].tolist() == pytest.approx(pose, abs=1e-6)


def test_adversaries_go_on_from_their_logs_within_the_limits_and_clear_of_the_escape(attacked, store):
    out, _, cases = attacked
    for case in cases:
        logged, edit = SceneEdit(store, case["scene"]), SceneEdit(open_scenes(out), case["scene"])
        number, first = case["agent"], case["frame"]
        track, body = edit.poses[number, first : first + 13], logged.logged.bodies[number]
        np.testing.assert_array_equal(np.delete(edit.poses, number, 0), np.delete(logged.poses, number, 0))
        np.testing.assert_array_equal(edit.poses[number, : first + 1], logged.poses[number, : first + 1])
        assert_within_limits(track, int(body[c.KIND]), 0)
        boxes = shapely.polygons(box_corners(track, body)), shapely.polygons(ego_boxes(np.array(case["escape"])))
        assert not shapely.intersects(*boxes).any()


def test_kinds_follow_from_what_the_agent_was_doing():
    agents = {
        "pedestrian": agent(30, -3, kind=c.PEDESTRIAN),
        "cyclist": agent(30, -1.8, 4, kind=c.CYCLIST),
        "oncoming": agent(60, 7, -9),
        "crossing": agent(40, -15, 0, 5),
        "rear_end": agent(20, 0.3, 9),
        "pull_out": agent(50, -2.2),
        "cut_in": agent(12, 3.5, 9),
    }
    kinds = kinds_of(cut_window(road_scene(*agents.values()), 0, 25), 0, np.arange(len(agents)))
    assert [KINDS[kind] for kind in kinds] == list(agents)


def test_a_killed_search_resumes_to_the_same_store(store, flowsim, monkeypatch):
    monkeypatch.setitem(campaign.ENVS, "cpu", 8)
    options, confirm, calls = ("--scenes", 4, "--rollouts", 24, "--device", "cpu"), campaign.GroupSearch.run, []

    def dying(search):
        calls.append(search.searches[0].scene)
        if len(calls) == 2:
            raise OSError("killed")
        confirm(search)

    whole = flowsim("attack", store.path, "whole", *options)
    monkeypatch.setattr(campaign.GroupSearch, "run", dying)
    assert "killed" in flowsim("attack", store.path, "out", *options) and not Path("out").exists()
    assert "other settings: {'seed': 0}" in flowsim("attack", store.path, "out", *options, "--seed", 1)
    assert flowsim("attack", store.path, "out", *options)["kept"] == whole["kept"] > 0
    assert len(calls) == 3 and calls[1] == calls[2] and open_scenes("out").identity == open_scenes("whole").identity
    assert "already exists" in flowsim("attack", store.path, "out", *options)


def test_an_added_agent_in_a_long_log_is_attacked_under_its_own_number(flowsim, planner):
    early = agent(30, 7, -5)
    scene = road_scene(early, frames=120, length=900)
    scene.bodies[0, c.LAST] = 3
    scene = type(scene)(**vars(scene) | {"tracks": scene.tracks[:4]})
    edit = SceneEdit(store_of(Path("road"), [scene], planner), 0).add([438, -3.2, 0], "pedestrian").start_at(80)
    save_edits("edited", edit)
    report = flowsim("attack", "edited", "out", "--traffic", "log")
    (case,) = json.loads(Path("out/attack.json").read_text())["cases"]
    assert (report["kept"], case["agent"], case["frame"], case["kind"]) == (1, 1, 80, "pedestrian")
    replayed = flowsim("drive", "out")
    assert (replayed["traffic"], replayed["failure_rate"]) == ("log", 1)


def test_a_replay_uses_the_models_that_were_attacked(flowsim, planner, monkeypatch):
    store_of(Path("road"), [road_scene(agent(38, -3.2, kind=c.PEDESTRIAN))], planner)
    mine, flow = Path("mine.safetensors").absolute(), Path("flow.safetensors").absolute()
    shutil.copy(WEIGHTS / "compact-sparse.safetensors", mine)
    shutil.copy(WEIGHTS / "compact-sparse-flowsim.safetensors", flow)
    assert flowsim("attack", "road", "out", "--planner", mine.name, "--source", flow.name)["kept"] == 1
    monkeypatch.chdir("road")
    again = flowsim("drive", "../out", "--against", "compact-sparse-rl")
    assert (again["planner"], again["source"], again["against_source"]) == (str(mine), str(flow), str(flow))
    assert gym.make("FlowSim-NuScenes-v0", scenes="../out").unwrapped.engine.planner.name == str(mine)
    shutil.copy(WEIGHTS / "compact-sparse-rl.safetensors", mine)
    assert "moved or changed. Give that or another as --planner" in flowsim("drive", "../out")
    assert flowsim("drive", "../out", "--planner", "compact-sparse")["source"] == str(flow)


@pytest.mark.parametrize("address", ["mine.py:make", "mine.py:make.ckpt", "worker.toml", "hf://some/one/last.ckpt"])
def test_a_store_never_has_code_run_or_a_file_fetched(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    for name in (Path(address).name, "weights.ckpt"):
        Path(name).touch()
    for note in (record_model(address, ()), record_model("weights.ckpt", ()) | {"name": address}):
        with pytest.raises(InputError, match="as --planner"):
            recall_model(note, "planner", (), "crashes")


def test_a_lone_encoded_anchor_keeps_the_room_that_its_store_gave_it(flowsim, planner):
    scenes = [road_scene(name="whole"), road_scene(agent(38, -3.2, kind=c.PEDESTRIAN), name="lone")]
    whole = Latents(store_of(Path("whole"), scenes, planner), planner.fingerprint)
    Latents(store_of(Path("part"), scenes), planner.fingerprint).write(
        lambda scene, frames: [(frames, whole.read(scene, 0, 25)[frames])],
        planner.latent_shape,
        planner.name,
        [np.ones(25, bool), np.arange(25) == 0],
    )
    assert flowsim("attack", "part", "out")["kept"] == 1
    assert flowsim("drive", "out")["failure_rate"] == 1


def test_a_second_attack_on_one_path_is_refused_before_its_search(flowsim, monkeypatch):
    searched = []

    def search(settings, out, budget, *_):
        searched.append(out)
        Path("out.resume").touch()
        campaign.attack(settings, out, budget)

    monkeypatch.setattr(campaign, "_search_and_write", search)
    assert "Another attack is writing out now" in flowsim("attack", "builtin:test", "out")
    assert [path.name for path in Path().iterdir()] == ["out.resume"]
    store_of(Path("out"), [road_scene()])
    assert "already exists" in flowsim("attack", "builtin:test", "out") and len(searched) == 1


def test_an_attack_that_keeps_nothing_writes_nothing(flowsim, planner):
    store_of(Path("empty"), [road_scene()], planner)
    report = flowsim("attack", "empty", "out", "--video", "out.mp4")
    assert (report["attacked"], report["kept"], report["out"]) == (1, 0, None) and not list(Path().glob("out*"))
    for options, message in [
        (("--source", "sensor"), "predicted latents"),
        (("--source", "copy"), "would hide the adversary"),
        (("--horizon-s", 2), "3.5 s or more"),
        (("--search", "randm"), "Did you mean 'random'"),
        (("--rollouts", 4), "Give more --rollouts"),
    ]:
        assert message in flowsim("attack", "empty", "out", *options)
