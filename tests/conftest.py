import os
from pathlib import Path

import pytest
import torch

from flowsim_gym.planners.checkpoints import SHIPPED_PLANNERS, load_planner
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.scenes.av2 import convert_av2
from flowsim_gym.world.generator import generate

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("FLOWSIM_SHARED", ROOT.parent / "shared"))
CPU = torch.device("cpu")


def shared(folder):
    """A folder of real logs or recorded outputs. Tests that call this are marked `shared`."""
    if not (SHARED / folder).is_dir():
        stop = pytest.fail if os.environ.get("FLOWSIM_REQUIRE_SHARED") else pytest.skip
        stop(f"{SHARED / folder} is absent; set FLOWSIM_SHARED")
    return SHARED / folder


def encoded(store):
    for name in SHIPPED_PLANNERS:
        encode_store(store, load_planner(name), CPU)
    return store


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWSIM_CACHE", os.environ.get("FLOWSIM_CACHE") or str(tmp_path_factory.mktemp("cache")))
        yield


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
