"""The anchor's photograph in pictures, and what reports say of scenes without a map."""

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
from PIL import Image
from support.paths import CPU

import flowsim_gym
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.drive import drive
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.viz import scene as top_down
from flowsim_gym.viz.frame import captioned, side_by_side
from flowsim_gym.viz.photograph import Drawing, draw_photograph
from flowsim_gym.viz.tables import summary
from flowsim_gym.viz.video import write_video

FOCAL_PX, CAMERA_AHEAD_M, CAMERA_UP_M, GROUND_M = 300.0, 1.5, 1.6, 100.0
CAMERA = {
    "width": 896,
    "height": 448,
    "intrinsics": [[FOCAL_PX, 0, 448], [0, FOCAL_PX, 224], [0, 0, 1]],
    "ego_from_camera": [[0, 0, 1, CAMERA_AHEAD_M], [-1, 0, 0, 0], [0, -1, 0, CAMERA_UP_M], [0, 0, 0, 1]],
}
FRAMES, SPEED, CAR_SPEED = 12, 4.0, 6.0


def grey_at(frame):
    return 10 + 10 * frame


@pytest.fixture
def photographed(tmp_path, planner):
    """The ego drives north with no map. A car, 4 × 2 × 2.5 m, starts 12 m ahead and 4 m to its left."""
    frames, images = np.arange(FRAMES), tmp_path / "images"
    images.mkdir()
    for frame in frames:
        Image.new("L", (448, 224), int(grey_at(frame))).save(images / f"{frame}.png")  # at half the calibrated size
    ego = {"x": 0 * frames, "y": SPEED * frames / 2, "heading": 0 * frames + np.pi / 2, "z": 0 * frames + GROUND_M}
    car = {"track": "a", "kind": "vehicle", "x": -4, "heading": np.pi / 2, "length": 4, "width": 2, "height": 2.5}
    boxes = {name: [value] * FRAMES for name, value in (car | {"z": GROUND_M + 1.25}).items()}
    boxes |= {"frame": frames, "y": 12 + CAR_SPEED * frames / 2}
    files = {"front": [f"{frame}.png" for frame in frames]}
    scene = flowsim_gym.make_scene("north", ego, boxes, None, sensor_files=files, rig={"front": CAMERA})
    store = flowsim_gym.save_scenes(tmp_path / "store", [scene], split="train", sensor_folder=images)
    return encode_store(store, planner, CPU).store, images


def start(store, protocol):
    env = gym.make("FlowSim-NavSim-v0", scenes=store, source="copy", protocol=protocol, render_mode="rgb_array")
    env.reset(seed=0, options={"scene": 0, "frame": 1, "horizon_s": 3})
    return env


@pytest.mark.parametrize(("protocol", "anchor"), [("nearest", 3), ("anchored", 1), ("autoregressive", 1)])
def test_an_agent_is_drawn_where_it_is_now_into_the_anchors_photograph(photographed, protocol, anchor):
    env = start(photographed[0], protocol)
    for _ in range(2):
        env.step(env.unwrapped.log_plan())
    photograph = env.render()[32:480]
    assert photograph[100, 800].tolist() == [grey_at(anchor)] * 3
    depth_m = 12 + CAR_SPEED * 1.5 - SPEED * anchor / 2 - CAMERA_AHEAD_M
    rear, front = FOCAL_PX / (depth_m - 2), FOCAL_PX / (depth_m + 2)  # pixels to a metre
    expected = [224 - (2.5 - CAMERA_UP_M) * rear, 448 - 5 * rear, 224 + CAMERA_UP_M * rear, 448 - 3 * front]
    blue = np.argwhere(photograph[..., 2].astype(int) - photograph[..., 0] > 60)
    assert [*blue.min(0), *blue.max(0) + 1] == pytest.approx(expected, abs=2)


def test_a_box_that_reaches_behind_the_camera_is_cut_and_not_mirrored():
    def drawn(near_m, far_m):  # in the camera's own frame: 2 to 3 m to its right, and 1 to 2 m below it
        base = [[2, 2, near_m], [3, 2, near_m], [3, 2, far_m], [2, 2, far_m]]
        box, behind = np.array([*base, *np.subtract(base, [0, 1, 0])], float), np.full((4, 3), -1.0)
        drawing = Drawing(box[None], [(255, 0, 0)], behind, behind)
        panel = draw_photograph(Image.new("RGB", (8, 4)), CAMERA["intrinsics"] @ np.eye(3, 4), (896, 448), drawing)
        return np.argwhere(panel.any(2))

    pixels = drawn(-5, 10)
    assert pixels.min(0) == pytest.approx([224 + FOCAL_PX / 10, 448 + 2 * FOCAL_PX / 10], abs=2)
    assert pixels.max(0).tolist() == [447, 895]
    assert not len(drawn(-9, -1))


def test_missing_and_damaged_images_leave_the_frames_size_alone(photographed):
    store, images = photographed
    (images / "2.png").unlink()
    (images / "3.png").write_text("not an image")
    env, corners = start(store, "nearest"), []
    for _ in range(3):
        env.step(env.unwrapped.log_plan())
        picture = env.render()
        assert picture.shape == (992, 896, 3)
        corners.append(tuple(picture[132, 800]))
    assert corners == [top_down.INK, top_down.INK, (grey_at(4),) * 3]
    images.rename(images.with_name("elsewhere"))
    assert env.render().shape == (992, 896, 3) and start(store, "nearest").render().shape == (512, 896, 3)


def test_reports_say_that_leaving_the_road_was_not_judged_without_a_map(photographed, store, tmp_path):
    video, html = tmp_path / "drive.mp4", tmp_path / "drive.html"
    settings = Settings(photographed[0], source="copy", horizon_s=1)
    report = drive(settings, 2, video=video, filmed=1, scored=False, html=html)
    assert report["scenes_without_map"] == 1 and report["ends"]["off_road"] is None
    assert summary(report)["leaving the road"].startswith("not judged on 1 of 1 scenes")
    assert "Leaving the road was not judged on 1 of 1 scenes" in html.read_text("utf-8")
    assert 'width="896"' in html.read_text("utf-8") and imageio.imread(video).shape[1:] == (992, 896, 3)
    mapped = drive(Settings(store, source="copy", horizon_s=1), 2, scored=False)
    assert "leaving_the_road" not in mapped and mapped["ends"]["off_road"] == 0


def test_a_map_ends_at_the_front_of_a_grid_that_is_neither_square_nor_centred():
    scores = np.zeros((2, 40, 80), np.float32)  # half a metre a pixel: 5 to 25 m ahead, and -10 to 30 m to the left
    scores[1, 20:28, 50:60] = 1
    panel = top_down.draw_decoded({"segmentation": scores - [[[0]], [[0.5]]], "plan": np.zeros((8, 3))}, 25, (-10, 30))
    road = np.argwhere((panel == top_down.ROAD).all(2))
    assert (224 - np.array([road.max(0) + 1, road.min(0)])) / 7 == pytest.approx(
        np.array([[15, 15], [19, 20]]), abs=0.2
    )


def test_a_photograph_leaves_a_gif_the_colours_of_its_legend(tmp_path):
    rng = np.random.default_rng(0)
    photograph = (rng.normal(128, 50, (448, 896, 1)) + rng.normal(0, 15, (448, 896, 3))).clip(0, 255).astype(np.uint8)
    panels = side_by_side(dict.fromkeys("ab", np.full((448, 448, 3), top_down.GROUND, np.uint8)), "")
    picture = np.vstack([captioned(photograph, "A photograph", ""), panels])
    write_video(tmp_path / "clip.gif", [picture], 2)
    legend, written = picture[-32:], imageio.imread(tmp_path / "clip.gif", index=0)[-32:].astype(int)
    for colour in (colour for _, colours in top_down.LEGEND.values() for colour in colours):
        assert np.abs(written[(legend == colour).all(-1)] - colour).max() <= 32
