import copy

import pytest
import safetensors.torch
import torch
from support.paths import CPU

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.files import dump_header
from flowsim_gym.imitation.dagger import imitate
from flowsim_gym.imitation.settings import ImitationSettings
from flowsim_gym.planners.loading import SHIPPED_PLANNERS, load_planner, save_planner
from flowsim_gym.training import optimise
from flowsim_gym.training import run as runs


def test_the_heads_compute_what_torchs_decoder_does(planner):
    torch.manual_seed(0)
    heads, latent, status = planner.heads, torch.randn(3, *planner.latent_shape), torch.randn(3, 8)
    memory = (
        torch.cat([heads.project_latent(latent.flatten(2).mT), heads.project_status(status)[:, None]], 1)
        + heads.positions
    )
    tokens = heads.queries.expand(3, -1, -1)
    for layer in heads.layers:
        tokens = layer(tokens, memory)
    outputs, _ = planner.decode(latent, status, {}, None)
    torch.testing.assert_close(outputs["box_logits"], heads.box_score(tokens[:, 1:])[..., 0], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(outputs["plan"], planner.plan(latent, status, {}, None)[0], atol=1e-3, rtol=1e-3)
    assert outputs["segmentation"].shape == (3, 7, 64, 64)


def test_the_fingerprint_follows_the_encoder_and_not_the_heads(planner, tmp_path):
    tuned = copy.deepcopy(planner)
    tuned.heads.queries += 1
    save_planner(tuned, tmp_path / "tuned.safetensors")
    loaded = load_planner(tmp_path / "tuned.safetensors")
    assert torch.equal(loaded.heads.queries, tuned.heads.queries) and loaded.fingerprint == planner.fingerprint
    next(tuned.encoder.parameters())[0] += 1
    assert tuned.fingerprint != planner.fingerprint


def test_files_that_are_not_planners_are_refused(tmp_path):
    path = tmp_path / "weights.safetensors"
    with pytest.raises(MissingError):
        load_planner(path)
    for content in [b"", b"not weights at all", safetensors.torch.save({"a": torch.zeros(1)})]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"not a (flowsim )?planner"):
            load_planner(path)


@pytest.mark.parametrize("architecture", SHIPPED_PLANNERS)
def test_imitation_learns(store, tmp_path, architecture):
    first = imitate(store, tmp_path / "first", ImitationSettings(architecture, steps=1, batch=32), CPU)
    last = imitate(
        store,
        tmp_path / "last",
        ImitationSettings(
            architecture, steps=220 if architecture == "compact-dense" else 150, batch=8, learning_rate=6e-3
        ),
        CPU,
    )
    assert all(last[name] < 0.8 * first[name] for name in ("plan", "boxes", "map")), (first, last)
    with pytest.raises(InputError, match="already exists"):
        imitate(store, tmp_path / "last", ImitationSettings(), CPU)


def test_a_killed_run_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "CHECKPOINT_S", 0)

    def run(out, fail_at=None, recipe=None):
        torch.manual_seed(0)
        model, steps = torch.nn.Linear(16, 16), []

        def losses_at(step):
            if step == fail_at:
                raise KeyboardInterrupt
            steps.append(step)
            return {"loss": model(torch.eye(16)).square().mean()}

        settings = {"steps": 6, "optimiser": "muon", "learning_rate": 1.0, "seed": 0}
        optimise.optimise(model, losses_at, out, settings | (recipe or {}))
        return steps, model.weight

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "killed", fail_at=4)
    with pytest.raises(InputError, match="other settings"):
        run(tmp_path / "killed", recipe={"steps": 7})
    (tmp_path / "damaged.resume").write_bytes((tmp_path / "killed.resume").read_bytes()[:900])
    with pytest.raises(InputError, match="resume is damaged"):
        run(tmp_path / "damaged")
    (tmp_path / "old.resume").write_text(dump_header("checkpoint", 1))
    with pytest.raises(InputError, match="from an earlier release"):
        run(tmp_path / "old")
    steps, weight = run(tmp_path / "killed")
    assert steps == [4, 5] and torch.equal(weight, run(tmp_path / "whole")[1])
