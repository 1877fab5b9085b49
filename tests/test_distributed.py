"""Two processes under `torchrun`, on the loopback interface, against one."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import chdir
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.paths import ROOT
from support.roads import road_scene, store_of
from support.teamwork import JOBS, TRAIN, do

from flowsim_gym import open_scenes
from flowsim_gym.distributed import PATIENCE, DistributedContext
from flowsim_gym.errors import InputError
from flowsim_gym.storage import writing


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For one process and for two, each with a store of three shards to encode."""
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "SHARD_SCENES", 2)
        store_of(one / "bare", [road_scene(speed=speed, frames=9, name=str(speed)) for speed in range(5)])
    shutil.copytree(one / "bare", two / "bare")
    return one, two


@pytest.fixture(scope="module")
def alone(folders, store):
    with chdir(folders[0]):
        return {name: do(job, store.path) for name, job in JOBS.items() if name != "generate"}


@pytest.fixture(scope="module")
def together(folders, store, alone):
    """What each process printed. Going second, they find their kernels compiled."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += [
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        ROOT / "tests/support/teamwork.py",
        store.path,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(torchrun, cwd=folders[1], env=os.environ | loopback, check=True, timeout=600)
    return [json.loads((folders[1] / f"{rank}.json").read_text()) for rank in range(2)]


def weights(path):
    return torch.cat([weight.flatten().float() for _, weight in sorted(load_file(path).items())])


def content(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def assert_same_training(printed, path, expected, expected_path):
    for part in ("losses", "validation"):
        assert json.loads(printed)[part] == pytest.approx(json.loads(expected)[part], rel=1e-4)
    # Not all: the bias of attention's keys has only rounding for a gradient, which Adam scales up.
    assert (weights(path) - weights(expected_path)).abs().quantile(0.99) < 1e-4


def test_two_train_the_predictor_that_one_does(folders, alone, together):
    assert_same_training(together[0]["train"], folders[1] / "predictor", alone["train"], folders[0] / "predictor")
    assert len(list((folders[1] / "predictor.tensorboard").glob("events*"))) == 1


@pytest.mark.parametrize("groups", ["scored", "closed-loop"])
def test_two_tune_the_planner_that_one_does(folders, together, groups):
    one, two = (weights(folder / f"{groups}.safetensors") for folder in folders)
    start = weights(ROOT / "flowsim_gym/weights/compact-sparse.safetensors")
    assert (two - one).abs().sum() < 0.01 * (one - start).abs().sum()


def test_two_write_the_latents_that_one_does(folders, alone, together):
    assert together[0]["encode"] == alone["encode"] and json.loads(alone["encode"])["encoded_frames"] == 45
    assert content(folders[1] / "bare") == content(folders[0] / "bare")


def test_two_report_the_drive_that_one_does(alone, together):
    assert together[0]["drive"] == alone["drive"] and json.loads(alone["drive"])["episodes"] == 10


def test_two_find_the_crashes_that_one_does(folders, alone, together):
    one, two = (json.loads(printed["attack"]) | {"seconds_per_scene": 0} for printed in (alone, together[0]))
    assert one == two and one["kept"] > 2
    assert open_scenes(folders[1] / "crashes").identity == open_scenes(folders[0] / "crashes").identity


def test_only_the_leader_prints_results(alone, together):
    assert all(together[0][job] and not together[1][job] for job in alone)


def test_jobs_that_cannot_be_shared_or_that_differ_are_refused(folders, together):
    for printed in together:
        assert "flowsim generate runs in one process, not 2" in printed["generate"]
        assert "Processes 0 and 1 differ in their seed" in printed["other seeds"]
    assert not (folders[1] / "generated").exists()


def test_when_one_vanishes_the_other_stops_and_a_single_process_resumes(folders, store, alone, together, capsys):
    assert "Another process of this job has stopped" in together[0]["deserted"]
    with chdir(folders[1]):
        assert Path("deserted.resume").exists() and not Path("deserted").exists()
        resumed = do(f"train STORE deserted {TRAIN}", store.path)
    assert_same_training(resumed, folders[1] / "deserted", alone["train"], folders[0] / "predictor")
    assert "25/40" in capsys.readouterr().err


def test_a_process_that_never_comes_is_not_awaited_for_ever(flowsim, store, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2}
    for name, value in (place | dict.fromkeys(["TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK"], 0)).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setitem(PATIENCE, "start", timedelta(seconds=1))
    assert "could not all meet" in flowsim("drive", store.path)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_shares_cover_a_batch_once_and_evenly(size):
    shares = [np.arange(17)[DistributedContext(rank, size).shard(17, "rows")] for rank in range(size)]
    assert np.concatenate(shares).tolist() == list(range(17)) and np.ptp(list(map(len, shares))) <= 1
    with pytest.raises(InputError, match=f"Give {size} or more"):
        DistributedContext(0, size).shard(size - 1, "rows")
