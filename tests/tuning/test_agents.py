"""The programs in agents/, run as from the command line."""

import runpy
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from support.paths import ROOT
from support.roads import agent, road_scene, store_of
from support.toys import Dawdler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flowsim_gym import load_planner
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.drive import drive
from flowsim_gym.planners.loading import save_planner
from flowsim_gym.storage.latents import Latents
from flowsim_gym.training import run as runs
from flowsim_gym.training.checkpoint import Checkpoint
from flowsim_gym.training.optimisers import Muon
from flowsim_gym.tuning.program import RATES
from flowsim_gym.weights.format import read_weights

OUT = "tuned.safetensors"
TOYS = ROOT / "tests/support/toys.py"


@pytest.fixture
def program(monkeypatch, capsys, flowsim):
    """Returns the error, if there is one."""

    def run(name, *arguments, **options):
        given = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
        monkeypatch.setattr(sys, "argv", [name, OUT, *map(str, [*arguments, *given])])
        monkeypatch.syspath_prepend(ROOT / "agents")
        try:
            runpy.run_path(str(ROOT / "agents" / f"{name}.py"), run_name="__main__")
        except SystemExit as stopped:
            return stopped.code
        assert f"Wrote {OUT}" in capsys.readouterr().out

    return run


def curve(name):
    return EventAccumulator(f"{OUT}.tensorboard").Reload().Scalars(name)


@pytest.mark.parametrize(
    ("name", "toy", "options"),
    [
        ("grpo", "Dawdler", {}),
        ("grpo", "Sampler", {"groups": "closed-loop"}),
        ("ppo", "Sampler", {}),
        ("ppo", "Dawdler", {"signal": "env", "epochs": 3, "steps": 15_000}),
    ],
)
def test_the_return_rises(program, planner, name, toy, options):
    road = store_of(Path("road"), [road_scene(speed=8)], planner)
    given = {"scenes": "road", "planner": f"{TOYS}:{toy}", "source": "copy", "hazards": 0, "envs": 12, "batch": 64}
    assert not program(name, learning_rate=3e-3, drift_weight=0.001, **given, **{"steps": 5000} | options)
    planners = load_planner(given["planner"]), load_planner(given["planner"], weights=OUT)
    before, after = (drive(Settings(road, each, "copy"), 16, scored=False)["return"] for each in planners)
    assert after > 1.03 * before > 0 and curve("drift")[-1].value > 0


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_scored_plans_teach_braking_and_the_drift_weight_holds_the_planner_back(program, planner, name):
    store_of(Path("road"), [road_scene(agent(21), speed=0)], planner)
    speeds = []
    for weight in (0, 10):
        given = {
            "scenes": "road",
            "planner": f"{TOYS}:Dawdler",
            "source": "copy",
            "hazards": 0,
            "envs": 24,
            "batch": 64,
        }
        assert not program(name, steps=3000, learning_rate=1e-3, drift_weight=weight, **given)
        speeds.append(float(load_planner(Dawdler(), weights=OUT).speed))
        Path(OUT).unlink()
    assert speeds[0] < 4.5 and abs(speeds[1] - 5) < 0.2


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_a_killed_run_resumes_and_its_planner_drives(program, flowsim, store, monkeypatch, name):
    given = {"env_id": "FlowSim-NuScenes-v0", "scenes": store.path, "envs": 2, "steps": 192}
    advance = runs.Run.advance
    with monkeypatch.context() as patch:

        def killed(run, done):
            advance(run, done)
            if done >= 128:
                raise KeyboardInterrupt

        patch.setattr(runs, "CHECKPOINT_S", 0)
        patch.setattr(runs.Run, "advance", killed)
        assert program(name, **given) == 130
    assert not Path(OUT).exists() and "other settings: {'seed': 0}" in program(name, **given, seed=1)
    saved = Checkpoint(Path(OUT), {}).load()["states"]
    seen, begin = [], runs.Run.__init__

    def restored(run, out, recipe, parts, *rest):
        begin(run, out, recipe, parts, *rest)
        states = [part.state_dict() for part in parts]
        torch.testing.assert_close([states[0], states[1]["state"], states[2]], [saved[0], saved[1]["state"], saved[2]])

    monkeypatch.setattr(runs.Run, "__init__", restored)
    monkeypatch.setattr(runs.Run, "advance", lambda run, done: (seen.append(done), advance(run, done)))
    assert not program(name, **given) and min(seen) >= 128 and seen[-1] == 192
    assert not Path(f"{OUT}.resume").exists() and "already exists" in program(name, **given)
    report = flowsim("drive", store.path, "--planner", OUT, "--against", "compact-dense", "--episodes", 4)
    assert {row["measure"]: row["change"] for row in report["comparison"]}["progress_m"] != 0


@pytest.mark.shared
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_full_size_transfuser_heads_are_tuned_and_exported(program, flowsim, checkpoints, name):
    original, rng = load_planner(checkpoints["ltf"]), np.random.default_rng(0)
    latents = Latents(store_of(Path("road"), [road_scene(speed=0)]), original.fingerprint)
    latents.write(lambda _, frames: [(frames, rng.random((len(frames), 512, 8, 8)))], original.latent_shape, "ltf")
    assert not program(name, scenes="road", planner=checkpoints["ltf"], source="warp", envs=1, steps=16)
    assert flowsim("export", OUT, "tuned.ckpt")["encoder"] == original.fingerprint
    before, after = (torch.load(path, mmap=True)["state_dict"] for path in (checkpoints["ltf"], "tuned.ckpt"))
    changed = [key for key in before if not before[key].equal(after[key])]
    assert any("_trajectory_head" in key for key in changed) and not any("_backbone" in key for key in changed)


def test_an_adversary_learns_to_cause_avoidable_crashes_and_takes_turns_with_the_planner(program, flowsim, planner):
    store_of(Path("road"), [road_scene(agent(14, 0, 5), speed=5)], planner)
    given = {"scenes": "road", "planner": f"{TOYS}:Dawdler", "source": "copy", "hazards": 0, "games": 32, "envs": 4}
    assert not program("adversary", warm_up_steps=4000, adversary_steps=512, steps=64, **given)
    files = sorted(path.stem for path in Path(OUT).glob("*.safetensors"))
    assert files == ["adversary-0", "adversary-1", "adversary-2", "planner-1", "planner-2"]
    toy = ("--planner", given["planner"])
    report = flowsim("attack", "road", "out", *toy, "--adversary", f"{OUT}/adversary-1.safetensors")
    assert (report["failures_without_attack"], report["kept"], report["kinds"][0]["kind"]) == (0, 1, "rear_end")
    assert flowsim("drive", "out", *toy)["failure_rate"] == 1
    assert "other settings: {'seed': 0}" in program("adversary", seed=1, **given)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_adamw_is_used_at_a_rate_of_its_own(program, planner, monkeypatch, name):
    store_of(Path("road"), [road_scene(speed=8)], planner)
    monkeypatch.setattr(Muon, "step", lambda self: pytest.fail("Muon was used."))
    given = {"scenes": "road", "planner": f"{TOYS}:Dawdler", "source": "copy", "envs": 2, "steps": 64}
    assert not program(name, optimiser="adamw", **given)
    assert read_weights(Path(OUT), "planner")[0]["training"]["learning_rate"] == RATES["adamw"]
    assert load_planner(Dawdler(), weights=OUT).speed != Dawdler().speed


def test_bad_options_and_test_splits_are_refused(program, flowsim):
    flowsim("generate", "held out", "--scenes", 1, "--seed", 1)
    flowsim("encode", "held out")
    assert "--allow-test-split" in program("ppo", scenes="held out")
    assert not program("ppo", "--allow-test-split", scenes="held out", steps=1, envs=1)
    logs = load_planner(OUT).training_logs
    assert list(logs) == ["generated"] and logs["generated"][4095:] == ["s0-04095", "s1-00000"]
    assert "FlowSim-NuScenes" in program("grpo", env_id="FlowSim-Nuscenes-v0")
    assert "--steps must be 1 or more" in program("grpo", steps=0)
    assert "must divide --envs" in program("grpo", groups="closed-loop", envs=50)


def test_drive_pairs_two_planners_and_films_the_worst_episodes(flowsim, store):
    hasty = load_planner()
    hasty.heads.plan_head[2].bias[::3] += 2.0 * torch.arange(1, 9)
    save_planner(hasty, "hasty.safetensors")
    shared = ("drive", store.path, "--source", "sensor", "--episodes", 60)
    report = flowsim(
        *shared, "--planner", "hasty.safetensors", "--against", "compact-sparse", "--video", "v.mp4", "--filmed", 1
    )
    alone, rows = flowsim(*shared), {row["measure"]: row for row in report["comparison"]}
    for name, row in rows.items():
        assert (row["planner"], row["against"]) == (report[name], alone[name])
        assert report[f"{name}_95"][0] <= report[name] <= report[f"{name}_95"][1]
    assert rows["failure_rate"]["change_95"][0] > 0 > max(rows[name]["change_95"][1] for name in ("pdms", "comfort"))
    assert report["failures_added"] - report["failures_fixed"] == round(60 * rows["failure_rate"]["change"])
    worst = report["worst"][0]
    again = flowsim(*shared[:-1], 1, "--planner", "hasty.safetensors", "--seed", worst["seed"])["worst"][0]
    assert worst["end"] in ("collision", "off_road") and again == pytest.approx(worst, abs=1e-3)
    assert len(imageio.imread("v.mp4")) > 3
