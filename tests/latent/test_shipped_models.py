"""What the shipped planner and predictor have to achieve. docs/fidelity.md has the figures on more episodes."""

from dataclasses import replace

import pytest

from flowsim_gym import agreement
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.drive import drive
from flowsim_gym.planners.loading import SHIPPED_PLANNERS, TUNED_PLANNER
from flowsim_gym.weights.format import WEIGHTS


@pytest.fixture(scope="module", params=SHIPPED_PLANNERS)
def report(request):
    return agreement("builtin:test", request.param, horizons_s=[0.5, 2, 4], anchors=250, episodes=0)


def cases(table):
    return {row["case"]: row for row in table}


@pytest.mark.parametrize("shipped", SHIPPED_PLANNERS)
def test_the_planner_drives_from_the_predicted_latent(shipped):
    test = Settings("builtin:test", shipped, horizon_s=8.0)
    planner, blind = (drive(test, 256, driver=name) for name in ("planner", "other-latent"))
    steady = drive(replace(test, source="copy"), 256, driver="constant-velocity")  # it reads no latent
    assert planner["success_at_pace_rate"] >= 0.75
    assert planner["failure_rate"] <= steady["failure_rate"] / 2
    assert blind["failure_rate_95"][0] > 2 * planner["failure_rate_95"][1]


def test_the_tuned_planner_is_safer_on_true_latents_and_keeps_the_pace():
    before = Settings("builtin:test", source="sensor", horizon_s=8.0)
    report = drive(replace(before, planner=TUNED_PLANNER), 512, against=before, scored=False)
    rows = {row["measure"]: row for row in report["comparison"]}
    assert rows["failure_rate"]["planner"] < 0.8 * rows["failure_rate"]["against"]
    assert rows["progress_m"]["planner"] > 0.95 * rows["progress_m"]["against"]


def test_on_the_log_predicted_plans_are_far_closer_than_warped_or_copied_ones(report):
    ade = {
        (row["source"], row["horizon_s"]): row["plan_ade_m"]
        for row in report["on_log"]
        if row["protocol"] == "anchored"
    }
    for horizon_s, share in [(0.5, 0.5), (2, 0.5), (4, 0.2)]:
        assert ade["flowsim", horizon_s] <= share * min(ade["warp", horizon_s], ade["copy", horizon_s])


def test_the_anchor_and_the_conditions_both_matter(report):
    (change,) = (row for row in report["change_when_shuffled"] if row["metric"] in ("miou", "lane_iou"))
    assert change["shuffled_anchor_95"][1] < 0 and change["shuffled_conditions_95"][1] < 0


def test_off_the_log_the_plan_follows_the_truth(report):
    displaced = cases(report["off_log"])["all at once"]
    assert displaced["plan_ade_m"] < 0.25 * displaced["copy_ade_m"]
    assert all(row["samples"] > 10 and row["nearer_true_share"] > 0.75 for row in report["follows"])


def test_the_future_reaches_the_plan_only_through_later_anchors(report):
    moves = {case: row["plan_moves_m"] for case, row in cases(report["changed_future"]).items()}
    assert moves["default"] < 1e-4 < 0.003 < min(moves["later anchors"], moves["sensor noise alone"])


def test_inserted_agents_show_and_removed_ones_leave_no_ghost(report):
    removed, inserted = report["detected"]
    assert removed["samples"] > 100 and removed["predicted_share"] <= 0.1
    assert inserted["predicted_share"] >= 0.9 * inserted["true_share"] > 0.5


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
