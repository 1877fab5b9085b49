"""Logs with their own times, against a drive whose every pose is known in closed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.damage import altered, cases
from support.own_logs import CITY, START

from flowsim_gym import SceneEdit, make_scene, save_scenes
from flowsim_gym.errors import InputError
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.pairs import Pairs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.heights import box_heights, world_from_ego
from flowsim_gym.scenes.polyline import wrap
from flowsim_gym.scenes.scene import track_rows
from flowsim_gym.scenes.sensors import NO_FILE, SensorLog
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.storage import writing
from flowsim_gym.storage.latents import Latents

RADIUS_M, EPOCH_S = 40.0, 1_790_000_000.25
JITTER = np.random.default_rng(0).uniform(-0.3, 0.3, 121) * (np.arange(121) > 0)
TIMES = {
    "1 Hz": np.arange(13.0),
    "0.8 Hz": np.arange(11) * 1.25,
    "5 Hz": np.arange(61) * 0.2002,
    "9.65 Hz": np.arange(117) / 9.65,
    "10 Hz": np.arange(121) / 10,
    "uneven": (np.arange(121) + JITTER) / 10,
    "dropout": np.delete(np.arange(121) / 10, range(43, 58)),
    "100 Hz": np.arange(1201) / 100,
}


def true_pose(time_s):
    """The ego speeds up from 5 m/s at 0.5 m/s² around a circle, and its heading passes through π."""
    angle = 2.5 + (5 * time_s + 0.25 * time_s**2) / RADIUS_M
    return np.column_stack([START + RADIUS_M * np.column_stack([np.sin(angle), -np.cos(angle)]), wrap(angle)])


def true_box(time_s):
    return START + np.array([100, 0]) + np.outer(time_s, [3, -4])


def log(time_s):
    """Return the arguments of `make_scene`. One car is always there, and a walker only in the second frame."""
    frames = np.arange(len(time_s))
    ego = dict(zip(["x", "y", "heading"], true_pose(time_s).T, strict=True)) | {"z": 30 + time_s / 10}
    x, y = np.vstack([START - 90, true_box(time_s)]).T
    boxes = {"frame": [1, *frames], "track": ["a walker"] + ["car"] * len(frames), "x": x, "y": y}
    boxes |= {"kind": ["pedestrian"] + ["vehicle"] * len(frames), "z": [31, *(31 + time_s)]}
    boxes |= {key: np.full(len(x), value) for key, value in {"heading": -1, "length": 4, "width": 2}.items()}
    files = {"front": [str(frame) for frame in frames]}
    return {"ego": ego, "boxes": boxes, "city": None, "times_s": EPOCH_S + time_s, "sensor_files": files}


def files_of(scene):
    return SensorLog(scene, None).files["front"]


def assert_poses(found, scene, time_s, atol):
    error = found[:, :3] + np.append(scene.origin, 0) - true_pose(time_s)
    np.testing.assert_allclose(np.column_stack([error[:, :2], wrap(error[:, 2])]), 0, atol=atol)


@pytest.mark.parametrize("rate", TIMES)
def test_the_simulator_gets_the_true_drive_at_every_half_second(rate):
    scene = make_scene("log", **log(time_s := TIMES[rate]))
    ticks_s = np.arange(int(time_s[-1] * 2) + 1) / 2
    assert_poses(scene.ego, scene, ticks_s, atol=0.1 if len(time_s) < 20 else 0.03)  # chords would be 0.5 m off
    np.testing.assert_allclose(scene.ego[:, c.SPEED], 5 + ticks_s / 2, rtol=0.04 if len(time_s) < 20 else 0.02)
    np.testing.assert_allclose(scene.ego[2:-3, c.ACCELERATION], 0.5, atol=0.1)
    np.testing.assert_allclose(np.tan(scene.ego[:, c.STEERING]), c.WHEELBASE_M / RADIUS_M, atol=0.003)
    assert not scene.ego[:, c.LATE_S].any() and scene.anchors.all()
    car = (scene.bodies[:, c.KIND] == c.VEHICLE)[track_rows(scene.bodies)[0]]
    np.testing.assert_allclose(scene.tracks[car, :2] + scene.origin, true_box(ticks_s), rtol=0, atol=1e-3)
    np.testing.assert_allclose(scene.tracks[car, c.VX :], [[3, -4, 1]] * len(ticks_s), atol=1e-3)
    np.testing.assert_allclose(box_heights(scene)[car, 0], 31 + ticks_s, atol=1e-3)


@pytest.mark.parametrize("rate", TIMES)
def test_a_tick_has_the_nearest_frames_files_and_knows_where_they_were_recorded(rate):
    scene, time_s = make_scene("log", **log(TIMES[rate])), TIMES[rate]
    apart_s = np.abs(np.arange(len(scene.ego))[:, None] / 2 - time_s)
    files, near = np.array(files_of(scene)), apart_s.min(1) < 0.12
    assert ((files != NO_FILE) == near).all() and near.all() == (rate not in ("1 Hz", "0.8 Hz", "dropout"))
    frames = files[near].astype(int)
    np.testing.assert_allclose(apart_s[near, frames], apart_s.min(1)[near], atol=1e-5)
    viewpoints = cut_window(scene, 0, len(scene.ego)).viewpoints
    assert_poses(viewpoints[near], scene, time_s[frames], atol=1e-4)
    np.testing.assert_array_equal(viewpoints[~near], scene.ego[~near, :3])
    tick = np.flatnonzero(near)[2]
    np.testing.assert_allclose(world_from_ego(scene, tick)[:3, 3], [*viewpoints[tick, :2], 30 + time_s[frames[2]] / 10])


def test_noise_at_a_high_rate_is_not_read_as_motion():
    given = log(TIMES["100 Hz"])
    for table in (given["ego"], given["boxes"]):
        table["x"] = table["x"] + np.random.default_rng(0).normal(0, 0.03, len(table["x"]))  # 4 m/s between frames
    scene = make_scene("log", **given)
    np.testing.assert_allclose(scene.ego[1:-1, c.SPEED], 5 + np.arange(1, 24) / 4, atol=0.15)
    np.testing.assert_allclose(scene.tracks[2:-1, c.VX], 3, atol=0.15)


def test_a_camera_that_is_slower_than_the_poses_still_serves_every_tick():
    given = log(TIMES["100 Hz"])
    given["sensor_files"] = {"front": [str(frame) if frame % 10 == 3 else None for frame in range(1201)]}
    assert files_of(make_scene("log", **given)) == [*map(str, range(3, 1200, 50)), "1193"]


def test_lights_are_those_of_the_latest_frame():
    time_s = np.arange(30) * 0.3
    ego = np.array([*START, np.pi / 2]) + np.outer(time_s, [0, 2, 0])
    colours = np.where(time_s < 2.05, "green", "red")  # the frame nearest to 2 s is red already
    scene = make_scene("log", ego, None, CITY, times_s=time_s, lights={1: colours})
    assert scene.light_states[0].tolist() == [c.GREEN] * 5 + [c.RED] * 13


def test_a_long_dropout_keeps_its_agents_and_has_no_anchors():
    scene = make_scene("log", **log(np.delete(np.arange(121) / 10, range(31, 100))))
    assert scene.bodies[-1, [c.FIRST, c.LAST]].tolist() == [0, 24]
    assert np.flatnonzero(~scene.anchors).tolist() == list(range(7, 20))


def test_times_on_the_ticks_change_nothing(tmp_path):
    given = log(np.arange(20) / 2)
    timed, plain = (make_scene("log", **given | times) for times in ({}, {"times_s": None}))
    stores = [save_scenes(tmp_path / "store", [s], split="train", sensor_folder=tmp_path) for s in (timed, plain)]
    assert stores[0].identity == stores[1].identity and stores[0].all_frames is stores[0]


def test_the_times_may_be_a_column_of_the_ego_or_dates():
    given = log(time_s := TIMES["10 Hz"])
    dates = np.datetime64("2026-01-01") + (time_s * 1e3).round().astype("timedelta64[ms]")
    for change in ({"times_s": None, "ego": given["ego"] | {" Time": time_s}}, {"times_s": dates}):
        np.testing.assert_array_equal(make_scene("log", **given | change).ego, make_scene("log", **given).ego)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    scenes = [make_scene(rate, **log(time_s)) for rate, time_s in TIMES.items()]
    scenes[2] = replace(scenes[2], split="val")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "SHARD_SCENES", 3)
        return save_scenes(tmp_path_factory.mktemp("rates"), scenes, split="train", sensor_folder="sensors")


def test_the_phases_hold_every_recorded_frame_as_it_was_recorded(store):
    view, held = store.all_frames, {rate: set() for rate in TIMES}
    for index, phase in enumerate(view):
        parent = store[store.find(rate := view.logs[index])]
        files = np.array(files_of(phase))
        real = files != NO_FILE
        held[rate] |= set(frames := files[real].astype(int))
        time_s = np.arange(len(files)) / 2 + phase.ego[:, c.LATE_S]
        np.testing.assert_allclose(time_s[real], TIMES[rate][frames], atol=1e-5)
        np.testing.assert_allclose(np.diff(time_s), 0.5, atol=0.24)
        assert_poses(phase.ego[real], phase, time_s[real], atol=1e-4)
        along_m = np.interp(time_s, np.arange(len(parent.ego)) / 2, parent.ego[:, c.ROUTE_M])
        np.testing.assert_allclose(phase.ego[:-1, c.ROUTE_M], along_m[:-1], atol=0.1)
        window = cut_window(phase, 0, len(files))
        car = window.tracks[window.bodies[:, c.KIND] == c.VEHICLE][0]
        np.testing.assert_allclose(car[:, :2] + phase.origin, true_box(time_s), rtol=0, atol=1e-3)
        assert len(window.bodies) == 1 + (1 in frames)
        np.testing.assert_array_equal(phase.bodies[: len(parent.bodies), : c.FIRST], parent.bodies[:, : c.FIRST])
        np.testing.assert_array_equal(phase.anchors, view.anchors[index])
        assert view.splits[index] == ("val" if rate == "5 Hz" else "train")
    assert 120 <= len(held.pop("100 Hz")) <= 150
    assert held == {rate: set(range(len(TIMES[rate]))) for rate in held}
    assert view.logs.count("10 Hz") == 5 and view.logs.count("1 Hz") == 1 and view.all_frames is view


def test_the_phases_have_their_own_latents_and_give_pairs(store):
    view = store.all_frames

    def encode(scene, frames):
        yield frames, view[scene].ego[frames, :2, None, None]

    (latents := Latents(view, "places")).write(encode, (2, 1, 1), "places")
    assert latents.complete and not Latents(store, "places").complete
    pairs = Pairs(Pool(Dataset(latents), torch.device("cpu"), 50), ["10 Hz", "5 Hz"], (-2.0, 2.0), 64, seed=0)
    batch = pairs.batch(0)
    assert len(pairs.windows) == 5 + 3
    torch.testing.assert_close(batch.target[..., 0, 0], batch.simulator.state.ego[:, :2].float(), atol=0.05, rtol=0)


def test_an_edit_keeps_the_viewpoints_and_a_phase_cannot_be_edited(store):
    edited = SceneEdit(store, "5 Hz").remove(0).scene()
    assert edited.split == "val" and np.array_equal(edited.viewpoints, store[2].viewpoints)
    with pytest.raises(InputError, match="needs a stored scene"):
        SceneEdit(store.all_frames, 0)


TENTHS = TIMES["10 Hz"]
FAST = log(TENTHS)
MISTAKES = {
    "frame 7 is not after that of frame 6": {"times_s": np.where(np.arange(121) == 7, 0.6, TENTHS)},
    "have not been rounded": {"times_s": np.float32(EPOCH_S + TENTHS)},
    "typically 100 apart, so they cannot be seconds": {"times_s": TENTHS * 1e3},
    "cannot be seconds": {"times_s": TENTHS / 3600},
    "Check that the times are seconds": {"times_s": TENTHS / 60},
    "no frame for 100.1 s after frame 50": {"times_s": TENTHS + 100 * (TENTHS > 5)},
    "one time for each of 121 frames": {"times_s": TENTHS[1:]},
    "column 'Timestamp' rises by 100000 a frame": {
        "times_s": None,
        "boxes": FAST["boxes"] | {"Timestamp": np.array(FAST["boxes"]["frame"]) * 100_000},
    },
    "boxes' velocities are 5 times .* at 10 Hz": {
        "times_s": None,
        "boxes": FAST["boxes"] | {"vx": [3] * 122, "vy": [-4] * 122},
    },
    "ego's velocities are 5 times": {"times_s": None, "ego": FAST["ego"] | {"speed": 5 + TENTHS / 2}},
    "column 'timestamp_us', which is not read": {"times_s": None, "ego": FAST["ego"] | {"timestamp_us": TENTHS}},
    "headings in radians": {"ego": FAST["ego"] | {"heading": np.degrees(FAST["ego"]["heading"])}},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_about_time_is_named(message):
    with pytest.raises(InputError, match=message):
        make_scene("log", **FAST | MISTAKES[message])


def test_wild_logs_are_refused_or_give_finite_phases(tmp_path):
    given, made = log(np.arange(12) * 0.3), []
    for number, rng in enumerate(cases(200)):
        key = rng.choice(["ego", "boxes", "times_s", "sensor_files"])
        try:
            made.append(make_scene(str(number), **given | {key: altered(given[key], rng)}))
        except InputError:
            continue
    made = [scene for scene in made if scene.recording.sensors.size]
    assert 10 < len(made) < 0.8 * (number + 1)
    for phase in save_scenes(tmp_path, made, split="train", sensor_folder=tmp_path).all_frames:
        assert all(np.isfinite(array).all() for array in cut_window(phase, 0, len(phase.ego)))
