import shutil
import tomllib

import gymnasium as gym
import pytest
from support.paths import ROOT

from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import FlowSimError
from flowsim_gym.weights.format import WEIGHTS

ID = "FlowSim-NavSim-v0"
TASKS = [path for path in sorted(ROOT.glob("envs/*.toml")) if "python" not in tomllib.loads(path.read_text("utf-8"))]


@pytest.mark.parametrize("path", TASKS, ids=lambda path: path.name)
def test_each_ready_made_task_drives_when_saved_on_windows_and_given_stand_ins(path, store, tmp_path):
    (copy := tmp_path / path.name).write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert repr(read_settings(copy)).replace(str(tmp_path), str(path.parent)) == repr(read_settings(path))
    env = gym.make(ID, config=copy, scenes=store, planner="compact-sparse", source="flowsim")
    assert env.step(env.unwrapped.plan(env.reset(seed=0)[0]))[4]["end"] is None


def test_paths_count_from_the_file_or_from_home(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "Zoë Müller"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(store.path, home / "données/ma ville")
    (home / "tâches").mkdir()
    shutil.copy(WEIGHTS / "compact-sparse-rl.safetensors", home / "tâches/réglé")
    shutil.copy(WEIGHTS / "compact-sparse-flowsim.safetensors", home / "my flow.safetensors")
    lines = 'scenes = "../données/ma ville/"\nplanner = "réglé"\nsource = "~/my flow.safetensors"'
    (home / "tâches/task.toml").write_text(lines, "utf-8")
    env = gym.make(ID, config="~/tâches/task.toml")
    assert env.reset(seed=0)[1]["scene"] in store.names
    assert env.unwrapped.engine.describe()["planner"] == str(home / "tâches/réglé")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('trafic = "log"', r"task.toml: Unknown key 'trafic'. Did you mean 'traffic'"),
        ("horizon-s = 4", "Did you mean 'horizon_s'"),
        ('planner = "compact-spars"', "Did you mean 'compact-sparse'"),
        ('source = "Flowsim"', "Did you mean 'flowsim'"),
        ('scenes = "builtin:tset"', "one of builtin:train, builtin:test"),
        ('scenes = "~old"', "no scene store"),
        ('scenes = ""', "scenes must be a name or a path"),
        ("planner = 2", "planner must be a name or a path"),
        ('horizon_s = "4"', "horizon_s must be"),
        ('tensors = "false"', "tensors must be"),
        ("traffic = log", "line 1"),
        ("# nothing yet", "sets nothing"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, content, message):
    (tmp_path / "task.toml").write_text(content + "\n")
    with pytest.raises(FlowSimError, match=message):
        gym.make(ID, config=tmp_path / "task.toml")
