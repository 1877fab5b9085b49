import pytest
import torch
from torch import nn

from flowsim_gym.training.optimisers import AdamW, Muon
from flowsim_gym.weights.format import read_weights

RATE, DECAY = 0.01, 0.1
ADAM = {"lr": RATE, "betas": (0.9, 0.98)}


def change_after(steps, make_optimiser, shape, viewed_as=None):
    """Return how far seeded gradients move a seeded weight."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(1 + steps, *shape, generator=generator).view(1 + steps, *(viewed_as or shape))
    optimiser = make_optimiser([weight := nn.Parameter(start.clone())])
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimiser.step()
    return (weight.detach() - start).view(shape)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32), (16, 12, 3, 3)])
def test_muon_moves_hidden_weights_as_torchs_own_does(shape):
    ours = change_after(5, lambda weights: Muon(weights, RATE, DECAY), shape)
    settings = {"weight_decay": DECAY, "momentum": 0.95, "nesterov": True, "adjust_lr_fn": "match_rms_adamw"}
    theirs = change_after(5, lambda weights: torch.optim.Muon(weights, RATE, **settings), shape, (shape[0], -1))
    assert (ours - theirs).norm() < 0.04 * theirs.norm()  # torch's rounds to bfloat16


@pytest.mark.parametrize("shape", [(16, 48), (64, 12)])
def test_muons_first_update_is_near_the_gradients_orthogonal_factor(shape):
    weight = nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
    Muon([weight], RATE).step()
    in_its_basis = left.T @ -weight.detach() @ right.T / (0.2 * RATE * max(shape) ** 0.5)
    torch.testing.assert_close(in_its_basis, in_its_basis.diag().diag(), atol=1e-4, rtol=0)
    assert (in_its_basis.diag() - 1).abs().max() < 0.33  # five iterations leave singular values from 0.68 to 1.2


@pytest.mark.parametrize(
    ("kind", "shape", "decay"), [(Muon, (20,), 0), (Muon, (3, 40), 0), (AdamW, (20,), 0), (AdamW, (16, 48), DECAY)]
)
def test_other_weights_follow_adam_and_only_hidden_ones_decay(kind, shape, decay):
    ours = change_after(5, lambda weights: kind(weights, RATE, DECAY), shape)
    theirs = change_after(5, lambda weights: torch.optim.AdamW(weights, weight_decay=decay, **ADAM), shape)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("command", "kind"), [("train", "predictor"), ("imitate", "planner")])
def test_a_command_trains_with_the_chosen_optimiser(flowsim, store, monkeypatch, tmp_path, command, kind):
    monkeypatch.setattr(Muon, "step", lambda self: pytest.fail("Muon was used."))
    for name in ("SURVEYED_PAIRS", "PROBED_PAIRS", "VALIDATED_PAIRS"):
        monkeypatch.setattr(f"flowsim_gym.latent.training.{name}", 8)
    flowsim(command, store.path, "out.safetensors", "--steps", 2, "--batch", 4, "--optimiser", "adamw")
    assert read_weights(tmp_path / "out.safetensors", kind)[0]["training"]["optimiser"] == "adamw"
    assert flowsim(command, store.path, "other.safetensors", "--optimiser", "sgd") == 2
