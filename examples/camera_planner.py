"""A camera planner made of a frozen pretrained image backbone and a small plan head. See docs/camera-planner.md.

Commands take it as --planner examples/camera_planner.py:resnet18, or :dinov2. Run as a script, this file fits the head
to the logged driving of an encoded store. The fitted planners are :resnet18_fitted and :dinov2_fitted.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from torch import nn

import flowsim_gym
from flowsim_gym.planners.base import fingerprint_of

BACKBONES = {"resnet18": "timm/resnet18.a1_in1k", "dinov2": "facebook/dinov2-small"}
CAMERA, HEIGHT, WIDTH = "front", 112, 336  # each image is resized to this, which both backbones' strides divide
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # both expect ImageNet's
REGIONS = (2, 3)  # the head averages the features over this many rows and columns of the image
SPEED = 4  # the column of the status that holds the ego's speed


class Backbone(nn.Module):
    """A pretrained network from Hugging Face. It turns images into feature maps (batch, channels, rows, columns)."""

    def __init__(self, name):
        super().__init__()
        if name.startswith("timm/"):
            import timm

            self.network = timm.create_model(f"hf-hub:{name}", pretrained=True, features_only=True, out_indices=[-2])
        else:
            import transformers

            self.network = transformers.AutoBackbone.from_pretrained(name)
        self.eval().requires_grad_(False)

    def forward(self, images):
        maps = self.network(images)
        return getattr(maps, "feature_maps", maps)[-1]


class CameraPlanner(flowsim_gym.Planner):
    """Its plan is to go straight on at the present speed, plus a linear function of the latent and the speed."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        _, channels, rows, columns = backbone(torch.zeros(1, 3, HEIGHT, WIDTH)).shape
        self.latent_spec = flowsim_gym.Views(cameras=(CAMERA,), channels=channels, rows=rows, columns=columns)
        self.sensors = {CAMERA: (0,)}  # only the present frame's image
        self.head = nn.Linear(channels * REGIONS[0] * REGIONS[1] + 1, self.poses * 3)
        nn.init.normal_(self.head.weight, std=1e-4, generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(self.head.bias)
        self.register_buffer("seconds_ahead", torch.arange(1, self.poses + 1)[:, None] * torch.tensor([0.5, 0, 0]))

    @property
    def fingerprint(self):
        return fingerprint_of(self.backbone, f"{CAMERA}, {HEIGHT} x {WIDTH}, bilinear, ImageNet's normalisation")

    def read_sensors(self, log, frame):
        with Image.open(log.path(CAMERA, frame)) as image:
            pixels = np.asarray(image.convert("RGB").resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR), np.float32)
        return {"image": torch.from_numpy((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1)}

    def encode(self, sensors):
        return self.backbone(sensors["image"])[:, None]  # (batch, cameras, channels, rows, columns)

    def decode(self, latent, status, state, generator):
        change = self.head(self.head_inputs(latent, status)).unflatten(1, (self.poses, 3))
        return {"plan": self.straight_on(status) + change}, state

    def head_inputs(self, latent, status):
        features = nn.functional.adaptive_avg_pool2d(latent[:, 0], REGIONS).flatten(1)
        return torch.cat([features, status[:, SPEED, None]], 1)

    def straight_on(self, status):
        return status[:, SPEED, None, None] * self.seconds_ahead


@torch.no_grad()
def fit_head(planner, store, samples=512, penalty=0.003):
    """Fit the head by ridge regression to what the logged driver did next, at frames drawn from the store."""
    envs = gym.make_vec("FlowSim-NavSim-v0", samples, scenes=store, planner=planner, source="copy", horizon_s=1)
    observation, _ = envs.reset(seed=0)
    latent, status, logged = map(torch.as_tensor, (observation["latent"], observation["status"], envs.log_plan()))
    envs.close()

    inputs, targets = planner.head_inputs(latent, status), (logged - planner.straight_on(status)).flatten(1)
    centred = (inputs - inputs.mean(0)).double()
    # All the features together may weigh as much as the speed does.
    spread = torch.full_like(centred[0], centred[:, :-1].var(0).sum())
    spread[-1] = centred[:, -1].var() + 1
    weight = torch.linalg.solve(centred.T @ centred + samples * penalty * spread.diag(), centred.T @ targets.double())
    planner.head.weight.copy_(weight.T)
    planner.head.bias.copy_(targets.mean(0) - inputs.mean(0) @ weight.float())

    plans = {
        "going straight on": planner.straight_on(status),
        "the fitted head": planner.plan(latent, status, {}, None)[0],
    }
    return {name: float((plan - logged)[..., :2].norm(dim=2).mean()) for name, plan in plans.items()}


def resnet18():
    return CameraPlanner(Backbone(BACKBONES["resnet18"]))


def dinov2():
    return CameraPlanner(Backbone(BACKBONES["dinov2"]))


def resnet18_fitted():
    return flowsim_gym.load_planner(resnet18(), weights="resnet18-fitted.safetensors")


def dinov2_fitted():
    return flowsim_gym.load_planner(dinov2(), weights="dinov2-fitted.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fit the plan head, and write BACKBONE-fitted.safetensors here.")
    parser.add_argument("store", help="a store that has been encoded with this backbone")
    parser.add_argument("backbone", choices=BACKBONES)
    arguments = parser.parse_args()
    fitted = CameraPlanner(Backbone(BACKBONES[arguments.backbone]))
    for name, error_m in fit_head(fitted, arguments.store).items():
        print(f"Mean distance from the logged path, {name}: {error_m:.2f} m")
    flowsim_gym.save_planner(fitted, path := f"{arguments.backbone}-fitted.safetensors")
    print(f"Wrote {path}")
