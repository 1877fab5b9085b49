import numpy as np
import pytest
import torch
from support.roads import agent, road_scene, simulate, straight

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s
from flowsim_gym.sim.baselines import log_plans


def run(simulator, plan, steps=20):
    """Agents (steps + 1, agents, 8) and the ego's events (steps, events)."""
    agents, events = [simulator.state.agents[0].clone()], []
    for _ in range(steps):
        simulator.step(plan(simulator) if callable(plan) else torch.tensor(plan)[None])
        agents.append(simulator.state.agents[0].clone())
        events.append(simulator.state.events[0].clone())
    return torch.stack(agents), torch.stack(events)


def expert(simulator):
    return simulator.expert_plans()


@pytest.mark.parametrize("reactive", [False, True])
def test_undisturbed_agents_keep_to_their_logs(reactive):
    agents, _ = run(
        simulate(road_scene(agent(-16, vx=10), agent(5, 3.5, vx=8, first=3)), reactive=reactive), straight(10)
    )
    np.testing.assert_allclose(agents[:, 0, c.X], -16 + 5 * np.arange(21), atol=1e-4)
    np.testing.assert_allclose(agents[3:, 1, c.X], 5 + 4 * np.arange(3, 21), atol=1e-4)
    assert agents[:, 1, s.PRESENT].tolist() == [0] * 3 + [1] * 18


def test_a_queue_forms_behind_a_braking_ego_where_the_log_would_hit_it():
    scene = road_scene(agent(-14, vx=10), agent(-30, vx=10))
    assert run(simulate(scene), straight(0))[1][:, s.STRUCK].any()
    agents, events = run(simulate(scene, reactive=True), straight(0))
    assert not events[:, [s.COLLISION, s.STRUCK]].any()
    assert (agents[:, 0, c.X] - agents[:, 1, c.X]).min() > 4.5
    speeds = agents[..., c.X].diff(dim=0) / c.FRAME_S
    assert speeds.min() >= 0 and speeds[-1].max() < 0.5 and speeds.diff(dim=0).abs().max() <= 7.01 * c.FRAME_S


def test_an_agent_does_not_appear_inside_a_queue():
    agents, events = run(
        simulate(road_scene(agent(-14, vx=10), agent(-60, vx=10, first=13)), reactive=True), straight(0)
    )
    both = agents[:, 1, s.PRESENT] > 0
    assert not events[:, s.STRUCK].any() and (agents[both, 0, c.X] - agents[both, 1, c.X]).abs().min() > 4.5


def test_a_delayed_agent_stops_for_a_light_that_its_log_passed():
    simulator = simulate(road_scene(agent(-14, vx=10), red_at=45, frames=41), reactive=True)
    run(simulator, straight(0), 6)
    agents, _ = run(simulator, straight(12), 30)
    assert 35 < agents[-1, 0, c.X] + 4.5 / 2 < 45


@pytest.mark.parametrize(
    "scene",
    [
        lambda: road_scene(agent(50)),
        lambda: road_scene(agent(25, vx=3)),
        lambda: road_scene(agent(45, -6, vy=1.4, kind=c.PEDESTRIAN)),
        lambda: road_scene(agent(40, -30, vy=8)),
        lambda: road_scene(red_at=45),
    ],
    ids=["parked car", "slow car", "pedestrian", "crossing car", "red light"],
)
def test_the_expert_avoids_what_driving_on_would_not(scene):
    harm = [s.COLLISION, s.STRUCK, s.OFF_ROAD, s.RAN_RED]
    assert run(simulate(scene()), straight(10))[1][:, harm].any()
    events = run(simulate(scene()), expert)[1]
    assert not events[:, harm].any() and events[:, s.PROGRESS_M].sum() > 30


def test_the_expert_steers_round_a_cone_and_back():
    events = run(simulate(road_scene(agent(50, -1.3, kind=c.STATIC))), expert, 24)[1]
    assert not events[:, s.COLLISION].any() and events[:, s.PROGRESS_M].sum() > 100
    assert events[:, s.ROUTE_OFFSET_M].max() > 0.4 and events[-1, s.ROUTE_OFFSET_M].abs() < 0.2


def test_the_expert_does_not_see_the_future():
    plain, ambush = road_scene(), road_scene(agent(30, first=2))
    plans = simulate(plain, ambush).expert_plans()
    assert torch.equal(plans[0], plans[1])


def real_rollouts(store, plan, reactive):
    """Every real scenario from three frames: rear-endings, and agents' distances from their logs and their strides."""
    struck, apart_m, excess_m = 0, [], []
    for frame in (0, 3, 7):
        simulator = simulate(*store, reactive=reactive, frame=frame)
        state, log = simulator.state, simulator.scene_batch.slots.padded
        running, first, last = (
            torch.ones(len(store), dtype=torch.bool),
            log.bodies[..., c.FIRST],
            log.bodies[..., c.LAST],
        )
        steps = torch.arange(1, log.tracks.shape[2])
        alive = (steps > first[..., None]) & (steps <= last[..., None])
        longest_m = (log.tracks[..., :2].diff(dim=2).norm(dim=-1) * alive).amax(-1)
        for now in range(frame + 1, frame + 11):
            before = state.agents.clone()
            simulator.step(plan(simulator), running)
            logged, present = log.tracks[:, :, now], running[:, None] & (state.agents[..., s.PRESENT] > 0)
            moving = present & (now <= last) & (logged[..., c.VX : c.VY + 1].norm(dim=-1) > 0.5)
            apart_m.append((state.agents[..., :2] - logged[..., :2]).norm(dim=-1)[moving])
            stride_m = (state.agents[..., :2] - before[..., :2]).norm(dim=-1)
            excess_m.append((stride_m - longest_m.clamp(min=2))[present & (before[..., s.PRESENT] > 0)])
            struck += int(state.events[running, s.STRUCK].sum())
            running = running & ~state.events[:, : s.RAN_RED].any(1)
    return struck, torch.cat(apart_m), torch.cat(excess_m)


@pytest.mark.shared
def test_on_real_logs_agents_keep_to_their_logs_while_the_ego_does(av2_store):
    _, apart_m, _ = real_rollouts(av2_store, log_plans, reactive=True)
    print(f"moving agents are {apart_m.mean():.3f} m from their logs on average")
    assert apart_m.mean() < 0.5


@pytest.mark.shared
def test_on_real_logs_a_braking_ego_is_seldom_rear_ended_and_nobody_jumps(av2_store):
    replayed, reactive = (
        real_rollouts(av2_store, lambda sim: torch.zeros(sim.envs, 8, 3), flag) for flag in (False, True)
    )
    print(f"rear-ended {reactive[0]} times, against {replayed[0]} under log replay")
    assert replayed[0] >= 10 and reactive[0] <= replayed[0] / 10
    assert reactive[2].max() < 0.5  # no stride is much beyond the agent's longest logged one
