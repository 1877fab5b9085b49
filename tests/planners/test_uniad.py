"""UniAD's real code with seeded weights, on two real keyframes. It takes 20 minutes on one core.

Set $UNIAD_PYTHON to the interpreter in which UniAD runs, and $UNIAD_ROOT to its checkout. With $UNIAD_SCRATCH, the
weights and what UniAD's own code made of them are kept in that folder for the next run.
"""

import math
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.paths import CPU, ROOT, shared

from flowsim_gym import WorkerPlanner, check_planner
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.planners.odometry import with_motion
from flowsim_gym.planners.uniad.frames import LIDAR_AHEAD_M, latent_of, points_of
from flowsim_gym.scenes import columns as c

PYTHON, CHECKOUT, HERE = os.environ.get("UNIAD_PYTHON"), os.environ.get("UNIAD_ROOT"), ROOT / "tests/support"
pytestmark = pytest.mark.skipif(not (PYTHON and CHECKOUT), reason="set UNIAD_PYTHON and UNIAD_ROOT")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The keyframes of scene-0103, as UniAD's own code sees them and as `encode_store` and `decode` do."""
    from flowsim_gym.readers.nuscenes.convert import convert_nuscenes

    data, scratch = (
        shared("data/nuscenes").absolute(),
        Path(os.environ.get("UNIAD_SCRATCH") or tmp_path_factory.mktemp("uniad")),
    )
    if not (scratch / "reference.pt").exists():
        command = [PYTHON, "-E", "-W", "ignore", HERE / "uniad_reference.py", data, scratch]
        subprocess.run(command, cwd=CHECKOUT, check=True)
    store = convert_nuscenes(data, tmp_path_factory.mktemp("store"), "mini_val")
    arguments = {"features": scratch, "anchors": scratch / "anchors.pkl"}
    planner = WorkerPlanner(
        PYTHON, f"{HERE / 'uniad_backbone.py'}:planner", CHECKOUT, scratch / "seeded.pth", arguments, timeout_s=3600
    )

    latents, encode = [], planner.encode
    with pytest.MonkeyPatch.context() as patch:  # the store rounds them to float16
        patch.setattr(planner, "encode", lambda sensors: latents.append(encode(sensors)) or latents[-1])
        stored = encode_store(store, planner, CPU).read(index := store.names.index("scene-0103"), 0, 2)
    ego, statuses = torch.tensor(store[index].ego[:2]).double(), torch.eye(8)[[c.STRAIGHT, c.LEFT]]
    first, state = planner.decode(latents[0], statuses[:1], planner.initial_state(1, CPU), None)
    state = with_motion(state, ego[:1], ego[1:], c.FRAME_S + float(ego[1, c.LATE_S] - ego[0, c.LATE_S]))
    second, _ = planner.decode(latents[1], statuses[1:], state, None)
    unmoved, _ = planner.decode(latents[1], statuses[1:], state | {"odometry": 0 * state["odometry"]}, None)
    outputs = [{name: values[0] for name, values in each.items()} for each in (first, second, unmoved)]
    own = torch.load(scratch / "reference.pt")
    yield SimpleNamespace(store=store, planner=planner, latents=latents, stored=stored, outputs=outputs, own=own)
    planner.close()


def in_lidar(points):
    return torch.stack([-points[..., 1], points[..., 0] - LIDAR_AHEAD_M], -1)


def differences(ours, own):
    """The largest of each kind, in UniAD's frame. Its boxes are in order of score, which a near tie may change."""
    sure, plan = ours["box_logits"] > 0, ours["plan"]
    boxes, motion, logits = (ours[name][sure] for name in ("boxes", "motion", "box_logits"))
    centres_m, nearest = (own["boxes"][:, None, :2] - in_lidar(boxes[:, :2])).norm(dim=-1).min(1)
    boxes, motion, logits = boxes[nearest], motion[nearest], logits[nearest]
    lidars = plan[:, :2] + LIDAR_AHEAD_M * torch.stack([plan[:, 2].cos(), plan[:, 2].sin()], 1)
    found = {
        "tracks": torch.tensor(len(own["boxes"]) - int(sure.sum())),
        "plan_m": in_lidar(lidars) - own["plan"],
        "centres_m": centres_m,
        "sizes_m": boxes[:, [4, 3]] - own["boxes"][:, 3:5],
        "yaws": ((math.pi - boxes[:, 2] - own["boxes"][:, 6]) / 2).sin() * 2,
        "scores": (logits + math.log(0.35 / 0.65)).sigmoid() - own["scores"],
        "motion_m": in_lidar(motion) - own["boxes"][:, None, :2] - own["motion"],
        **{name: ((ours[name] > 0).flip(1) != own[name]).float().mean() for name in ("lanes", "drivable")},
    }
    return {name: float(values.abs().max()) for name, values in found.items()}


def test_each_cell_of_the_latent_is_where_uniads_encoder_looks_for_it(tmp_path):
    code = (
        "import sys, torch; from projects.mmdet3d_plugin.uniad.modules.encoder import BEVFormerEncoder as Encoder; "
        "torch.save(Encoder.get_reference_points(200, 200, device='cpu')[0, 0, :, :2].clone(), sys.argv[1])"
    )
    subprocess.run([PYTHON, "-E", "-W", "ignore", "-c", code, tmp_path / "shares.pt"], cwd=CHECKOUT, check=True)
    places = points_of(102.4 * torch.load(tmp_path / "shares.pt") - 51.2)
    along = (torch.arange(200) + 0.5) * 0.512 - 51.2
    expected = torch.stack(torch.meshgrid(along + LIDAR_AHEAD_M, along, indexing="ij"))
    torch.testing.assert_close(latent_of(places[:, None], 200)[0], expected, atol=1e-4, rtol=0)


def test_the_seeded_model_uses_every_head_and_carries_tracks_over(run):
    first, second = run.own["real"]
    assert len(set(first["ids"].tolist()) & set(second["ids"].tolist())) > 5
    for frame in (first, second):
        assert 0 < frame["occupied"] < 100_000 and 0 < frame["drivable"].float().mean() < 1
    assert first["lanes"].any() or second["lanes"].any()


def test_the_latents_are_the_bev_of_uniads_own_pipeline(run):
    assert run.planner.latent_shape == (256, 200, 200) and len(run.latents) == 2
    for latent, stored, own in zip(run.latents, run.stored, run.own["real"], strict=True):
        bev = own["bev"].view(200, 200, 256).permute(2, 0, 1).flip(2)
        print(f"BEV: {(latent[0] - bev).abs().max():.2g} apart, of {bev.abs().max():.2g}")
        torch.testing.assert_close(latent[0], bev, atol=1e-3, rtol=0)
        assert torch.from_numpy(stored).equal(latent[0].half())


@pytest.mark.parametrize("frame", [0, 1])
def test_the_injected_bev_gives_uniads_own_outputs(run, frame):
    print("On a level road:", level := differences(run.outputs[frame], run.own["level"][frame]))
    print("With the logged pitch and roll:", differences(run.outputs[frame], run.own["real"][frame]))
    assert max(level.values()) < 1e-3


def test_without_the_egos_motion_the_tracks_go_astray(run):
    print("Without odometry:", found := differences(run.outputs[2], run.own["level"][1]))
    assert found["centres_m"] > 1


def test_the_checker_passes_and_the_worker_costs_little(run):
    print(report := check_planner(run.planner, run.store, device="cpu"))
    assert [row["check"] for row in report["checks"] if row["result"] != "passed"] == ["encoder batch"]  # recurrent
    assert report["worker_added_share"] < 0.1
