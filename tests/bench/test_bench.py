import itertools
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support.conditions import Conditions
from torch.utils.flop_counter import FlopCounterMode

from flowsim_gym import score_plans
from flowsim_gym.bench import timing
from flowsim_gym.bench.argoverse import write_scenario
from flowsim_gym.bench.run import CASES
from flowsim_gym.bench.seeded import seeded_networks
from flowsim_gym.bench.stepping import vector
from flowsim_gym.bench.studies import STUDIES
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.scene_conditions import AGENT_FEATURES, EGO_FEATURES
from flowsim_gym.readers.av2 import convert_av2
from flowsim_gym.sim.raster import CHANNELS


def test_it_times_every_case_and_leaves_the_store_alone(flowsim, store):
    files = set(store.path.rglob("*"))
    report = flowsim("bench", store.path, "--envs", 2, "--seconds", 0.01)
    assert [*(row["interface"] for row in report["stepping"]), *(row["job"] for row in report["jobs"])] == list(CASES)
    assert all(row["steps_per_s"] > 0 and row["host_gb"] > 0 for row in report["stepping"])
    assert [row["interface"] for row in report["stepping"] if not row["bare_steps_per_s"]] == ["stock-ppo"]
    assert all(bool(row["times_highway"]) == bool(find_spec("highway_env")) for row in report["stepping"])
    assert all(row["per_s"] > 0 for row in report["jobs"])
    assert report["weights"] == "trained" and set(store.path.rglob("*")) == files


def test_the_studies_report_their_figures(flowsim, store):
    only = [part for name in STUDIES for part in ("--only", name)]
    report = flowsim("bench", store.path, "--envs", 2, "--seconds", 0.01, "--device", "cpu", *only)
    assert report["torch_operations_per_step"] > 100 and report["launches_per_step"] is None
    assert report["steps_per_s"] > 0 and report["memory"][-1]["peak_gb"] > 0.5 * report["before_gb"] > 0
    ratios = report["reactive_over_log"] | report["scoring_time_with_ten_times_the"]
    assert list(ratios) == ["env", "simulator", "agents", "polygons"] and min(ratios.values()) > 0
    assert report["worker_ms_per_call"] > 0 and not report["stepping"] and not report["jobs"]


def test_full_size_timings_say_that_they_are_seeded_and_outgrow_the_pool(flowsim, store):
    full = "--planner", "full-sparse", "--pool-mb", 6
    report = flowsim("bench", store.path, *full, "--envs", 2, "--only", "tensors", "--seconds", 0.01)
    assert report["weights"] == report["source"] == "seeded" and report["store_over_pool"] >= 4
    assert report["predictor_gflop"] >= 0.9 and len(report["stepping"]) == 1 and not report["jobs"]
    assert "Did you mean 'tensors'" in flowsim("bench", store.path, "--only", "tensor")


def test_the_full_size_dense_predictor_does_35_gflop():
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        planner, predictor = seeded_networks("full-dense")
        (pixels, _, agents), anchor = predictor.layout, torch.zeros(1, *planner.latent_shape)
        shapes = (pixels, pixels, CHANNELS), (agents, AGENT_FEATURES), (EGO_FEATURES,)
        predictor.predict(anchor, Conditions(*(torch.zeros(1, *shape) for shape in shapes)), anchor)
    assert counter.get_total_flops() >= 35e9


def test_a_race_divides_each_ones_work_by_its_own_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def work(seconds, count):
        return lambda: clock.append(clock.pop() + seconds) or count

    rates = timing.race({"quick": work(0.01, 1), "slow": work(4, 64)}, 1, torch.device("cpu"))
    assert rates == pytest.approx({"quick": 100, "slow": 16})


def test_a_call_spent_on_a_reset_is_not_a_step(store):
    step = vector(3, scenes=store, source="copy", horizon_s=0.5).step
    assert [int(step()) for _ in range(4)] == [3, 0, 3, 0]


def test_swaps_of_the_pool_are_counted(store):
    engine, step = vector(2, scenes=store, source="copy", pool_mb=0.01)
    for _ in range(2 * Pool(engine.dataset, engine.device, 0.01).turn_steps_for(2) + 1):
        step()
    assert engine.pool_swaps == 2


def test_the_scenarios_that_it_converts_hold_the_scene(store, tmp_path):
    write_scenario(store[0], tmp_path / "download")
    converted = convert_av2(tmp_path / "download", tmp_path / "store")[0]
    np.testing.assert_allclose(converted.ego[:, :2] + converted.origin, store[0].ego[2:20, :2], atol=1e-3)
    assert len(converted.bodies) > len(store[0].bodies) / 2


@pytest.mark.navsim
def test_the_official_scorer_is_given_the_same_scenes(store):
    from flowsim_gym.bench.official import official_scorer

    velocities = np.array([(*pair, 0) for pair in itertools.product([2, 8, 14], [-1, 0, 1])], np.float32)
    plans = velocities[:, None] * 0.5 * np.arange(1, 9, dtype=np.float32)[:, None]
    theirs = np.stack([official_scorer(store[scene], 3)(plans) for scene in range(8)])
    ours = score_plans(store, [(scene, 3) for scene in range(8)], np.stack([plans] * 8), human_filter=False)["v2_nc"]
    assert (theirs == ours).mean() > 0.95 and 0.1 < (ours < 1).mean() < 0.9
