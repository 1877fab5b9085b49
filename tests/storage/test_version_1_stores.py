"""Writers that meet a store of version 1, which the oldest archive has as that release wrote it."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest
from support.kept_formats import FOLDER
from support.own_logs import CAMERA, CITY, boxes, ego

from flowsim_gym import SceneEdit, make_scene, save_edits, save_scenes
from flowsim_gym.errors import InputError
from flowsim_gym.scenes.cameras import cameras_of
from flowsim_gym.scenes.scene import NOT_RECORDED
from flowsim_gym.scenes.sensors import pack_sensors
from flowsim_gym.storage import writing
from flowsim_gym.storage.latents import Latents, encoders
from flowsim_gym.storage.shard import pack_scenes
from flowsim_gym.storage.store import INDEX, Store, shard_path
from flowsim_gym.storage.version_1 import with_version_1_sensors


@pytest.fixture
def kept(tmp_path):
    with tarfile.open(FOLDER / "store-1-latents-1-weights-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_version_1_can_still_be_written_byte_for_byte(kept):
    store = Store(kept / "edited")
    assert store.version == 1 and store.mapped.all() and store.splits == ["train"] and store.all_frames is store
    assert pack_scenes(list(store), version=1) == shard_path(store.path, store.files[0]).read_bytes()


def test_edits_of_a_version_1_store_are_saved_with_its_latents(kept):
    old = Store(kept / "edited")
    new = save_edits(kept / "new", SceneEdit(old, 0).remove(2))
    (fingerprint,) = encoders(old)
    assert new.version == 2 and np.array_equal(new[0].tracks, old[0].tracks)
    np.testing.assert_array_equal(*(Latents(store, fingerprint).read(0, 0, 33) for store in (new, old)))


def test_a_rig_that_was_stored_unchecked_has_only_its_true_cameras():
    rig = {"front": CAMERA, "in_mm": CAMERA | {"ego_from_camera": CAMERA["ego_from_camera"] * [1, 1, 1, 1000]}}
    recording = NOT_RECORDED._replace(sensors=pack_sensors({"front": ["0.jpg"] * 20}, rig))
    scene = with_version_1_sensors(replace(make_scene("a", ego(), None, CITY), recording=recording))
    assert list(cameras_of(scene)) == ["front"]


@pytest.fixture
def saved_in_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_SCENES", 1)
    scenes = [make_scene(name, ego(), boxes(), CITY) for name in "ab"]
    with monkeypatch.context() as patch:
        patch.setattr(writing, "VERSION", 1)
        store = save_scenes(tmp_path, scenes, split="train")
    assert store.version == 1
    return store, scenes


@pytest.mark.parametrize("lost", ["nothing", INDEX, "scenes/*"])
def test_saving_the_same_scenes_again_keeps_or_mends_a_version_1_store(saved_in_version_1, lost):
    store, scenes = saved_in_version_1
    before = contents(store.path)
    for path in list(store.path.glob(lost))[:1]:
        path.unlink()
    save_scenes(store.path, scenes, split="train")
    assert contents(store.path) == before


def test_scenes_that_version_1_cannot_hold_are_not_taken_for_the_stored_ones(saved_in_version_1):
    store, scenes = saved_in_version_1
    with pytest.raises(InputError, match="already holds something else"):
        save_scenes(store.path, [scenes[0], make_scene("b", ego(), boxes(), CITY, ego_width_m=2)], split="train")


def test_a_reader_that_mends_a_version_1_store_leaves_its_other_shards_alone(saved_in_version_1):
    old, scenes = saved_in_version_1
    checksums = old.summary.checksums
    shard_path(old.path, old.files[1]).unlink()
    header = {"origin": old.origin, "split": old.split, "recipe": old.recipe}
    new = writing.write_store(old.path, old.names, lambda at: [scenes[index] for index in at], **header)
    assert new.version == 2 and new.summary.checksums[0] == checksums[0]
    assert [len(scene.road.lanes) for scene in new] == [0, 2] and np.array_equal(new[0].ego, new[1].ego)
