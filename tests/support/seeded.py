"""The seeded weights and inputs that TransFuser's reference outputs were recorded with."""

import json
import zlib
from functools import cache

import numpy as np
import torch

from support.paths import shared


def rng(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def official_shapes(model):
    return json.loads((shared("reference/transfuser") / f"{model}_keys.json").read_text())


@cache
def _weight(name, shape):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    x = rng(name).standard_normal(shape)
    if name.endswith("running_var"):
        x = 1 + 0.1 * abs(x)
    elif len(shape) == 1:
        x = 1 + 0.1 * x if name.endswith("weight") else 0.05 * x
    else:
        x = x / np.sqrt(np.prod(shape[1:]))
    return torch.from_numpy(x).float()


def write_checkpoint(model, path):
    weights = {name: _weight(name, tuple(shape)) for name, shape in official_shapes(model).items()}
    torch.save({"epoch": 99, "pytorch-lightning_version": "2.2.1", "state_dict": weights, "lr_schedulers": []}, path)
    return path


def sensors():
    camera, lidar = rng("camera").standard_normal((2, 3, 256, 1024)), rng("lidar").standard_normal((2, 1, 256, 256))
    return {
        "camera": torch.from_numpy(camera * np.array([1, 3])[:, None, None, None]).sigmoid().float(),
        "lidar": torch.from_numpy(lidar > np.array([1, 0])[:, None, None, None]).float(),
    }
