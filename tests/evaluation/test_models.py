"""Reports say which of their scenes trained each model, and how each predictor did against the baselines."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO
from support.own_logs import CITY, ego
from support.pages import read_page
from support.paths import CPU, encoded

from flowsim_gym import SceneEdit, agreement, load_planner, make_scene, save_edits, save_planner, save_scenes
from flowsim_gym.env.adversary_policy import load_adversary
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.models import describe_models, models_of
from flowsim_gym.latent import training
from flowsim_gym.latent.checkpoints import SHIPPED_PREDICTORS, load_predictor
from flowsim_gym.latent.predictor import CopyAnchor
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.sb3 import make_adversary_vec_env, make_ppo, make_vec_env, save_adversary
from flowsim_gym.weights.format import WEIGHTS, read_weights
from flowsim_gym.weights.training_logs import record_logs, scenes_among
from flowsim_gym.world.generator import BUILTIN, generate
from flowsim_gym.world.opening import open_scenes


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Two of the scenes that trained the shipped models."""
    return encoded(generate(tmp_path_factory.mktemp("seen"), 2, seed=0))


@pytest.fixture(scope="module")
def poor(store, planner, tmp_path_factory):
    """The path of a predictor that has had one update on `store`, and the report of that."""
    out = tmp_path_factory.mktemp("poor") / "poor.safetensors"
    settings = training_settings(planner, steps=1, batch=16, width=8, blocks=1, salience_weight=0)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SURVEYED_PAIRS", "VALIDATED_PAIRS"):
            patch.setattr(training, name, 32)
        return str(out), training.train_predictor(store, planner, out, settings, CPU)


def counts(report):
    return {row["model"]: (row["training_scenes"], row["scenes"]) for row in report["training_overlap"]}


def test_every_shipped_model_knows_its_scenes_and_generate_makes_others_by_default(seen, flowsim):
    for path in WEIGHTS.glob("*.safetensors"):
        logs = read_weights(path, "predictor" if path.stem in SHIPPED_PREDICTORS else "planner")[0]["logs"]
        assert len(logs["generated"]) == 4096 and scenes_among(seen, logs).all()
    assert flowsim("generate", "new", "--scenes", 1)["split"] == "train"
    assert open_scenes("new").recipe["seed"] not in [seed for seed, _ in BUILTIN.values()]


def test_every_report_counts_the_scenes_that_trained_its_models(seen, flowsim):
    reports = [
        flowsim("drive", seen.path, "--episodes", 12, "--horizon-s", 0.5, "--against", "compact-sparse-rl"),
        flowsim("score", seen.path),
        agreement(seen, horizons_s=[0.5], anchors=2, only_on_log=True),
        flowsim("attack", seen.path, "out", "--scenes", 1, "--rollouts", 16),
    ]
    assert [counts(report) for report in reports] == [
        dict.fromkeys(["compact-sparse", "flowsim", "compact-sparse-rl"], (2, 2)),
        {"compact-sparse": (2, 2)},
        dict.fromkeys(["compact-sparse", "flowsim"], (2, 2)),
        dict.fromkeys(["compact-sparse", "flowsim"], (1, 1)),
    ]
    assert all("scenes trained the planner compact-sparse." in report["warning"] for report in reports)
    for report in (reports[0], *reports[2:]):
        assert report["predictor_validation"][0]["verdict"].startswith("not compared with copying")


def test_new_scenes_get_no_warning_and_edits_and_mixtures_count_by_their_logs(store, seen, planner, poor, tmp_path):
    assert "warning" not in describe_models([("planner", planner)], store)
    edits = save_edits(tmp_path / "edits", [SceneEdit(seen, 1, "renamed").remove(0)])
    models = [("planner", planner), ("predictor", load_predictor(poor[0])), ("adversary", lambda views: views)]
    report = describe_models(models, open_scenes([store, edits]))
    assert counts(report) == {"compact-sparse": (1, 33), poor[0]: (24, 33), "custom": (None, 33)}


def test_a_users_logs_are_known_by_their_tracks_and_not_by_their_names(tmp_path):
    slow, fast, faster = (make_scene("0001", ego(speed=speed), None, CITY) for speed in (5, 6, 7))
    logs = record_logs(save_scenes(tmp_path / "a", [slow, replace(faster, name="long#1")], split="train"))
    scenes = [fast, replace(slow, name="train/0001"), replace(fast, name="long#2")]
    assert scenes_among(save_scenes(tmp_path / "b", scenes, split="test"), logs).tolist() == [False, True, True]


def test_a_tuned_planner_and_an_adversary_record_their_logs_and_their_bases(store, seen, tmp_path):
    model = make_ppo(make_vec_env("FlowSim-NavSim-v0", 1, scenes=store, source="copy"), n_steps=2, batch_size=2)
    model.save(tmp_path / "model.zip")
    save_planner(PPO.load(tmp_path / "model.zip").policy.planner, tuned := tmp_path / "tuned.safetensors")
    for planner in (load_planner(tuned), load_planner(weights=tuned)):
        assert scenes_among(open_scenes([store, seen]), planner.training_logs).all()

    foe = None
    for scenes in (seen, store):
        venv = make_adversary_vec_env(1, scenes=scenes, source="copy", ego="log")
        save_adversary(PPO("MlpPolicy", venv), path := tmp_path / f"{len(scenes)}.safetensors", began_as=foe)
        foe = load_adversary(path, CPU)
    engine = build_engine(Settings([store, seen], source="copy", adversary=path), 1)
    assert counts(describe_models(models_of(engine), engine.store)) == {"compact-sparse": (2, 34), str(path): (34, 34)}


def test_a_predictor_that_is_worse_than_copying_is_named_as_such(seen, poor, flowsim):
    path, trained = poor
    assert trained["validation"]["plan_ade_m"] > trained["validation"]["copy_plan_ade_m"] > 0
    given = ("--source", path, "--episodes", 2, "--horizon-s", 0.5, "--filmed", 1, "--report", "a.html")
    report, words = flowsim("drive", seen.path, *given), f"{path} is worse than copying"
    assert report["predictor_validation"] == [
        {"predictor": path, "verdict": "worse than copying", **trained["validation"]}
    ]
    assert "worse than copying" in trained["warning"] and words in report["warning"]
    page = read_page(Path("a.html")).text
    assert words in page and "scenes trained the planner compact-sparse." in page


def test_the_baselines_are_validated_on_the_predictors_own_pairs(store, planner, poor, monkeypatch):
    monkeypatch.setattr(training, "VALIDATED_PAIRS", 32)
    predictor = load_predictor(poor[0])
    monkeypatch.setattr(predictor, "predict", CopyAnchor().predict)
    _, held_out = training._split(open_latents(store, planner), planner, training_settings(planner, batch=16), CPU)
    errors = training._validate(predictor, planner, held_out)
    assert errors["latent"] == errors["copy_latent"] == pytest.approx(predictor.validation["copy_latent"])
    assert errors["plan_ade_m"] == errors["copy_plan_ade_m"] and not np.isclose(errors["latent"], errors["warp_latent"])
    for predictor.validation, verdict in [(errors, "no worse than copying"), ({}, "not validated")]:
        assert verdict in describe_models([("predictor", predictor)], store)["predictor_validation"][0]["verdict"]
