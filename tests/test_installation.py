import json
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
import torch
from conftest import ROOT

from flowsim_gym.cli.main import main
from flowsim_gym.evaluation import installation, self_test
from flowsim_gym.planners import checkpoints


@pytest.fixture
def info(monkeypatch, capsys):
    """Runs `flowsim info`, and returns its exit status and its rows by name."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["flowsim", "info", "--json", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, {row["check"]: row for row in json.loads(capsys.readouterr().out)["checks"]}

    return run


def faults(rows):
    return {name: f"{row['found']} {row['fix']}" for name, row in rows.items() if row["status"] == "fault"}


def test_this_installation_has_no_faults(info):
    status, rows = info()
    assert not faults(rows) and not status
    assert f"torch {metadata.version('torch')}" in rows["packages"]["found"]


def test_each_fault_is_found_and_comes_with_a_cure(info, monkeypatch, tmp_path):
    installed = installation._installed
    monkeypatch.setattr(installation, "_installed", lambda name: "0.26" if name == "gymnasium" else installed(name))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLOWSIM_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "ffmpeg"))
    monkeypatch.setattr(checkpoints, "WEIGHTS", tmp_path)
    status, rows = info("--device", "cuda:99")
    found = faults(rows)
    assert status == 1
    assert "gymnasium is 0.26" in found["packages"] and "pip install ." in found["packages"]
    assert "does not import" in found["av2 extra"]
    assert "FLOWSIM_CACHE" in found["cache"]
    assert "imageio-ffmpeg" in found["video"]
    assert "--force-reinstall" in found["weights"]
    assert "cuda" in found["kernels"].lower()


def test_a_kernel_that_is_slightly_wrong_fails_the_self_test(monkeypatch):
    launch = self_test.launch

    def rounded(body, items, device, shares):
        launch(body, items, device, shares)
        shares.copy_(shares.to(torch.float32))

    monkeypatch.setattr(self_test, "launch", rounded)
    assert installation._kernels("cpu").status == "fault"


def test_a_network_that_is_slightly_wrong_fails_the_self_test():
    with torch.autocast("cpu", torch.bfloat16):
        assert installation._network("cpu").status == "fault"


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    shutil.copytree(ROOT / "flowsim_gym", tmp_path / "flowsim_gym", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("agents", "envs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    assert {name for name in names if ".dist-info/" not in name} == files
    assert any(name.endswith("/LICENSE") for name in names)


def test_help_imports_nothing_slow():
    code = "import atexit, sys, flowsim_gym.cli.main as cli; atexit.register(lambda: print(*sys.modules)); cli.main()"
    words = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert {"demo", "flowsim_gym"} <= set(words.split())
    assert not {"torch", "numba", "matplotlib", "scipy", "shapely", "stable_baselines3"} & set(words.split())
