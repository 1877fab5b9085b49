import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
import torch
from support.paths import shared
from support.roads import simulate, store_of, straight

from flowsim_gym import score_plans
from flowsim_gym.errors import FlowSimError, MissingError
from flowsim_gym.readers.av2 import convert_av2, read_scenario
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.route import locate
from flowsim_gym.scenes.scene import track_rows
from flowsim_gym.sim import state as s
from flowsim_gym.storage.store import shard_path

pytestmark = pytest.mark.shared


def files():
    return sorted(shared("data/av2").rglob("*.parquet"))


@pytest.fixture
def scenario(tmp_path):
    folder = shutil.copytree(files()[0].parent, tmp_path / "source", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return next(folder.glob("*.parquet")), next(folder.glob("*.json"))


def test_poses_are_those_of_the_files(av2_store):
    for file, scene in zip(files(), av2_store, strict=True):
        rows = [row for row in pq.read_table(file).to_pylist() if row["timestep"] == 50]
        ego = [(row["position_x"], row["position_y"]) for row in rows if row["track_id"] == "AV"]
        others = [(row["position_x"], row["position_y"]) for row in rows if row["track_id"] != "AV"]
        np.testing.assert_allclose(scene.ego[8, :2] + scene.origin, ego[0], atol=1e-3, rtol=0)
        ours = scene.tracks[track_rows(scene.bodies)[1] == 8, :2] + scene.origin
        assert len(ours) == len(others)
        assert shapely.hausdorff_distance(shapely.multipoints(ours), shapely.multipoints(others)) < 1e-3


def test_every_route_lies_under_the_log_and_runs_on_past_it(av2_store):
    for scene in av2_store:
        along, aside = locate(scene.route, scene.ego)
        assert aside.max() < 3 and len(scene.route) > along.max() + 10, scene.name
        assert np.abs(np.diff(scene.route[:, c.HEADING])).max() < 0.5, scene.name
        assert np.ptp(along) == pytest.approx(np.trapezoid(scene.ego[:, c.SPEED], dx=c.FRAME_S), abs=2.5)


def test_the_order_of_rows_and_a_byte_order_mark_change_nothing(scenario):
    tracks, road = scenario
    clean, table = read_scenario(tracks), pq.read_table(tracks)
    pq.write_table(table.take(np.random.default_rng(0).permutation(len(table))), tracks)
    road.write_text(json.dumps(json.loads(road.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    again = read_scenario(tracks)
    np.testing.assert_array_equal(again.tracks, clean.tracks)
    np.testing.assert_array_equal(again.route, clean.route)


def rewrite(tracks, change):
    pq.write_table(pa.Table.from_pylist([change(row) for row in pq.read_table(tracks).to_pylist()]), tracks)


DAMAGE = {
    "json is missing": lambda tracks, road: road.unlink(),
    "json is not a valid": lambda tracks, road: road.write_bytes(road.read_bytes()[:999]),
    "parquet is not a valid": lambda tracks, road: tracks.write_bytes(tracks.read_bytes()[:999]),
    "track AV is missing": lambda tracks, road: rewrite(tracks, lambda row: row | {"track_id": "x" + row["track_id"]}),
    "NaN": lambda tracks, road: rewrite(tracks, lambda row: row | {"heading": float("nan")}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_scenario_is_named(scenario, tmp_path, message):
    DAMAGE[message](*scenario)
    with pytest.raises(FlowSimError, match=message):
        convert_av2(tmp_path / "source", tmp_path / "store")


def test_a_damaged_scenario_can_be_skipped_and_is_listed(scenario, tmp_path, flowsim):
    scenario[1].unlink()
    shutil.copytree(files()[1].parent, tmp_path / "source/good")
    assert "add --skip-bad-logs" in flowsim("convert", "av2", tmp_path / "source", "store")
    report = flowsim("convert", "av2", tmp_path / "source", "store", "--skip-bad-logs")
    (row,) = report["skipped"]
    assert report["scenes"] == 1 and row["log"] == files()[0].parent.name and "json is missing" in row["why"]


@pytest.mark.parametrize("recorded", [True, False], ids=["this release", "no checksums"])
def test_a_mended_scenario_is_added_and_no_shard_changes(scenario, tmp_path, monkeypatch, recorded):
    source, path, whole = tmp_path / "source", tmp_path / "store", scenario[1].read_bytes()
    shutil.copytree(files()[1].parent, source / "good")
    scenario[1].write_text("{")
    with monkeypatch.context() as patch:
        if not recorded:
            patch.setattr("flowsim_gym.readers.av2.checksum_sources", lambda files: {})
        before = convert_av2(source, path, skip_bad_logs=True)
    assert convert_av2(source, path, skip_bad_logs=True).identity == before.identity
    shard = next(path.glob("scenes/*")).read_bytes()
    scenario[1].write_bytes(whole)
    after = convert_av2(source, path)
    assert after.names == [*before.names, files()[0].parent.name] and not after.skipped
    assert shard_path(path, after.files[0]).read_bytes() == shard
    np.testing.assert_array_equal(after[1].tracks, read_scenario(scenario[0]).tracks)
    for lost in ([], after.files[:1], after.files[1:]):
        for file in lost:
            shard_path(path, file).unlink()
        assert convert_av2(source, path).identity == after.identity


def test_other_content_under_the_same_id_is_refused_and_a_copy_is_not(scenario, tmp_path):
    first = convert_av2(tmp_path / "source", tmp_path / "store", "train")
    assert convert_av2(files()[0].parent, first.path, "train").identity == first.identity
    rewrite(scenario[0], lambda row: row | {"position_x": row["position_x"] + 0.5})
    with pytest.raises(FlowSimError, match=f"{first.names[0]}' has other content"):
        convert_av2(tmp_path / "source", first.path, "train")


def test_an_unfinished_store_takes_the_new_content_of_a_log(scenario, tmp_path, monkeypatch):
    monkeypatch.setattr("flowsim_gym.storage.writing.SHARD_SCENES", 1)
    (bad := tmp_path / "source/z/scenario_z.parquet").parent.mkdir()
    bad.touch()
    with pytest.raises(MissingError):
        convert_av2(tmp_path / "source", tmp_path / "store")
    rewrite(scenario[0], lambda row: row | {"position_x": row["position_x"] + 0.5})
    store = convert_av2(tmp_path / "source", tmp_path / "store", skip_bad_logs=True)
    np.testing.assert_array_equal(store[0].ego, read_scenario(scenario[0]).ego)


def test_each_scenario_keeps_the_split_of_its_folder(tmp_path):
    for file, folder in zip(files(), ["a/train", "a/val", "a/val/other", "elsewhere/test"], strict=False):
        shutil.copytree(file.parent, tmp_path / folder / file.parent.name, copy_function=shutil.copyfile)
    assert sorted(convert_av2(tmp_path / "a", tmp_path / "all").splits) == ["a", "train", "val"]
    (link := tmp_path / "a/train/link").symlink_to(next((tmp_path / "elsewhere/test").iterdir()))
    assert convert_av2(link, tmp_path / "one", "train").splits == ["test"]


def test_a_folder_without_scenarios_is_refused(tmp_path):
    with pytest.raises(MissingError, match="scenario_"):
        convert_av2(tmp_path, tmp_path / "store")


def moved(file, folder, shift, angle):
    """A copy of a scenario, turned about the city's origin and then shifted."""
    turn = np.exp(1j * angle)

    def place(point, x="x", y="y", shift=shift):
        at = complex(point[x], point[y]) * turn + shift
        return point | {x: at.real, y: at.imag}

    folder.mkdir()
    road = next(file.parent.glob("*.json"))
    archive = json.loads(road.read_text(), object_hook=lambda item: place(item) if "x" in item else item)
    (folder / road.name).write_text(json.dumps(archive))
    rows = [
        place(place(row, "position_x", "position_y"), "velocity_x", "velocity_y", 0)
        for row in pq.read_table(file).to_pylist()
    ]
    pq.write_table(
        pa.Table.from_pylist([row | {"heading": row["heading"] + angle} for row in rows]), folder / file.name
    )
    return read_scenario(folder / file.name)


@pytest.mark.parametrize(("shift", "angle"), [(5e5 + 4e6j, 0.0), (0, 2.1)], ids=["4000 km away", "turned"])
def test_no_verdict_depends_on_where_a_scene_is(tmp_path, shift, angle):
    rng, chosen = np.random.default_rng(0), files()[::3]
    plans = np.array([[*map(straight, rng.uniform(0, 15, 40), rng.normal(0, 3, 40))] for _ in chosen])

    def verdicts(name, scenes):
        scores = score_plans(store_of(tmp_path / name, scenes), [(n, 4) for n in range(len(scenes))], plans)
        simulator, events = simulate(*[scene for scene in scenes for _ in range(40)], reactive=True), []
        for _ in range(8):
            simulator.step(torch.from_numpy(plans).flatten(0, 1))
            events.append(simulator.state.events[:, : s.RAN_RED].numpy().copy())
        return scores, np.array(events)

    scores, events = verdicts("here", [read_scenario(file) for file in chosen])
    other_scores, other_events = verdicts("there", [moved(f, tmp_path / f.stem, shift, angle) for f in chosen])
    assert events[..., s.COLLISION].any() and events[..., s.OFF_ROAD].any()
    np.testing.assert_array_equal(events, other_events)
    for key in scores:
        np.testing.assert_allclose(scores[key], other_scores[key], atol=5e-3, err_msg=key)
