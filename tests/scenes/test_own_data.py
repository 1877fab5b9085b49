"""Scenes from a user's arrays, and the limits on any scene."""

import gymnasium as gym
import numpy as np
import pytest
import shapely
from support.damage import altered, cases
from support.own_logs import CAMERA, CITY, START, boxes, ego, lane
from support.paths import CPU
from support.roads import simulate, straight

from flowsim_gym import Lane, SceneEdit, make_map, make_scene, save_scenes, score_plans
from flowsim_gym.errors import InputError
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.cameras import cameras_of
from flowsim_gym.scenes.heights import box_heights, ego_heights, window_heights, world_from_ego
from flowsim_gym.scenes.roadmap import lanes_of
from flowsim_gym.scenes.sensors import SensorLog
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.sim import state as s


def test_own_logs_are_stored_scored_and_driven(tmp_path, planner):
    files = {"front": [f"{n}.jpg" for n in range(20)]}
    scenes = [
        make_scene("following", ego(), boxes(20, 8), CITY, sensor_files=files),
        make_scene("parked", ego(speed=2), boxes(30), CITY, sensor_files=files),
        make_scene("red", ego(speed=2), None, CITY, lights={1: ["red"] * 20}, sensor_files=files),
    ]
    with pytest.raises(InputError, match="has no sensor_folder"):
        save_scenes(tmp_path / "store", scenes, split="train")
    store = save_scenes(tmp_path / "store", scenes, split="train", sensor_folder=tmp_path)
    np.testing.assert_allclose(store[0].ego[:, :3] + np.append(store[0].origin, 0), ego(), rtol=0, atol=1e-4)
    np.testing.assert_allclose(store[0].ego[:, c.SPEED], 8, atol=1e-4)
    np.testing.assert_allclose(store[0].tracks[:, c.VX : c.VY + 1], [[0, 8]] * 20, atol=1e-4)
    assert SensorLog(store[0], tmp_path).path("front", 3) == tmp_path / "3.jpg"
    np.testing.assert_allclose(store[2].lights[:, :2], [[0, 30]], atol=0.5)
    scores = score_plans(store, [(name, 4) for name in store.names], [straight(8), straight(10), straight(12)])
    assert scores["v2_nc"].tolist() == [1, 0, 1] and scores["v2_tlc"].tolist() == [1, 1, 0]
    encode_store(store, planner, CPU)
    env = gym.make("FlowSim-NavSim-v0", scenes=store.path, horizon_s=1)
    env.reset(seed=0, options={"scene": "following"})
    assert [env.step(straight(8))[4]["end"] for _ in range(2)][-1] == "horizon"


def test_the_order_of_the_rows_does_not_matter_and_a_map_needs_no_lanes():
    city, table = make_map([], [shapely.box(*START - 50, *START + 300)]), boxes(20, 5, tracks=["b", "a"])
    shuffled = {key: column[np.random.default_rng(0).permutation(40)].tolist() for key, column in table.items()}
    first, second = (make_scene("log", ego(), each, city) for each in (table, shuffled))
    assert len(first.bodies) == 2 and first.anchors[:5].all() and (first.tracks == second.tracks).all()


MISTAKES = {
    "sideways. Give its headings in radians": {"ego": ego() * [1, 1, 0]},
    "heading of over a full turn": {"boxes": boxes() | {"heading": np.full(20, 90)}},
    "Did you mean 'vehicle'": {"boxes": boxes() | {"kind": ["Vehicle"] * 20}},
    "lacks the columns vy": {"boxes": boxes() | {"vx": np.zeros(20)}},
    "whole numbers from 0 to 19": {"boxes": boxes(frames=21)},
    "at frame 0 have the same track id": {"boxes": boxes(tracks=["a", "a"])},
    "A box has no track": {"boxes": boxes(tracks=[np.nan])},
    r"no track \(row 20": {"boxes": boxes(tracks=["a", " "])},
    "The track 'AV' is where the ego is at 20 frames": {"boxes": boxes(1.4, 8, tracks=["AV"])},
    "column 'vel_x', which is not read. Rename it to 'vx'": {"boxes": boxes() | {"vel_x": np.zeros(20)}},
    "column 'Heigth', which is not read": {"boxes": boxes() | {"Heigth": np.ones(20)}},
    "both the columns 'x' and 'X'": {"boxes": boxes() | {"X": np.zeros(20)}},
    "height is not from 0 to 200 m": {"boxes": boxes() | {"height": np.full(20, 1500)}},
    "city must be what make_map returned": {"city": [lane(0, 50)]},
    "Give a map": {"city": None, "lights": {0: ["red"] * 20}},
    "ego_length_m must be from 0.3 to 25 m, not 4500": {"ego_length_m": 4500},
    "wheelbase_m must be from 1 to 4 m": {"ego_length_m": 4, "wheelbase_m": 5},
    "intrinsics of camera 'a'": {"rig": {"a": CAMERA | {"intrinsics": np.transpose(CAMERA["intrinsics"])}}},
    "ego_from_camera of camera 'a'": {"rig": {"a": CAMERA | {"ego_from_camera": CAMERA["ego_from_camera"].T}}},
    "over 100 km from where the ego starts": {"boxes": boxes() | {"y": np.full(20, 30)}},
    "nowhere near the roads": {"ego": ego() + np.array([5000, 0, 0]), "boxes": None},
    "must be Unicode text": {"name": ""},
    "20,001 frames, and a scene can have 1 to 20,000": {"ego": ego(20_001, 0.01)},
    "20,001 agents within 49 s": {"boxes": boxes(frames=1, tracks=range(20_001))},
    "jumps over 100 m": {"ego": ego(speed=201)},
    "lane of over 10 km": {"city": make_map([lane(-50, 10_000)])},
    "km of lanes and kerbs": {"city": make_map([lane(-4500, 4500, east_m=n / 100) for n in range(600)])},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_or_a_limit_is_named(message):
    with pytest.raises(InputError, match=message):
        make_scene(**{"name": "log", "ego": ego(), "boxes": boxes(), "city": CITY} | MISTAKES[message])


def test_a_map_in_degrees_and_two_scenes_of_one_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="not degrees"):
        make_map([lane(0, 0.004)])
    with pytest.raises(InputError, match="2 scenes are named 'log'"):
        save_scenes(tmp_path, [make_scene("log", ego(), None, CITY)] * 2, split="train")


def test_wild_arrays_are_refused_or_drivable():
    given, refusals = {"ego": ego(), "boxes": boxes(), "lights": {0: ["red"] * 20}, "lane": vars(lane(-50, 200))}, []
    for rng in cases(150):
        key = rng.choice(list(given))
        wild = given | {key: altered(given[key], rng)}
        try:
            city = make_map([Lane(**dict.fromkeys(["centre", "outline"]) | wild.pop("lane"))])
            assert simulate(make_scene("log", city=city, **wild)).state.agents.isfinite().all()
        except InputError as error:
            refusals.append(error)
    assert refusals


def test_column_names_match_in_any_case_and_other_columns_are_free():
    table = boxes(20, 5) | {"vx": np.full(20, 0.5), "vy": np.full(20, 5.5)}
    typed = {f" {key.upper()} ": column for key, column in table.items()}
    extras = {"score": np.ones(20), "weight": np.ones(20), "t": np.arange(20), "timestamp": np.arange(20) * 500_000}
    assert make_scene("log", ego(), typed | extras, CITY).tracks[:, c.VX : c.VY + 1].tolist() == [[0.5, 5.5]] * 20


def test_boxes_follow_the_egos_own_frame_numbers():
    numbered = dict(zip(["x", "y", "heading"], ego().T, strict=True)) | {"frame": 1 + np.arange(20)}
    scene = make_scene("log", numbered, boxes(frames=5) | {"frame": 1 + np.arange(5)}, CITY)
    assert scene.bodies[:, [c.FIRST, c.LAST]].tolist() == [[0, 4]]


def test_a_scene_without_anchors_says_why(tmp_path, capsys):
    why = "at 20 the ego's box is partly off the drivable area; at 3 the ego's box touches another."
    scene = make_scene("aside", ego(speed=1) + np.array([1, 0, 0]), boxes(5.4, frames=3), CITY)
    assert "No episode can start in scene 'aside'" in capsys.readouterr().err
    described = save_scenes(tmp_path, [scene, make_scene("fine", ego(), None, CITY)], split="train").describe()
    assert described["no_anchors"] == [{"scene": "aside", "why": f"Of its 20 frames, {why}"}]


def test_the_egos_size_decides_what_it_touches(tmp_path):
    ahead = boxes(8, 8)  # its tail is 6 m ahead of the rear axle
    van = make_scene("van", ego(), ahead, CITY, ego_length_m=8, ego_width_m=2.5, wheelbase_m=4.5, axle_to_centre_m=2.1)
    store = save_scenes(tmp_path, [van, make_scene("car", ego(), ahead, CITY)], split="train")
    assert not store.anchors[0].any() and store.anchors[1].all()
    assert cut_window(store[0], 0, 9).vehicle.tolist() == pytest.approx([8, 2.5, 4.5, 2.1])
    half = make_scene("half", ego(), None, CITY, ego_length_m=5.176 / 2).vehicle
    assert half.tolist() == pytest.approx([5.176 / 2, 2.297, 3.089 / 2, 1.461 / 2])


def test_without_a_map_nothing_is_drawn_and_no_plan_leaves_the_road(tmp_path, planner):
    scenes = [make_scene(name, ego(speed=20), boxes(40, 20), city) for name, city in [("open", None), ("city", CITY)]]
    store = save_scenes(tmp_path, scenes, split="train")
    assert store.mapped.tolist() == [scene.has_map for scene in store] == [False, True]
    assert not len(store[0].road.marks) and not lanes_of(store[0].road)
    scores = score_plans(store, [("open", 4), ("city", 4)], [straight(20, 25)] * 2)
    assert scores["v2_dac"].tolist() == [1, 0] and scores["v2_ddc"][0] == 1
    simulator = simulate(store[0], reactive=True)
    for _ in range(12):
        simulator.step(simulator.expert_plans())
        assert not simulator.state.events[0, [s.COLLISION, s.OFF_ROAD, s.STRUCK]].any()
    assert simulator.state.ego[0, c.SPEED] > 15  # and not the 11.2 m/s of an unposted lane


def test_a_waiting_egos_noise_does_not_bend_its_route():
    poses = np.vstack([ego(30, 0), ego(20)]) + np.random.default_rng(0).normal(0, 0.03, (50, 3)) * [1, 1, 0]
    np.testing.assert_allclose(make_scene("log", poses, None, None).route[:, c.HEADING], np.pi / 2, atol=0.05)


def test_a_scene_keeps_its_lanes_and_the_lane_that_each_light_guards(tmp_path):
    lanes = [lane(-50, 30, 1), lane(30, 400), lane(30, 90, east_m=9), lane(-50, 30, east_m=4), lane(0, 9, east_m=900)]
    lanes[0].neighbours.append(3)
    scene = make_scene("log", ego(), None, make_map(lanes), lights={2: ["red"] * 20})
    scene = save_scenes(tmp_path, [scene], split="train")[0]
    assert scene.guarded_lanes.tolist() == [[0, 2]] and scene.lights[0, c.GUARDED_LANE] == -1
    for kept, given in zip(lanes_of(scene.road).values(), lanes[:4], strict=True):
        assert (kept.limit_mps, kept.successors, kept.neighbours) == (12, given.successors, given.neighbours)
        assert (kept.centre + scene.origin).tolist() == given.centre.tolist()
        assert shapely.transform(kept.outline, lambda points: points + scene.origin).equals(given.outline)


def test_heights_are_kept_and_unknown_ones_have_defaults(tmp_path):
    tilted = dict(zip(["x", "y", "heading"], ego().T, strict=True)) | {"z": np.full(20, 300), "pitch": [0.1] * 20}
    table = boxes(tracks=["a", "b"]) | {"z": [302] * 20 + [np.nan] * 20, "height": [3] * 20 + [None] * 20}
    scenes = [make_scene("3d", tilted, table, CITY), make_scene("boxes", ego(), table, CITY, split="val")]
    store = save_scenes(tmp_path, [*scenes, make_scene("flat", ego(), boxes(), CITY)], split="train")
    assert store.splits == ["train", "val", "train"]
    np.testing.assert_allclose(window_heights(store[0], 2, 5)[:, 0], [[302, 3], [300.8, 1.6]])
    np.testing.assert_allclose(ego_heights(store[1]), [[300.5, 0, 0]] * 20)
    np.testing.assert_allclose(box_heights(store[2]), [[0.8, 1.6]] * 20)
    nose = world_from_ego(store[0], 1) @ [1, 0, 0, 1]  # heading north, and pitched down
    np.testing.assert_allclose(nose, [0, 4 + np.cos(0.1), 300 - np.sin(0.1), 1], atol=1e-6)
    edited = SceneEdit(store, 0).move(0, left_m=9).add([9, 9, 0], kind="pedestrian").scene()
    np.testing.assert_allclose(window_heights(edited, 2, 5)[2:, 0], [[301.5, 3], [300.875, 1.75]])


def test_a_rig_needs_no_files_and_only_its_cameras_are_read(tmp_path):
    scene = make_scene("log", ego(), None, None, rig={"front": CAMERA | {"model": "x"}, "lidar": {"height": 2}})
    cameras = cameras_of(save_scenes(tmp_path, [scene], split="train")[0])
    assert list(cameras) == ["front"] and cameras["front"].intrinsics.tolist() == CAMERA["intrinsics"]
    assert cameras_of(make_scene("log", ego(), None, None, rig=cameras))["front"].width == 640
    assert not cameras_of(make_scene("log", ego(), None, None))
