"""What the shipped planner and predictor have to achieve. docs/fidelity.md has the figures on more episodes."""

import runpy

import numpy as np
import pytest
from conftest import ROOT

from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.agreement import plan_agreement
from flowsim_gym.evaluation.drive import drive
from flowsim_gym.planners.checkpoints import WEIGHTS

TEST = Settings("builtin:test", horizon_s=8.0)


def test_the_planner_drives_from_the_predicted_latent():
    planner, steady, blind = (
        drive(TEST, 256, driver=name) for name in ("planner", "constant-velocity", "other-latent")
    )
    assert planner["success_at_pace_rate"] >= 0.75
    assert planner["failure_rate"] <= steady["failure_rate"] / 2
    assert blind["failure_rate_95"][0] > 2 * planner["failure_rate_95"][1]


def test_two_seconds_on_the_predicted_plan_is_twice_as_close_as_the_copied_one():
    report = plan_agreement(TEST, anchors=250)
    assert report["source_ade_m"]["2 s"] <= report["copy_ade_m"]["2 s"] / 2


@pytest.mark.shared
def test_real_scenarios_drive_in_closed_loop(av2_store):
    planner, log, steady = (
        drive(Settings(av2_store), 256, driver=name) for name in ("planner", "log", "constant-velocity")
    )
    assert planner["scenes_driven"] == len(av2_store)
    assert log["failure_rate"] <= 0.1
    assert planner["failure_rate"] < steady["failure_rate"]


def test_the_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in WEIGHTS.iterdir()) < 20e6


def test_decoded_latents_show_an_edited_lead_car_leaving(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(ROOT / "examples/red_light_counterfactual.py"))
    logged_m, edited_m = np.array(result["logged_m"]), np.array(result["edited_m"])
    assert np.abs(logged_m).max() < 2
    true_m = 0.75 * (np.arange(1, 12) / 2) ** 2
    assert np.median(np.abs(edited_m - true_m)) < 1.5 and edited_m[-3:].min() > 10
    assert (tmp_path / "counterfactual.mp4").stat().st_size > 10_000
