import json
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
import torch
from support.paths import ROOT

from flowsim_gym.cli.main import main
from flowsim_gym.evaluation import installation, self_test
from flowsim_gym.planners import loading as checkpoints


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


def test_the_nuscenes_extra_needs_the_devkit_too_and_gives_the_command_that_the_docs_give(monkeypatch):
    installed = installation._installed
    monkeypatch.setattr(installation, "_installed", lambda name: None if "devkit" in name else installed(name))
    finding = installation._extra("nuscenes")
    command = finding.fix.rpartition(" && ")[2]
    assert finding.status == "note" and "nuscenes-devkit" in finding.found
    assert command.startswith("pip install --no-deps nuscenes-devkit")
    assert command in (ROOT / "docs/install.md").read_text("utf-8")
    assert command.split()[-1] in (ROOT / "Makefile").read_text("utf-8")


@pytest.mark.gpu
def test_the_self_tests_pass_on_cuda():
    for finding in (installation._kernels("cuda"), installation._network("cuda")):
        assert finding.status == "ok", finding.found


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


@pytest.fixture
def make_venv(tmp_path):
    """Runs `make venv` in a scratch folder whose PATH has only the given Pythons, each of which reports a version."""
    if not (make := shutil.which("make")):
        pytest.skip("make is not installed")
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".python-version").write_text("3.14\n")
    (tmp_path / "cat").symlink_to(shutil.which("cat"))

    def run(**minor_versions):
        for name, minor in minor_versions.items():
            (program := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            code = f"import sys; sys.version_info = (3, {minor}); "
            program.write_text(
                f'#!/bin/sh\n[ "$1" = -c ] && exec "{sys.executable}" -S -c "{code}$2"\necho "{name} $*"\n'
            )
            program.chmod(0o755)
        return subprocess.run([make, "venv"], cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run


def test_make_passes_over_a_newer_default_python_or_says_how_to_get_the_right_one(make_venv):
    refused = make_venv(python3=15)
    assert refused.returncode and not refused.stdout and "uv python install 3.14" in refused.stderr
    assert make_venv(python=14).stdout == "python -m venv .venv\n"
    assert make_venv(**{"python3.14": 14}).stdout == "python3.14 -m venv .venv\n"


def test_make_refuses_a_venv_of_another_python(make_venv):
    refused = make_venv(**{"python3.14": 14, ".venv/bin/python": 11, ".venv/bin/pip": 11})
    assert refused.returncode and not refused.stdout and "Delete or rename it" in refused.stderr


def test_help_imports_nothing_slow():
    code = "import atexit, sys, flowsim_gym.cli.main as cli; atexit.register(lambda: print(*sys.modules)); cli.main()"
    words = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert {"demo", "flowsim_gym"} <= set(words.split())
    assert not {"torch", "numba", "matplotlib", "scipy", "shapely", "stable_baselines3"} & set(words.split())
