"""NaN from users' code is an error on every device."""

import gymnasium as gym
import pytest
import torch

import flowsim_gym
from flowsim_gym.errors import InputError


def spoilt(batch):
    """Return the batch with NaN in its second row."""
    return batch.where(
        (torch.arange(len(batch), device=batch.device) != 1).view(-1, *[1] * (batch.ndim - 1)), torch.nan
    )


class SpoiltPredictor(flowsim_gym.Predictor):
    def predict(self, anchor, conditions, noise):
        return spoilt(anchor)


class SpoiltTraffic(flowsim_gym.TrafficModel):
    def predict(self, view, state):
        return spoilt(view.history[:, :, -1]), state


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(
    ("keywords", "culprit"),
    [
        ({"source": SpoiltPredictor()}, "source custom"),
        ({"reward": lambda step: spoilt(step.speed_mps)}, "reward function"),
        ({"adversary": lambda views: spoilt(views[:, :2])}, "adversary"),
        ({"traffic": SpoiltTraffic()}, "traffic model"),
    ],
)
def test_nan_from_users_code_is_refused_by_name(store, device, tensors, keywords, culprit):
    envs = gym.make_vec("FlowSim-NavSim-v0", 3, scenes=store, device=device, tensors=tensors, **keywords)
    envs.reset(seed=0)
    with pytest.raises(InputError, match=rf"{culprit}.*NaN or infinity for envs 1\b"):
        envs.step(envs.log_plan())
        assert tensors and device == "cuda", "only there may the error come later"
        envs.reset()
    envs.reset(seed=0)
