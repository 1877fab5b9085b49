import re
from dataclasses import replace

import pytest
from support.own_logs import CITY, ego
from support.paths import CPU, encoded

from flowsim_gym import SceneEdit, make_scene, save_edits
from flowsim_gym.errors import InputError
from flowsim_gym.imitation import dagger
from flowsim_gym.imitation.settings import ImitationSettings
from flowsim_gym.latent import training
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.sb3 import make_ppo, make_vec_env
from flowsim_gym.storage.splits import NUSCENES_VAL_IN_MINI_TRAIN, check_trainable, trainable_scenes
from flowsim_gym.storage.writing import write_store
from flowsim_gym.tuning.program import TuningArgs
from flowsim_gym.weights.format import read_weights
from flowsim_gym.world.opening import open_scenes

HELD_OUT = ["val", "mini_val", "Validation", "test", "holdout", "held-out", "eval", "valid", "val_2024"]


@pytest.fixture(scope="module")
def scene():
    return make_scene("log", ego(), None, CITY)


def written(path, scene, origin, split, own_splits, **recipe):
    """A store of copies of a scene, with the names and the own splits in `own_splits`."""
    scenes = [replace(scene, name=name, split=own) for name, own in own_splits.items()]
    return write_store(
        path, list(own_splits), lambda at: [scenes[n] for n in at], origin=origin, split=split, recipe=recipe
    )


@pytest.mark.parametrize(
    ("origin", "split", "own", "recipe"),
    [
        *(("csv", name, None, {}) for name in ("drives", "latest", "interval", "warmup laps", "mini", "trainval")),
        ("own", "train", None, {}),
        ("csv", "train_val", "train", {}),
        ("av2", "train", None, {}),
        ("av2", "download", "train", {}),
        ("nuscenes", "mini", "mini_train", {}),
        ("nuscenes", "train_detect", None, {}),
        ("navsim", "trainval", "trainval", {}),
        ("navsim", "logs", None, {"filter": "navtrain"}),
        ("navsim", "train", "mini", {}),
    ],
)
def test_training_logs_and_a_users_own_are_trained_on(scene, tmp_path, origin, split, own, recipe):
    assert trainable_scenes(written(tmp_path, scene, origin, split, {"a": own}, **recipe), False).all()


@pytest.mark.parametrize(
    ("origin", "split", "own", "recipe"),
    [
        *(("csv", name, None, {}) for name in HELD_OUT),
        ("av2", "train", "test", {}),
        ("av2", "test", "train", {}),
        ("av2", "0015197d", "test", {}),
        ("navsim", "trainval", "trainval", {"filter": "navtest"}),
        ("navsim", "trainval", "trainval", {"filter": "warmup_two_stage"}),
    ],
)
def test_held_out_logs_and_their_edits_are_refused_unless_asked_for(scene, tmp_path, origin, split, own, recipe):
    store = written(tmp_path / "store", scene, origin, split, {"a": own}, **recipe)
    for each in (store, save_edits(tmp_path / "edits", SceneEdit(store, 0, "renamed"))):
        with pytest.raises(InputError, match=r"validation or test split.*--allow-test-split"):
            trainable_scenes(each, False)
        assert trainable_scenes(each, True).all()


@pytest.mark.parametrize(("origin", "split"), [("av2", "download"), ("nuscenes", "mini"), ("nuscenes", "trainval")])
def test_a_data_sets_logs_of_no_known_split_are_refused_with_the_upgrade_step(scene, tmp_path, origin, split):
    with pytest.raises(InputError, match=f"no known split.*flowsim convert {origin}"):
        trainable_scenes(written(tmp_path, scene, origin, split, {"a": None}), False)


def test_the_scenes_of_mini_train_that_are_in_nuscenes_val_are_left_out(scene, tmp_path):
    official = pytest.importorskip("nuscenes.utils.splits").create_splits_scenes()
    assert set(NUSCENES_VAL_IN_MINI_TRAIN) == set(official["mini_train"]) - set(official["train"])
    store = written(tmp_path, scene, "nuscenes", "mini_train", dict.fromkeys(official["mini_train"]))
    assert trainable_scenes(store, False).tolist() == [name not in official["val"] for name in store.names]


def test_every_trainer_leaves_out_or_refuses_the_held_out_logs_of_a_data_root(
    scene, planner, tmp_path, monkeypatch, capsys
):
    for name in ("SURVEYED_PAIRS", "VALIDATED_PAIRS"):
        monkeypatch.setattr(training, name, 4)
    own_splits = {"a": "val", "b": "train", "c": "test", "d": None}
    root = encoded(written(tmp_path / "root", scene, "av2", "download", own_splits))
    settings = training_settings(planner, steps=1, batch=4, width=8, salience_weight=0, validation_share=0.5)
    report = training.train_predictor(root, planner, tmp_path / "predictor", settings, CPU)
    assert [report[key] for key in ("training_logs", "validation_logs", "logs_left_out")] == [1, 0, 3]
    assert re.search("of 4 in all: 1 from .* 'val' and 1 from .* 'test' and 1 of no", capsys.readouterr().err)

    cut, cut_window = [], dagger.cut_window
    monkeypatch.setattr(dagger, "cut_window", lambda scene, *span: cut.append(scene.name) or cut_window(scene, *span))
    dagger.imitate(root, tmp_path / "planner", ImitationSettings(steps=1, batch=2), CPU)
    assert cut == ["b"]
    for kind in ("predictor", "planner"):
        assert read_weights(tmp_path / kind, kind)[0]["logs"] == {"av2": ["b"]}

    keywords = TuningArgs(out=tmp_path / "tuned", scenes=str(root.path), source="copy").env_keywords()
    venv = make_vec_env("FlowSim-NavSim-v0", 2, **keywords)
    assert set(venv.engine.anchors.all["scene"]) == {1}
    assert make_ppo(venv, n_steps=2, batch_size=2).learn(4).policy.planner.training_logs["av2"] == ["b"]
    with pytest.raises(InputError, match="--allow-test-split"):
        make_ppo(make_vec_env("FlowSim-NavSim-v0", 1, scenes=root, source="copy"))
    with pytest.raises(InputError, match=f"^{root.label} has logs that are not for training"):
        check_trainable(open_scenes([written(tmp_path / "own", scene, "own", "train", {"e": None}), root]), False)
