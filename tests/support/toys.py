"""Planners of one weight, which drive straight on and too slowly. They read compact-sparse's latents."""

import torch

from flowsim_gym import Planner, load_planner
from flowsim_gym.scenes.columns import FRAME_S


class Dawdler(Planner):
    latent_shape, fingerprint = (32, 8, 8), load_planner().fingerprint

    def __init__(self):
        super().__init__()
        self.haste = torch.nn.Parameter(torch.tensor(0.0))

    @property
    def speed(self):
        return 5 + 50 * self.haste  # so that it learns fast at a rate that suits a critic too

    def encode(self, sensors):
        raise NotImplementedError

    def decode(self, latent, status, state, generator):
        return {"plan": straight(self.speed.expand(len(latent)))}, state


class Sampler(Dawdler):
    """It has its own distribution, and a memory: it counts its steps, and gains 0.1 m/s with each."""

    def initial_state(self, batch, device):
        return {"steps": torch.zeros(batch, dtype=torch.int64, device=device)}

    def decode(self, latent, status, state, generator):
        return {"plan": straight(self._speeds(state).mean)}, {"steps": state["steps"] + 1}

    def sample(self, latent, status, state, generator):
        return straight(self._speeds(state).sample())

    def log_prob(self, plans, latent, status, state):
        return self._speeds(state).log_prob(plans[:, 0, 0] / FRAME_S)

    def _speeds(self, state):
        return torch.distributions.Normal(self.speed + 0.1 * state["steps"], 0.5)


class Declared(Planner):
    """It has a declaration of its latent, and nothing else."""

    fingerprint, encode, decode = "any", None, None

    def __init__(self, **declared):
        super().__init__()
        vars(self).update(declared)


def straight(speeds):
    time_s = FRAME_S * torch.arange(1, 9, device=speeds.device)
    return torch.nn.functional.pad(speeds[:, None, None] * time_s[:, None], (0, 2))
