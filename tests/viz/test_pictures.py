import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pygame
import pytest
from PIL import Image

import flowsim_gym
from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.sb3 import make_vec_env
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import relative_poses
from flowsim_gym.viz import scene
from flowsim_gym.viz.lettering import legible
from flowsim_gym.viz.video import write_video
from flowsim_gym.viz.window import Viewer

ID = "FlowSim-NavSim-v0"


def colour_at(panel, ahead_m, left_m):
    """A panel shows 32 m each way, in 448 pixels."""
    return tuple(panel[int(224 - 7 * ahead_m), int(224 - 7 * left_m)])


def test_vehicles_are_drawn_where_the_log_has_them(store):
    env, checked = gym.make(ID, scenes=store, render_mode="rgb_array"), 0
    for number in range(6):
        _, info = env.reset(seed=0, options={"scene": number})
        logged, panel = store[number], env.render()[32:480, :448]
        poses = flowsim_gym.SceneEdit(store, number).poses[logged.bodies[:, c.KIND] == c.VEHICLE, info["frame"]]
        for ahead_m, left_m, _ in relative_poses(poses, logged.ego[info["frame"]]):
            if abs(ahead_m) < 24 and 2 < abs(left_m) < 30:  # clear of the labels, and of the plan
                assert colour_at(panel, ahead_m, left_m) == scene.KIND_COLOURS[c.VEHICLE]
                checked += 1
    assert checked >= 10


@pytest.mark.parametrize("rows", [64, 32], ids=["all around", "only ahead, as TransFuser's"])
def test_a_segmentation_is_drawn_with_the_egos_left_on_the_left(rows):
    scores = np.zeros((7, rows, 64), np.float32)
    scores[1, rows - 20 : rows - 12, 40:48] = 1  # rows go forwards and columns to the left, a metre each
    panel = scene.draw_decoded({"segmentation": scores, "plan": np.zeros((8, 3))})
    assert colour_at(panel, 16, 12) == scene.ROAD
    assert {colour_at(panel, *place) for place in [(16, -12), (-16, 12), (22, 12)]} == {scene.GROUND}


def test_captions_keep_accents_and_spell_out_what_they_cannot_draw():
    assert legible("Köln <b>\n\u202e東", 40) == "Köln <b>\\n\\u202e\\u6771"
    assert legible("a" * 50 + "-17", 9) == "aaaa…a-17"


@pytest.fixture
def screen(monkeypatch):
    """The pixels of each picture that a window shows."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown, show = [], Viewer.show

    def watched(viewer, picture, fps):
        show(viewer, picture, 1000)
        shown.extend(pygame.surfarray.array3d(window.get_surface()).swapaxes(0, 1) for window in Viewer._open)

    monkeypatch.setattr(Viewer, "show", watched)
    yield shown
    Viewer._open.clear()
    pygame.display.quit()


def test_the_window_shows_each_step_and_changes_no_episode(store, screen):
    runs = {}
    for mode in ("human", "rgb_array", None):
        env = gym.make(ID, scenes=store, render_mode=mode)
        obs, _ = env.reset(seed=3)
        pictures = [env.render()]
        for _ in range(2):
            obs, *_ = env.step(env.unwrapped.plan(obs))
            pictures.append(env.render())
        env.close()
        runs[mode] = obs["latent"], pictures
    assert np.array_equal(screen, runs["rgb_array"][1]) and not Viewer._open
    assert runs["human"][1] == runs[None][1] == [None] * 3
    assert all(np.array_equal(latent, runs[None][0]) for latent, _ in runs.values())


@pytest.mark.parametrize("face", ["vector", "stable-baselines3", "PettingZoo", "games"])
def test_every_face_opens_one_window_and_closes_it(store, screen, face):
    make, act = {
        "vector": (lambda **given: gym.make_vec(ID, 3, **given), np.zeros((3, 8, 3))),
        "stable-baselines3": (lambda **given: make_vec_env(ID, 5, **given), np.zeros((5, 8, 3))),
        "PettingZoo": (lambda **given: flowsim_gym.parallel_env(adversaries=0, **given), {"ego": np.zeros((8, 3))}),
        "games": (lambda **given: flowsim_gym.parallel_vector_env(2, "log", **given), {"adversary_0": [[0, 0]] * 2}),
    }[face]
    env = make(scenes=store, render_mode="human")
    env.reset()
    env.step(act)
    assert env.render() is None and len(screen) == 2 and (screen[0] != screen[1]).any()
    env.close()
    assert not Viewer._open


def test_an_episode_goes_on_after_the_user_closes_its_window(store, screen):
    env = gym.make(ID, scenes=store, render_mode="human")
    obs, _ = env.reset(seed=0)
    pygame.event.post(pygame.event.Event(pygame.WINDOWCLOSE, window=Viewer._open[0]))
    env.step(env.unwrapped.plan(obs))
    assert len(screen) == 1 and not Viewer._open


def test_without_a_screen_the_error_names_the_cure(store, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "offscreen")  # as it is on Linux, given the above
    env, cure = gym.make(ID, scenes=store, render_mode="human"), r'display.*use render_mode="rgb_array"'
    with pytest.warns(match=cure):
        env.reset()
    with pytest.raises(MissingError, match=cure):
        env.step(np.zeros((8, 3)))


def test_gymnasium_records_what_the_env_renders(store, tmp_path):
    env = gym.make(ID, scenes=store, render_mode="rgb_array", horizon_s=1.5)
    env = gym.wrappers.RecordVideo(env, str(tmp_path / "videos"))
    obs, info = env.reset(seed=0)
    pictures = [env.render()]
    while not info["end"]:
        obs, *_, info = env.step(env.unwrapped.plan(obs))
        pictures.append(env.render())
    env.close()
    recorded = imageio.imread(tmp_path / "videos/rl-video-episode-0.mp4")
    assert len(recorded) == 4 and np.abs(recorded - np.array(pictures, float)).mean((1, 2, 3)).max() < 4


@pytest.mark.parametrize("name", ["-a b é.mp4", "clip.GIF"])
def test_a_video_is_written_whole_or_not_at_all_and_replaces_nothing(tmp_path, name):
    def pictures(count, then=lambda: None):
        yield from (np.full((32, 48, 3), 60 * number, np.uint8) for number in range(count))
        then()

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(path := tmp_path / name, pictures(2, interrupt), 4)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="already exists"):
        write_video(path, pictures(2, lambda: path.write_text("written meanwhile")), 4)
    assert path.read_text() == "written meanwhile"
    path.unlink()
    write_video(path, pictures(4), 4)
    assert imageio.imread(path, index=None).mean((1, 2, 3)) == pytest.approx([0, 60, 120, 180], abs=3)
    assert name.endswith("mp4") or Image.open(path).info["duration"] == 250
