import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import imageio.v3 as imageio
import pytest
from support.paths import shared
from typer.core import TyperOption
from typer.main import get_command

from flowsim_gym.cli.main import app
from flowsim_gym.tuning.program import TuningArgs, run_program


def test_from_generated_scenes_to_a_driven_predictor_of_ones_own(flowsim):
    assert flowsim("generate", "my store", "--scenes", 3, "--seed", 5)["scenes"] == 3
    assert "flowsim encode 'my store' --planner compact-sparse" in flowsim("drive", "my store")
    assert flowsim("imitate", "my store", "planner.safetensors", "--steps", 2, "--batch", 4)["losses"]["plan"] > 0
    own = ("--planner", "planner.safetensors")
    assert flowsim("encode", "my store", *own)["encoded_frames"] == 99
    assert "flowsim train" in flowsim("drive", "my store", *own)
    assert flowsim("train", "my store", "predictor.safetensors", *own, "--steps", 2)["losses"]["latent"] > 0
    assert "already exists" in flowsim("train", "my store", "predictor.safetensors", *own)
    report = flowsim("drive", "my store", *own, "--source", "predictor.safetensors", "--episodes", 5)
    assert sum(report["ends"].values()) == 5
    quick = ("--anchors", 4, "--episodes", 2, "--horizon-s", 2)
    measured = flowsim("agreement", "my store", *own, "--source", "predictor.safetensors", *quick, "--plot", "a.png")
    assert measured["on_log"][0]["plan_ade_m"] > 0 and imageio.imread("a.png").std() > 10
    assert measured["trained_on_these_scenes"] == "planner.safetensors, predictor.safetensors"
    assert "already exists" in flowsim("agreement", "my store", "--plot", "a.png")
    assert (report["scenes"], report["source"], report["traffic"]) == ("my store", "predictor.safetensors", "reactive")


@pytest.mark.shared
def test_convert_reads_every_real_scenario(flowsim):
    source = shared("data/av2")
    assert flowsim("convert", "av2", source, "real")["scenes"] == len(list(source.rglob("*.parquet")))


def test_info_knows_the_shipped_predictors_by_name(flowsim):
    for name in ("compact-sparse", "compact-dense"):
        assert flowsim("info", f"{name}-flowsim")["encoder"] == flowsim("info", name)["encoder"]
    assert "compact-dense-flowsim" in flowsim("info", "compact-flowsim")


def test_the_demo_writes_a_video_and_keeps_an_older_one(flowsim, tmp_path):
    (tmp_path / "demo.mp4").write_text("mine")
    report = flowsim("demo", "--episodes", 2, "--filmed", 1)
    frames = imageio.imread(report["video"])
    assert frames.shape[1:] == (512, 896, 3) and abs(frames[0].astype(int) - frames[-1]).mean() > 1
    assert (tmp_path / "demo.mp4").read_text() == "mine"


def test_options_win_over_the_recipe_only_where_they_are_given(flowsim, store, monkeypatch):
    monkeypatch.setattr("flowsim_gym.latent.training.train_predictor", lambda *given: asdict(given[3]))
    settings = flowsim("train", store.path, "out", "--recipe", "paper", "--no-association", "--min-gap-s", -2)
    assert (settings["association"], settings["min_gap_s"]) == (False, -2)
    assert (settings["max_gap_s"], settings["passes"], settings["validation_share"]) == (4, 4, 0.05)
    assert flowsim("train", store.path, "out", "--steps", 0) == flowsim("train", store.path, "out", "--seed", -1) == 2


def test_no_option_of_any_command_silently_keeps_the_last_of_two_values(flowsim, capsys):
    refused = []
    for name, command in get_command(app).commands.items():
        for option in command.params:
            if isinstance(option, TyperOption) and not option.is_flag and not option.multiple:
                assert flowsim(name, *[option.opts[0], *"1" * option.nargs] * 2) == 2
                assert f"{option.opts[0]} takes one value, but was given 2 times" in capsys.readouterr().err
                refused.append((name, option.opts[0]))
    assert ("drive", "--against") in refused


def test_a_program_refuses_an_option_that_is_given_twice(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mine.py", "out", "--seed", "1", "--seed=2"])
    with pytest.raises(SystemExit):
        run_program(pytest.fail, TuningArgs)
    assert "--seed takes one value" in capsys.readouterr().err


def test_a_field_that_a_user_adds_to_a_programs_args_is_an_option(monkeypatch, capsys):
    @dataclass(kw_only=True)
    class Args(TuningArgs):
        patience: int = 3

    seen = []
    for arguments in (["out", "--patience", "5", "--allow-test-split"], ["-h"]):
        monkeypatch.setattr(sys, "argv", ["mine.py", *arguments])
        run_program(seen.append, Args)
    assert seen == [Args(out=Path("out"), patience=5, allow_test_split=True)]
    assert "By default 3." in capsys.readouterr().out
