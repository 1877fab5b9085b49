"""Scenes from a user's arrays, and the limits on any scene."""

import gymnasium as gym
import numpy as np
import pytest
import shapely
from conftest import CPU
from damage import altered, cases
from roads import simulate, straight

from flowsim_gym import Lane, make_map, make_scene, save_scenes, score_plans
from flowsim_gym.errors import InputError
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.sensors import SensorLog

START = np.array([500_000.0, 4_000_000.0])


def lane(from_m, to_m, *successors, east_m=0.0):
    """Northwards, as all the traffic here."""
    centre = START + np.array([[east_m, from_m], [east_m, to_m]])
    return Lane(centre, shapely.LineString(centre).buffer(2, cap_style="flat"), 12.0, list(successors))


def ego(frames=20, speed=8.0):
    return np.array([*START, np.pi / 2]) + np.arange(frames)[:, None] * [0, speed / 2, 0]


def boxes(ahead_m=60.0, speed=0.0, frames=20, tracks=("car",)):
    frame = np.tile(np.arange(frames), len(tracks))
    fixed = {"kind": "vehicle", "x": START[0], "heading": np.pi / 2, "length": 4.0, "width": 2.0}
    moving = {"frame": frame, "track": np.repeat(tracks, frames), "y": START[1] + ahead_m + speed * frame / 2}
    return moving | {key: np.full(len(frame), value) for key, value in fixed.items()}


CITY = make_map([lane(-50, 30, 1), lane(30, 400)])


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
