"""Brings in a new planner, and checks it. Commands take it as --planner examples/own_planner.py:Small"""

import torch
from torch import nn

import flowsim_gym
from flowsim_gym.planners.base import fingerprint_of


class Model(nn.Module):
    """Stands for your own model, unchanged. This one is untrained."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(12, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 8, 2, 2))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(8 * 8 * 8, 6 * 3), nn.Unflatten(1, (6, 3)))
        self.register_buffer("seconds_ahead", torch.arange(1, 7)[:, None] * torch.tensor([0.5, 0, 0]))

    def forward(self, image, speed):
        return self.head(self.backbone(image)) + speed[:, None, None] * self.seconds_ahead


class Small(flowsim_gym.Planner):
    latent_shape, poses, reads_builtin_sensor = (8, 8, 8), 6, True

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # load your weights here
        self.model = Model()

    @property
    def fingerprint(self):
        return fingerprint_of(self.model.backbone)

    def encode(self, sensors):
        return self.model.backbone(sensors["bev"])

    def decode(self, latent, status, state, generator):
        return {"plan": self.model.head(latent) + status[:, 4, None, None] * self.model.seconds_ahead}, state

    def uncut(self, frames):
        return [{"plan": self.model(frame.sensors["bev"], frame.status[:, 4])} for frame in frames]


if __name__ == "__main__":
    for row in flowsim_gym.check_planner(Small())["checks"]:
        print(f"{row['check']}: {row['result']}")
