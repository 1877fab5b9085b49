import json

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from support.pages import read_page
from support.paths import encoded
from support.roads import road_scene, store_of

from flowsim_gym import agreement
from flowsim_gym.cli.report import show
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.agreement.metrics import compare
from flowsim_gym.evaluation.tally import estimate, estimate_change
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.viz.agreement import TITLES, plot_agreement


def outputs(boxes, logits, plan_y, rows):
    """One sample. Its maps have the first `rows` of four rows painted, and its agents go 1 m and 2 m straight on."""
    boxes, painted = torch.tensor([boxes]), torch.where(torch.arange(4) < rows, 1.0, -1).expand(1, 4, 4).mT
    steps = torch.polar(torch.tensor([1.0, 2]), boxes[..., 2:3])
    return {
        "plan": torch.tensor([[[0.0, y, 9 * y] for y in plan_y]]),
        "boxes": boxes,
        "box_logits": torch.tensor([logits]),
        "motion": boxes[:, :, None, :2] + torch.view_as_real(steps),
        "segmentation": torch.stack([painted, -painted, 0 * painted], 1),
        "lanes": painted,
        "drivable": -painted,
    }


def test_metrics_are_what_one_works_out_by_hand():
    ours = outputs([[1.0, 0, 0, 4, 2], [20, 0, np.pi, 4, 2], [9, 9, 0, 4, 2]], [1.0, 1, -1], [1, 3], rows=1)
    theirs = outputs([[20.0, 0, 0, 4, 2], [0, 0, 0, 4, 2], [9, 9, 0, 4, 2]], [1.0, 1, 1], [0, 0], rows=2)
    expected = {
        "plan_ade_m": 2,
        "plan_fde_m": 3,
        "pixel_agreement": 3 / 4,
        "miou": (1 / 2 + 2 / 3) / 2,
        "lane_iou": 1 / 2,
        "drivable_iou": 2 / 3,
        "box_iou": (6 / 10 + 1 + 0) / 3,
        "box_centre_m": 1 / 2,
        "box_heading_rad": np.pi / 2,
        "motion_ade_m": (1 + 3) / 2,
        "motion_fde_m": (1 + 4) / 2,
    }
    assert {name: value[0] for name, value in compare(ours, theirs).items()} == pytest.approx(expected, abs=1e-5)
    assert expected.keys() == TITLES.keys()
    ours["box_logits"] -= 5
    blind = compare(ours, theirs)
    assert blind["box_iou"] == 0 and np.isnan(blind["box_centre_m"])


def test_intervals_cover_the_mean_although_samples_of_a_scene_are_alike():
    rng, scenes = np.random.default_rng(0), np.arange(15).repeat(20)
    intervals = np.array([estimate(rng.normal(size=15)[scenes] + rng.normal(size=300), scenes)[1] for _ in range(600)])
    assert 0.92 < (intervals.prod(1) < 0).mean() < 0.98
    for hits in (0, 3, 100):  # a sample a scene is the binomial case
        expected = binomtest(hits, 400).proportion_ci(method="wilson")
        assert estimate(np.arange(400) < hits, np.arange(400))[1] == pytest.approx(expected, abs=5e-4)
    assert estimate(np.array([1, np.nan]), np.array([0, 1])) == (1, None)


def test_two_runs_that_fail_alike_are_not_proved_equal():
    failed, scenes = np.arange(400) < 9, np.arange(400)
    unseen = binomtest(0, 400).proportion_ci(method="wilson").high
    assert estimate_change(failed, failed, scenes) == (0, pytest.approx([-unseen, unseen], abs=5e-4))
    assert estimate_change(failed, np.arange(400) < 29, scenes) == (-0.05, pytest.approx([-0.0715, -0.0285], abs=1e-3))
    assert estimate_change(scenes[:4] < 3, scenes[:4] < 4, scenes[:4])[1][0] == -1


def test_the_sensor_agrees_with_itself_and_a_copy_does_not(store, tmp_path, capsys):
    true, copied = (
        agreement(store, sources=name, anchors=40, episodes=24, horizons_s=[2], html=html, filmed=1)
        for name, html in [("sensor", None), ("copy", tmp_path / "copy.html")]
    )
    assert all(row["plan_ade_m"] == 0 for row in true["off_log"] + true["follows"] if row["samples"])
    assert true["spearman"] == pytest.approx(1) and true["closed_loop"][2]["extra_failure_rate"] == 0
    assert all(row["plan_ade_m"] == row["copy_ade_m"] > 0 for row in copied["off_log"])
    assert copied["closed_loop"][2]["extra_failure_rate"] > 0.1
    ghosts, inserted = (row["predicted_share"] for row in copied["detected"])
    assert ghosts > 0.8 > 0.2 > inserted
    default, later, _ = (row["plan_moves_m"] for row in copied["changed_future"])
    assert default == 0 and later > 0.3
    on_copies, _, on_true, _ = next(iter(read_page(tmp_path / "copy.html").clips.values()))
    assert on_copies[-1].endswith(("collision", "road")) != on_true[-1].endswith(("collision", "road"))

    copied["scenes"] = r"[red]$\nonsense$"
    show(copied, as_json=False)
    plot_agreement(copied, tmp_path / "plot.svg")
    assert copied["scenes"] in capsys.readouterr().out and copied["scenes"] in (tmp_path / "plot.svg").read_text()
    json.dumps(copied, allow_nan=False)


@pytest.mark.parametrize("name", ["compact-sparse", "compact-dense"])
def test_one_scene_with_no_agents_or_lights_is_measured(tmp_path, name):
    report = agreement(encoded(store_of(tmp_path, [road_scene()])), name, anchors=4, episodes=0, horizons_s=[2])
    assert [row["samples"] for row in report["detected"]] == [0, 4] and report["follows"][-1]["samples"] == 0
    assert report["detected"][1]["true_share"] > 0 and report["on_log"][0]["plan_ade_m_95"] is None
    plot_agreement(report, tmp_path / "plot.png")


def test_latents_from_elsewhere_are_compared_on_the_frames_that_they_cover(store, planner, tmp_path):
    latents, folder = open_latents(store, planner).read(3, 0, 33), tmp_path / store.names[3]
    (tmp_path / ".elsewhere").mkdir()
    folder.symlink_to(tmp_path / ".elsewhere")
    np.save(folder / "12.npy", latents[12])  # the real one, for any anchor
    np.save(folder / "0010-0012.npy", latents[10][None])  # a copy of the anchor, which wins at 1 s
    report = agreement(store, sources=[tmp_path, "flowsim"], horizons_s=[0.5, 1], only_on_log=True)
    rows = {(row["source"], row["horizon_s"]): row for row in report["on_log"] if row["horizon_s"]}
    assert {row["samples"] for row in rows.values()} == {1} and ("flowsim", 1) in rows
    assert (rows[str(tmp_path), 0.5]["plan_ade_m"], rows[str(tmp_path), 0.5]["miou"]) == (pytest.approx(0, abs=1e-4), 1)
    assert rows[str(tmp_path), 1]["plan_ade_m"] == pytest.approx(rows["copy", 1]["plan_ade_m"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s7-00003/12.txt", b"", "has no latents"),
        ("s7-00003/last.npy", b"", "SCENE/FRAME.npy"),
        ("s7-0003/12.npy", b"", "Did you mean"),
        ("s7-00003/33.npy", b"", "from 0 to 32"),
        ("s7-00003/0.npy", b"", "has a latent from every source"),
        ("s7-00003/12.npy", b"", "damaged"),
        ("s7-00003/12.npy", np.array([{}]), "damaged"),
        ("s7-00003/12.npy", np.zeros((8, 8, 32)), r"shape \(32, 8, 8\)"),
        ("s7-00003/12.npy", np.full((32, 8, 8), np.nan), "NaN"),
    ],
)
def test_bad_latents_from_elsewhere_are_refused(store, tmp_path, name, content, message):
    (path := tmp_path / name).parent.mkdir()
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InputError, match=message):
        agreement(store, sources=tmp_path)
