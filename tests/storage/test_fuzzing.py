"""Damaged input gives a clear error. Otherwise what we wrote reads as before, and a data set's log can be driven."""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import yaml
from support import crossroads
from support.damage import ODD_VALUES, altered, cases, replaced, torn
from support.openscene import LOCATIONS, log_frames, write_filter, write_log
from support.paths import CPU, shared
from support.roads import agent, road_scene, simulate, store_of, straight
from support.town import town_drive, town_map

from flowsim_gym import SceneEdit, save_edits, score_plans
from flowsim_gym.errors import FlowSimError
from flowsim_gym.latent.checkpoints import load_predictor
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.planners.lightning import read_state_dict
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.readers.av2 import convert_av2
from flowsim_gym.readers.navsim.convert import convert_navsim
from flowsim_gym.readers.navsim.filters import read_filter
from flowsim_gym.storage.store import Store
from flowsim_gym.weights.format import WEIGHTS, read_weights, save_weights


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Around each case. An error must be ours, and end in a sentence; some cases must raise one."""
    monkeypatch.chdir(tmp_path)
    refusals = []

    @contextmanager
    def judged():
        try:
            yield
        except FlowSimError as error:
            assert "unexpected error" not in str(error) and str(error).endswith(".") and len(str(error)) < 2000
            refusals.append(error)
        shutil.rmtree("out", ignore_errors=True)

    yield judged
    assert refusals


def assert_drivable(store, planner):
    """Runs the sensor, the traffic, the checks and the scorer on each scene."""
    encode_store(store, planner, CPU)
    for index, scene in enumerate(store):
        simulator = simulate(scene, reactive=True)
        for _ in range(min(len(scene.ego) - 1, 4)):
            simulator.step(torch.from_numpy(straight(6.0))[None])
        assert simulator.state.ego.isfinite().all() and simulator.state.agents.isfinite().all()
        for frame in np.flatnonzero(scene.anchors[:-10])[:1]:
            assert 0 <= score_plans(store, [(index, frame)], straight(6.0)[None])["epdms"][0] <= 1


def damaged_json(file, rng):
    content = file.read_bytes()
    return torn(content, rng) if rng.random() < 0.15 else json.dumps(altered(json.loads(content), rng)).encode()


def test_a_damaged_store_is_refused_or_reads_as_before(outcome, planner):
    def content():
        store = Store("store")
        latents = open_latents(store, planner)
        arrays = [*store.anchors, *latents.encoded, *(latents.read(n, 0, 3) for n in range(len(store)))]
        return pickle.dumps(list(store)), store.describe(), latents.longest_gap, [array.tobytes() for array in arrays]

    parent = store_of("parent", [road_scene(agent(30 + n), frames=3, length=101, name=str(n)) for n in (0, 1)], planner)
    save_edits("store", [SceneEdit(parent, n).move(0, 5) for n in (0, 1)])
    expected, files = content(), sorted(Path("store").rglob("[!.]*.*"))
    assert len(files) == 6
    for rng in cases(300):
        file = rng.choice(files)
        bad = damaged_json(file, rng) if file.suffix == ".json" else torn(file.read_bytes(), rng)
        with replaced(file, rng.choices([bad, b"", rng.choice(files).read_bytes()], [18, 1, 1])[0]), outcome():
            assert content() == expected


@pytest.mark.parametrize("name", ["compact-sparse", "compact-dense-flowsim"])
def test_a_damaged_model_is_refused_or_reads_as_before(outcome, name):
    def content():
        model = (load_predictor if name.endswith("flowsim") else load_planner)(file)
        return safetensors.torch.save({key: value.contiguous() for key, value in model.state_dict().items()})

    file = Path(shutil.copy(WEIGHTS / f"{name}.safetensors", "."))
    expected = content()
    for rng in cases(60):
        with replaced(file, torn(file.read_bytes(), rng)), outcome():
            assert content() == expected


@pytest.mark.parametrize("name", ["compact-sparse", "compact-sparse-flowsim", "compact-dense-flowsim"])
def test_a_model_that_was_saved_with_wrong_values_is_refused_or_is_finite(outcome, name):
    kind, load = ("predictor", load_predictor) if name.endswith("flowsim") else ("planner", load_planner)
    header, tensors = read_weights(WEIGHTS / f"{name}.safetensors", kind)
    fields = {key: value for key, value in header.items() if key not in ("format", "version", "weights")}
    for rng in cases(15):
        key, odd = rng.choice([key for key in sorted(tensors) if tensors[key].ndim]), rng.random() < 0.3
        spoilt = {key: rng.choice([tensors[key] * np.nan, tensors[key][None], tensors[key].bool()])} if odd else {}
        with outcome():
            save_weights("out/model.safetensors", kind, tensors | spoilt, **(fields if odd else altered(fields, rng)))
            assert all(tensor.isfinite().all() for tensor in load("out/model.safetensors").state_dict().values())
            assert not odd


def test_a_damaged_lightning_checkpoint_is_refused_or_reads_as_before(outcome):
    weights = {f"agent.{n}.weight": torch.arange(100.0) + n for n in range(5)}
    torch.save({"epoch": 99, "state_dict": weights, "lr_schedulers": []}, file := Path("model.ckpt"))
    for rng in cases(200):
        with replaced(file, torn(file.read_bytes(), rng)), outcome():
            torch.testing.assert_close(read_state_dict(file), weights, rtol=0, atol=0)


@pytest.mark.shared
def test_a_damaged_argoverse_scenario_is_refused_or_drivable(outcome, planner):
    smallest = min(shared("data/av2").rglob("*.json"), key=lambda file: file.stat().st_size)
    folder = shutil.copytree(smallest.parent, Path("source"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    road, tracks = folder / smallest.name, next(folder.glob("*.parquet"))
    table = pq.read_table(tracks, columns=[*pq.read_schema(tracks).names[:10]])

    def rewritten(rng):
        rows = table.to_pylist()
        chosen = rng.choice([n for n, row in enumerate(rows) if (row["track_id"] == "AV") == (rng.random() < 0.9)])
        rows[chosen : chosen + 2] = altered(rows[chosen : chosen + 2], rng)
        try:
            pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
        except (pa.ArrowException, OverflowError, TypeError, AttributeError):  # a parquet file cannot hold that
            return torn(tracks.read_bytes(), rng)
        return sink.getvalue().to_pybytes()

    for rng in cases(20):
        with replaced(*(road, damaged_json(road, rng)) if rng.random() < 0.5 else (tracks, rewritten(rng))), outcome():
            assert_drivable(convert_av2(folder, "out"), planner)


@pytest.fixture
def navsim_log(outcome):
    """A download in `root` with one short log."""
    (city := town_map(2)).write(Path("root/maps"))
    return write_log(Path("root"), log_frames(town_drive("log", 2, 15, crowd=4), city))


def test_a_damaged_navsim_log_is_refused_or_drivable(outcome, navsim_log, planner):
    content = navsim_log.read_bytes()
    for rng in cases(25):
        bad = torn(content, rng) if rng.random() < 0.3 else pickle.dumps(altered(pickle.loads(content), rng))
        with replaced(navsim_log, bad), outcome():
            assert_drivable(convert_navsim("root", "out", maps="root/maps"), planner)


def test_a_damaged_nuplan_map_is_refused_or_drivable(outcome, navsim_log, planner):
    index, file = Path("root/maps/nuplan-maps-v1.0.json"), Path(f"root/maps/{LOCATIONS[0]}/9.1/map.gpkg")

    def rewritten(rng):
        with closing(sqlite3.connect(shutil.copy(file, "copy.gpkg"), isolation_level=None)) as database:
            database.execute("pragma synchronous = off")
            for (trigger,) in database.execute("select name from sqlite_master where type = 'trigger'").fetchall():
                database.execute(f'drop trigger "{trigger}"')
            (layer,) = rng.choice(database.execute("select table_name from gpkg_contents order by 1").fetchall())
            rows = database.execute(f"select * from {layer}")
            column = rng.randrange(1, len(rows.description))
            name, row = rows.description[column][0], rng.choice(rows.fetchall())
            odd = rng.choice([value for value in ODD_VALUES if isinstance(value, float | str | None)])
            value = torn(row[column], rng) if isinstance(row[column], bytes) else odd
            print("set", layer, row[0], name, "to", repr(value)[:20])
            database.execute(f'update {layer} set "{name}" = ? where fid in (?, ?)', (value, row[0], 1))
        return Path("copy.gpkg").read_bytes()

    for rng in cases(8):
        bad = rewritten(rng) if rng.random() < 0.7 else torn(file.read_bytes(), rng)
        with replaced(*(file, bad) if rng.random() < 0.9 else (index, damaged_json(index, rng))), outcome():
            assert_drivable(convert_navsim("root", "out", maps="root/maps"), planner)


def test_a_damaged_filter_is_refused_or_lists_frames(outcome):
    file = write_filter(Path("filter.yaml"), ["a", "b"], ["00000000000000aa", "00000000000000bb"])
    content = file.read_bytes()
    for rng in cases(200):
        bad = torn(content, rng) if rng.random() < 0.5 else yaml.dump(altered(yaml.safe_load(content), rng)).encode()
        with replaced(file, bad), outcome():
            assert read_filter(file).lists(np.full(20, b"00000000000000aa")).shape == (20,)


def test_a_damaged_nuscenes_download_is_refused_or_drivable(outcome, planner):
    pytest.importorskip("nuscenes")
    from flowsim_gym.readers.nuscenes.convert import convert_nuscenes

    root = crossroads.write_download(Path("root"))
    message = {"pos": [0, 0, 0], "orientation": [1, 0, 0, 0], "accel": [0, 0, 9.8], "rotation_rate": [0, 0, 0]}
    messages = [message | {"utime": crossroads.START_US + n * 500_000, "vel": [6, 0, 0]} for n in range(3)]
    (root / "can_bus").mkdir()
    (root / "can_bus/scene-0103_pose.json").write_text(json.dumps(messages))
    files = [file for file in sorted(root.rglob("*.json")) if file.stem != "visibility"]
    for rng in cases(20):
        file = rng.choice(files + 5 * [root / f"maps/expansion/{crossroads.LOCATION}.json"])
        with replaced(file, damaged_json(file, rng)), outcome():
            assert_drivable(convert_nuscenes(root, "out", "mini_val"), planner)


def test_wild_plans_are_refused_or_scored(outcome):
    store = store_of("store", [road_scene(agent(30))])
    given = {"anchors": [(0, 3), ("road", 4)], "plans": [straight(8)] * 2, "previous_plans": [straight(7)] * 2}
    for rng in cases(200):
        arguments = {key: altered(value, rng) if rng.random() < 0.4 else value for key, value in given.items()}
        with outcome():
            scores = score_plans(store, **arguments)
            assert all(((scores[key] >= 0) & (scores[key] <= 1)).all() for key in ("pdms", "epdms"))
