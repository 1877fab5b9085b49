"""Times `score_plans` beside the official NAVSIM code, on one thread, with 64 plans in each recorded scene.

    python benchmarks/score_against_navsim.py

The official half runs where `navsim` (v1.1 or v2.2) and `nuplan` are importable. It scores one version, gets its scenes
ready-made, and leaves out the progress reference and the human filter. Ours scores both versions, with the filter.
"""

import json
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.recorded import ANCHOR, Recordings

from flowsim_gym import open_scenes, score_plans

PLANS, ROUNDS = 64, 3


def milliseconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return 1e3 * (time.perf_counter() - start)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        recordings = Recordings(folder)
        recordings.score(device="cpu")  # compiles
        plans = recordings["plans"][:, np.arange(PLANS) % recordings["plans"].shape[1]]
        anchors, official = [(scene, ANCHOR) for scene in range(len(plans))], {}
        if find_spec("navsim"):
            from support.official import VERSION, official_scorer

            official = {scene: official_scorer(data) for scene, data in enumerate(recordings.data)}
            for scene, score in official.items():  # it must have been given the real scene
                np.testing.assert_array_equal(score(recordings["plans"][scene]), recordings[f"{VERSION}_nc"][scene])

        times = {"first_call_at_an_anchor": [], "later_call": [], "later_call_for_all_scenes": [], "official": []}
        for _ in range(ROUNDS):
            store = open_scenes(folder)  # anew, so that nothing of it is cached
            for scene, anchor in enumerate(anchors):  # by turns, so that both sides meet the same load on the machine
                for case in ("first_call_at_an_anchor", "later_call", "later_call", "later_call"):
                    times[case].append(milliseconds(score_plans, store, [anchor], plans[[scene]], device="cpu"))
                if official:
                    times["official"].append(milliseconds(official[scene], plans[scene]))
            times["later_call_for_all_scenes"].append(
                milliseconds(score_plans, store, anchors, plans, device="cpu") / len(plans)
            )
    means = {case: round(float(np.mean(values)), 2) for case, values in times.items() if values}
    report = {"scenes": len(plans), "ms_per_scene_of_64_plans": means}
    if official:
        report |= {
            "official": VERSION,
            "times_faster": {case: round(means["official"] / ms) for case, ms in means.items()},
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
