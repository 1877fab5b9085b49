"""Weighted mixtures of stores, in envs, in training and in the commands."""

import runpy
import shutil
import sys
import tarfile
from collections import Counter
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from support.kept_formats import FOLDER
from support.own_logs import CAMERA, CITY, boxes, ego
from support.paths import CPU, ROOT

from flowsim_gym import SceneEdit, make_scene, open_scenes, save_edits, save_scenes
from flowsim_gym.env.photographs import anchor_photograph
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import FlowSimError, InputError, MismatchError
from flowsim_gym.evaluation.pages import caveat_of
from flowsim_gym.imitation import dagger
from flowsim_gym.latent.checkpoints import load_predictor
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.pairs import Pairs, split_logs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.storage.attack_record import RECORD_KEY
from flowsim_gym.storage.edited import EditedStore, save_view
from flowsim_gym.storage.splits import trainable_scenes

ENV = "FlowSim-NavSim-v0"
GAPS_S = (-4.0, 4.0)


@pytest.fixture(scope="module")
def own(tmp_path_factory, planner):
    """Two logs: one with photographs and no map, and one at 10 Hz."""
    folder = tmp_path_factory.mktemp("mixed")
    Image.new("L", (64, 36), 99).save(folder / "grey.png")
    seen = make_scene("seen", ego(), boxes(200), None, sensor_files={"front": ["grey.png"] * 20}, rig={"front": CAMERA})
    fast = make_scene(
        "fast",
        ego(100, speed=1.6),
        boxes(200, frames=100),
        CITY,
        times_s=np.arange(100) / 10,
        sensor_files={"front": ["grey.png"] * 100},
    )
    store = save_scenes(folder / "own", [seen, fast], split="train", sensor_folder=folder)
    return encode_store(store, planner, CPU).store


@pytest.fixture(scope="module")
def crashes(tmp_path_factory, store):
    """Three scenes as an attack saves them: with their parent's names, one anchor each, and a horizon of 3 s."""
    frames = [int(store.anchors[index].argmax()) for index in range(3)]
    view = EditedStore(SceneEdit(store, n, store.names[n]).start_at(frames[n]).remove(0) for n in range(3))
    view.recipe[RECORD_KEY] = {"seed": 5, "settings": {"traffic": "log", "horizon_s": 3.0, "protocol": "anchored"}}
    return save_view(tmp_path_factory.mktemp("mixed") / "crashes", view)


def is_plausible(hits, share):
    return binomtest(int(np.sum(hits)), len(hits), share).pvalue > 1e-3


def test_text_lists_dicts_and_nested_mixtures_open_alike(store, own, crashes):
    weighted = open_scenes({store.path: 3, own: 1})
    assert weighted.weights.tolist() == [0.75, 0.25] and weighted.label == f"{store.path}=3,{own.label}=1"
    for text in (weighted.label, f"{store.path}=0.3, {own.path}=0.1", f"{store.path}=3,{own.path}"):
        assert open_scenes(text).identity == weighted.identity
    assert open_scenes([store, own]).identity == open_scenes(f"{store.path},{own.path}").identity != weighted.identity
    assert open_scenes([{store: 3, own: 1}, crashes]).weights.tolist() == [0.375, 0.125, 0.5]
    assert isinstance(open_scenes([SceneEdit(store, 0)]), EditedStore)


def test_a_store_with_a_comma_or_an_equals_sign_in_its_name_is_that_store(own, crashes, tmp_path):
    odd, plain = (shutil.copytree(own.path, tmp_path / name) for name in ("a=3,b=1", "rate=3"))
    assert open_scenes(str(odd)).identity == own.identity
    assert open_scenes(f"{plain},{crashes.path}=3").weights.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("weight", [0, -1, np.nan, np.inf, "3", None, True, 10**400])
def test_a_bad_weight_is_refused(own, crashes, weight):
    with pytest.raises(InputError, match=r"weight of .*own must be a positive number"):
        open_scenes({crashes: 1, own: weight})


def test_empty_repeated_and_mistyped_mixtures_are_refused(own, crashes, tmp_path):
    copy = shutil.copytree(own.path, tmp_path / "copy")
    for scenes, message in [
        ({}, "is empty"),
        ([], "is empty"),
        ([own, copy], "are the same store"),
        (f"{own.path},{own.path}", "repeated name"),
        (f"{own.path},", "empty or a repeated name"),
        (f"{own.path}=lots,{crashes.path}", "not 'lots'"),
        (f"{own.path},absent", "read as a mixture. There is no scene store"),
        ([own, 3], "Unknown scenes 3"),
    ]:
        with pytest.raises(FlowSimError, match=message):
            open_scenes(scenes)


@pytest.mark.parametrize("value", ['{"../b" = 3, a = 1}', '"../b=3,a=1"', '[{"../b" = 3, a = 1}]'])
def test_a_config_files_mixture_counts_from_the_file(own, crashes, tmp_path, value):
    shutil.copytree(own.path, tmp_path / "task/a")
    shutil.copytree(crashes.path, tmp_path / "b")
    (config := tmp_path / "task/task.toml").write_text(f"scenes = {value}")
    settings = read_settings(config)
    assert open_scenes(settings.scenes).identity == open_scenes({crashes: 3, own: 1}).identity
    assert settings.traffic == "reactive"  # and not what the crashes record
    config.write_text("scenes = {v1.0 = 3, a = 1}")
    with pytest.raises(InputError, match="in quotes"):
        read_settings(config)


def test_each_scene_keeps_its_own_data_and_gets_a_distinct_name(store, own, crashes, planner):
    mixed = open_scenes([store, own, crashes])
    latents = open_latents(mixed, planner)
    assert len(set(mixed.names)) == len(mixed) == 37 and mixed.origin == "generated and own"
    for name, member, index in [
        (f"{store.names[1]}@crashes", crashes, 1),
        (store.names[9], store, 9),
        ("fast", own, 1),
    ]:
        at = mixed.find(name)
        assert mixed[at].name == name and mixed.logs[at] == member.logs[index]
        assert np.array_equal(mixed[at].anchors, member[index].anchors)
        assert np.array_equal(latents.read(at, 2, 5), open_latents(member, planner).read(index, 2, 5))
    assert np.flatnonzero(~mixed.mapped).tolist() == [mixed.find("seen")]


def test_a_version_1_store_mixes_with_a_newer_one(own, tmp_path):
    with tarfile.open(FOLDER / "store-1-latents-1-weights-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    mixed = open_scenes([own, old := open_scenes(tmp_path / "edited")])
    assert mixed.edited and np.array_equal(mixed[2].tracks, old[0].tracks)
    assert np.array_equal(mixed.anchors[2], old.anchors[0])


def test_a_token_is_found_in_its_member_unless_two_have_it(own, tmp_path):
    scene = make_scene("listed", ego(), boxes(), CITY)
    tokens = np.array([f"t{frame}" for frame in range(20)], "S32")[:, None].view(np.uint8)
    listed = save_scenes(tmp_path, [replace(scene, recording=scene.recording._replace(tokens=tokens))], split="train")
    assert open_scenes([own, listed]).find_token("t4") == (2, 4)
    with pytest.raises(InputError, match="Several scenes"):
        open_scenes([listed, [SceneEdit(listed, 0)]]).find_token("t4")


def test_every_member_must_be_trainable_and_encoded(store, planner, tmp_path):
    test = save_scenes(tmp_path / "test", [make_scene("x", ego(), boxes(), CITY)], split="test")
    with pytest.raises(InputError, match=f"^{test.label} has .* 1 from the validation or test split"):
        trainable_scenes(open_scenes([store, test]), False)
    with pytest.raises(MismatchError, match=f"flowsim encode {test.label} "):
        open_latents(open_scenes([store, test]), planner)


@pytest.mark.parametrize("keywords", [{}, {"pool_mb": 0.01}, {"hazards": 5, "pool_mb": 2}])
def test_weights_are_the_shares_of_episodes(store, own, keywords):
    envs = gym.make_vec(ENV, 16, scenes={store: 1, own: 3}, source="copy", horizon_s=0.5, **keywords)
    envs.reset(seed=0)
    scenes = []
    for _ in range(140):
        _, _, terminated, truncated, info = envs.step(envs.expert_plan())
        scenes += [*info["scene"][terminated | truncated]]
    assert len(scenes) > 1000 and is_plausible(np.isin(scenes, own.names), 0.75)
    assert (envs.engine.pool_swaps > 0) == bool(keywords)


@pytest.mark.parametrize("weight", [1e-6, 1, 1e6])
def test_a_streaming_pool_always_holds_every_member_and_covers_every_window(store, own, crashes, planner, weight):
    dataset = Dataset(open_latents(open_scenes({store: weight, own: 1, crashes: 1}), planner))
    pool, seen = Pool(dataset, CPU, 1), set()
    pool.capacity = 8
    pool.stock(np.arange(len(dataset.spans)), seed=1, turn_steps=1)
    for _ in dataset.spans:
        windows, slots = zip(*pool.drawable.items(), strict=True)
        assert len(windows) == 4 and set(dataset.member_of[dataset.spans[list(windows), 0]]) == {0, 1, 2}
        assert np.array_equal(pool.scene_batch.get(slots[-1]).ego, dataset.load([windows[-1]], 0)[0].window.ego)
        seen |= set(windows)
        pool.tick()
    assert seen == set(range(len(dataset.spans)))


@pytest.mark.parametrize("pool_mb", [1000, 0.01])
def test_weights_are_the_shares_of_training_pairs(store, own, planner, pool_mb):
    frames = open_scenes({store: 1, own: 4}).all_frames
    assert len(frames) == len(store) + len(own.all_frames) > len(store) + len(own)
    pool = Pool(Dataset(open_latents(frames, planner), edits=False), CPU, pool_mb)
    pairs, members = Pairs(pool, frames.logs, GAPS_S, 64, seed=0), []
    for step in range(0, 3000, 100):
        slots = pairs.batch(step).simulator.state.slot.tolist()
        window_in = {slot: window for window, slot in pool.drawable.items()}
        members += [frames.member_of[pool.dataset.spans[window_in[slot], 0]] for slot in slots]
    assert is_plausible(members, 0.8)


def test_weights_are_the_shares_of_imitated_episodes(store, own):
    odds = dagger._window_odds(open_scenes({store: 1, own: 4}), np.ones(34, bool), CPU)
    assert odds[-2:].sum() == pytest.approx(0.8) and odds.sum() == pytest.approx(1)


def test_no_log_is_on_both_sides_of_the_split_and_each_member_is_trained_on(store, own, crashes, planner, tmp_path):
    renamed = save_edits(tmp_path / "edits", [SceneEdit(store, n, f"edit {n}").remove(0) for n in range(4, 12)])
    frames = open_scenes([store, own, crashes, renamed]).all_frames
    assert frames.logs[-8:] == store.names[4:12]
    for share in (0.3, 0.99):
        training, held_out = split_logs(open_latents(frames, planner), GAPS_S, share)
        assert sorted(training + held_out) == sorted(store.names + own.names) and held_out
        assert set(frames.member_of[np.isin(frames.logs, training)]) == {0, 1, 2, 3}


def test_crashes_cap_their_own_horizon_and_are_never_silently_left_out(store, crashes):
    envs = gym.make_vec(ENV, 64, scenes=[store, crashes], source="copy", horizon_s=(2, 8))
    of_crashes = np.array([name.endswith("@crashes") for name in envs.reset(seed=0)[1]["scene"]])
    horizons = envs.engine.specs.horizon.numpy()
    assert horizons[of_crashes].max() == 6 < horizons[~of_crashes].max()
    with pytest.raises(InputError, match=r"4 s is too long for .*crashes, whose"):
        envs.reset(options={"horizon_s": 4})


def test_pictures_reports_and_snapshots_follow_the_members(store, own):
    env, other = (gym.make(ENV, scenes={store: n, own: 1}, source="copy").unwrapped for n in (1, 2))
    for scene, grey in [("seen", True), (store.names[0], False)]:
        env.reset(seed=0, options={"scene": scene})
        assert (np.median(anchor_photograph(env.engine, 0, env.log_plan()).picture) == 99) == grey
    assert caveat_of(env.engine).startswith("Some of the scenes are generated")
    other.reset(seed=0)
    with pytest.raises(InputError, match="scenes"):
        other.restore_state(env.save_state())


def test_commands_take_a_mixture_or_say_why_not(store, own, flowsim):
    mixture = f"{store.path}=3,{own.path}=1"
    info = flowsim("info", mixture)
    assert [(row["share"], row["scenes"]) for row in info["stores"]] == [(0.75, 32), (0.25, 2)]
    assert Counter(row["store"] for row in info["latents"])[str(own.path)] == 1
    assert [row["encoded_frames"] for row in flowsim("encode", mixture)["stores"]] == [32 * 33, 40]
    driven = flowsim("drive", mixture, "--episodes", 8, "--source", "copy")
    assert (driven["scenes"], driven["origin"], driven["scenes_without_map"]) == (mixture, "generated and own", 1)
    assert flowsim("agreement", mixture, "--anchors", 4, "--only-on-log", "--source", "copy")["scenes"] == mixture
    assert flowsim("train", mixture, "predictor.safetensors", "--steps", 1)["training_logs"] == 26
    assert load_predictor("predictor.safetensors").training_logs.keys() == {"generated", "own"}
    assert "losses" in flowsim("imitate", mixture, "planner.safetensors", "--steps", 1)
    for command, *more in [("score",), ("check",), ("attack", "out"), ("encode", "--sensors", ".")]:
        assert "is a mixture of stores" in flowsim(command, mixture, *more)


def test_grpo_trains_on_a_mixture(store, crashes, monkeypatch, tmp_path):
    out = tmp_path / "tuned.safetensors"
    (config := tmp_path / "task.toml").write_text("horizon_s = 3")
    options = ["--scenes", f"{store.path}=3,{crashes.path}=1", "--config", config, "--source", "copy"]
    monkeypatch.setattr(sys, "argv", list(map(str, ["grpo", out, *options, "--envs", 8, "--batch", 8, "--steps", 64])))
    runpy.run_path(str(ROOT / "agents/grpo.py"), run_name="__main__")
    assert out.is_file()
