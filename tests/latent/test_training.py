import numpy as np
import pytest
import torch
from support.conditions import Conditions
from support.paths import CPU
from support.toys import Declared
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

from flowsim_gym import SceneEdit, agreement, load_planner, save_edits
from flowsim_gym.errors import InputError
from flowsim_gym.latent import scene_conditions as cond
from flowsim_gym.latent import training
from flowsim_gym.latent.checkpoints import load_predictor
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.learned import build_predictor
from flowsim_gym.latent.pairs import Pairs, split_logs
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.recipes import RECIPES, training_settings
from flowsim_gym.latent.salience import Salience
from flowsim_gym.latent.training import train_predictor
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.loading import SHIPPED_PLANNERS
from flowsim_gym.sim import raster
from flowsim_gym.training import run as runs
from flowsim_gym.world.generator import SCENES_PER_LAYOUT
from flowsim_gym.world.opening import open_scenes

TINY = {"width": 16, "blocks": 1, "batch": 8}


@pytest.fixture(autouse=True)
def _brief_surveys(monkeypatch):
    for name in ("SURVEYED_PAIRS", "PROBED_PAIRS", "VALIDATED_PAIRS"):
        monkeypatch.setattr(training, name, 64)


def untrained(shape, **given):
    """A predictor, and random arguments for one env."""
    torch.manual_seed(0)
    planner = Declared(latent_shape=shape, latent_reach_m=51.2, sensor_range_m=51.2)
    predictor = build_predictor(planner, training_settings(planner, **given))
    pixels, _, agents = predictor.layout
    picture, tokens = torch.rand(1, pixels, pixels, raster.CHANNELS), torch.rand(1, agents, cond.AGENT_FEATURES)
    return predictor, torch.randn(1, *shape), Conditions(picture, tokens, torch.rand(1, 7)), torch.randn(1, *shape)


def train(store, planner, out, **given):
    return train_predictor(store, planner, out, training_settings(planner, **TINY | given), CPU)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("architecture", ["sparse", "dense"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 30), (3, 13, 9), (2, 67, 20)])
def test_both_predictors_take_any_shape(shape, architecture, recipe):
    predictor, *arguments = untrained(shape, architecture=architecture, recipe=recipe, width=10)
    latent = predictor.predict(*arguments)
    assert latent.shape == (1, *shape) and latent.isfinite().all()


@pytest.mark.parametrize(
    ("shape", "architecture", "gflop"), [((512, 8, 8), "sparse", 0.9), ((256, 200, 200), "dense", 35)]
)
def test_full_size_latents_get_full_size_predictors(shape, architecture, gflop):
    predictor, *arguments = untrained(shape)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        assert predictor.predict(*arguments).shape[1:] == shape
    assert predictor.architecture == architecture and gflop <= counter.get_total_flops() / 1e9 < 2 * gflop


@pytest.mark.parametrize("architecture", ["sparse", "dense"])
@pytest.mark.parametrize("association", [True, False])
def test_without_association_an_agents_past_is_not_read(architecture, association):
    predictor, anchor, conditions, noise = untrained((4, 8, 8), architecture=architecture, association=association)
    before = predictor.predict(anchor, conditions, noise)
    conditions.agents[..., cond.THEN : cond.MATCHED + 1] += 5
    assert torch.equal(predictor.predict(anchor, conditions, noise), before) != association


@pytest.mark.parametrize("name", SHIPPED_PLANNERS)
def test_training_beats_copying(store, name, tmp_path):
    out = tmp_path / "predictor.safetensors"
    report = train(store, load_planner(name), out, steps=250, width=32, learning_rate=1.5e-2)
    rows = agreement(store, name, out, horizons_s=[4], anchors=100, only_on_log=True)["on_log"]
    ade = {row["source"]: row["plan_ade_m"] for row in rows if row["protocol"] == "anchored"}
    assert ade[str(out)] < 0.7 * ade["copy"]
    predictor = load_predictor(out)
    places = np.stack([scene.ego[:, :2] for scene in store])
    assert predictor.gaps_s == (-8, 8) and (report["training_logs"], report["validation_logs"]) == (24, 8)
    assert 60 < predictor.max_distance_m <= np.linalg.norm(places[:, 16:] - places[:, :-16], axis=-1).max() + 1e-3


@pytest.mark.parametrize("pool_mb", [1000, 3], ids=["resident", "streaming"])
def test_a_killed_run_ends_with_the_same_weights_and_one_curve(store, planner, tmp_path, monkeypatch, pool_mb):
    settings, draw = {"steps": 140, "pool_mb": pool_mb, "batch": 4}, Pairs.batch
    whole = train(store, planner, tmp_path / "whole", **settings)

    def until_killed(pairs, step):
        monkeypatch.setattr(runs, "CHECKPOINT_S", 0 if step == 70 else 1e9)
        if step == 90:
            raise KeyboardInterrupt
        return draw(pairs, step)

    monkeypatch.setattr(Pairs, "batch", until_killed)
    with pytest.raises(KeyboardInterrupt):
        train(store, planner, tmp_path / "killed", **settings)
    monkeypatch.setattr(Pairs, "batch", draw)
    assert (tmp_path / "killed.resume").exists() and not (tmp_path / "killed").exists()
    assert train(store, planner, tmp_path / "killed", **settings) == whole
    assert (tmp_path / "killed").read_bytes() == (tmp_path / "whole").read_bytes()
    board = EventAccumulator(str(tmp_path / "killed.tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss/latent")] == list(range(20, 141, 20))
    assert board.Scalars("validation/plan_ade_m")[-1].value == pytest.approx(whole["validation"]["plan_ade_m"])


def test_pairs_stream_from_every_given_log_and_no_other_within_the_gaps(store, planner):
    latents = open_latents(store, planner)
    pairs = Pairs(Pool(Dataset(latents), CPU, 3), store.logs[::2], (-1, 2), batch=16, seed=0)
    scenes, gaps = set(), set()
    for step in range(260):
        simulator, anchor, target = pairs.batch(step)
        scene_in = {slot: window for window, slot in pairs.pool.drawable.items()}
        scene, frame = scene_in[int(simulator.state.slot[0])], int(simulator.state.frame[0])
        np.testing.assert_array_equal(target[:1], latents.read(scene, frame, frame + 1))
        scenes.add(scene)
        gaps.update((simulator.state.frame - anchor.frame).tolist())
    assert scenes == set(range(0, 32, 2)) and gaps == {-2, -1, 1, 2, 3, 4} and pairs.pool.latents.nbytes < 3e6


def test_validation_logs_are_never_trained_on(store, planner):
    settings = training_settings(planner, validation_share=0.25)
    pairs, held_out = training._split(open_latents(store, planner), planner, settings, CPU)
    assert sorted([*pairs.windows, *held_out.windows]) == list(range(32)) and len(held_out.windows) == 8


@pytest.mark.parametrize("share", [0.05, 0.3, 0.99])
def test_validation_shares_no_layout_with_training_even_through_renamed_edits(store, planner, tmp_path, share):
    edits = [SceneEdit(store, n % 32, f"edit {n}").remove(0) for n in range(0, 64, 4)]
    for scenes in (store, save_edits(tmp_path, edits)):
        sides = split_logs(open_latents(scenes, planner), (-8, 8), share)
        layouts = [{store.find(log) // SCENES_PER_LAYOUT for log in side} for side in sides]
        assert all(sides) and not layouts[0] & layouts[1] and sorted(sides[0] + sides[1]) == sorted(set(scenes.logs))


def test_edits_that_do_not_name_their_logs_are_traced_by_their_tracks(store, tmp_path):
    edits = [SceneEdit(store, 3), SceneEdit(store, 3, "again"), SceneEdit(store, 4, "other")]
    assert save_edits(tmp_path, edits).logs == [store.names[n] for n in (3, 3, 4)]
    del (old := open_scenes(tmp_path)).recipe["logs"]  # as in version 1
    assert old.logs == [store.names[3], store.names[3], "other"]
    assert open_scenes([old, store]).logs[:3] == [store.names[n] for n in (3, 3, 4)]


def test_mixed_precision_learns_what_float32_does(store, planner, tmp_path):
    plain, mixed = (
        train(store, planner, tmp_path / name, steps=30, precision=name, recipe="paper")["losses"]["latent"]
        for name in ("float32", "bfloat16")
    )
    assert mixed != plain and mixed == pytest.approx(plain, rel=0.02)
    assert load_predictor(tmp_path / "bfloat16").gaps_s == (0.5, 4)


def test_salience_charges_only_for_what_the_plan_reads():
    gradient, unread, read = (torch.zeros(64, 3, 2, 2) for _ in range(3))
    gradient[:, :2, 1, 0] = torch.randn(64, 1)  # the plan reads the sum of two channels in one cell
    unread[:, :, 0], unread[:, :, 1, 0], read[:, 0, 1, 0] = 1, torch.tensor([1.0, -1, 1]), 1
    (salience := Salience()).add(gradient)
    salience.finish()
    assert salience.loss(unread) < 1e-2 * salience.loss(read)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"recipe": "papre"}, "Did you mean 'paper'"),
        ({"architecture": "unet"}, "Choose from 'sparse', 'dense'"),
        ({"widht": 8}, "Did you mean 'width'"),
        ({"passes": 0}, "1 or more"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"min_gap_s": 5, "max_gap_s": 4}, "min_gap_s from"),
        ({"min_gap_s": 17, "max_gap_s": 20}, "No log in"),
        ({"validation_share": 1}, "below 1"),
    ],
)
def test_bad_settings_are_refused(store, planner, tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        train(store, planner, tmp_path / "out", **given)
