"""examples/camera_planner.py, with the real pretrained backbones."""

import runpy
import sys

import gymnasium as gym
import numpy as np
import pytest
from support.paths import ROOT, shared

EXAMPLE = ROOT / "examples/camera_planner.py"


@pytest.mark.hub
@pytest.mark.shared
@pytest.mark.parametrize("backbone", ["resnet18", "dinov2"])
def test_the_fitted_head_follows_the_log_by_what_it_sees(backbone, flowsim, monkeypatch, capsys):
    drives = [file.parent for file in shared("data/cameras").glob("*/ego.csv")]
    shortest = min(drives, key=lambda drive: len((drive / "ego.csv").read_bytes().splitlines()))
    assert flowsim("convert", "csv", shortest, "store", "--split", "train")["anchors"]
    checks = flowsim("check", "store", "--planner", f"{EXAMPLE}:{backbone}")["checks"]
    assert {row["check"]: row["result"] for row in checks}["latent matters"] == "passed"
    assert flowsim("encode", "store", "--planner", f"{EXAMPLE}:{backbone}")["encoded_frames"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "store", backbone])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert f"Wrote {backbone}-fitted.safetensors" in capsys.readouterr().out

    envs = gym.make_vec("FlowSim-NavSim-v0", 32, scenes="store", planner=f"{EXAMPLE}:{backbone}_fitted", source="copy")
    observation, _ = envs.reset(seed=1)
    shuffled = observation | {"latent": np.roll(observation["latent"], 1, 0)}
    own_m, other_m = (np.abs(envs.plan(seen) - envs.log_plan())[..., :2].mean() for seen in (observation, shuffled))
    assert own_m < other_m / 1.5
