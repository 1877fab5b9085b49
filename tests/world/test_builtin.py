import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from flowsim_gym import digests
from flowsim_gym.errors import InputError
from flowsim_gym.files import PACKAGE
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.scenes import roadmap
from flowsim_gym.sim import simulator, traffic
from flowsim_gym.storage import writing
from flowsim_gym.storage.shard import pack_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.world import builtin, generator
from flowsim_gym.world.opening import open_scenes


@pytest.fixture
def small(monkeypatch, tmp_path):
    """Makes builtin:test two shards of one scene each, in an empty cache. Returns a function that sets the version."""
    generator.generator_version()  # which is kept, and so is not taken from the values below
    monkeypatch.setenv("FLOWSIM_CACHE", str(tmp_path))
    monkeypatch.setitem(generator.BUILTIN, "builtin:test", (1, 2))
    monkeypatch.setattr(writing, "SHARD_SCENES", 1)

    def set_version(digit):
        for module in (builtin, generator):
            monkeypatch.setattr(module, "generator_version", lambda: str(digit) * 12)

    return set_version


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_the_version_covers_every_function_that_generating_calls():
    called, covered = set(), [digests.watch, simulator.launch]
    list(digests.dependencies((generator.generate_scenes, pack_scenes), covered))
    generator.generate_scenes(3, [0])  # compiles
    sys.setprofile(lambda frame, *_: called.add((Path(frame.f_code.co_filename), frame.f_code.co_qualname)))
    try:
        pack_scenes(generator.generate_scenes(3, [8]))
    finally:
        sys.setprofile(None)
    ours = {(path.stem, name.partition(".")[0]) for path, name in called if path.is_relative_to(PACKAGE)}
    missed = ours - {(each.__module__.rpartition(".")[2], each.__qualname__) for each in covered}
    assert len(ours) > 50 and {module for module, _ in missed} <= {"kernels", "threads"}


@pytest.mark.parametrize(("module", "name"), [(traffic, "PARKED_M"), (roadmap, "MARK_M")])
def test_the_version_follows_constants_that_generating_reads(monkeypatch, module, name):
    before = generator.generator_version.__wrapped__()
    monkeypatch.setattr(module, name, 1.2345)
    assert generator.generator_version.__wrapped__() != before


def test_the_version_is_blind_to_comments_docstrings_and_annotations(monkeypatch):
    before = generator.generator_version.__wrapped__()
    for module, source in list(digests._sources.items()):
        edited = b"# A comment.\n" + source.replace(b'    """', b'    """More. ').replace(b": float,", b": complex,")
        if b'\n    """\n' not in source and b'\n        """\n' not in source:
            monkeypatch.setitem(digests._sources, module, edited)
    assert generator.generator_version.__wrapped__() == before


def test_whatever_file_of_a_builtin_store_is_damaged_is_made_again(small, planner):
    def read_all():
        latents = open_latents(store := open_scenes("builtin:test"), planner)
        return store, [(scene.ego, latents.read(index, 0, 33)) for index, scene in enumerate(store)]

    def flip(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    store, expected = read_all()
    files = sorted(contents(store.path))
    assert len(files) == 8
    for number, path in enumerate(files):
        for damage in (flip, [Path.unlink, lambda path: path.write_bytes(b"")][number % 2]):
            time.sleep(0.02)  # a file's time moves in ticks of up to 10 ms
            damage(path)
            mended, found = read_all()
            np.testing.assert_equal(found, expected)
            assert mended.identity == store.identity


def test_latents_that_are_being_written_are_left_alone(small, planner):
    latents = open_latents(open_scenes("builtin:test"), planner)
    (latents.folder / "index.safetensors").unlink()
    with FileLock(latents.folder / ".lock"):
        open_scenes("builtin:test")
    assert latents.complete


def test_only_long_unused_versions_without_a_users_latents_are_pruned(small, planner):
    mine, folders = load_planner("compact-dense"), []
    mine.name = "mine.py:Mine"
    for version, encoder in enumerate([planner, mine, planner, planner]):
        small(version)
        folders.append(open_latents(open_scenes("builtin:test"), encoder).store.path)
    for folder, days in zip(folders, (31, 31, 29, 31), strict=True):
        for path in folder.rglob("*"):
            os.utime(path, (time.time() - days * 86400,) * 2)
    open_scenes("builtin:test")
    assert [folder.parent.exists() for folder in folders] == [False, True, True, True]


def test_another_versions_store_is_kept_and_never_added_to(small, tmp_path, capsys):
    small(0)
    old, before = generator.generate(path := tmp_path / "store", 2, 5), contents(path)
    small(1)
    assert generator.generate(path, 2, 5).identity == old.identity == Store(path).identity
    assert "another version" in capsys.readouterr().err
    with pytest.raises(InputError, match="another version"):
        generator.generate(path, 3, 5)
    assert contents(path) == before
    (shard := next(path.glob("scenes/*"))).unlink()
    with pytest.raises(InputError, match="another version"):
        generator.generate(path, 2, 5)
    assert contents(path).keys() == before.keys() - {shard}
