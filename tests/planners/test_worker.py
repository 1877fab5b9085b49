"""A planner in a second process, against the same planner in this one. $WORKER_PYTHON names another interpreter."""

import copy
import os
import pickle
import re
import signal
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from support import guests
from support.paths import CPU, ROOT
from support.roads import agent, road_scene

from flowsim_gym import WorkerPlanner, check_planner, load_planner
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import FlowSimError, InputError, WorkerError
from flowsim_gym.latent import training
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.training import train_predictor
from flowsim_gym.planners.checking import CheckError
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.planners.factory import run_factory
from flowsim_gym.planners.lightning import read_state_dict
from flowsim_gym.planners.worker import process
from flowsim_gym.scenes.polyline import relative_poses
from flowsim_gym.scenes.sensors import pack_sensors
from flowsim_gym.storage.writing import write_store

ID, PYTHON, FRAMES = "FlowSim-NuScenes-v0", os.environ.get("WORKER_PYTHON", sys.executable), 12
# The same torch gives the same bits.
CLOSE = {"rtol": 0, "atol": 0 if sys.executable == PYTHON else 2e-3}


def filmed(folder, absent=()):
    """A store of two scenes, with a camera file for each frame that is not `absent`."""
    (folder / "camera").mkdir(parents=True, exist_ok=True)
    scenes, rng = [], np.random.default_rng(0)
    for name, heading in {"a": 0.0, "b": 0.01}.items():
        files = [f"{name}{frame}.npy" for frame in range(FRAMES)]
        for frame, file in enumerate(files):
            image = rng.random((3, 6, 5), np.float32)
            if frame not in absent:
                np.save(folder / "camera" / file, image)
        scene = road_scene(agent(40, 3.5, 5), heading=heading, frames=FRAMES, name=name)
        sensors = pack_sensors({"CAMERA": files}, {"CAMERA": {"gain": 2.0}})
        scenes.append(replace(scene, recording=scene.recording._replace(sensors=sensors)))
    header = {"origin": "test", "split": "", "recipe": {}, "sensor_folder": str(folder / "camera")}
    return write_store(folder / "store", ["a", "b"], lambda at: [scenes[index] for index in at], **header)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One planner here and in a worker, which gets its weights from a checkpoint. Each has a store of its own."""
    folder, here = tmp_path_factory.mktemp("worker"), guests.Tracker(noise=0.05, seed=1).eval()
    torch.save({"state_dict": here.state_dict()}, folder / "weights.pth")
    (folder / "mine.toml").write_text(
        f'python = "{PYTHON}"\nplanner = "{guests.__file__}:Tracker"\ncheckpoint = "weights.pth"\n'
        "[arguments]\nnoise = 0.05\n"
    )
    there = load_planner(folder / "mine.toml")
    yield [(each, encode_store(filmed(folder / each.name[-4:]), each, CPU)) for each in (here, there)]
    there.close()


def test_a_worker_encodes_what_this_process_does(pair):
    (here, ours), (there, theirs) = pair
    assert there.fingerprint == here.fingerprint != guests.Tracker().fingerprint
    assert (there.latent_shape, there.latent_reach_m, there.latent_ahead_m, there.poses) == ((4, 6, 5), 20, 1, 6)
    np.testing.assert_allclose(theirs.read(1, 0, FRAMES), ours.read(1, 0, FRAMES), **CLOSE)
    report = check_planner(there, theirs.store)
    assert [row["check"] for row in report["checks"] if row["result"] != "passed"] == ["encoder batch", "batch"]


def test_latents_open_for_a_worker_that_has_only_the_heads(pair, tmp_path):
    (tmp_path / "heads.py").write_text(
        "import guests\nclass Heads(guests.Tracker):\n    def encode(self, sensors):\n        import absent_backbone\n"
    )
    torch.save(pair[0][0].state_dict(), tmp_path / "weights.pth")
    heads = WorkerPlanner(PYTHON, f"{tmp_path}/heads.py:Heads", Path(guests.__file__).parent, tmp_path / "weights.pth")
    assert open_latents(pair[1][1].store, heads).complete
    heads.close()


def test_a_worker_drives_resets_and_forks_as_this_process_does(pair):
    def drive(planner, latents):
        envs = gym.make_vec(ID, 3, scenes=latents.store, planner=planner, source="warp", horizon_s=(1, 2), tensors=True)
        obs, seen = envs.reset(seed=0)[0], []
        for step in range(9):
            if step == 1:
                saved = envs.save_state()
            if step in (4, 6):
                obs = (envs.fork([2, 2, 0]) if step == 4 else envs.restore_state(saved))[0]
            obs, reward, *_ = envs.step(plans := envs.plan(obs))
            seen.append({"plans": plans, "reward": reward, **obs, **envs.unwrapped.engine._state.memory})
        return {name: torch.stack([step[name] for step in seen]) for name in seen[0]}

    ours, theirs = (drive(*each) for each in pair)
    torch.testing.assert_close(theirs, ours, **CLOSE)
    assert theirs["steps"].max() >= 3 and (theirs["steps"][1:] == 0).any()
    assert theirs["hidden"][4, 0].equal(theirs["hidden"][4, 1]) and theirs["plans"][6].equal(theirs["plans"][1])


def test_a_predictor_trains_for_a_worker_by_default_and_a_residual_policy_drives_on_it(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MOST_MEASURED_VALUES", 1000)
    planner, latents = pair[1]
    settings = training_settings(planner, architecture="dense", width=16, blocks=1, steps=2, batch=4)
    report = train_predictor(latents.store, planner, tmp_path / "out.safetensors", settings, CPU)
    assert list(report["losses"]) == ["latent"] and report["validation"]["plan_ade_m"] > 0
    given = {"source": tmp_path / "out.safetensors", "actions": "residual", "horizon_s": 2}
    env = gym.make(ID, scenes=latents.store, planner=copy.deepcopy(planner), **given)
    env.reset(seed=0)
    assert env.step(np.zeros(env.action_space.shape))[4]["progress_m"] > 4
    assert env.unwrapped.engine.planner.process is planner.process


def test_odometry_is_the_motion_since_the_planner_last_cleared_it(pair):
    planner, latents = pair[0]
    env = gym.make(ID, scenes=latents.store, planner=planner, source="copy", horizon_s=3).unwrapped
    env.step(env.plan(env.reset(seed=0, options={"scene": "b"})[0]))
    start, swerve = env.engine.simulator.state.ego[0].numpy().copy(), env.plan(env._observe()[0])
    for _ in range(3):  # with no call of the planner in between
        env.step(swerve + np.arange(1, 7)[:, None] * [0, 0.8, 0.1])
    moved = relative_poses(env.engine.simulator.state.ego[0].numpy(), start)
    assert moved[2] > 0.05 and env.engine._state.memory["odometry"][0].tolist() == pytest.approx(
        [*moved, 1.5], abs=1e-4
    )


def test_a_recurrent_encoder_goes_on_from_stored_latents_and_starts_anew_after_a_gap(pair, tmp_path):
    planner, whole = pair[0][0], pair[0][1].read(0, 0, FRAMES)
    encode_store(filmed(tmp_path, absent=range(4, FRAMES)), planner, CPU)
    latents = encode_store(filmed(tmp_path, absent=[7]), planner, CPU).read(0, 0, FRAMES)
    np.testing.assert_allclose(latents[:7], whole[:7], atol=2e-3)
    assert not latents[7].any() and np.abs(latents[8] - whole[8]).max() > 0.1
    np.testing.assert_allclose(encode_store(filmed(tmp_path), planner, CPU).read(0, 0, FRAMES), whole, atol=2e-3)


def test_a_worker_that_fails_dies_or_hangs_says_where_and_is_started_anew(capfd, monkeypatch):
    monkeypatch.setattr(process, "GRACE_S", 0.4)
    planner = WorkerPlanner(PYTHON, f"{guests.__file__}:Unruly")

    def call(how, latent=None):
        return planner.decode(torch.zeros(1) if latent is None else latent, torch.tensor([[how]]), {}, None)[0]

    first = call(0)
    assert first["imported"] == [] and not psutil.Process(first["pid"]).net_connections("all")
    for sent in [torch.rand(3, 500_000).T, torch.rand(2, 0), torch.tensor(True), torch.rand(5).bfloat16()]:
        torch.testing.assert_close(call(0, sent)["echo"], sent, rtol=0, atol=0)
    for how, message in {1: r"in misbehave\n.*\nKeyError: 'no such head'", 5: "object cannot pass"}.items():
        with pytest.raises(WorkerError, match=message):
            call(how)
    assert call(0)["pid"] == first["pid"]
    with pytest.raises(WorkerError, match=r"(?s)ended by SIGSEGV in `decode`.*in misbehave"):
        call(2)
    second, planner.process._timeout_s = call(0)["pid"], 0.2
    with pytest.raises(WorkerError, match=r"(?s)no answer for 0.2 s in `decode`.*in misbehave"):
        call(3)
    assert not psutil.pid_exists(first["pid"]) and not psutil.pid_exists(second)
    os.kill(idle := call(0)["pid"], signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    assert call(0)["pid"] != idle
    planner = pickle.loads(pickle.dumps(planner))
    with pytest.raises(WorkerError, match=r"SIGKILL.*out of memory"):
        call(4)
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('scenes = "train"', "not a worker's file"),
        ('python = "no/python"\nplanner = "uniad"', "There is no Python at"),
        ('python = "~nobody_here/python"\nplanner = "uniad"', "There is no Python at"),
        ('python = "{}"\nplanner = "unidad"', "Did you mean 'uniad'"),
        ('python = "{}"\nplanner = "uniad"\ncheckpont = "x"', "Did you mean 'checkpoint'"),
        ('python = "{}"\nplanner = "uniad"\ncheckpoint = "worker.toml"', "is damaged or is not"),
        ('python = "{}"\nplanner = "uniad"\nfolder = "nowhere"', "no folder at"),
        ('python = "{}"\nplanner = "uniad"\ntimeout_s = "long"', "timeout_s must be a number"),
        (
            'python = "{}"\nplanner = "uniad"\n[environment]\nPYTHONPATH = "."',
            r"(?s)with torch and numpy.*no torch here",
        ),
    ],
)
def test_a_bad_worker_file_says_what_to_do(tmp_path, text, message):
    (tmp_path / "worker.toml").write_text(text.format(PYTHON))
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    with pytest.raises(FlowSimError, match=message):
        load_planner(tmp_path / "worker.toml")


def test_a_planners_file_imports_its_neighbours_and_names_arguments_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "its_model.py").write_text("from support.guests import Tracker")
    (tmp_path / "mine.py").write_text("from its_model import Tracker")
    assert load_planner(f"{tmp_path}/mine.py:Tracker").poses == 6
    with pytest.raises(InputError, match=r"mine\.py:FUNCTION"):
        load_planner(tmp_path / "mine.py")
    with pytest.raises(InputError, match=r"'device'.*go above \[arguments\]"):
        run_factory(f"{tmp_path}/mine.py:Tracker", device="cpu")


@pytest.mark.parametrize("protocol", [2, 4])
def test_torchs_old_format_is_refused_with_a_command_that_converts_it(tmp_path, protocol):
    weights, old = guests.Tracker().state_dict(), tmp_path / "it's old.pth"
    torch.save(weights, old, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"format that torch used before 1\.6") as refused:
        read_state_dict(old)
    exec(str(refused.value).rpartition("use the new file: ")[2])
    torch.testing.assert_close(read_state_dict(tmp_path / "it's old-new.pth"), weights)
    old.write_text("a page that says 404")
    with pytest.raises(InputError, match="is not a checkpoint"):
        read_state_dict(old)


def test_a_checkpoints_code_is_not_run(tmp_path):
    torch.save({"state_dict": {}, "meta": Path("any object")}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="names code"):
        WorkerPlanner(PYTHON, "uniad", checkpoint=tmp_path / "weights.pth")


class Stale(guests.Tracker):
    """Its heads also read a skip connection from the encoder."""

    def encode(self, sensors):
        self.skip = sensors["image"].mean()
        return super().encode(sensors)

    def decode(self, latent, *rest):
        return super().decode(latent + self.skip, *rest)

    def uncut(self, frames):
        return None


class Misread(guests.Tracker):
    def decode(self, latent, *rest):
        return super().decode(latent.flip(-1), *rest)


class Forgetful(guests.Tracker):
    def decode(self, latent, status, state, generator):
        return super().decode(latent, status, state, generator)[0], state


class Secretive(guests.Tracker):
    calls = 0

    def decode(self, latent, *rest):
        self.calls += 1
        return super().decode(latent + (self.calls > 2), *rest)


class Careless(guests.Tracker):
    def decode(self, latent, status, state, generator):
        outputs, after = super().decode(latent, status, state, generator)
        state["steps"] += 1
        return outputs, after


class Sociable(guests.Tracker):
    def decode(self, latent, *rest):
        return super().decode(latent.mean(0).expand_as(latent), *rest)


class Blind(guests.Tracker):
    def decode(self, latent, *rest):
        return super().decode(0 * latent, *rest)


class Drifting(guests.Tracker):
    calls = 0

    def encode(self, sensors):
        self.calls += 1
        return super().encode(sensors) + (self.calls > 2)


class Hasty(guests.Tracker):
    def plan(self, latent, status, state, generator):
        return self.decode(latent, status, state, generator)[0]["plan"], state


class Levelling(guests.Tracker):
    reads_previous_latent = False

    def encode(self, sensors):
        return sensors["image"][:, [0, 1, 2, 0]] - sensors["image"].mean()

    def uncut(self, frames):
        return None


FAULTS = {
    Levelling: ["encoder batch"],
    Stale: ["nothing stale", "batch"],
    Misread: ["own forward pass"],
    Forgetful: ["own forward pass"],
    Secretive: ["repeatable", "plan alone", "nothing stale", "batch"],
    Careless: ["state left alone"],
    Sociable: ["batch"],
    Blind: ["latent matters", "own forward pass"],
    Drifting: ["encoder repeatable"],
    Hasty: ["plan alone"],
}


@pytest.mark.parametrize("kind", FAULTS, ids=lambda kind: kind.__name__)
def test_the_checker_names_each_fault(pair, kind):
    with pytest.raises(CheckError, match=FAULTS[kind][0]) as failure:
        check_planner(kind(), pair[0][1].store)
    assert [row["check"] for row in failure.value.report["checks"] if row["result"] == "failed"] == FAULTS[kind]


def test_the_checker_passes_sound_planners_and_refuses_wrong_shapes(pair, flowsim):
    store, planner = pair[0][1].store, guests.Tracker()
    checks = check_planner(planner, store)["checks"]
    assert [row["check"] for row in checks if row["result"] != "passed"] == ["encoder batch"]  # it is recurrent
    for name in ("compact-sparse", "compact-dense"):
        results = [row["result"] for row in flowsim("check", store.path, "--planner", name)["checks"]]
        assert results == ["passed"] * 8 + ["does not apply"]
    for name, value in {"poses": 8, "latent_shape": (4, 6, 6)}.items():
        wrong = type("Wrong", (guests.Tracker,), {name: value, "encode": lambda *_: torch.zeros(1, 4, 6, 5)})
        with pytest.raises(InputError, match=name):
            check_planner(wrong(), store)
    plan = {"plan": torch.zeros(1, 6, 3)}
    for message, members in {
        "cannot name a folder": {"fingerprint": "lab/resnet"},
        "too large": {"encode": lambda *_: torch.full((1, 4, 6, 5), 1e6)},
        "two dicts": {"decode": lambda *_: plan},
        "'lanes' of shape": {"decode": lambda *given: (plan | {"lanes": torch.zeros(1, 1, 4, 4)}, given[3])},
    }.items():
        with pytest.raises(InputError, match=message):
            check_planner(type("Wrong", (guests.Tracker,), members)(), store)
    with pytest.raises(FlowSimError, match=r"b0\.npy is missing"):
        check_planner(planner, store, sensors="nowhere")


def test_uniads_files_are_read_as_they_ship(tmp_path):
    assert read_settings(ROOT / "envs/nuscenes-uniad.toml").planner == ROOT / "envs/uniad-worker.toml"
    text = (ROOT / "envs/uniad-worker.toml").read_text("utf-8")
    (tmp_path / "uniad.toml").write_text(re.sub(r'"~\S*python"', f'"{PYTHON}"', text).replace("~/UniAD", "."))
    (tmp_path / "ckpts").mkdir()
    torch.save({"state_dict": {}}, tmp_path / "ckpts/uniad_base_e2e.pth")
    with pytest.raises(InputError, match="is not a checkout of UniAD"):
        load_planner(tmp_path / "uniad.toml")
