import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.pages import read_page
from support.paths import CPU

from flowsim_gym import agreement
from flowsim_gym.cli.report import show
from flowsim_gym.env.engine import Engine
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.storage.writing import write_store

NAMES = ["<script>alert(1)</script>", "../../x", 'Köln "$\\frac$" & {{ 7 * 7 }}', "' onload='alert(1)"]


@pytest.fixture(scope="module")
def odd(store, planner, tmp_path_factory):
    """Scenes with those names, in a store with another."""
    path = tmp_path_factory.mktemp("odd") / "<img src=x onerror=alert(1)> é"
    scenes = [replace(store[number], name=name) for number, name in enumerate(NAMES)]
    written = write_store(path, NAMES, lambda at: [scenes[n] for n in at], origin="av2", split="train", recipe={})
    encode_store(written, planner, CPU)
    return written


def test_a_drives_page_has_its_figures_and_plays_its_failures_first(store, flowsim):
    given = ("--driver", "constant-velocity", "--against", "compact-sparse", "--episodes", 40, "--traffic", "log")
    report = flowsim("drive", store.path, *given, "--report", "new folder/é.html", "--filmed", 2)
    page, failures = read_page(Path(report["report"])), round(40 * report["failure_rate"])
    assert (
        failures > 10 and [row["end"] in ("collision", "off_road") for row in page.figures["worst"]] == [1] * failures
    )
    assert page.figures | {"worst": page.figures["worst"][:10], "report": "new folder/é.html"} == report
    for words in (f"scenes {store.path}", "planner compact-sparse", "source flowsim", "traffic log", "are generated"):
        assert words in page.text
    assert f"Failures in 40 episodes {failures / 40:.1%}" in page.text and len(page.clips) == 2
    for row, (title, (ours, decoded, theirs)) in zip(report["worst"], page.clips.items(), strict=False):
        assert row["scene"] in title and ours[-1].endswith(("collision", "road")[row["end"] == "off_road"])
        assert theirs[-1].endswith("horizon") and decoded == [" logged latent"] + [" predicted latent"] * (
            len(ours) - 1
        )


def test_names_stay_text_and_name_no_file(odd, flowsim, tmp_path):
    flowsim("drive", odd.path, "--episodes", 12, "--horizon-s", 0.5, "--filmed", 4, "--report", "a.html")
    page = read_page(tmp_path / "a.html")
    assert {title.partition(" · ")[2] for title in page.clips} == set(NAMES)  # the scenes take turns
    assert f"on {odd.path}" in page.text and [path.name for path in tmp_path.iterdir()] == ["a.html"]
    assert "simulated sensor" in page.text and "are generated" not in page.text


def test_a_name_cannot_steer_the_terminal(capsys):
    show({"scenes": "\x1b[2J[red]\udcff", "worst": [{"scene": "\u202eabc"}]}, as_json=False)
    printed = capsys.readouterr().out
    assert r"\x1b[2J[red]\udcff" in printed and r"\u202eabc" in printed


def test_an_agreements_page_opens_at_the_largest_errors(odd, tmp_path):
    html = tmp_path / "a.html"
    report = agreement(odd, horizons_s=[0.5, 1, 2], anchors=12, only_on_log=True, html=html, filmed=2)
    page, errors_m = read_page(html), [row["plan_ade_m"] for row in report["worst_on_log"]]
    assert errors_m == sorted(errors_m, reverse=True) and errors_m[0] > report["on_log"][0]["plan_ade_m"]
    openings = [int(attributes["value"]) for tag, attributes in page.tags if tag == "input"]
    for row, opening, (title, (log, _, predicted)) in zip(
        report["worst_on_log"], openings, page.clips.items(), strict=False
    ):
        assert title == row["scene"] and log[opening].startswith(f" {row['after_s']:.1f} s")
        assert float(re.search(r"[\d.]+", predicted[opening])[0]) == pytest.approx(row["plan_ade_m"], abs=0.011)
    assert len(openings) == 2


def test_an_agreements_page_shows_only_the_frames_that_a_folder_has(store, planner, tmp_path):
    (folder := tmp_path / "_$mine$" / store.names[3]).mkdir(parents=True)
    np.save(folder / "0010-0012.npy", open_latents(store, planner).read(3, 10, 11))
    agreement(store, sources=folder.parent, horizons_s=[0.5, 1], html=tmp_path / "a.html")
    assert read_page(tmp_path / "a.html").clips[store.names[3]][0] == [" 1.0 s after the anchor"]


@pytest.mark.parametrize("command", [["drive"], ["agreement"], ["attack", "out"]], ids=lambda command: command[0])
def test_a_bad_path_for_a_report_is_refused_before_any_work(store, flowsim, tmp_path, monkeypatch, command):
    monkeypatch.setattr(Engine, "__init__", None)
    (tmp_path / "mine.html").write_text("mine")
    refusals = {
        "mine.html": "already exists",
        "mine.html/a.html": "is a file",
        "a.pdf": "must end in .html",
        "é" * 130 + ".html": "too long",
    }
    for path, message in refusals.items():
        assert message in flowsim(command[0], store.path, *command[1:], "--report", path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
