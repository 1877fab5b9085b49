"""A planner unlike the shipped one: other sizes, its own sensors at only some frames, and a 3 s plan."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.paths import CPU
from support.roads import straight

from flowsim_gym import Planner, agreement
from flowsim_gym.errors import InputError
from flowsim_gym.latent.recipes import training_settings
from flowsim_gym.latent.training import train_predictor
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


@pytest.mark.parametrize("architecture", ["sparse", "dense"])
def test_it_is_encoded_trained_for_and_driven(store, tmp_path, architecture):
    torch.manual_seed(0)
    planner, out = Speedometer(), tmp_path / "predictor.safetensors"
    encode_store(store, planner, CPU)
    sizes = dict(steps=140, batch=8, width=16, blocks=1, learning_rate=2e-2, pool_mb=2)  # so small a pool streams
    settings = training_settings(planner, architecture=architecture, **sizes)
    report = train_predictor(store, planner, out, settings, CPU)
    assert report["validation"]["latent"] < 0.6 and report["gaps_s"] == (-7.5, 7.5)
    rows = agreement(store, planner, out, horizons_s=[1, 1.5], anchors=20)["on_log"]
    assert {(row["horizon_s"], row["samples"]) for row in rows} == {(0, 20), (1, 0), (1.5, 20)}

    envs = gym.make_vec(
        "FlowSim-NavSim-v0", 8, scenes=store, planner=planner, source=out, reward="pdms", render_mode="rgb_array"
    )
    obs, info = envs.reset(seed=0)
    assert (info["frame"] % 3 == 0).all() and envs.single_action_space.shape == (6, 3)
    obs, reward, *_ = envs.step(envs.plan(obs))
    assert obs in envs.observation_space and reward.max() > 0.5 and len(envs.render()) == 8
    with pytest.raises(InputError, match="needs real sensors"):
        gym.make("FlowSim-NavSim-v0", scenes=store, planner=planner, source="sensor")
