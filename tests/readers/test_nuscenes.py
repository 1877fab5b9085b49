"""The nuScenes reader against the devkit: on the mini download, and on a small one that has a map expansion."""

import json
import shutil
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
import shapely
from support import crossroads
from support.paths import CPU, shared

if not find_spec("nuscenes"):
    pytest.skip("nuscenes-devkit is not installed", allow_module_level=True)

from nuscenes import NuScenes
from nuscenes.can_bus.can_bus_api import NuScenesCanBus
from nuscenes.eval.common.utils import quaternion_yaw
from nuscenes.utils.geometry_utils import BoxVisibility, view_points
from nuscenes.utils.splits import create_splits_scenes
from pyquaternion import Quaternion

from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.drive import drive
from flowsim_gym.evaluation.open_loop import score
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.readers.nuscenes.can_bus import CanBus
from flowsim_gym.readers.nuscenes.convert import convert_nuscenes
from flowsim_gym.readers.nuscenes.expansion import NuScenesMap, read_expansion
from flowsim_gym.readers.nuscenes.keyframes import read_keyframes
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import Camera, cameras_of
from flowsim_gym.scenes.heights import box_heights, world_from_ego
from flowsim_gym.scenes.polyline import box_corners, wrap
from flowsim_gym.scenes.route import locate
from flowsim_gym.scenes.scene import track_rows
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.storage.store import Store

CONVERT = "convert", "nuscenes", "source", "store", "--split", "mini_val"


@pytest.fixture(scope="module")
def devkit():
    return NuScenes("v1.0-mini", str(shared("data/nuscenes")), verbose=False)


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    store = convert_nuscenes(shared("data/nuscenes"), tmp_path_factory.mktemp("mini"))
    return encode_store(store, load_planner("compact-dense"), CPU).store


@pytest.fixture(scope="module")
def junction(tmp_path_factory):
    """The small download, and its store."""
    root = crossroads.write_download(tmp_path_factory.mktemp("crossroads"))
    return root, convert_nuscenes(root, tmp_path_factory.mktemp("junction"), "mini_val")


@pytest.fixture
def source(junction, tmp_path):
    return shutil.copytree(junction[0], tmp_path / "source")


def keyframes(store, devkit):
    scenes = list(store)
    for sample in devkit.sample:
        index, frame = store.find_token(sample["token"])
        yield scenes[index], frame, sample


def inside(scene, layer, points):
    """The number of each of the layer's stored polygons, and whether it holds each point of the map's frame."""
    polygons, held = scene.road.polygons[np.isin(scene.road.polygons[:, c.LAYER], layer)], []
    for start, stop in polygons[:, c.EDGE_START : c.EDGE_STOP + 1].astype(int):
        lines = shapely.linestrings(scene.road.edges[start:stop].reshape(-1, 2, 2) + scene.origin)
        held.append(shapely.contains_xy(shapely.build_area(shapely.multilinestrings(lines)), *points.T))
    return polygons[:, c.NUMBER].astype(int), np.array(held)


def rewrite(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.mark.shared
def test_boxes_poses_and_times_are_the_devkits(mini, devkit):
    assert mini.names == sorted(scene["name"] for scene in devkit.scene) and len(mini.tokens) == len(devkit.sample)
    for scene, frame, sample in keyframes(mini, devkit):
        ego, lidar = scene.ego[frame], devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
        pose = devkit.get("ego_pose", lidar["ego_pose_token"])
        assert np.linalg.norm(ego[:2] + scene.origin - pose["translation"][:2]) < 0.01
        assert abs(wrap(ego[c.HEADING] - quaternion_yaw(Quaternion(pose["rotation"])))) < 1e-5
        first = devkit.get("sample", devkit.get("scene", sample["scene_token"])["first_sample_token"])
        since_s = (sample["timestamp"] - first["timestamp"]) / 1e6
        assert frame * c.FRAME_S + ego[c.LATE_S] == pytest.approx(since_s, abs=1e-5)

        agent, frames = track_rows(scene.bodies)
        rows = (frames == frame) & (scene.tracks[:, c.ANNOTATED] > 0)
        tracks, bodies = scene.tracks[rows], scene.bodies[agent[rows]]
        corners = box_corners(tracks[:, :3], bodies[:, :2]) + scene.origin
        boxes = devkit.get_boxes(lidar["token"])
        theirs = np.array([(box.corners()[:2, [0, 4, 5, 1]] + box.corners()[:2, [3, 7, 6, 2]]).T / 2 for box in boxes])
        apart_m = np.linalg.norm(corners[:, None] - theirs, axis=-1).max(-1)
        assert len(corners) == len(boxes) and max(apart_m.min(0).max(), apart_m.min(1).max()) < 0.01
        for box, row in zip(boxes, apart_m.argmin(0), strict=True):
            if box.name in (kinds := {"vehicle.car": c.VEHICLE, "human.pedestrian.adult": c.PEDESTRIAN}):
                assert bodies[row, c.KIND] == kinds[box.name]
                velocity = np.nan_to_num(devkit.box_velocity(box.token)[:2])
                assert np.abs(tracks[row, c.VX : c.VY + 1] - velocity).max() < 1e-3


@pytest.mark.shared
def test_the_sensor_record_is_the_devkits(mini, devkit):
    bus, present = NuScenesCanBus(devkit.dataroot), 0
    for scene in mini:
        log, messages = SensorLog(scene, shared("data/nuscenes")), bus.get_messages(scene.name, "pose")
        present += sum(log.present(name).sum() for name in log.files)
        for frame, token in enumerate(scene.recording.tokens):
            sample, reading = devkit.get("sample", token.tobytes().decode()), log.reading(frame)
            assert reading["timestamp"] == sample["timestamp"] and reading["ego_pose"].keys() == sample["data"].keys()
            for name, row in ((name, devkit.get("sample_data", token)) for name, token in sample["data"].items()):
                assert str(log.path(name, frame)) == devkit.get_sample_data_path(row["token"])
                native = {key: value for key, value in log.rig[name].items() if key not in Camera._fields}
                assert native.keys() == {"translation", "rotation", "camera_intrinsic"}
                assert native.items() < devkit.get("calibrated_sensor", row["calibrated_sensor_token"]).items()
                assert reading["ego_pose"][name].items() < devkit.get("ego_pose", row["ego_pose_token"]).items()
            last = [messages[0], *(m for m in messages if m["utime"] <= sample["timestamp"])][-1]
            after = next((m for m in messages if m["utime"] > sample["timestamp"]), messages[-1])
            motion = after["accel"] + after["rotation_rate"] + after["vel"]
            assert reading["can_bus"] == [*last["pos"], *last["orientation"], *motion, 0, 0]
            assert scene.ego[frame, c.SPEED] == pytest.approx(after["vel"][0], abs=0.15)
    assert present == len(list(shared("data/nuscenes").glob("samples/*/*"))) > 0


def matrix_of(pose, origin):
    matrix = Quaternion(pose["rotation"]).transformation_matrix
    matrix[:3, 3] = np.subtract(pose["translation"], [*origin, 0])
    return matrix


@pytest.mark.shared
def test_boxes_fall_on_the_pixels_where_the_devkit_draws_them(mini, devkit):
    seen = 0
    for scene, frame, sample in keyframes(mini, devkit):
        lidar = devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
        pose = matrix_of(devkit.get("ego_pose", lidar["ego_pose_token"]), scene.origin)
        np.testing.assert_allclose(world_from_ego(scene, frame), pose, atol=1e-4)
        if len(sample["data"]) == 1 or frame % 8:
            continue
        rows = (track_rows(scene.bodies)[1] == frame) & (scene.tracks[:, c.ANNOTATED] > 0)
        z, height = box_heights(scene)[rows].T
        centres = np.column_stack([scene.tracks[rows, :2], z, np.ones(len(z))])
        fired = SensorLog(scene, shared("data/nuscenes")).reading(frame)["ego_pose"]
        assert cameras_of(scene).keys() == sample["data"].keys() - {"LIDAR_TOP"}
        for name, camera in cameras_of(scene).items():
            assert (camera.width, camera.height) == (1600, 900)
            points = np.linalg.solve(matrix_of(fired[name], scene.origin) @ camera.ego_from_camera, centres.T)[:3]
            pixels = (camera.intrinsics @ points)[:2] / points[2]
            _, boxes, intrinsics = devkit.get_sample_data(sample["data"][name], BoxVisibility.ALL)
            for box in boxes:
                row, seen = np.linalg.norm(points.T - box.center, axis=1).argmin(), seen + 1
                theirs = view_points(box.center[:, None], intrinsics, normalize=True)[:2, 0]
                assert np.abs(pixels[:, row] - theirs).max() < 0.01 and height[row] == pytest.approx(box.wlh[2])
    assert seen > 200


@pytest.mark.shared
def test_each_scene_keeps_its_own_split(mini):
    splits = create_splits_scenes()
    assert set(mini.splits) == {"mini_train", "mini_val"} and mini.split == "mini"
    assert all(name in splits[split] for name, split in zip(mini.names, mini.splits, strict=True))


@pytest.mark.shared
def test_motion_from_poses_is_near_that_from_the_can_bus(mini, devkit, tmp_path):
    for row in devkit.scene:
        ego = mini[mini.find(row["name"])].ego[:, [c.SPEED, c.ACCELERATION, c.SIDE_ACCELERATION]]
        motion = read_keyframes(devkit, row, CanBus(tmp_path / "absent")).motion[:, [0, 2, 3]]
        assert 0 < np.abs(motion - ego).mean(0).max() < 0.25, row["name"]


@pytest.mark.shared
def test_the_raster_road_is_the_devkits_mask(mini, devkit):
    scene = mini[mini.find("scene-0061")]  # on the smallest map
    log = devkit.get("log", devkit.get("scene", devkit.field2token("scene", "name", scene.name)[0])["log_token"])
    points = scene.origin + np.random.default_rng(0).uniform(-60, 60, (40_000, 2))
    mask = devkit.get("map", log["map_token"])["mask"]
    theirs, ours = mask.is_on_mask(*points.T), inside(scene, c.DRIVABLE, points)[1].any(0)
    assert 0.1 < theirs.mean() < 0.9 and (ours != theirs).mean() < 0.003
    steps = 0.1 * np.mgrid[-2:3, -2:3].reshape(2, -1).T
    around = [mask.is_on_mask(*(points[ours != theirs] + step).T) for step in steps]
    assert np.ptp(np.array(around, int), axis=0).all()  # they differ only within two pixels of an edge
    assert [row["what"] for row in mini.describe()["missing"]] == ["map expansion"]


@pytest.mark.shared
def test_following_the_log_succeeds(mini):
    settings = Settings(mini, "compact-dense", "copy", device="cpu")
    report = drive(settings, 200, driver="log", scored=False)
    assert report["success_rate"] >= 0.9 and report["scenes_driven"] == len(mini) and report["progress_m"] > 20


@pytest.mark.shared
def test_without_lanes_none_is_shown_and_the_human_is_not_against_the_traffic(mini):
    assert all((scene.road.marks[:, c.LINE] == c.KERB).all() for scene in mini)
    scores = {row["name"]: row for row in score(mini, driver="log", device="cpu")["sub_scores"]}
    assert scores["driving_direction_compliance"]["v1"] == 1


@pytest.mark.shared
def test_the_dense_planner_drives_every_scene(mini):
    env, progress_m = gym.make("FlowSim-NuScenes-v0", scenes=str(mini.path), device="cpu"), 0
    assert env.unwrapped.engine.planner.name == "compact-dense"
    for name in mini.names:
        observation, info = env.reset(seed=0, options={"scene": name, "horizon_s": 2})
        while not info["end"]:
            observation, *_, info = env.step(env.unwrapped.plan(observation))
            assert observation in env.observation_space and info["scene"] == name
        progress_m += info["progress_m"]
    assert progress_m > 50


def test_the_expansion_is_the_devkits_map(junction):
    root, (scene, _) = junction
    city, lanes = NuScenesMap(str(root), crossroads.LOCATION), read_expansion(root, crossroads.LOCATION).lanes
    tokens = [row["token"] for row in city.lane + city.lane_connector]
    points = np.array(crossroads.on_map(np.random.default_rng(0).uniform([-65, -20], [20, 20], (400, 2)) @ [1, 1j])).T
    theirs = [city.layers_on_point(x, y, ["drivable_area", "road_segment", "lane"]) for x, y in points]
    on_road = [bool(layers["drivable_area"]) for layers in theirs]
    assert inside(scene, c.DRIVABLE, points)[1].any(0).tolist() == on_road and 0.3 < np.mean(on_road) < 0.9
    assert inside(scene, c.INTERSECTION, points)[1].any(0).tolist() == [t["road_segment"] == "junction" for t in theirs]
    numbers, held = inside(scene, [c.OTHER_LANE, c.ROUTE_LANE], points)
    ours = [[tokens[n] for n in numbers[holds] if n < len(city.lane)] for holds in held.T]
    assert ours == [[layers["lane"]] if layers["lane"] else [] for layers in theirs]

    links = {(tokens[lane], tokens[successor]) for lane, successor in scene.road.links}
    assert links == {(token, to) for token in tokens for to in city.get_outgoing_lane_ids(token) if to in tokens}
    for lane, poses in zip(lanes, city.discretize_centerlines(0.1), strict=True):
        assert shapely.LineString(lane.centre).hausdorff_distance(shapely.LineString(poses[:, :2])) < 0.01
        assert np.linalg.norm(lane.centre[0] - poses[0, :2]) < 0.01
    for line, layer in [(c.CROSSING, "ped_crossing"), (c.LANE_CENTRE, "drivable_area")]:
        marks = scene.road.marks[scene.road.marks[:, c.LINE] == line][::5, :2] + scene.origin
        assert len(marks) and all(city.record_on_point(x, y, layer) for x, y in marks)


def test_a_route_takes_the_whole_carriageway_that_was_driven_and_runs_on(junction):
    city = crossroads.expansion()
    tokens = [row["token"] for row in city["lane"] + city["lane_connector"]]
    for scene, ways in zip(junction[1], [("in0", "left0", "out1"), ("in0", "straight0", "out0")], strict=True):
        on_route = scene.road.polygons[scene.road.polygons[:, c.LAYER] == c.ROUTE_LANE, c.NUMBER].astype(int)
        assert {tokens[number] for number in on_route} == {way + lane for way in ways for lane in "01"}
        along, aside = locate(scene.route, scene.ego)
        assert aside.max() < 0.55 and len(scene.route) > along.max() + 50 and scene.anchors.all()


def test_speed_follows_the_real_timestamps_and_the_can_bus_where_it_reaches(junction, source, tmp_path):
    speed = crossroads.SPEED_MPS + crossroads.TIMES_S / 2
    np.testing.assert_allclose(junction[1][1].ego[:, c.SPEED], speed, atol=1e-3)
    np.testing.assert_allclose(junction[1][1].ego[:, c.ACCELERATION], 0.5, atol=1e-3)
    assert SensorLog(junction[1][1], source).reading(0)["can_bus"] is None

    still = {"pos": [0, 0, 0], "orientation": [1, 0, 0, 0], "accel": [9, 0, 9], "rotation_rate": [0, 0, 0]}
    messages = [still | {"utime": crossroads.START_US + 20_000 * n, "vel": [3 + n / 50, 0, 0]} for n in range(1, 201)]
    (source / "can_bus").mkdir()
    (source / "can_bus/scene-0916_pose.json").write_text(json.dumps(messages))
    store, covered = convert_nuscenes(source, tmp_path / "store", "mini_val"), crossroads.TIMES_S < 4.05
    expected = np.where(covered, [3 + crossroads.TIMES_S, 1 + 0 * speed], [speed, 0.5 + 0 * speed])
    np.testing.assert_allclose(store[1].ego[:, [c.SPEED, c.ACCELERATION]].T, expected, atol=0.021)
    assert [row["for"] for row in store.describe()["missing"]] == ["scene-0103"]


def test_a_cycle_without_a_rider_is_static(junction):
    bodies = junction[1][0].bodies
    assert bodies[bodies[:, c.LENGTH].argsort(), c.KIND].tolist() == [c.STATIC, c.CYCLIST, c.STATIC, c.PEDESTRIAN]
    assert junction[1][0].vehicle == pytest.approx([4.084, 1.85, 3.089, 1.461])


def test_other_boxes_under_the_same_names_are_refused(flowsim, source):
    assert flowsim(*CONVERT) == flowsim(*CONVERT)
    rows = json.loads((file := source / "v1.0-mini/sample_annotation.json").read_text())
    file.write_text(json.dumps([row | {"size": [1.0, 1.0, 1.0]} for row in rows]))
    assert "has other content" in flowsim(*CONVERT)


def test_a_damaged_scene_is_named_and_the_conversion_resumes(flowsim, source, tmp_path):
    (source / "can_bus").mkdir()
    (bus := source / "can_bus/scene-0916_pose.json").write_text('[{"utime": 1')
    error = flowsim(*CONVERT)
    assert "1 of 2" in error and "scene-0916_pose.json is damaged" in error
    (shard,) = (tmp_path / "store/scenes").iterdir()
    written = shard.stat().st_mtime_ns
    assert [row["log"] for row in flowsim(*CONVERT, "--skip-bad-logs")["skipped"]] == ["scene-0916"]
    bus.write_text("[]")
    assert flowsim(*CONVERT)["scenes"] == 2 and shard.stat().st_mtime_ns == written

    shutil.rmtree(source / "maps/expansion")
    assert "already holds something else" in flowsim(*CONVERT) and len(Store(tmp_path / "store")[0].road.links)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:200])


MAP = f"maps/expansion/{crossroads.LOCATION}.json"
DAMAGE = {
    "sample.json": lambda root: cut_short(root / "v1.0-mini/sample.json"),
    "ego_pose.json": lambda root: (root / "v1.0-mini/ego_pose.json").unlink(),
    "mask.png does not exist": lambda root: (root / "maps/mask.png").unlink(),
    "mask.png is damaged": lambda root: ((root / MAP).unlink(), cut_short(root / "maps/mask.png")),
    "older than version 1.3": lambda root: rewrite(root / MAP, lambda city: city | {"version": "1.2"}),
    "nowhere near the roads": lambda root: rewrite(root / MAP, lambda city: city | {"drivable_area": []}),
    "such as scene-0916": lambda root: rewrite(root / "v1.0-mini/scene.json", lambda rows: rows[:1]),
    "NaN": lambda root: rewrite(
        root / "v1.0-mini/ego_pose.json", lambda rows: [row | {"translation": [np.nan] * 3} for row in rows]
    ),
    "keyframes are linked": lambda root: rewrite(
        root / "v1.0-mini/sample.json", lambda rows: [row | {"next": row["token"]} for row in rows]
    ),
    "There is no v1.0-mini": lambda root: shutil.rmtree(root / "v1.0-mini"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_download_is_explained(flowsim, source, message):
    DAMAGE[message](source)
    assert message in flowsim(*CONVERT)


def test_splits_are_the_official_ones_and_train_is_never_mixed_with_val_unasked(flowsim, source):
    assert flowsim("convert", "nuscenes", source / "v1.0-mini", "tables", "--split", "mini_val")["split"] == "mini_val"
    for split, message in {"val": "needs", "test": "has no boxes", "minival": "Did you mean 'mini_val'"}.items():
        assert message in flowsim(*CONVERT[:-1], split)
    (source / "v1.0-mini").rename(source / "v1.0-trainval")
    assert "Choose --split train or --split val" in flowsim(*CONVERT[:-2])
    assert "lacks 148 of the 150 scenes of val" in flowsim(*CONVERT[:-1], "val")
