"""Checks a device's arithmetic against results that are reached another way."""

import copy
import math

import torch

from flowsim_gym.planners.base import Planner, fresh_start
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.planners.transfuser.heads import STATUS
from flowsim_gym.sim.geometry import Box, first_touch
from flowsim_gym.sim.kernels import Array, launch, scalar
from flowsim_gym.sim.noise import uniform
from flowsim_gym.world import sensor

SWEEPS = 256


@scalar
def sweep_box(item: int, shares: Array) -> None:
    """Compute how far a car gets on its way through another, whose place and heading are drawn from `item`."""
    heading = math.pi * uniform(item, 0)
    other = Box(5 + 10 * uniform(item, 1), 6 * uniform(item, 2) - 3, math.cos(heading), math.sin(heading), 2.0, 1.0)
    shares[item] = first_touch(Box(0.0, 0.0, 1.0, 0.0, 2.0, 1.0), 20.0, 0.0, other)


def kernel_error(device: torch.device) -> float:
    """Return the largest difference between a compiled kernel and the same function as plain Python."""
    compiled, plain = torch.zeros(SWEEPS, dtype=torch.float64, device=device), torch.zeros(SWEEPS, dtype=torch.float64)
    launch(sweep_box, SWEEPS, device, compiled)
    for item in range(SWEEPS):
        sweep_box(item, plain.numpy())
    return float((compiled.cpu() - plain).abs().max())


def network_error_m(device: torch.device) -> float:
    """Return the largest difference between a shipped planner's plans on `device`, and on the CPU in float64."""
    planner, generator = load_planner(), torch.Generator().manual_seed(0)
    bev = torch.rand(2, sensor.CHANNELS, sensor.PIXELS, sensor.PIXELS, generator=generator).gt(0.9).float()
    status = torch.rand(2, STATUS, generator=generator)
    precise = copy.deepcopy(planner).double()
    for module in precise.modules():  # some heads cast their input to float32
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    exact = _plans(precise, bev.double(), status.double())
    return float((_plans(planner.to(device), bev.to(device), status.to(device)).cpu() - exact).abs().max())


@torch.no_grad()
def _plans(planner: Planner, bev: torch.Tensor, status: torch.Tensor) -> torch.Tensor:
    latent = planner.encode({"bev": bev})
    return planner.plan(latent, status, *fresh_start(planner, latent))[0]
