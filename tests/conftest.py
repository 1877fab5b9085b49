import json
import os
import sys
from importlib.util import find_spec

import numba
import pytest
import torch
from support.paths import CPU, ROOT, encoded, shared

from flowsim_gym.cli.main import main
from flowsim_gym.inference.backends import choose_precision
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.readers.av2 import convert_av2
from flowsim_gym.world.generator import generate

# Under xdist, a file that needs no kernels runs while the other worker compiles, and the slow ones do not come last.
FIRST = [
    f"test_{name}" for name in ("shipped_models", "transfuser", "distributed", "agents", "training", "cuda", "docs")
]


def pytest_configure():
    """Kernels outlast a run, and a test's change of the cache folder."""
    os.environ.setdefault("NUMBA_CACHE_DIR", str(ROOT / ".pytest_cache/kernels"))
    numba.config.reload_config()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: FIRST.index(item.path.stem) if item.path.stem in FIRST else len(FIRST))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("navsim") and not find_spec("navsim"):
        pytest.skip("the official navsim package is not importable")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """One for the run, which xdist's workers share, so that a built-in store is made once."""
    folder = tmp_path_factory.getbasetemp()
    cache = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWSIM_CACHE", os.environ.get("FLOWSIM_CACHE") or str(cache))
        yield


@pytest.fixture(scope="session", autouse=True)
def _float32_unless_asked():
    """Tests compare an env's results more closely than a GPU's default of bfloat16 allows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flowsim_gym.env.build.choose_precision", lambda wanted, _: choose_precision(wanted, CPU))
        yield


@pytest.fixture
def flowsim(monkeypatch, capsys, tmp_path):
    """Runs a command in a scratch folder, and returns its JSON, or else its error."""
    monkeypatch.chdir(tmp_path)
    for name in ("OPENSCENE_DATA_ROOT", "NUPLAN_MAPS_ROOT", "NAVSIM_DEVKIT_ROOT"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["flowsim", *map(str, arguments), "--json"])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="session")
def planner():
    return load_planner()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """32 generated scenes, encoded."""
    return encoded(generate(tmp_path_factory.mktemp("store"), 32, seed=7))


@pytest.fixture(scope="session")
def av2_store(tmp_path_factory):
    return encoded(convert_av2(shared("data/av2"), tmp_path_factory.mktemp("av2")))


@pytest.fixture(scope="session")
def download(tmp_path_factory):
    """The Argoverse scenarios as a NAVSIM download, without sensors: its root, and its logs by name."""
    from support.openscene import write_argoverse

    root = tmp_path_factory.mktemp("openscene")
    return root, write_argoverse(shared("data/av2"), root)


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """The same for two long drives through a small town."""
    from support.openscene import log_frames, write_log
    from support.town import town_drive, town_map

    root, city = tmp_path_factory.mktemp("town"), town_map(3)
    city.write(root / "maps")
    drives = [town_drive("long", 3, 420, crowd=20, detour_at=200), town_drive("short", 3, 60, crowd=20)]
    logs = {drive.name: log_frames(drive, city, 40, 150) for drive in drives}
    for frames in logs.values():
        write_log(root, frames)
    return root, logs


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Lightning checkpoints with seeded weights, by model."""
    from support.seeded import write_checkpoint

    folder = tmp_path_factory.mktemp("checkpoints")
    return {model: write_checkpoint(model, folder / f"{model}.ckpt") for model in ("transfuser", "ltf")}
