"""From a download to closed loop, with sensors for only some frames."""

import csv
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.openscene import write_filter, write_log, write_sensors
from support.paths import CPU, ROOT
from support.roads import road_scene, store_of

from flowsim_gym import Planner, load_planner
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import InputError
from flowsim_gym.latent import training
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.pairs import Pairs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.planners.transfuser import features
from flowsim_gym.readers.navsim.convert import convert_navsim

ID = "FlowSim-NavSim-v0"


@pytest.mark.shared
def test_four_commands_take_the_full_size_model_to_closed_loop(download, checkpoints, flowsim, monkeypatch):
    for name in ("SURVEYED_PAIRS", "PROBED_PAIRS", "VALIDATED_PAIRS"):
        monkeypatch.setattr(training, name, 4)
    logs = dict(list(download[1].items())[1:3])
    for frames in logs.values():
        for frame in (0, 3, 4, 7):
            write_sensors(Path("sensors"), frames[frame])
    chosen = write_filter(Path("split.yaml"), logs, [frames[n]["token"] for frames in logs.values() for n in (3, 4, 5)])
    planner, sensors = ("--planner", checkpoints["transfuser"]), ("--sensors", "sensors/sensor_blobs/trainval")

    assert flowsim("convert", "navsim", download[0], "store", "--filter", chosen)["tokens"] == 6
    assert "--sensors" in flowsim("encode", "store", *planner)
    report = flowsim("encode", "store", *planner, *sensors)
    assert (report["encoded_frames"], report["tokens_without_sensors"]) == (8, 2)
    assert report["first_missing_file"].endswith(next(iter(logs.values()))[5]["token"] + ".jpg")
    trained = flowsim("train", "store", "flowsim.safetensors", *planner, "--steps", 2, "--batch", 4)
    assert trained["parameters"] > 5e6 and trained["gaps_s"] == [-3.5, 3.5] and trained["validation"]["plan_ade_m"] > 0
    assert (
        flowsim("info", "flowsim.safetensors")["encoder"] == flowsim("info", planner[1])["encoder"] == report["encoder"]
    )
    driven = flowsim("drive", "store", *planner, "--source", "flowsim.safetensors", "--episodes", 4, "--horizon-s", 2)
    assert sum(driven["ends"].values()) == 4 and driven["origin"] == "navsim"

    flowsim("export", planner[1], "exported.ckpt")
    scored = flowsim("score", "store", "--planner", "exported.ckpt", "--csv", "scores.csv", "--metric", "epdms")
    rows = list(csv.DictReader(Path("scores.csv").read_text().splitlines()))
    assert (scored["scored"], scored["not_scored"]) == (4, 2)
    assert [row["valid"] for row in rows] == ["True", "True", "False"] * 2 + ["False"]
    assert [bool(row["two_frame_extended_comfort"]) for row in rows[:3]] == [False, True, False]
    assert rows[-1]["token"] == "average_all_frames" and float(rows[-1]["score"]) == scored["epdms"]

    shutil.copy(ROOT / "envs/navsim-transfuser.toml", "env.toml")
    given = {"scenes": "store", "planner": planner[1], "source": "flowsim.safetensors", "horizon_s": 1}
    env = gym.make(ID, config="env.toml", render_mode="rgb_array", **given)
    obs, _ = env.reset(seed=0)
    assert env.step(env.unwrapped.plan(obs))[0]["latent"].shape == (512, 8, 8) and env.render().shape == (512, 896, 3)


@pytest.mark.parametrize("model", ["transfuser", "ltf"])
def test_the_env_files_name_their_planner(model):
    assert read_settings(ROOT / f"envs/navsim-{model}.toml").planner == model


class FrameCounter(Planner):
    """Its sensor files hold their frame's number, and so do its latents."""

    latent_shape, fingerprint = (1, 2, 2), "counter"

    def __init__(self, frames=(0,)):
        super().__init__()
        self.sensors = {"CAM_F0": frames}

    def read_sensors(self, log, frame):
        return {"number": torch.tensor(float(log.path("CAM_F0", frame).read_text()))}

    def encode(self, sensors):
        return sensors["number"].view(-1, 1, 1, 1).expand(-1, *self.latent_shape)

    def decode(self, latent, status, state, generator):
        return {"plan": latent.new_zeros(len(latent), 8, 3)}, state


@pytest.fixture
def scattered(town, tmp_path):
    """Makes a store of one long log, with sensor files for some anchors and their three frames of history."""

    def make(*anchors, listed=None):
        frames = town[1]["long"]
        for number in {anchor - back for anchor in anchors for back in range(4)}:
            (file := tmp_path / "blobs" / frames[number]["cams"]["CAM_F0"]["data_path"]).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(str(number))
        chosen = write_filter(tmp_path / "split.yaml", ["long"], [frames[n]["token"] for n in listed or anchors])
        return convert_navsim(town[0], tmp_path / "store", chosen)

    return make


def test_with_scattered_sensors_only_encoded_frames_are_paired_and_used(scattered, tmp_path, flowsim):
    anchors, planner = (20, 33, 100, 290, 409), FrameCounter()
    latents = encode_store(scattered(*anchors), planner, CPU, tmp_path / "blobs")
    encoded = set(np.flatnonzero(latents.encoded[0]))
    assert encoded == {anchor - back for anchor in anchors for back in range(4)}
    pairs = Pairs(Pool(Dataset(latents), CPU, 100), ["long"], (-8, 8), 512, 0)
    batch = pairs.batch(0)
    targets, sources = (each[:, 0, 0, 0].int().tolist() for each in (batch.target, batch.anchor.latent))
    assert set(targets) == set(sources) == encoded and pairs.reach()[0] == (-8, 8)

    described = flowsim("info", "store")["latents"][0]
    assert [described[key] for key in ("encoded_anchors", "anchors_for_4_s", "anchors_for_8_s")] == [5, 5, 4]
    envs = gym.make_vec(ID, 40, scenes=latents.store, planner=planner, source="copy", horizon_s=8)
    seen = [envs.reset(seed=0)[0]["latent"]] + [envs.step(envs.log_plan())[0]["latent"] for _ in range(16)]
    assert set(seen[0].ravel()) == {20, 33, 100, 290} and {30, 31} < set(np.ravel(seen)) <= encoded


def test_lone_anchors_support_no_long_episode(scattered, tmp_path, flowsim):
    store = encode_store(scattered(20, 100), FrameCounter(), CPU, tmp_path / "blobs").store
    described = flowsim("info", "store")["latents"][0]
    assert (described["anchors_for_4_s"], described["longest_gap_s"]) == (0, 1.5)
    with pytest.raises(InputError, match=r"cover at most 1\.5 s"):
        gym.make(ID, scenes=store, planner=FrameCounter(), source="copy").reset()


def test_a_download_can_be_encoded_in_parts_and_history_must_be_there(scattered, tmp_path):
    planner = FrameCounter(frames=(-2, 0))
    encode_store(scattered(20, listed=(20, 100)), planner, CPU, tmp_path / "blobs")
    shutil.rmtree(tmp_path / "blobs")
    store = encode_store(scattered(100, listed=(20, 100)), planner, CPU, tmp_path / "blobs").store
    values = open_latents(store, planner).read(0, 0, 420)[:, 0, 0, 0]
    assert np.flatnonzero(values).tolist() == values[values > 0].tolist() == [19, 20, 99, 100]


@pytest.mark.parametrize("cut", [15 * 100 + 1000, 5007, 10**7])
def test_a_cut_sensor_file_is_named(town, tmp_path, cut):
    write_sensors(tmp_path, town[1]["short"][0], cameras=["CAM_F0"])
    for read, pattern in [(features.read_image, "*.jpg"), (features.read_points, "*.pcd")]:
        file = next(tmp_path.rglob(pattern))
        assert read(file).shape[-1] == 3
        file.write_bytes(file.read_bytes()[:-cut])
        with pytest.raises(InputError, match=f"{file.name} cannot be read"):
            read(file)


def test_training_on_a_test_split_is_refused_unless_asked_for(town, flowsim):
    write_log(Path("root"), town[1]["short"], "test")
    flowsim("convert", "navsim", "root", "store", "--maps", town[0] / "maps")
    flowsim("encode", "store")
    for command in ("train", "imitate"):
        assert "--allow-test-split" in flowsim(command, "store", "model.safetensors")
    assert flowsim("train", "store", "model.safetensors", "--steps", 1, "--allow-test-split")["training_logs"] == 1


def test_pieces_of_one_log_stay_on_one_side_of_the_validation_split(town, flowsim):
    for name, first in {"a": 0, "b": 100}.items():
        write_log(Path("root"), [f for n, f in enumerate(town[1]["long"][first : first + 80]) if n % 20], name=name)
    assert flowsim("convert", "navsim", "root", "store", "--maps", town[0] / "maps")["scenes"] == 8
    flowsim("encode", "store")
    report = flowsim("train", "store", "model.safetensors", "--steps", 1, "--validation-share", 0.5)
    assert (report["training_logs"], report["validation_logs"]) == (1, 1)


def test_the_self_check_needs_no_sensors_and_names_the_published_score(town, flowsim):
    write_filter(Path("navtest.yaml"), ["short"])
    flowsim("convert", "navsim", town[0], "store", "--filter", "navtest.yaml")
    human, coasting = (flowsim("score", "store", "--driver", driver) for driver in ("log", "constant-velocity"))
    assert "test split 'navtest'" in flowsim("train", "store", "model.safetensors")
    assert human["published_pdms"] == 0.948 and human["pdms"] > coasting["pdms"] and human["scored"] == 47


def test_a_planner_of_real_sensors_refuses_scenes_that_have_none(store):
    with pytest.raises(InputError, match=r"generated scenes .* have none"):
        encode_store(store, FrameCounter(), CPU)


def test_names_stay_text_in_the_csv(flowsim):
    store_of(Path("store"), [road_scene(name='=1+1,"é"', frames=11)], load_planner())
    flowsim("score", "store", "--csv", "scores.csv")
    header, row, _ = csv.reader(Path("scores.csv").read_text("utf-8").splitlines())
    assert row[1] == '\'=1+1,"é":0' and header[-3:] == ["comfort", "driving_direction_compliance", "score"]
    assert "already exists" in flowsim("score", "store", "--csv", "scores.csv")
