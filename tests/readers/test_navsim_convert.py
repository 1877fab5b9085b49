import codecs
import copy
import errno
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support.openscene import CAMERAS, LOCATIONS, write_filter, write_log
from support.paths import CPU, shared

from flowsim_gym import SceneEdit, save_edits, score_plans
from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import InputError
from flowsim_gym.evaluation.drive import drive
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.readers.av2 import read_scenario
from flowsim_gym.readers.navsim.city import City
from flowsim_gym.readers.navsim.convert import convert_navsim
from flowsim_gym.readers.navsim.filters import FOLDER, read_filter
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import cameras_of
from flowsim_gym.scenes.heights import box_heights, world_from_ego
from flowsim_gym.scenes.route import locate
from flowsim_gym.scenes.scene import track_rows
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.storage.store import Store

LOGS = Path("root/navsim_logs/trainval")


@pytest.fixture(scope="module")
def town_store(town, planner, tmp_path_factory):
    return encode_store(convert_navsim(town[0], tmp_path_factory.mktemp("town_store")), planner, CPU).store


@pytest.fixture
def frames(town, flowsim):
    """A download in the scratch folder with three logs, a, b and c. Returns a copy of b's frames."""
    shutil.copytree(town[0] / "maps", "root/maps")
    for name, first in {"a": 0, "b": 30, "c": 60}.items():
        write_log(Path("root"), town[1]["long"][first : first + 30], name=name)
    return copy.deepcopy(town[1]["long"][30:60])


def content(folder):
    """All but the order of the arrays in a file, which safetensors does not fix."""
    return [pickle.dumps(scene) for scene in Store(folder)], Store(folder).tokens


@pytest.mark.shared
def test_real_scenarios_come_back_from_navsims_formats_as_they_went_in(download, tmp_path):
    store = convert_navsim(download[0], tmp_path)
    for scene, file in zip(store, sorted(shared("data/av2").rglob("*.parquet")), strict=True):
        source, frames = read_scenario(file), download[1][scene.name]
        np.testing.assert_allclose(
            scene.ego[:, :2] - scene.ego[0, :2], source.ego[:, :2] - source.ego[0, :2], atol=1e-4
        )
        np.testing.assert_allclose(scene.ego[:, c.HEADING], source.ego[:, c.HEADING], atol=1e-5)
        for frame in (0, 9, 17):
            ours, theirs = (
                s.tracks[(track_rows(s.bodies)[1] == frame) & (s.tracks[:, c.ANNOTATED] > 0)] for s in (scene, source)
            )
            apart_m = np.linalg.norm(
                (ours[:, None, :2] - scene.ego[0, :2]) - (theirs[:, :2] - source.ego[0, :2]), axis=2
            )
            assert len(ours) == len(frames[frame]["anns"]["gt_names"]) and apart_m.min(1).max() < 1e-3
        assert [store.tokens[frames[n]["token"]] for n in range(3, 8)] == [
            (store.find(scene.name), n) for n in range(3, 8)
        ]


def test_boxes_stand_where_navsim_draws_them_in_each_camera(town, town_store):
    """NAVSIM's viewer takes gt_boxes to a camera by the inverse of sensor2lidar, and by nothing else."""
    scene = town_store[town_store.find("short")]
    cameras, heights, frame_of = cameras_of(scene), box_heights(scene), track_rows(scene.bodies)[1]
    assert list(cameras) == CAMERAS
    for frame, logged in list(enumerate(town[1]["short"]))[::7]:
        rows, boxes = (frame_of == frame) & (scene.tracks[:, c.ANNOTATED] > 0), logged["anns"]["gt_boxes"]
        centres = np.column_stack([scene.tracks[rows, :2], heights[rows, 0], np.ones(rows.sum())])
        assert len(centres) == len(boxes) > 0 and heights[rows, 1] == pytest.approx(1.6)
        for name, camera in cameras.items():
            given = logged["cams"][name]
            theirs = (boxes[:, :3] - given["sensor2lidar_translation"]) @ given["sensor2lidar_rotation"]
            ours = np.linalg.solve(world_from_ego(scene, frame) @ camera.ego_from_camera, centres.T).T[:, :3]
            # As in NAVSIM, a box's x and y ignore the ego's tilt, which moves it by the square of that angle.
            allowed_m = 0.03 + 0.003 * np.linalg.norm(theirs, axis=1)
            assert (np.linalg.norm(ours[:, None] - theirs, axis=2).min(0) < allowed_m).all()
            assert (camera.width, camera.height) == (1920, 1080) and (camera.intrinsics == given["cam_intrinsic"]).all()
            assert SensorLog(scene, Path()).rig[name]["sensor2lidar_translation"][2] == 1.5


def test_a_log_keeps_the_split_of_its_folder_and_may_have_a_dummy_camera(frames, flowsim):
    frames[0]["cams"]["CAM_B0"]["cam_intrinsic"] = np.zeros((3, 3))
    write_log(Path("root"), frames, "test", name="b")
    flowsim("convert", "navsim", "root/navsim_logs/test", "store", "--split", "mine")
    assert (Store("store").split, Store("store").splits) == ("mine", ["test"])
    assert list(cameras_of(Store("store")[0])) == CAMERAS[:-1]


def test_a_light_guards_every_way_on_from_its_lane(town_store):
    scene = town_store[town_store.find("long")]
    pairs, on_route = set(map(tuple, scene.guarded_lanes.tolist())), scene.lights[:, c.GUARDED_LANE].astype(int)
    assert {(light, lane) for light, lane in enumerate(on_route) if lane >= 0} < pairs
    assert len({lane for _, lane in pairs}) == len(pairs) > len(scene.lights)


def test_a_long_log_has_a_route_through_its_loops_and_its_detour(town_store):
    scene = town_store[town_store.find("long")]
    along, aside = locate(scene.route, scene.ego)
    assert aside.max() < 5 and np.diff(along).min() > -1 and len(scene.route) > along[-1] + 200
    assert not scene.anchors[200] and scene.anchors.mean() > 0.85
    report = drive(Settings(town_store, source="copy", device="cpu"), 100, driver="log", scored=False)
    assert report["success_rate"] >= 0.9


def test_tokens_name_anchors_and_the_first_status_is_the_logs(town, town_store):
    env = gym.make("FlowSim-NavSim-v0", scenes=town_store, source="copy", horizon_s=1)
    for number, frame in list(enumerate(town[1]["short"]))[3:50]:
        obs, info = env.reset(options={"anchor": frame["token"]})
        assert (info["scene"], info["frame"]) == ("short", number)
        np.testing.assert_allclose(obs["status"], [*frame["driving_command"], *frame["ego_dynamic_state"]], rtol=1e-6)
    plans = np.zeros((1, 8, 3))
    assert (
        score_plans(town_store, [frame["token"]], plans)["pdms"]
        == score_plans(town_store, [("short", 49)], plans)["pdms"]
    )
    with pytest.raises(InputError, match="no anchor named 'f00d'"):
        env.reset(options={"anchor": "f00d"})


def test_in_closed_loop_the_command_is_the_one_logged_at_that_place(town, town_store):
    envs = gym.make_vec("FlowSim-NavSim-v0", 64, scenes=town_store, source="copy", horizon_s=8)
    envs.reset(seed=0, options={"scene": "long"})
    obs, _, _, _, info = envs.step(envs.log_plan())
    logged = np.array([town[1]["long"][frame]["driving_command"] for frame in info["frame"]])
    moving = (logged[:, c.UNKNOWN] == 0) & (obs["status"][:, 4] > 3)
    assert not obs["status"][:, c.UNKNOWN].any() and len(np.unique(logged[moving], axis=0)) > 1
    np.testing.assert_array_equal(obs["status"][moving, :4], logged[moving])


def test_a_stop_line_shows_the_light_of_the_way_that_the_route_takes(town, frames):
    frames = copy.deepcopy(town[1]["long"][:80])
    shutil.rmtree(LOGS)  # they have some of the same frames
    city = City(Path(f"root/maps/{LOCATIONS[0]}/9.1/map.gpkg"))
    route = frames[0]["roadblock_ids"]
    taken = {city.block_named[block] for block in route}
    for on_route in (True, False):
        red = [int(name) for name, lane in city.connector_named.items() if (city.block_of[lane] in taken) == on_route]
        for frame in frames:
            frame["roadblock_ids"], frame["traffic_lights"] = route, [(lane, True) for lane in red]
        write_log(Path("root"), frames, name="b")
        scene = convert_navsim("root", f"store {on_route}")[0]
        driven = [np.hypot(*(scene.ego[:, :2] - light[:2]).T).min() < 2.1 for light in scene.lights]
        assert any(driven) and set(scene.light_states[driven].ravel()) == {c.RED * on_route}


def test_edits_keep_tokens_and_are_scored(town, town_store, tmp_path):
    scene = town_store[town_store.find("short")]
    frame = 3 + int(scene.ego[3:, c.SPEED].argmax())
    token, plan = town[1]["short"][frame]["token"], np.outer(np.arange(1, 9), [4, 0, 0])[None]
    edited = save_edits(tmp_path, SceneEdit(town_store, "short").add(scene.ego[frame + 3, :3]))
    assert [score_plans(store, [token], plan)["v1_nc"][0] for store in (town_store, edited)] == [1, 0]


def test_a_filter_chooses_logs_and_tokens_and_folders_come_from_the_environment(frames, flowsim, monkeypatch):
    (folder := Path("devkit") / FOLDER).mkdir(parents=True)
    write_filter(folder / "mine.yaml", ["b"], [frames[n]["token"] for n in (2, 5, 6, 19, 20)])
    shutil.copytree(LOGS, "root/navsim_logs/test", ignore=shutil.ignore_patterns("b.pkl"))
    Path("root/maps").rename("my maps")
    assert "NUPLAN_MAPS_ROOT" in flowsim("convert", "navsim", LOGS, "store")
    assert "Choose one of them with --split" in flowsim("convert", "navsim", "root", "store", "--maps", "my maps")
    for name, value in {
        "OPENSCENE_DATA_ROOT": "root",
        "NUPLAN_MAPS_ROOT": "my maps",
        "NAVSIM_DEVKIT_ROOT": "devkit",
    }.items():
        monkeypatch.setenv(name, value)
    for source in ("trainval", "root"):
        report = flowsim("convert", "navsim", source, f"from {source}", "--filter", "mine")
        assert [report[key] for key in ("split", "logs", "frames", "tokens", "tokens_not_found")] == [
            "trainval",
            1,
            30,
            3,
            2,
        ]
        assert list(Store(f"from {source}").tokens.values()) == [(0, 5), (0, 6), (0, 19)]
    assert "none of the logs of mine" in flowsim("convert", "navsim", "test", "store", "--filter", "mine")
    assert "already holds" in flowsim("convert", "navsim", "trainval", "from root")
    assert flowsim("score", "from root", "--driver", "log")["not_scored"] == 2


def test_a_filter_reads_the_same_however_it_was_saved(tmp_path):
    clean = write_filter(tmp_path / "f.yaml", ["a"], ["0123456701234567", "12345678901234e5", "00000000000000ff"])
    text, expected = clean.read_text(), read_filter(clean).describe()
    for variant in [
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        text.replace("'", "").replace("null", "Null").encode(),
    ]:
        clean.write_bytes(variant)
        assert read_filter(clean).describe() == expected and expected["tokens"] == 3
    for wrong, message in {
        text.replace("tokens", "token"): "Did you mean 'tokens'",
        text.replace("max_scenes: null", "max_scenes: 3"): "no fixed order",
        text.replace("frames: 4", "frames: four"): "num_history_frames must be a whole number",
        text + "\t[": "not valid YAML",
        "defaults:\n  - scene_filter: navtest\ndata_split: test": "not a scene filter",
    }.items():
        clean.write_text(wrong)
        with pytest.raises(InputError, match=message):
            read_filter(clean)


def test_a_log_is_split_where_frames_are_missing_and_lost_tokens_are_listed(town, frames, flowsim):
    whole = town[1]["long"][100:150]
    write_log(Path("root"), whole[:20] + whole[21:], name="b")
    report, store = flowsim("convert", "navsim", "root", "store"), Store("store")
    assert store.names == ["a", "b#1", "b#2", "c"] and report["logs"] == 3
    assert store.summary.frames.tolist() == [30, 20, 29, 30] and store.find_token(whole[24]["token"]) == (2, 3)
    assert [(row["log"], row["tokens"]) for row in report["skipped"]] == [("b", 13)]
    with pytest.raises(InputError, match="Frames are missing"):
        store.find_token(whole[15]["token"])
    assert flowsim("score", "store", "--driver", "log", "--csv", "scores.csv")["not_scored"] == 13
    assert f'"{whole[15]["token"]}",False,' in Path("scores.csv").read_text()


def test_logs_and_frames_without_a_route_are_counted_and_listed(frames, flowsim):
    frames[5]["roadblock_ids"], frames[6]["roadblock_ids"] = [], ["123"]
    write_log(Path("root"), frames, name="b")
    write_log(Path("root"), [frame | {"roadblock_ids": []} for frame in frames], name="c")
    write_log(Path("root"), frames[:5], name="d")
    write_log(Path("root"), [], name="e")
    report = flowsim("convert", "navsim", "root", "store")
    assert (report["logs"], report["skipped_logs"], report["skipped_tokens"]) == (2, 3, 19)
    reasons = ["It has no route", "roadblock 123, which the map lacks", "It has no route", "too short", "too short"]
    assert all(reason in row["why"] for reason, row in zip(reasons, report["skipped"], strict=True))
    assert flowsim("info", "store")["skipped"] == report["skipped"]


class Touch:
    def __reduce__(self):
        return os.system, ("touch ran",)


BAD_LOGS = {
    "is cut short": lambda frames: pickle.dumps(frames)[:-5000],
    "posix.system, which was not run": lambda frames: pickle.dumps([*frames, Touch()]),
    "KeyError('anns')": lambda frames: pickle.dumps([{k: v for k, v in f.items() if k != "anns"} for f in frames]),
    "holds NaN": lambda frames: pickle.dumps([*frames[:-1], frames[-1] | {"ego_dynamic_state": [np.nan] * 4}]),
    "There is no map": lambda frames: pickle.dumps([frame | {"map_location": "atlantis"} for frame in frames]),
    "nowhere near": lambda frames: pickle.dumps([frame | {"ego2global_translation": np.zeros(3)} for frame in frames]),
}


@pytest.mark.parametrize("message", BAD_LOGS)
def test_a_bad_log_is_named_and_the_others_are_kept(frames, flowsim, message):
    (LOGS / "b.pkl").write_bytes(BAD_LOGS[message](frames))
    error = flowsim("convert", "navsim", "root", "store")
    assert "1 of 3 logs" in error and "  b: " in error and message in error and not Path("ran").exists()
    assert "unfinished" in flowsim("info", "store")
    shutil.copytree("store", "without")
    kept = {file: file.stat().st_mtime_ns for file in Path("store/scenes").iterdir()}
    report = flowsim("convert", "navsim", "root", "without", "--skip-bad-logs")
    assert (report["logs"], report["skipped_logs"]) == (2, 1) and message in report["skipped"][0]["why"]
    write_log(Path("root"), frames, name="b")
    assert flowsim("convert", "navsim", "root", "store")["logs"] == 3
    assert len(kept) == 2 and kept == {file: file.stat().st_mtime_ns for file in kept}


def test_a_skipped_log_is_added_later_and_no_latent_moves(frames, flowsim, planner):
    (LOGS / "a.pkl").rename("a.pkl")
    (LOGS / "a.pkl").write_bytes(b"cut")
    flowsim("convert", "navsim", "root", "store", "--skip-bad-logs")
    before = encode_store(Store("store"), planner, CPU).read(0, 0, 30)
    assert "1 of 3 logs" in flowsim("convert", "navsim", "root", "store") and Store("store").names == ["b", "c"]
    Path("a.pkl").replace(LOGS / "a.pkl")
    assert flowsim("convert", "navsim", "root", "store")["skipped_logs"] == 0
    assert "Run: flowsim encode" in flowsim("drive", "store")
    after = encode_store(Store("store"), planner, CPU)
    assert (after.read(1, 0, 30) == before).all() and (after.read(0, 0, 30) != before).any()
    shutil.copy(LOGS / "a.pkl", LOGS / "d.pkl")
    assert "already holds" in flowsim("convert", "navsim", "root", "store")


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_pickle_protocol_and_numpy_1_are_read(frames, protocol):
    expected = pickle.dumps(convert_navsim("root", "first")[1])
    data = pickle.dumps([frame | {"timestamp": np.int64(frame["timestamp"])} for frame in frames], protocol)
    (LOGS / "b.pkl").write_bytes(data.replace(b"numpy._core", b"numpy.core") if protocol == 2 else data)
    assert pickle.dumps(convert_navsim("root", "second")[1]) == expected


def test_a_missing_or_damaged_map_is_named(frames, flowsim):
    file = Path(f"root/maps/{LOCATIONS[0]}/9.1/map.gpkg")
    whole = file.read_bytes()
    file.unlink()
    assert f"a, b, c: There is no map at {file.absolute()}" in flowsim("convert", "navsim", "root", "store")
    file.write_bytes(whole[: len(whole) // 2])
    assert "is damaged or is not a nuPlan map" in flowsim("convert", "navsim", "root", "store")
    assert "Nothing could be converted" in flowsim("convert", "navsim", "root", "store", "--skip-bad-logs")
    file.write_bytes(whole)
    assert flowsim("convert", "navsim", "root", "store")["skipped_logs"] == 0


def test_a_shape_may_be_absent_from_a_map_but_not_unreadable(frames, flowsim):
    for shape, refused in {"null": False, "substr(geom, 1, 60)": True}.items():
        change_map(f"update intersections set geom = {shape} where fid % 2 = {int(refused)}")
        assert ("shapes that cannot be read" in flowsim("convert", "navsim", "root", str(refused))) == refused


def change_map(statement):
    with closing(sqlite3.connect(f"root/maps/{LOCATIONS[0]}/9.1/map.gpkg", isolation_level=None)) as database:
        for (trigger,) in database.execute("select name from sqlite_master where type = 'trigger'").fetchall():
            database.execute(f'drop trigger "{trigger}"')
        database.execute(statement)


def test_lanes_and_links_with_broken_keys_are_listed(frames, flowsim):
    for name in "ac":
        (LOGS / f"{name}.pkl").unlink()
    change_map("update lanes_polygons set lane_group_fid = 987654 where fid % 9 = 0")
    change_map("update lane_connectors set entry_lane_fid = 987654 where fid % 9 = 0")
    whys = " ".join(row["why"] for row in flowsim("convert", "navsim", "root", "store")["skipped"])
    assert "is left out, because it has no roadblock" in whys and "has the entry_lane_fid 987654" in whys


def test_a_finished_store_is_not_taken_for_that_of_another_download(frames, flowsim):
    assert flowsim("convert", "navsim", "root", "store") == flowsim("convert", "navsim", "root", "store")
    assert "with the images of" in flowsim("convert", "navsim", shutil.copytree("root", "moved"), "store")
    change_map("update lanes_polygons set speed_limit_mps = 3")
    assert f"'the map {LOCATIONS[0]}' has other content" in flowsim("convert", "navsim", "root", "store")
    whole, token = (LOGS / "b.pkl").read_bytes(), frames[5]["token"].encode()
    (LOGS / "b.pkl").write_bytes(whole.replace(token, b"f" * len(token)))  # of the same size
    assert "'b' has other content" in flowsim("convert", "navsim", "root", "store")


def test_a_copy_of_a_log_is_not_counted_twice(frames, flowsim):
    shutil.copy(LOGS / "b.pkl", LOGS / "b (1).pkl")
    assert "'b (1)' and 'b' both have the token" in flowsim("convert", "navsim", "root", "store")
    (LOGS / "b (1).pkl").unlink()
    assert flowsim("convert", "navsim", "root", "store")["logs"] == 3


def test_a_full_disk_a_kill_and_two_workers_all_end_in_the_same_store(frames, flowsim, monkeypatch):
    flowsim("convert", "navsim", "root", "clean")
    writes, fsync = iter(range(2, -9, -1)), os.fsync
    with monkeypatch.context() as patch:

        def fill(file):
            if next(writes) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(file)

        patch.setattr(os, "fsync", fill)
        assert "The disk is full" in flowsim("convert", "navsim", "root", "full")
    code = (
        "import os, itertools; from flowsim_gym.cli.main import main; writes = itertools.count();"
        "os.fsync = lambda file: next(writes) == 2 and os.kill(os.getpid(), 9); main()"
    )
    killed = subprocess.run([sys.executable, "-c", code, "convert", "navsim", "root", "killed"], check=False)
    assert killed.returncode == -signal.SIGKILL
    for name, workers in {"full": 1, "killed": 2}.items():
        assert len(list(Path(name).glob("scenes/*.safetensors"))) == 1 and "unfinished" in flowsim("info", name)
        flowsim("convert", "navsim", "root", name, "--workers", workers)
        assert content(name) == content("clean") and not list(Path(name).rglob("*.partial"))
