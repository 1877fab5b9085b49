"""A long log takes memory in proportion to its size."""

import tracemalloc

import numpy as np
from support.own_logs import START, boxes, ego, lane

from flowsim_gym import SceneEdit, make_map, make_scene, save_scenes
from flowsim_gym.scenes import columns as c


def with_peak_mb(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_a_drive_along_one_long_lane_is_matched_in_little_memory():
    city = make_map([lane(-50, 4200)])
    scene, peak_mb = with_peak_mb(lambda: make_scene("long", ego(1000), None, city))
    assert peak_mb < 30  # every frame against every point of the lane would take 136 MB
    np.testing.assert_allclose(np.diff(scene.ego[:, c.ROUTE_M]), 4, atol=0.01)


def test_many_short_tracks_are_edited_in_little_memory(tmp_path):
    frames = 1000
    table = boxes(speed=24.0, frames=frames) | {"track": np.arange(frames) // 2}
    store = save_scenes(tmp_path, [make_scene("busy", ego(frames, 24.0), table, None)], split="test")

    def edited():
        edit = SceneEdit(store, 0).add(store[0].route[-1, :3])  # which is over 10 km from where the ego starts
        for agent in range(frames // 2):
            edit.move(agent, left_m=3)
        return edit, edit.scene()

    (edit, scene), peak_mb = with_peak_mb(edited)
    assert peak_mb < 6  # every agent at every frame would take 12 MB
    np.testing.assert_allclose(scene.overlay.tracks[:frames, c.X] + scene.origin[0], START[0] - 3, atol=1e-3, rtol=0)
    np.testing.assert_array_equal(edit.poses_of(7), edit.poses[7])
