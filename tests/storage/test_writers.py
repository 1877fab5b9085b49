"""No writer replaces a user's file, whenever it is stopped it can go on, and it leaves users' names as text."""

import csv
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support.roads import CPU, agent, road_scene, store_of
from support.toys import Dawdler

from flowsim_gym import SceneEdit, save_edits, save_planner
from flowsim_gym.errors import FlowSimError, InputError
from flowsim_gym.evaluation.agreement.foreign import ForeignLatents
from flowsim_gym.evaluation.open_loop import score
from flowsim_gym.files import writing_atomically
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.planners.latent_spec import LatentSpace, Tokens
from flowsim_gym.planners.lightning import export_planner
from flowsim_gym.storage import writing
from flowsim_gym.storage.store import Store
from flowsim_gym.world.generator import generate

NAMES = [
    'say "hi", twice',
    "two\nlines\r",
    "=cmd|' /C calc'!A0",
    "\t@SUM(1)",
    "a;=1+1",
    "../../up",
    "/Zoë/街",
    "x" * 999,
]


class Exportable(Dawdler):
    def official_weights(self):
        return self.state_dict()


WRITERS = {
    "generate": lambda out, _: generate(out, 2, seed=3),
    "save_edits": lambda out, store: save_edits(out, [SceneEdit(store, n).move(0, 5) for n in (0, 1)]),
    "save_planner": lambda out, _: save_planner(Dawdler(), out),
    "export": lambda out, _: export_planner(Exportable(), out),
    "score": lambda out, store: score(store, driver="log", csv_path=out, device="cpu"),
}


@pytest.fixture(scope="module")
def named(tmp_path_factory, planner):
    scenes = [road_scene(agent(90), frames=11, length=101, name=name) for name in NAMES]
    return store_of(tmp_path_factory.mktemp("named") / "in" / "store", scenes, planner)


def content(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != ".lock"]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def before_each_change(patch, act):
    """Between these calls, nothing changes on disk but a hidden partial file."""
    acting = []

    def watched(change):
        def call(*arguments, **options):
            if not acting:
                acting.append(True)  # for good, if it raises
                act()
                acting.clear()
            return change(*arguments, **options)

        return call

    for name in ("mkdir", "fsync", "replace", "link", "unlink"):
        patch.setattr(os, name, watched(getattr(os, name)))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_that_is_stopped_at_any_moment_goes_on_to_the_same_result(writer, named, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_SCENES", 1)
    WRITERS[writer](tmp_path / "first", named)  # which may write kernels to the cache
    (whole := tmp_path / "whole").mkdir()
    stopped, moments = [], count()
    with monkeypatch.context() as patch:  # a kill leaves what is on disk at that moment
        before_each_change(patch, lambda: stopped.append(shutil.copytree(whole, tmp_path / f"killed {next(moments)}")))
        WRITERS[writer](whole / "out", named)
    for moment in range(0, len(stopped), 1 + len(stopped) // 8):
        steps = count()

        def ctrl_c():
            if next(steps) == moment:  # noqa: B023
                raise KeyboardInterrupt

        (folder := tmp_path / f"interrupted {moment}").mkdir()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_each_change(patch, ctrl_c)
            WRITERS[writer](folder / "out", named)
        stopped.append(folder)
    for folder in {str(content(folder)): folder for folder in stopped}.values():
        if (out := folder / "out").is_file():
            assert out.read_bytes() == (whole / "out").read_bytes()
            continue
        try:
            assert len(list(Store(out))) == 2
        except FlowSimError as error:
            assert "unfinished" in str(error) or "no scene store" in str(error)
        WRITERS[writer](out, named)
        assert content(folder) == content(whole)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_leaves_a_users_file_folder_and_store_alone(writer, named, tmp_path):
    (tmp_path / "folder").mkdir()
    for file in ("file", "folder/notes.txt"):
        (tmp_path / file).write_text("mine")
    (tmp_path / "link").symlink_to("file")
    shutil.copytree(named.path, tmp_path / "store")
    before = content(tmp_path)
    for taken in ("file", "folder", "link", "store"):
        with pytest.raises(InputError, match="already"):
            WRITERS[writer](tmp_path / taken, named)
    assert content(tmp_path) == before


def test_a_store_is_mended_by_deleting_the_damaged_file(tmp_path, planner):
    encode_store(generate(tmp_path, 2, seed=3), planner, CPU)
    whole = content(tmp_path)
    for file in whole.keys() - {Path("store.json")}:
        (tmp_path / file).unlink()
        encode_store(generate(tmp_path, 2, seed=3), planner, CPU)
        assert content(tmp_path) == whole, file


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(InputError, match="already"), writing_atomically(tmp_path / "out", replace=False) as file:
        file.write(b"ours")
        (tmp_path / "out").write_bytes(b"theirs")
    assert content(tmp_path) == {Path("out"): b"theirs"}


def test_names_come_back_as_given_and_name_no_file(named, tmp_path):
    edited = save_edits(tmp_path / "edited", [SceneEdit(named, name, name=name).move(0, 1) for name in NAMES])
    assert Store(named.path).names == edited.names == NAMES
    assert {file.parts[:2] for file in content(named.path.parents[1])} == {("in", "store")}
    (folder := tmp_path / "latents" / "#5").mkdir(parents=True)
    np.save(folder / "0.npy", np.ones((1, 1)))
    space = LatentSpace(Tokens(count=1, width=1))
    found = ForeignLatents(folder.parent, named, space).has(np.arange(len(NAMES)), np.zeros(len(NAMES), int), 0)
    assert np.array(NAMES)[found].tolist() == ["../../up"]


def test_names_stay_text_in_a_csv_file(named, tmp_path):
    score(named, driver="log", csv_path=tmp_path / "scores.csv", device="cpu")
    lines = (tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()
    assert [row["token"].removesuffix(":0") for row in csv.DictReader(lines)] == [
        *[NAMES[0], r"two\nlines\r", "'" + NAMES[2], r"\t@SUM(1)", "a;'=1+1"],
        *[*NAMES[5:], "average"],
    ]
