"""A damaged file of latents, or a damaged checkpoint, gives a clear error or else the right values."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from support.roads import road_scene, store_of

from flowsim_gym import save_planner
from flowsim_gym.errors import InputError
from flowsim_gym.files import dump_header
from flowsim_gym.storage.latents import HEADER, VERSION, Latents
from flowsim_gym.training import run as runs

FRAMES, SHAPE = 9, (2, 2, 3)
VALUES = np.random.default_rng(0).normal(size=(2, FRAMES, *SHAPE)).astype(np.float16)
OFFERED = [np.arange(FRAMES) % 3 > 0, np.ones(FRAMES, bool)]


def encode(store):
    latents = Latents(store, "encoder")
    latents.write(lambda scene, frames: [(frames, VALUES[scene, frames])], SHAPE, "planner", OFFERED)
    return latents


def roads(path, speed=10.0):
    return store_of(path, [road_scene(speed=speed, frames=FRAMES, name=name) for name in "ab"])


def assert_reads_right(store):
    latents = Latents(store, "encoder")
    assert latents.complete and np.array_equal(latents.encoded, OFFERED)
    for scene, mask in enumerate(OFFERED):
        np.testing.assert_array_equal(latents.read(scene, 0, FRAMES), VALUES[scene] * mask[:, None, None, None])


def damaged_copies(content, count):
    """Empty, cut short, with a bit flipped, with a run of zeros, and with bytes that are NaN at any precision."""
    rng = np.random.default_rng(0)
    yield b""
    for at in rng.permutation(len(content))[:count].tolist():
        yield content[:at]
        for patch in (bytes([content[at] ^ 1 << rng.integers(8)]), bytes(8), b"\xff" * 4):
            if (changed := (content[:at] + patch + content[at + len(patch) :])[: len(content)]) != content:
                yield changed


@pytest.mark.parametrize("name", [HEADER, "index.safetensors", "????????????????.safetensors"])
def test_damaged_latents_are_never_misread_and_encoding_again_mends_them(tmp_path, name):
    (path,) = encode(store := roads(tmp_path)).folder.glob(name)
    refused = 0
    for content in damaged_copies(path.read_bytes(), 200):
        path.write_bytes(content)
        try:
            assert_reads_right(store)
        except InputError as error:
            refused += str(path) in str(error)
    assert refused > 300
    path.unlink()
    encode(store)
    assert_reads_right(store)


@pytest.mark.parametrize(
    "change", [lambda rows: rows * np.nan, lambda rows: rows[::-1], lambda rows: rows.swapaxes(2, 3)]
)
def test_latents_that_were_rewritten_whole_are_refused(tmp_path, change):
    path = encode(store := roads(tmp_path)).folder / f"{store.files[0]}.safetensors"
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(arrays | {"1": change(arrays["1"]).copy()}, path)
    with pytest.raises(InputError, match="checksum of scene 'b'"):
        assert_reads_right(store)


def test_latents_of_other_scenes_with_the_same_names_are_refused(tmp_path):
    folder, other = encode(roads(tmp_path / "one")).folder, roads(tmp_path / "other", speed=3)
    shutil.copytree(folder, Latents(other, "encoder").folder)
    with pytest.raises(InputError, match="checksum of scene 'a'"):
        encode(other).read(0, 0, FRAMES)


def test_a_later_releases_latents_are_neither_read_nor_written_over(tmp_path):
    header = encode(store := roads(tmp_path)).folder / HEADER
    header.write_text(later := json.dumps(json.loads(header.read_text()) | {"version": VERSION + 1}))
    for use in (assert_reads_right, encode):
        with pytest.raises(InputError, match="Upgrade"):
            use(store)
    assert header.read_text() == later


def test_a_checkpoint_that_is_damaged_newer_or_anothers_is_refused_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "CHECKPOINT_S", 0)
    out, path, model = tmp_path / "out", tmp_path / "out.resume", torch.nn.Linear(8, 8)
    with runs.Run(out, {}, [model], 10) as run:
        run.advance(3)
        with pytest.raises(InputError, match="Another run is training"):
            runs.Run(out, {}, [model], 10)
    with pytest.raises(InputError, match="another model"):
        runs.Run(out, {}, [torch.nn.Linear(8, 9)], 10)
    for content in damaged_copies(path.read_bytes(), 100):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"out\.resume (is damaged|has format version)"):
            runs.Run(out, {}, [model], 10)
        assert path.read_bytes() == content
    path.write_text(dump_header("checkpoint", 3))
    with pytest.raises(InputError, match="Upgrade"):
        runs.Run(out, {}, [model], 10)


def test_a_file_that_appears_during_a_run_is_kept_with_the_checkpoint(tmp_path, planner):
    out, checkpoint = tmp_path / "out", tmp_path / "out.resume"
    out.write_text("mine")
    checkpoint.touch()
    with pytest.raises(InputError, match="already exists"), runs.finishing(out):
        save_planner(planner, out)
    assert out.read_text() == "mine" and checkpoint.exists()
