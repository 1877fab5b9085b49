import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import CPU
from roads import agent, road_scene, simulate, store_of

from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import MismatchError
from flowsim_gym.evaluation.agreement import plan_agreement
from flowsim_gym.latent import conditions as cond
from flowsim_gym.latent.flow import warp
from flowsim_gym.latent.pool import TURN_STEPS, Pool
from flowsim_gym.latent.protocols import choose_anchors
from flowsim_gym.latent.sources import open_source
from flowsim_gym.latent.training import TrainingSettings, train_predictor
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.scenes.latents import Latents
from flowsim_gym.sim.simulator import Simulator


def test_agents_are_paired_with_themselves_at_the_anchor():
    scene = road_scene(agent(20, 3.5, vx=6), agent(30, 7, first=3), agent(300))
    tokens = cond.build_conditions(simulate(scene, frame=4), torch.tensor([0])).agents[0]
    by_flag = {int(token[cond.MATCHED]): token for token in tokens[:2]}
    assert by_flag[1][: cond.MATCHED].tolist() == [12, 3.5, 1, 0, 4.5, 2, 6, 0, 20, 3.5, 1, 0, 4.5, 2, 6, 0, 12, 0, 0]
    assert by_flag[0][:2].tolist() == [10, 7] and not by_flag[0][cond.THEN : cond.MATCHED].any()
    assert not tokens[2:].any()


def test_only_the_nearest_agents_get_tokens():
    crowd = [agent(x, y) for x in range(-30, 30, 6) for y in (3.5, 7, -6, 12)]
    tokens = cond.build_conditions(simulate(road_scene(*crowd)), torch.tensor([0])).agents[0]
    np.testing.assert_allclose(
        tokens[:, :2].norm(dim=1), sorted(np.hypot(x, y) for x, y, *_ in crowd)[: cond.AGENTS], atol=1e-4
    )


def test_conditions_do_not_tell_the_time_gap():
    simulator = simulate(road_scene(agent(20), speed=0), frame=10)
    near, far = (cond.build_conditions(simulator, torch.tensor([frame])) for frame in (9, 24))
    assert all(torch.equal(a, b) for a, b in zip(near, far, strict=True))


def test_the_warp_moves_a_grid_as_the_world_moves():
    grid = torch.zeros(1, 1, 8, 8)
    grid[0, 0, 6, 4] = 1  # 20 m ahead and 4 m to the left
    # The ego goes 8 m on and turns left by a right angle, so that point is 4 m ahead and 12 m to the right.
    moved = warp(grid, torch.tensor([[8.0, 0.0, 0.0, 1.0]]), 32.0)
    assert moved[0, 0, 4, 2] == pytest.approx(1) and moved.sum() == pytest.approx(1)


def test_nearest_picks_by_place_among_encoded_frames_and_then_by_time(tmp_path):
    latents = Latents(store_of(tmp_path, [road_scene(name="moving"), road_scene(speed=0, name="waiting")]), "even")
    latents.write(lambda scene: (np.arange(25) % 2 == 0, np.zeros((13, 1, 1, 1))), "planner")
    pool = Pool(latents, CPU, 100)
    simulator = Simulator(pool.bank, 2)
    simulator.start(torch.tensor(pool.require([0, 1])), torch.tensor([4, 10]))
    simulator.state.ego[0, 0] = 56  # frame 11 is at 55 m, but has no latent
    for protocol, expected in [("nearest", [[12, 10], [4, 0]]), ("anchored", [[2, 2], [46, 0]])]:
        assert [part.tolist() for part in choose_anchors(protocol, pool, simulator, torch.tensor([2, 2]))] == expected


def test_a_small_pool_covers_the_store_on_a_schedule_that_the_seed_fixes(store, planner):
    def schedule(seed):
        pool = Pool(open_latents(store, planner), CPU, budget_mb=3)
        pool.stock(np.arange(len(store)), seed)
        turns = []
        for _ in range(8):
            turns.append(list(pool.drawable))
            for window, slot in pool.drawable.items():
                np.testing.assert_array_equal(pool.bank.get(slot).ego, store[window].ego)
                np.testing.assert_array_equal(pool.latents[slot], pool.source.read(window, 0, 33))
            assert [pool.tick() for _ in range(TURN_STEPS)] == [False] * (TURN_STEPS - 1) + [True]
        assert pool.latents.nbytes < 3e6
        return turns

    assert sorted(np.ravel(schedule(0))) == list(range(len(store)))
    assert schedule(0) == schedule(0) != schedule(1)


def test_latents_and_predictors_of_another_encoder_are_refused(store, planner):
    other = copy.deepcopy(planner)
    next(other.encoder.parameters())[0] += 1
    with pytest.raises(MismatchError, match="flowsim encode"):
        open_latents(store, other)
    with pytest.raises(MismatchError, match="flowsim train"):
        open_source("flowsim", other, CPU)


def test_training_beats_copying(store, planner, tmp_path):
    out = tmp_path / "predictor.safetensors"
    settings = TrainingSettings(steps=200, batch=16, width=32, blocks=2, learning_rate=1e-2, passes=2)
    train_predictor(store, planner, out, settings, CPU)
    report = plan_agreement(replace(Settings(store), source=out), anchors=100)
    assert report["source_ade_m"]["4 s"] < 0.8 * report["copy_ade_m"]["4 s"]
    assert 40 < open_source(out, planner, CPU).max_distance_m < 130
