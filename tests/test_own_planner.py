"""A planner unlike the shipped one: other sizes, its own sensors at only some frames, and a 3 s plan."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import CPU
from roads import straight

from flowsim_gym import Planner
from flowsim_gym.errors import InputError
from flowsim_gym.latent import training
from flowsim_gym.planners.base import fingerprint_of
from flowsim_gym.planners.encoding import encode_store
from flowsim_gym.scenes import columns as c


class Speedometer(Planner):
    latent_shape, poses = (3, 5, 7), 6

    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(1, 3 * 5 * 7)

    @property
    def fingerprint(self):
        return fingerprint_of(self.encoder)

    def encode(self, sensors):
        return self.encoder(sensors["speed"][:, None]).view(-1, *self.latent_shape)

    def encode_log(self, scene, frames, device):
        recorded = np.array(frames) % 3 == 0
        return recorded, self.encode({"speed": torch.tensor(scene.ego[frames][recorded, c.SPEED], device=device)})

    def decode(self, latent, status, state, generator):
        speed = status[:, 4] + 0.01 * latent.mean((1, 2, 3))
        return {"plan": speed[:, None, None] * latent.new_tensor(straight(1)[:6])}, state


def test_it_is_encoded_trained_for_and_driven(store, tmp_path, monkeypatch):
    torch.manual_seed(0)
    planner, out = Speedometer(), tmp_path / "predictor.safetensors"
    encode_store(store, planner, CPU)
    monkeypatch.setattr(training, "POOL_MB", 2)  # so that the store streams
    settings = training.TrainingSettings(steps=140, batch=8, width=16, blocks=1, learning_rate=2e-2)
    assert training.train_predictor(store, planner, out, settings, CPU)["latent"] < 0.6

    envs = gym.make_vec(
        "FlowSim-NavSim-v0", 8, scenes=store, planner=planner, source=out, reward="pdms", render_mode="rgb_array"
    )
    obs, info = envs.reset(seed=0)
    assert (info["frame"] % 3 == 0).all() and envs.single_action_space.shape == (6, 3)
    obs, reward, *_ = envs.step(envs.plan(obs))
    assert obs in envs.observation_space and reward.max() > 0.5 and len(envs.render()) == 8
    with pytest.raises(InputError, match="needs real sensors"):
        gym.make("FlowSim-NavSim-v0", scenes=store, planner=planner, source="sensor")
