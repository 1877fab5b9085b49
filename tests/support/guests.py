"""Planners for the worker and the checker. Like a user's, they import nothing that a worker lacks."""

import ctypes
import os
import signal
import sys
import time

import numpy as np
import torch
from torch import nn

import flowsim_gym
from flowsim_gym.planners.base import fingerprint_of

HOST_ONLY = {"gymnasium", "numba", "shapely", "safetensors", "scipy", "filelock", "platformdirs"}
SPECS = {
    "tokens": flowsim_gym.Tokens(count=20, width=32),
    "views": flowsim_gym.Views(cameras=("front", "left"), channels=5, rows=3, columns=6, crop=(0, 0.25, 1, 1)),
    "two": {"bev": flowsim_gym.Grid(6, 4, 7, x_m=(0, 32), y_m=(-28, 28)), "agents": flowsim_gym.Tokens(5, 9)},
}


class Tracker(flowsim_gym.Planner):
    """It has all that makes UniAD awkward: files to read, a recurrent encoder, a memory and odometry. And noise."""

    latent_shape, poses, latent_reach_m, latent_ahead_m = (4, 6, 5), 6, 20.0, 1.0
    sensors, reads_previous_latent = {"CAMERA": (0,)}, True

    def __init__(self, weights=None, noise=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.noise, self.encoder, self.cell = noise, nn.Conv2d(7, 4, 1), nn.GRUCell(4 * 6 * 5 + 4, 18)
        if weights:
            self.load_state_dict(weights)

    @property
    def fingerprint(self):
        return fingerprint_of(self.encoder)

    def read_sensors(self, log, frame):
        image = np.load(log.path("CAMERA", frame)) * log.rig["CAMERA"]["gain"] + log.scene.ego[frame, 0] / 100
        return {"image": torch.from_numpy(image)}

    def encode(self, sensors):
        previous = sensors["previous"] if sensors["has_previous"] else sensors["previous"] + 1
        return self.encoder(torch.cat([sensors["image"], previous], 1))

    def initial_state(self, batch, device):
        steps = torch.zeros(batch, dtype=torch.int64)
        return {"hidden": torch.ones(batch, 18), "steps": steps, "odometry": torch.zeros(batch, 4)}

    def decode(self, latent, status, state, generator):
        hidden = self.cell(torch.cat([latent.flatten(1), state["odometry"]], 1), state["hidden"])
        plan = hidden.view(-1, 6, 3) * torch.tensor([1, 0.3, 0.02])
        plan[..., 0] += status[:, 4:5] * torch.arange(1, 7) / 2
        if self.noise:
            plan += self.noise * torch.rand(plan.shape, generator=generator)
        return {"plan": plan}, {"hidden": hidden, "steps": state["steps"] + 1, "odometry": 0 * state["odometry"]}

    def uncut(self, frames):
        latent, state, outputs = None, self.initial_state(1, None), []
        for frame in frames:
            latent = self.encoder(
                torch.cat([frame.sensors["image"], torch.ones(1, 4, 6, 5) if latent is None else latent], 1)
            )
            output, state = Tracker.decode(
                self, latent, frame.status, {**state, "odometry": frame.odometry}, frame.generator
            )
            outputs.append(output)
        return outputs


class Parts(flowsim_gym.Planner):
    """It pools the built-in sensor into a latent of any declaration, and its plan depends on every part."""

    reads_builtin_sensor, poses, gain = True, 4, 1.0

    def __init__(self, kind="two"):
        super().__init__()
        torch.manual_seed(0)
        self.latent_spec = SPECS[kind]
        self.parts = self.latent_spec if isinstance(self.latent_spec, dict) else {"only": self.latent_spec}
        sizes = {name: int(np.prod(part.shape)) for name, part in self.parts.items()}
        self.encoder = nn.ModuleDict({name: nn.Linear(12 * 8 * 8, size) for name, size in sizes.items()})
        self.head = nn.Linear(sum(sizes.values()), 3 * self.poses)

    @property
    def fingerprint(self):
        return fingerprint_of(self.encoder)

    def encode(self, sensors):
        pooled = nn.functional.avg_pool2d(self.gain * sensors["bev"], 8).flatten(1)
        latent = {name: 10 * self.encoder[name](pooled).view(-1, *part.shape) for name, part in self.parts.items()}
        return latent.get("only", latent)

    def decode(self, latent, status, state, generator):
        latent = latent if isinstance(self.latent_spec, dict) else {"only": latent}
        assert all(latent[name].shape[1:] == part.shape for name, part in self.parts.items())
        change = self.head(torch.cat([latent[name].flatten(1) for name in self.parts], 1)).view(-1, self.poses, 3)
        ahead = status[:, 4:5] * torch.arange(1, self.poses + 1).to(status) / 2
        return {"plan": change * change.new_tensor([1, 0.1, 0.01]) + nn.functional.pad(ahead[..., None], (0, 2))}, state


class Unruly(Tracker):
    """Does what the first number of the status says."""

    def decode(self, latent, status, state, generator):
        print("a line on standard output")
        return self.misbehave(int(status[0, 0]), latent), state

    def misbehave(self, how, latent):
        if how == 1:
            raise KeyError("no such head")
        if how == 2:
            ctypes.string_at(0)
        if how == 3:
            time.sleep(600)
        if how == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        if how == 5:
            return {"plan": object()}
        return {"echo": latent, "imported": sorted(HOST_ONLY & sys.modules.keys()), "pid": os.getpid()}
