import json
import os
import shutil
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.roads import agent, road_scene, store_of

from flowsim_gym.errors import DiskFullError, InputError, MissingError
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.storage import writing
from flowsim_gym.storage.latents import Latents
from flowsim_gym.storage.shard import SCENE_ARRAYS
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import write_store


@pytest.fixture
def scenes(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_SCENES", 2)
    return [road_scene(*[agent(30 + 9 * n, first=n) for n in range(k)], frames=9 + k, name=f"é/{k}") for k in range(5)]


def test_scenes_come_back_exactly(tmp_path, scenes):
    store = store_of(tmp_path / "a store", scenes)
    assert len(store.shards) == 3
    for written, read in zip(scenes, store, strict=True):
        assert read.name == written.name
        for before, after in [
            *((getattr(written, k), getattr(read, k)) for k in SCENE_ARRAYS),
            *zip(written.road, read.road, strict=True),
        ]:
            np.testing.assert_array_equal(before, after, strict=True)


def test_an_interrupted_store_is_not_whole_and_resumes(tmp_path, scenes):
    made = []

    def write(names, fail_at=None):
        def make(indices):
            if indices.start == fail_at:
                raise KeyboardInterrupt
            made.extend(indices)
            return [next(scene for scene in scenes if scene.name == names[i]) for i in indices]

        return write_store(tmp_path, names, make, origin="test", split="", recipe={})

    names = [scene.name for scene in scenes]
    with pytest.raises(KeyboardInterrupt):
        write(names, fail_at=4)
    with pytest.raises(InputError, match="unfinished"):
        Store(tmp_path)
    del names[2]  # the user removed a source file in the meantime
    assert [len(scene.bodies) for scene in write(names)] == [0, 1, 3, 4]
    assert made == [0, 1, 2, 3, 2, 3]


def test_nothing_is_overwritten(tmp_path, scenes):
    store_of(tmp_path / "store", scenes)
    with pytest.raises(InputError, match="already holds something else: a finished store of other logs"):
        store_of(tmp_path / "store", scenes[:2])
    with pytest.raises(InputError, match="already holds something else: files that are not a store"):
        store_of(tmp_path, scenes)
    assert len(Store(tmp_path / "store")) == 5


def test_missing_newer_and_damaged_stores_name_the_cause(tmp_path, scenes):
    with pytest.raises(MissingError, match="flowsim generate"):
        Store(tmp_path / "none")
    store = store_of(tmp_path, scenes)
    shard = tmp_path / "scenes" / f"{list(json.loads((tmp_path / 'store.json').read_text())['shards'])[1]}.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{shard.name} is missing or damaged"):
        store[2]
    header = tmp_path / "store.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        Store(tmp_path)


def test_a_shard_that_changes_under_an_open_store_is_noticed(tmp_path, scenes):
    store = store_of(tmp_path, scenes[:1])
    shard, ego = next(tmp_path.glob("scenes/*")), store[0].ego
    shard.write_bytes(shard.read_bytes().replace(ego.tobytes(), (ego + 1).tobytes()))
    os.utime(shard, (0, 0))  # the file system's clock may not have ticked yet
    with pytest.raises(InputError, match="checksum of scene 'é/0' differs"):
        store[0]


def test_a_scene_with_nan_is_refused(tmp_path, scenes):
    with pytest.raises(InputError, match="NaN"):
        store_of(tmp_path, [replace(scenes[1], tracks=scenes[1].tracks * np.nan)])


def test_anchors_exclude_contact_and_off_road_frames():
    assert np.flatnonzero(~road_scene(agent(26.5)).anchors).tolist() == [5]
    assert road_scene(heading=-0.05).anchors.tolist() == [True] * 5 + [False] * 20


def test_latents_may_skip_frames_and_gain_them_later(tmp_path, scenes):
    asked = []

    def encode(scene, frames):
        asked.extend(frames)
        yield frames, frames.reshape(-1, 1, 1, 1) + 100.0 * scene

    latents = Latents(store_of(tmp_path, scenes), "encoder")
    assert not latents.complete
    latents.write(encode, (1, 1, 1), "planner", [np.arange(9 + scene) % 3 == 1 for scene in range(5)])
    assert latents.complete
    assert latents.read(3, 3, 9).ravel().tolist() == [0, 304, 0, 0, 307, 0]
    asked.clear()
    latents.write(encode, (1, 1, 1), "planner", [np.isin(np.arange(9 + scene), [4, 5]) for scene in range(5)])
    again = Latents(latents.store, "encoder")
    assert asked == [5] * 5 and again.read(3, 3, 9).ravel().tolist() == [0, 304, 305, 0, 307, 0]
    assert np.flatnonzero(again.encoded[3]).tolist() == [1, 4, 5, 7, 10]


def test_large_latents_go_straight_to_a_disk_that_is_known_to_have_room(tmp_path, scenes, capsys, monkeypatch):
    def encode(scene, frames):
        for frame in frames:
            yield frame[None], np.full((1, *shape), frame + 100 * scene, np.float16)

    latents, shape = Latents(store_of(tmp_path, scenes), "encoder"), (5, 250, 200)
    tracemalloc.start()
    latents.write(encode, shape, "planner")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    written = sum(file.stat().st_size for file in latents.folder.iterdir())
    assert "55 frames needs up to 28 MB" in capsys.readouterr().err and 27e6 < written < 28e6 and peak < 4e6
    assert latents.read(4, 11, 13).mean((1, 2, 3), np.float64).tolist() == [411, 412]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20e6))
    with pytest.raises(DiskFullError, match=r"needs up to 28 MB.*has 20 MB free"):
        Latents(latents.store, "another").write(pytest.fail, shape, "planner")


def test_a_window_of_a_long_log_keeps_only_what_is_near_it():
    scene = road_scene(agent(20, vx=10), agent(20, 3.5, vx=10, first=190), frames=200, length=1500)
    window = cut_window(scene, 72, 160)
    assert window.bodies[:, c.FIRST : c.LAST + 1].tolist() == [[0, 87]]
    np.testing.assert_allclose(window.tracks[0, :, c.X], 20 + 5 * np.arange(72, 160))
    np.testing.assert_allclose(
        window.route[window.ego[:, c.ROUTE_M].round().astype(int), c.X], window.ego[:, c.X], atol=1e-3
    )
    assert len(window.marks) < 0.7 * len(scene.road.marks)
