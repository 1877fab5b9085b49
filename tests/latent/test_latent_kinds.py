import os
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support.conditions import Conditions, sense_log
from support.guests import SPECS, Parts
from support.paths import ROOT
from support.rigs import rigged_copy
from support.roads import CPU
from support.toys import Declared

import flowsim_gym
from flowsim_gym import Grid, Predictor, Tokens, Views, WorkerPlanner, check_planner
from flowsim_gym.errors import InputError, MismatchError
from flowsim_gym.latent import training
from flowsim_gym.latent.checkpoints import load_predictor
from flowsim_gym.latent.learned import build_predictor
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.scene_conditions import AGENT_FEATURES
from flowsim_gym.planners.base import latent_space
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.planners.latent_spec import LatentSpace

ID = "FlowSim-NavSim-v0"
GUESTS = ROOT / "tests/support/guests.py"
KEYS = {"tokens": ["latent"], "views": ["latent"], "two": ["latent_agents", "latent_bev"]}


@pytest.fixture(scope="module")
def scenes(store, tmp_path_factory):
    return rigged_copy(store, tmp_path_factory.mktemp("rigged") / "scenes", 12)


@pytest.fixture(scope="module", params=SPECS)
def task(request, scenes, tmp_path_factory):
    """The kind of latent, and the env's keywords for a planner that has it, with a briefly trained predictor."""
    planner, out = Parts(request.param), tmp_path_factory.mktemp("predictor") / "predictor.safetensors"
    encode_store(scenes, planner, CPU)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SURVEYED_PAIRS", "PROBED_PAIRS", "VALIDATED_PAIRS"):
            patch.setattr(training, name, 64)
        settings = training_settings(planner, steps=120, batch=16, width=32, blocks=1, learning_rate=1.5e-2)
        training.train_predictor(scenes, planner, out, settings, CPU)
    return request.param, {"scenes": scenes, "planner": planner, "source": out}


def test_a_token_or_two_part_planner_goes_from_check_to_drive(scenes, flowsim, tmp_path):
    (tmp_path / "mine.py").write_text(f"import runpy\ndef make(): return runpy.run_path({str(GUESTS)!r})['Parts']()")
    given = scenes.path, "--planner", "mine.py:make"
    assert "'agents': Tokens(count=5, width=9)" in flowsim("check", *given)["latent"]
    assert flowsim("encode", *given)["encoded_frames"] == 12 * 33
    trained = flowsim("train", given[0], "p.safetensors", *given[1:], "--steps", 2, "--batch", 256, "--width", 8)
    assert trained["architecture"] == "sparse, sparse"
    assert load_predictor("p.safetensors").space.parts == SPECS["two"]
    assert flowsim("drive", *given, "--source", "p.safetensors", "--episodes", 2, "--video", "v.mp4")["episodes"] == 2
    assert (tmp_path / "v.mp4").stat().st_size > 1000
    assert "agents" in flowsim("info", "p.safetensors")["latent"]


def test_each_kind_passes_the_checker_and_its_predictor_beats_copying(task):
    _, keywords = task
    assert {row["result"] for row in check_planner(keywords["planner"], keywords["scenes"])["checks"][:-1]} == {
        "passed"
    }
    report = flowsim_gym.agreement(*keywords.values(), horizons_s=[4], anchors=40, episodes=2, episode_s=1)
    l1 = {row["source"]: row["latent_l1"] for row in report["on_log"] if row["protocol"] == "anchored"}
    assert l1[str(keywords["source"])] < 0.9 * l1["copy"] and len(report["policies"]) == 10
    assert (l1["warp"] == l1["copy"]) == isinstance(keywords["planner"].latent_spec, Tokens)


def test_an_observation_holds_each_part_of_the_logged_latent_under_its_key(task):
    kind, keywords = task
    env = gym.make(ID, **keywords)
    check_env(env.unwrapped, skip_render_check=True)
    observation, _ = env.reset(seed=0, options={"scene": 3, "frame": 5})
    expected = keywords["planner"].encode({"bev": sense_log(keywords["scenes"][3], range(33), CPU)[5:6]})
    assert list(observation) == [*KEYS[kind], "status"]
    for key in KEYS[kind]:
        part = expected[key.removeprefix("latent_")] if kind == "two" else expected
        np.testing.assert_allclose(observation[key], part[0].detach(), atol=2e-3)
    plan = keywords["planner"].plan(expected, torch.tensor(observation["status"])[None], {}, None)[0]
    np.testing.assert_allclose(env.unwrapped.plan(observation), plan[0].detach(), atol=2e-3)


def test_forks_and_the_multi_agent_env_carry_every_part(task):
    kind, keywords = task
    envs = gym.make_vec(ID, 3, tensors=True, hazards=4, **keywords)
    envs.reset(seed=0)
    observation = envs.step(envs.plan(envs.fork([1, 1, 2])[0]))[0]
    for key in KEYS[kind]:
        torch.testing.assert_close(observation[key][0], observation[key][1])
        assert not torch.allclose(observation[key][0], observation[key][2])
    game = flowsim_gym.parallel_env(**keywords)
    ego = game.reset(seed=0)[0]["ego"]
    after = game.step(dict.fromkeys(game.agents, np.zeros(2)) | {"ego": game.plan(ego)})[0]
    assert after["ego"] in game.observation_space("ego")


def test_ppo_tunes_the_heads_and_keeps_the_latents_in_its_own_buffer(task):
    kind, keywords = task
    model = flowsim_gym.sb3.make_ppo(flowsim_gym.sb3.make_vec_env(ID, 4, 0, **keywords), n_steps=8, batch_size=16)
    model.learn(64)
    tuned, planner = model.policy.planner, keywords["planner"]
    assert tuned.fingerprint == planner.fingerprint and not tuned.head.weight.equal(planner.head.weight)
    assert list(model.rollout_buffer.observations) == ["status"]
    assert next(model.rollout_buffer.get(4)).observations.keys() == {*KEYS[kind], "status"}


def test_a_worker_gives_the_same_episode(task):
    kind, keywords = task
    there = WorkerPlanner(os.environ.get("WORKER_PYTHON", sys.executable), f"{GUESTS}:Parts", arguments={"kind": kind})
    plans = []
    for planner in (keywords["planner"], there):
        env = gym.make(ID, **keywords | {"planner": planner})
        plans.append(env.unwrapped.plan(env.step(env.unwrapped.plan(env.reset(seed=1)[0]))[0]))
    there.close()
    assert there.latent_spec == SPECS[kind]
    np.testing.assert_allclose(*plans, atol=1e-4)


@pytest.mark.parametrize("task", ["two"], indirect=True)
def test_an_attack_finds_crashes_of_a_two_part_planner_that_replay(task, flowsim):
    planner = "--planner", f"{GUESTS}:Parts"
    options = "--source", task[1]["source"], "--scenes", 6, "--rollouts", 32, "--horizon-s", 4
    assert flowsim("attack", task[1]["scenes"].path, "crashes", *planner, *options)["kept"] > 0
    assert flowsim("drive", "crashes", *planner)["failure_rate"] == 1


def test_ones_own_predictor_and_latents_made_elsewhere_come_as_dicts(scenes, tmp_path):
    class Halving(Predictor):
        def predict(self, anchor, conditions, noise):
            return {"bev": anchor["bev"] / 2, "agents": anchor["agents"] + 0 * noise["agents"]}

    planner = Parts()
    latents = encode_store(scenes, planner, CPU)
    env = gym.make(ID, scenes=scenes, planner=planner, source=Halving(), protocol="anchored")
    before = env.reset(seed=0)[0]
    after = env.step(env.unwrapped.log_plan())[0]
    np.testing.assert_array_equal(after["latent_bev"], before["latent_bev"] / 2)
    np.testing.assert_array_equal(after["latent_agents"], before["latent_agents"])

    (folder := tmp_path / scenes.names[0]).mkdir()
    for frame, latent in enumerate(torch.from_numpy(latents.read(0, 0, 33))):
        np.savez(folder / f"{frame}.npz", **latent_space(planner).unpack(latent[None]))
    rows = flowsim_gym.agreement(scenes, planner, tmp_path, horizons_s=[1])["on_log"]
    assert [row["latent_l1"] for row in rows if row["protocol"] == "given"] == [0]


@pytest.mark.parametrize(
    ("kind", "declared", "complaint"),
    [
        ("tokens", {"latent_spec": None, "latent_shape": (20, 32)}, r"latent_shape \(20, 32\).*flowsim_gym.Tokens"),
        ("tokens", {"latent_spec": None}, "latent_shape None"),
        ("tokens", {"latent_spec": Tokens(32, 20)}, r"shape \(1, 20, 32\).*Tokens\(count=32, width=20\)"),
        ("tokens", {"latent_spec": {"a": Tokens(20, 32)}}, "returned a Tensor"),
        ("tokens", {"latent_spec": (20, 32)}, "must be a Grid, Views or Tokens"),
        ("tokens", {"latent_shape": (1, 20, 32)}, "declares both"),
        (
            "two",
            {"latent_spec": SPECS["two"] | {"bev": Grid(6, 7, 4)}},
            r"the part 'bev' with the shape \(1, 6, 4, 7\)",
        ),
        ("two", {"latent_spec": {"bev": SPECS["two"]["bev"]}}, "returned a dict of .*'agents'"),
        ("two", {"latent_spec": {"a b": Tokens(1, 1)}}, "cannot be called 'a b'"),
        ("views", {"latent_spec": Views(("front", "rear"), 5, 3, 6)}, "camera 'rear'.*only that of 'front', 'left'"),
        ("views", {"sensor_range_m": 0}, "sensor_range_m must be"),
    ],
)
def test_a_latent_that_does_not_fit_its_declaration_is_refused_by_name(scenes, kind, declared, complaint):
    class Misdeclared(Parts):
        def encode(self, sensors):
            return Parts(kind).encode(sensors)

        def decode(self, *arguments):
            return Parts(kind).decode(*arguments)

    planner = Misdeclared(kind)
    vars(planner).update(declared)
    with pytest.raises(InputError, match=complaint):
        check_planner(planner, scenes)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Grid(1, 8, 8, x_m=(32, 0)),
        lambda: Grid(1, 8, 8, y_m=32),
        lambda: Tokens(0, 8),
        lambda: Tokens(4, 8.0),
        lambda: Views("front", 1, 4, 4),
        lambda: Views(("front",), 1, 4, 4, crop=(0, 100, 640, 360)),
        lambda: Views(("a", "b", "c"), 1, 4, 4, crop=[(0, 0, 1, 1)] * 2),
    ],
)
def test_an_impossible_declaration_is_refused_at_once(declare):
    with pytest.raises(InputError, match="must be"):
        declare()


def test_a_predictor_or_latents_of_another_form_are_refused(task, monkeypatch):
    _, keywords = task
    monkeypatch.setattr(keywords["planner"], "latent_spec", Tokens(3, 3))
    with pytest.raises(MismatchError, match="was trained for"):
        gym.make(ID, **keywords)
    with pytest.raises(MismatchError, match="but had the shape"):
        open_latents(keywords["scenes"], keywords["planner"])


@pytest.mark.parametrize("spec", [*SPECS.values(), {"one": Views(("a", "b"), 2, 3, 4, [(0, 0, 1, 1), (0.5, 0, 1, 1)])}])
def test_every_form_of_a_latent_converts_back_to_the_same_values(spec):
    space = LatentSpace.from_json(LatentSpace(spec).to_json())
    packed = torch.randn(3, *space.shape)
    images = space.as_images(space.unpack(packed))
    assert space.spec == spec and [image.shape[1:] for image in images] == [p.image_shape for p in space.parts.values()]
    assert space.pack(space.from_images(images), "It").equal(packed)
    assert space.pack(space.from_observation(space.to_observation(packed)), "It").equal(packed)


def test_a_token_predictor_has_no_notion_of_neighbours():
    planner = Declared(latent_spec=Tokens(300, 8))
    predictor, order = build_predictor(planner, training_settings(planner)), torch.randperm(300)
    (pixels, _, agents), anchor, noise = predictor.layout, torch.randn(1, 300, 8), torch.randn(1, 300, 8)
    given = Conditions(torch.rand(1, pixels, pixels, 10), torch.rand(1, agents, AGENT_FEATURES), torch.rand(1, 7))
    expected = predictor.predict(anchor, given, noise)[:, order]
    predictor.networks[0].positions.data = predictor.networks[0].positions[order]
    torch.testing.assert_close(predictor.predict(anchor[:, order], given, noise[:, order]), expected)
    with pytest.raises(InputError, match="would take tokens for a map"):
        training_settings(planner, architecture="dense")
