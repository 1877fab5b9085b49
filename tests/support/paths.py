"""Where the repository and the shared data are, and small helpers that go with them."""

import os
from pathlib import Path

import pytest
import torch

from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.planners.loading import SHIPPED_PLANNERS, load_planner

ROOT = Path(__file__).parents[2]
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
