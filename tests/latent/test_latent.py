import copy
import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.conditions import Conditions, build_conditions
from support.paths import CPU
from support.roads import agent, road_scene, simulate, store_of, straight

from flowsim_gym import Grid
from flowsim_gym.errors import InputError, MismatchError
from flowsim_gym.latent import pool as pools
from flowsim_gym.latent import scene_conditions as cond
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.pool import TURN_STEPS, Pool
from flowsim_gym.latent.predictor import Predictor
from flowsim_gym.latent.protocols import PROTOCOLS
from flowsim_gym.latent.sources import SOURCES, open_source
from flowsim_gym.latent.warping import PlanarWarp
from flowsim_gym.planners.encoding import encode_store, open_latents
from flowsim_gym.sim import raster
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.latents import Latents

ID = "FlowSim-NavSim-v0"


def conditions(simulator, frame=0, **layout):
    return build_conditions(simulator, Anchor(None, torch.tensor([frame])), cond.Layout(**layout))


class Counter(Predictor):
    """Adds one to its anchor, and keeps the conditions."""

    def predict(self, anchor, conditions, noise):
        self.told = conditions
        return anchor + 1


def test_agents_are_paired_with_themselves_at_the_anchor():
    scene = road_scene(agent(20, 3.5, vx=6), agent(30, 7, first=3), agent(300))
    tokens = conditions(simulate(scene, frame=4)).agents[0]
    by_flag = {int(token[cond.MATCHED]): token for token in tokens[:2]}
    assert by_flag[1][: cond.MATCHED].tolist() == [12, 3.5, 1, 0, 4.5, 2, 6, 0, 20, 3.5, 1, 0, 4.5, 2, 6, 0, 12, 0, 0]
    assert by_flag[0][:2].tolist() == [10, 7] and not by_flag[0][cond.THEN : cond.MATCHED].any()
    assert not tokens[2:].any()


def test_only_the_nearest_agents_get_tokens():
    crowd = [agent(x, y) for x in range(-30, 30, 6) for y in (3.5, 7, -6, 12)]
    tokens = conditions(simulate(road_scene(*crowd)), agents=10).agents[0]
    np.testing.assert_allclose(tokens[:, :2].norm(dim=1), sorted(np.hypot(x, y) for x, y, *_ in crowd)[:10], atol=1e-4)


def test_conditions_do_not_tell_the_time_gap():
    simulator = simulate(road_scene(agent(20), speed=0), frame=10)
    near, far = (conditions(simulator, frame) for frame in (9, 24))
    assert all(torch.equal(a, b) for a, b in zip(near, far, strict=True))


def warp(grid, change, reach_m):
    return PlanarWarp(Grid.square(grid.shape[1:], reach_m))(grid, Conditions(None, None, change))


def test_the_warp_moves_a_grid_as_the_world_moves():
    grid = torch.zeros(1, 1, 8, 8)
    grid[0, 0, 6, 4] = 1  # 20 m ahead and 4 m to the left
    # The ego goes 8 m on and turns left by a right angle, so that point is 4 m ahead and 12 m to the right.
    moved = warp(grid, torch.tensor([[8.0, 0.0, 0.0, 1.0]]), 32.0)
    assert moved[0, 0, 4, 2] == pytest.approx(1) and moved.sum() == pytest.approx(1)


def test_the_warp_keeps_its_precision_under_autocast():
    grid, change = torch.randn(1, 1, 200, 200), torch.tensor([[3.3, 0.7, math.cos(0.2), math.sin(0.2)]])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = warp(grid, change, 51.2)
    assert torch.equal(mixed, warp(grid, change, 51.2))


def test_the_picture_reaches_as_far_as_the_latent():
    simulator = simulate(road_scene(agent(45, 7)))
    assert not conditions(simulator).picture[..., raster.SOLID].any()
    ink = conditions(simulator, pixels=200, reach_m=51.2).picture[0, ..., raster.SOLID]
    metres = (torch.arange(200) + 0.5) * 0.512 - 51.2
    assert [ink.sum(axis) @ metres / ink.sum() for axis in (1, 0)] == pytest.approx([45, 7], abs=0.01)


@pytest.mark.parametrize(
    ("protocol", "later", "gaps_s", "farthest_m", "expected"),
    [
        ("nearest", False, (-8, 8), 99, [[4, 10], [36, 0], [False, False]]),
        ("nearest", True, (-8, 8), 99, [[12, 10], [4, 0], [False, False]]),
        ("nearest", True, (-2, 8), 99, [[8, 10], [16, 0], [False, False]]),
        ("nearest", False, (0.5, 4), 99, [[2, 8], [46, 0], [False, False]]),
        ("nearest", False, (-8, 8), 30, [[2, 10], [46, 0], [True, False]]),
        ("anchored", False, (-8, 8), 99, [[2, 2], [46, 0], [False, False]]),
        ("anchored", False, (0.5, 3), 99, [[2, 2], [46, 0], [False, True]]),
    ],
)
def test_anchors_are_picked_by_place_and_then_time_among_those_in_range(
    tmp_path, protocol, later, gaps_s, farthest_m, expected
):
    latents = Latents(store_of(tmp_path, [road_scene(name="moving"), road_scene(speed=0, name="waiting")]), "even")
    latents.write(lambda scene, frames: [(frames[::2], np.zeros((13, 1, 1, 1)))], (1, 1, 1), "planner")
    pool = Pool(Dataset(latents), CPU, 100)
    simulator = Simulator(pool.scene_batch, 2)
    simulator.start(torch.tensor(pool.require([0, 1])), torch.tensor([4, 10]))
    simulator.state.ego[0, 0] = 56  # frame 11 is at 55 m, but has no latent
    source = SimpleNamespace(name="any", gaps_s=gaps_s, max_distance_m=farthest_m)
    anchor, *rest = PROTOCOLS[protocol](source, later).choose(pool, simulator, torch.tensor([2, 2]))
    assert [part.tolist() for part in (anchor.frame, *rest)] == expected


def test_autoregression_starts_from_the_last_observation_and_the_last_simulated_state(store):
    counter = Counter()
    env = gym.make(ID, scenes=store, source=counter, protocol="autoregressive", tensors=True, device="cpu").unwrapped
    first, _ = env.reset(seed=3)
    for step in range(1, 5):
        before = getattr(counter, "told", None)
        obs, *_, info = env.step(env.expert_plan())
        torch.testing.assert_close(obs["latent"], first["latent"] + step)
    tokens = counter.told.agents[0, :3]
    assert tokens[:, cond.MATCHED].all() and 0 < info["anchor_distance_m"] < 10
    assert counter.told.ego[0, :2].norm() == pytest.approx(float(info["anchor_distance_m"]), abs=1e-3)
    assert torch.cdist(tokens[:, cond.THEN : cond.MOTION], before.agents[0, :, : cond.THEN]).amin(1).max() < 0.02


@pytest.mark.parametrize(("limit", "steps"), [({"gaps_s": (0.5, 1.5)}, 4), ({"max_distance_m": 12}, 3)])
def test_an_episode_that_leaves_what_the_predictor_knows_is_truncated(tmp_path, planner, limit, steps):
    counter, scenes = Counter(), encode_store(store_of(tmp_path, [road_scene()]), planner, CPU).store
    vars(counter).update(limit)
    env = gym.make(ID, scenes=scenes, source=counter, protocol="anchored")
    env.reset(seed=0)
    ends = [env.step(straight(10))[-1]["end"] for _ in range(steps)]
    assert ends == [None] * (steps - 1) + ["out_of_range"]


def test_a_protocol_that_the_predictor_cannot_serve_is_refused(store):
    counter = Counter()
    counter.gaps_s = (1.5, 3)
    with pytest.raises(InputError, match="needs a gap of"):
        gym.make(ID, scenes=store, source=counter, protocol="autoregressive")


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", [ID, "FlowSim-NuScenes-v0"])
def test_every_source_serves_every_protocol_and_the_predictor_is_nearest_the_truth(store, name, protocol):
    latents = {}
    for source in SOURCES:
        envs = gym.make_vec(name, 8, scenes=store, source=source, protocol=protocol)
        envs.reset(seed=0)
        for _ in range(4):
            plans = envs.expert_plan() * 0.8  # so that the ego falls off the log
            latents[source] = envs.step(plans)[0]["latent"]
    errors = {source: np.abs(latent - latents["sensor"]).mean() for source, latent in latents.items()}
    assert 0 < errors["flowsim"] < min(errors["warp"], errors["copy"]) and errors["warp"] != errors["copy"]


def test_large_latents_stay_on_disk_unless_the_budget_holds_them_and_read_the_same(store, planner, monkeypatch):
    def read(budget_mb):
        pool = Pool(Dataset(open_latents(store, planner)), CPU, budget_mb)
        return pool.latent_at(torch.tensor(pool.require([9, 2, 9])), torch.tensor([0, 7, 32])), pool.latents.numel()

    resident, _ = read(1)
    monkeypatch.setattr(pools, "LARGE_LATENT_BYTES", 0)
    from_disk, held = read(1)
    assert torch.equal(from_disk, resident) and held == 0 < read(100)[1]


def test_a_small_pool_covers_the_store_on_a_schedule_that_the_seed_fixes(store, planner):
    def schedule(seed):
        pool = Pool(Dataset(open_latents(store, planner)), CPU, budget_mb=3)
        pool.stock(np.arange(len(store)), seed)
        turns = []
        for _ in range(8):
            turns.append(list(pool.drawable))
            for window, slot in pool.drawable.items():
                np.testing.assert_array_equal(pool.scene_batch.get(slot).ego, store[window].ego)
                np.testing.assert_array_equal(pool.latents[slot], pool.dataset.latents.read(window, 0, 33))
            assert [pool.tick() for _ in range(TURN_STEPS)] == [False] * (TURN_STEPS - 1) + [True]
        assert pool.latents.nbytes < 3e6
        return turns

    assert sorted(np.ravel(schedule(0))[: len(store)]) == list(range(len(store)))
    assert schedule(0) == schedule(0) != schedule(1)


def test_latents_and_predictors_of_another_encoder_are_refused(store, planner):
    other = copy.deepcopy(planner)
    next(other.encoder.parameters())[0] += 1
    with pytest.raises(MismatchError, match="flowsim encode"):
        open_latents(store, other)
    with pytest.raises(MismatchError, match="flowsim train"):
        open_source("flowsim", other, CPU)
