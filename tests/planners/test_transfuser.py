import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from support import seeded
from support.paths import shared

from flowsim_gym import NavsimAgent, load_planner
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.planners.loading import save_planner
from flowsim_gym.planners.signature import check_signature, take_signature
from flowsim_gym.planners.transfuser import features
from flowsim_gym.weights.format import WEIGHTS

pytestmark = pytest.mark.shared
MODELS = ["transfuser", "ltf"]


def assert_close(ours, recorded, name):
    error = np.abs(np.asarray(ours) - recorded).max() / np.abs(recorded).max()
    print(f"{name}: largest error over largest value {error:.1e}")
    assert ours.shape == recorded.shape and error < 1e-4, name


def test_parity_of_the_input_features():
    recorded = np.load(shared("reference/transfuser") / "features.npz")
    small = {name: seeded.rng(name.lower()).randint(0, 256, (135, 240, 3)) for name in features.TRIMMED_COLUMNS}
    camera = features.camera_feature({name: x.astype(np.uint8).repeat(8, 0).repeat(8, 1) for name, x in small.items()})
    assert_close(camera.transpose(2, 0, 1)[:, ::4, ::4] / 255, recorded["camera_feature_every_4th"], "camera")
    points = recorded["lidar_points"]
    points = points if points.shape[0] > points.shape[1] else points.T
    assert_close(features.lidar_feature(points[:, :3].astype(np.float32)), recorded["lidar_feature"], "lidar")


def test_lidar_points_on_cell_borders_fall_as_in_numpys_histogram():
    rng = np.random.default_rng(0)
    points = (rng.integers(-130, 131, (90_000, 3)) / 4 + rng.choice([0, 1e-7, -1e-7], (90_000, 3))).astype(np.float32)
    counts = np.histogramdd(points[points[:, 2] > 0.2, :2], [np.linspace(-32, 32, 257)] * 2)[0]
    np.testing.assert_allclose(features.lidar_feature(points)[0], counts.clip(max=5) / 5, rtol=1e-6)


@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_parity_of_the_latent_and_every_head(checkpoints, model):
    planner, recorded = (
        load_planner(checkpoints[model]),
        np.load(shared("reference/transfuser") / f"{model}_outputs.npz"),
    )
    latent, status = planner.encode(seeded.sensors()), torch.from_numpy(recorded["status"])
    outputs, _ = planner.decode(latent, status, {}, None)
    ours = {"latent": latent, "trajectory": outputs["plan"], "agent_states": outputs["boxes"]}
    ours |= {"agent_labels": outputs["box_logits"], "bev_logits_every_4th": outputs["segmentation"][:, :, ::4, ::4]}
    for name, values in ours.items():
        assert_close(values, recorded[name], name)
    assert_close(planner.plan(latent, status, {}, None)[0], recorded["trajectory"], "the plan alone")
    assert ("lidar" in planner.sensors) == (model == "transfuser")


@pytest.mark.parametrize("model", MODELS)
def test_an_export_has_the_official_tensors_with_the_fine_tuning(checkpoints, flowsim, model):
    planner = load_planner(checkpoints[model])
    planner.heads.plan_head[2].bias += 1
    save_planner(planner, "tuned.safetensors")
    assert flowsim("export", "tuned.safetensors", "tuned.ckpt")["encoder"] == planner.fingerprint
    before, after = (torch.load(path)["state_dict"] for path in (checkpoints[model], "tuned.ckpt"))
    assert {name: list(tensor.shape) for name, tensor in after.items()} == seeded.official_shapes(model)
    changed = [
        name for name in before if before[name].dtype != after[name].dtype or not before[name].equal(after[name])
    ]
    assert changed == ["agent._transfuser_model._trajectory_head._mlp.2.bias"]
    assert "already exists" in flowsim("export", "tuned.safetensors", "tuned.ckpt")
    assert "no code of its own" in flowsim("export", "compact-sparse", "compact.ckpt")


@torch.no_grad()
def test_transfuser_and_an_agent_on_its_backbone_accept_each_others_signatures(checkpoints):
    ours = load_planner(checkpoints["transfuser"])
    ours._encoder.on = lambda device: backbone  # a small stand-in, which reads both inputs

    def backbone(camera, lidar):
        return torch.nn.functional.avg_pool2d(camera[:, :1] + lidar, 2).expand(-1, 512, -1, -1)

    agent = torch.nn.Identity()
    vars(agent).update(image_encoder=None, lidar_encoder=None, top_down=None, forward=lambda *x: (None, backbone(*x)))
    config = SimpleNamespace(get_sensors_at_iteration=lambda step: [])
    vars(agent).update(name=lambda: "agent", get_sensor_config=lambda: config, get_feature_builders=list)
    theirs, camera, lidar = NavsimAgent(agent), torch.randint(256, (1, 3, 16, 16)).byte(), torch.rand(1, 1, 16, 16)
    inputs = {
        ours: {"camera": camera, "lidar": lidar},
        theirs: {"camera_feature": camera / 255, "lidar_feature": lidar},
    }
    for signed, other in [(ours, theirs), (theirs, ours)]:
        signature = take_signature(signed, inputs[signed], "a frame", [signed.encode(inputs[signed])] * 2)
        assert check_signature(other, signature, torch.device("cpu"), "it was signed", "")


def test_the_heads_run_without_timm(checkpoints):
    code = (
        "import sys, torch, flowsim_gym; sys.modules['timm'] = None; planner = flowsim_gym.load_planner(sys.argv[1]);"
        "print(list(planner.decode(torch.ones(1, 512, 8, 8), torch.ones(1, 8), {}, None)[0]['plan'].shape))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code, checkpoints["ltf"]])) == [1, 8, 3]


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_of_the_wrong_kind_says_what_it_is(checkpoints, flowsim):
    weights = torch.load(checkpoints["ltf"], mmap=True)["state_dict"]
    heads = {
        name: tensor for name, tensor in weights.items() if "_encoder.layer" not in name and "transformers" not in name
    }
    cases = {
        "lacks their backbone": {"state_dict": {"agent._mlp.0.weight": torch.ones(3, 8)}},
        "such as bev_proj.0.weight": {
            "state_dict": heads | {"agent._transfuser_model.bev_proj.0.weight": torch.ones(2)}
        },
        "not a Lightning checkpoint": {"epoch": 3},
        "which was not run": {"state_dict": {}, "hyper_parameters": Touch()},
    }
    for message, content in cases.items():
        torch.save(content, "wrong.ckpt")
        assert message in flowsim("info", "wrong.ckpt")
    assert not Path("ran").exists()
    Path("cut.ckpt").write_bytes(Path("wrong.ckpt").read_bytes()[:-100])
    assert "cut short" in flowsim("export", "cut.ckpt", "out.ckpt")
    assert "but a flowsim-planner is needed" in flowsim(
        "export", WEIGHTS / "compact-sparse-flowsim.safetensors", "out.ckpt"
    )
    torch.save({"state_dict": heads}, "headless.ckpt")
    with pytest.raises(InputError, match="encoder and TransFuser's differ"):
        load_planner("headless.ckpt").encode(seeded.sensors())


def test_names_and_addresses_go_to_the_hub(checkpoints, monkeypatch, tmp_path):
    files = {("autonomousvision/navsim_baselines", "ltf/ltf_seed_0.ckpt"): checkpoints["ltf"]}

    def hub(*place):
        if place not in files:
            raise FileNotFoundError("404")
        return files[place]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub)
    (config := tmp_path / "env.toml").write_text(
        'planner = "hf://autonomousvision/navsim_baselines/ltf/ltf_seed_0.ckpt"'
    )
    assert load_planner("ltf").fingerprint == load_planner(read_settings(config).planner).fingerprint
    with pytest.raises(MissingError, match=r"transfuser/transfuser_seed_0\.ckpt could not be downloaded"):
        load_planner("transfuser")
