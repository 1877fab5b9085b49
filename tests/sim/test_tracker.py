import numpy as np
import pytest
import torch
from support.paths import CPU, shared
from support.roads import road_scene, simulate, straight

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import tracker
from flowsim_gym.sim.kernels import launch, scalar

EGO_COLUMNS = [0, 1, 2, 3, 5, 7]  # of NAVSIM's state


@scalar
def track_whole_plan(case, plans, references, states):
    reference, trail = references[case], states[case]
    tracker.interpolate_plan(trail[0], plans[case], reference)
    tracker.fit_profiles(reference)
    for substep in range(len(trail) - 1):
        for column in range(trail.shape[1]):
            trail[substep + 1, column] = trail[substep, column]
        tracker.track(trail[substep + 1], c.WHEELBASE_M, reference, substep)


@pytest.mark.shared
def test_tracker_parity_with_navsim_to_a_millimetre():
    recorded = np.load(shared("reference/navsim") / "tracker.npz")
    official = recorded["simulated_states"][..., EGO_COLUMNS]
    states = torch.zeros(*official.shape[:2], c.EGO_COLUMNS, dtype=torch.float64)
    states[:, 0, : c.ROUTE_M] = torch.from_numpy(official[:, 0])
    references = states.new_zeros(len(states), 41, tracker.REFERENCE_COLUMNS)
    plans = torch.from_numpy(recorded["plan"]).float()
    launch(track_whole_plan, len(states), CPU, plans, references, states)

    apart_m = np.linalg.norm(states.numpy()[..., :2] - official[..., :2], axis=-1).max(1)
    print(f"{len(apart_m)} cases, worst {1000 * apart_m.max():.3f} mm")
    assert apart_m.max() < 1e-3, recorded["kind"][apart_m >= 1e-3]
    np.testing.assert_allclose(states[..., c.SPEED : c.ROUTE_M], official[..., c.SPEED :], atol=1e-3)


@pytest.mark.shared
def test_a_simulator_step_is_the_first_half_second_of_navsims_tracking():
    recorded = np.load(shared("reference/navsim") / "tracker.npz")
    official = torch.from_numpy(recorded["simulated_states"][..., EGO_COLUMNS])
    simulator = simulate(*[road_scene()] * len(official))
    simulator.state.ego[:, : c.ROUTE_M] = official[:, 0]
    simulator.step(torch.from_numpy(recorded["plan"]))
    assert (simulator.state.ego[:, :2] - official[:, 5, :2]).norm(dim=1).max() < 1e-3


def test_steering_carries_over_between_steps():
    simulator = simulate(road_scene(speed=5), road_scene(speed=5))
    simulator.step(torch.tensor(straight(5, aside_m=8)).repeat(2, 1, 1))
    assert simulator.state.ego[0, c.STEERING] > 0.01
    simulator.state.ego[1, c.STEERING] = 0
    simulator.step(torch.tensor(straight(5)).repeat(2, 1, 1))
    assert simulator.state.ego[0, c.HEADING] > simulator.state.ego[1, c.HEADING] + 0.005


def test_any_finite_plan_leaves_the_state_finite():
    simulator, generator = simulate(*[road_scene()] * 64), torch.Generator().manual_seed(0)
    for _ in range(20):
        simulator.step(torch.randn(64, 8, 3, generator=generator) * torch.logspace(-30, 37, 64)[:, None, None])
        assert all(tensor.isfinite().all() for tensor in simulator.state)
