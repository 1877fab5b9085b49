import gymnasium as gym
import numpy as np
import pytest
import shapely
import torch
from support.roads import agent, road_scene, store_of
from support.toys import Dawdler, Sampler, straight

from flowsim_gym import load_planner, score_plans
from flowsim_gym.errors import InputError
from flowsim_gym.planners.loading import SHIPPED_PLANNERS, save_planner
from flowsim_gym.planners.perturbations import MODES, Perturbations
from flowsim_gym.scenes.polyline import box_corners, wrap
from flowsim_gym.scenes.scene import ego_boxes
from flowsim_gym.sim.state import PRESENT
from flowsim_gym.tuning.policy import PlanPolicy

ID = "FlowSim-NavSim-v0"


def arcs(count):
    """Plans at constant speed and curvature, from a standstill to 15 m/s."""
    generator = torch.Generator().manual_seed(0)
    speed = torch.linspace(0, 15, count)[:, None]
    curvature = (2 * torch.rand(count, 1, generator=generator) - 1) * (2 / (speed**2 + 20))
    heading = curvature * speed * 0.5 * torch.arange(1, 9)
    return torch.stack([heading.sin() / curvature, (1 - heading.cos()) / curvature, heading], -1)


def test_perturbed_plans_point_where_they_go_and_bend_no_more_than_a_car_can():
    plans = arcs(200)
    amounts = torch.randn(200, 20, MODES, generator=torch.Generator().manual_seed(1)).clamp(-2, 2)
    changed = Perturbations(plans).apply(amounts)
    steps = changed.diff(dim=2, prepend=torch.zeros_like(changed[:, :, :1]))
    step_m = steps[..., :2].norm(dim=-1)
    slip = wrap(steps[..., 1].atan2(steps[..., 0]) - (changed[..., 2] - steps[..., 2] / 2))
    assert slip[step_m > 1].abs().mean() < 0.015 and (steps[..., 2] / step_m)[step_m > 1].abs().max() < 0.3
    assert (changed[0] - plans[0]).abs().max() < 0.35  # a plan that stands stays put
    assert (changed[-1] - plans[-1])[:, -1, :2].std(0).min() > 0.3


def test_amounts_are_recovered_from_a_perturbed_plan_and_other_changes_are_left_over():
    around = Perturbations(arcs(10)[6:])
    amounts = torch.eye(MODES).expand(4, -1, -1)
    found, rest_m2 = around.measure(around.apply(amounts))
    assert (found.argmax(-1) == torch.arange(MODES)).all() and rest_m2.max() < 2e-3
    zigzag = torch.tensor([0, 0.5, 0]) * torch.tensor([1, -1] * 4)[:, None]
    assert around.measure((around.plans + zigzag)[:, None])[1].min() > 0.07


@pytest.mark.parametrize("name", SHIPPED_PLANNERS)
def test_a_policy_starts_as_the_planner_and_trains_only_what_its_plan_reads(store, name):
    envs = gym.make_vec(ID, 8, scenes=store, planner=name, source="copy", tensors=True, device="cpu")
    obs, planner = envs.reset(seed=0)[0], envs.engine.planner
    policy = PlanPolicy(planner).train()
    plans, log_prob = policy.sample(obs, 4)
    again, drift = policy.evaluate(obs, plans)
    torch.testing.assert_close(policy(obs), envs.plan(obs), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close((again, drift), (log_prob, torch.zeros(8)), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(plans.mean(1), envs.plan(obs), atol=1e-4, rtol=1e-4)
    trained = [name for name, weight in policy.planner.named_parameters() if weight.requires_grad]
    assert trained and not any(
        part in name for name in trained for part in ("encoder", "segment", "perception", "box_")
    )
    assert not any(weight.requires_grad for weight in planner.parameters())


def test_a_planners_own_distribution_and_memory_are_used(store):
    given = {"scenes": store, "planner": Sampler(), "source": "copy", "tensors": True, "device": "cpu"}
    envs, policy = gym.make_vec(ID, 4, show_memory=True, **given), PlanPolicy(Sampler())
    envs.reset(seed=0)
    obs = envs.step(envs.log_plan())[0]
    plans, log_prob = policy.sample(obs, 500)
    assert obs["memory_steps"].tolist() == [1] * 4 and "memory_steps" in envs.single_observation_space.spaces
    assert abs(plans[..., 1, 0].mean() - 5.1) < 0.05 and not plans[..., 1].any()
    torch.testing.assert_close(log_prob, torch.distributions.Normal(5.1, 0.5).log_prob(plans[..., 1, 0]))
    policy.planner.haste.data += 0.01
    assert abs(policy.evaluate(obs, policy.sample(obs, 2000)[0])[1].mean() - 0.5) < 0.05  # the KL divergence
    with pytest.raises(InputError, match="show_memory=True"):
        policy(gym.make_vec(ID, 4, **given).reset(seed=0)[0])


def test_a_planner_that_draws_noise_gives_an_observation_one_plan_in_any_batch():
    class Wobbler(Dawdler):
        def decode(self, latent, status, state, generator):
            return {"plan": straight(self.speed + torch.randn(len(latent), generator=generator))}, state

    policy, order = PlanPolicy(Wobbler()), torch.randperm(16)
    obs = {"latent": torch.zeros(16, 32, 8, 8), "status": torch.rand(16, 8)}
    plans, log_prob = policy.sample(obs, 2)
    again, drift = policy.evaluate({key: values[order] for key, values in obs.items()}, plans[order])
    assert again.allclose(log_prob[order], atol=1e-3) and not drift.any() and policy(obs)[:, 1, 0].std() > 0.3


def test_a_planner_without_gradients_is_sent_to_residual_actions():
    frozen = Dawdler()
    frozen.decode = lambda latent, status, state, generator: ({"plan": straight(status[:, 4])}, state)
    with pytest.raises(InputError, match="actions='residual'"):
        PlanPolicy(frozen)


def test_tuned_weights_of_ones_own_planner_load_into_it(tmp_path):
    tuned = Dawdler()
    tuned.haste.data += 0.5
    save_planner(tuned, path := tmp_path / "tuned.safetensors")
    loaded = load_planner(original := Dawdler(), weights=path)
    assert (loaded.speed, loaded.name, original.speed) == (30, str(path), 5)
    with pytest.raises(InputError, match="whose code is your own"):
        load_planner(path)
    with pytest.raises(InputError, match="that it was tuned from"):
        load_planner("compact-sparse", weights=path)


def test_a_residual_of_zero_is_the_planner_and_each_mode_moves_the_ego_its_way(store, planner, tmp_path):
    plain, residual = (gym.make(ID, scenes=store, actions=kind) for kind in ("plan", "residual"))
    obs, _ = plain.reset(seed=1)
    residual.reset(seed=1)
    np.testing.assert_array_equal(
        residual.step(np.zeros(MODES))[0]["latent"], plain.step(plain.unwrapped.plan(obs))[0]["latent"]
    )
    road = store_of(tmp_path, [road_scene(speed=5)], planner)
    envs = gym.make_vec(ID, 4, scenes=road, planner=Dawdler(), source="copy", actions="residual", device="cpu")
    envs.reset(seed=0, options={"scene": 0, "frame": 0})
    for _ in range(2):
        envs.step(np.array([[0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [9, 0, 0, 0, 0], [0, 0, 1, 0, 0]]))
    ego = envs.engine.simulator.state.ego
    assert ego[1, 0] > ego[0, 0] + 0.2 and ego[1].equal(ego[2]) and ego[3, 1] > 0.02 and ego[0, 1] == 0


def test_an_env_scores_plans_as_score_plans_does_and_says_when_they_collide(planner, tmp_path):
    road = store_of(tmp_path, [road_scene(agent(26.3)), road_scene(agent(12, vx=10), frames=9, name="short")], planner)
    env, plans = (
        gym.make(ID, scenes=road, source="copy").unwrapped,
        straight(torch.tensor([10.0, 3.0, torch.nan])).numpy(),
    )
    env.reset(options={"scene": 0, "frame": 0})
    ours, logged = env.score_plans(plans), score_plans(road, [(0, 0)], plans[None, :2], human_filter=False)
    np.testing.assert_allclose([ours[key][:2] for key in logged], [logged[key][0] for key in logged], rtol=1e-6)
    assert ours["collision_s"][0] == pytest.approx(2.1) and np.isnan(ours["pdms"][2])  # 20.0 m from bumper to bumper
    env.reset(options={"scene": "short", "frame": 7, "horizon_s": 0.5})  # past the log's end, the leader coasts
    assert env.score_plans(straight(torch.tensor([10.0, 14.0])).numpy())["v1_nc"].tolist() == [1, 0]


def test_resets_favour_the_anchors_that_fail_and_forget_those_that_no_longer_do(planner, tmp_path):
    scenes = [
        road_scene(*[agent(19.0 + 5 * n) for n in range(12)] * (k == 0), frames=10, name=str(k)) for k in range(8)
    ]
    road, shares = store_of(tmp_path, scenes, planner), []
    envs = gym.make_vec(ID, 64, scenes=road, source="copy", horizon_s=4, favour_failures=20, autoreset_mode="SameStep")
    envs.reset(seed=0)
    for speed in (10.0, 0.0):
        starts = [envs.step(straight(torch.full((64,), speed)).numpy())[4] for _ in range(100)][60:]
        shares.append(np.mean([name == "0" for info in starts for name in info["scene"][info["progress_m"] == 0]]))
    assert shares[0] > 0.6 and shares[1] < shares[0] - 0.1


def test_hazards_are_new_at_each_turn_fixed_by_the_seed_and_seen_through_the_predictor(planner, tmp_path):
    road = store_of(tmp_path, [road_scene()], planner)

    def play(seed, hazards=20):
        envs = gym.make_vec(ID, 16, scenes=road, hazards=hazards, horizon_s=4, autoreset_mode="SameStep", device="cpu")
        first, _ = envs.reset(seed=seed)
        crashes, casts = 0, set()
        for _ in range(70):
            crashes += envs.step(envs.log_plan())[2].sum()
            casts.add(envs.engine.simulator.scene_batch.get(envs.engine._pool.drawable[0]).tracks.tobytes())
        return first["latent"], crashes, casts

    (latent, crashes, casts), (empty, none, _) = play(0), play(0, hazards=0)
    assert crashes > 10 and none == 0 and len(casts) == 2 and np.abs(latent - empty).mean() > 0.05
    assert casts == play(0)[2] and not casts & play(1)[2]


def test_no_episode_starts_on_top_of_a_hazard(planner, tmp_path):
    env = gym.make(ID, scenes=store_of(tmp_path, [road_scene()], planner), source="copy", hazards=200).unwrapped
    for seed in range(20):
        env.reset(seed=seed)
        state, bodies = env.engine.simulator.state, env.engine.simulator.scene_batch.get(0).bodies
        present = state.agents[0, : len(bodies), PRESENT].cpu().numpy() > 0
        others = shapely.polygons(box_corners(state.agents[0, : len(bodies)].cpu().numpy()[present], bodies[present]))
        assert (
            len(others) and not shapely.intersects(shapely.Polygon(ego_boxes(state.ego[0].cpu().numpy())), others).any()
        )
    with pytest.raises(InputError, match="does not hold the hazards"):
        env.restore_state(env.save_state())
