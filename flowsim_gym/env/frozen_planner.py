"""A planner's heads, as the engine runs them."""

import torch
from torch import Tensor

from flowsim_gym.inference.backends import Inference, is_replayable
from flowsim_gym.planners.base import Planner, Tensors, latent_space, placed_on


class FrozenPlanner:
    """Runs a planner on packed latents, without gradients. It takes and returns tensors on `device`.

    A `plan` that is marked `@replayable` runs through `Inference`, on `network_device` and in `precision`.
    """

    def __init__(self, planner: Planner, device: torch.device, network_device: torch.device, precision: str) -> None:
        self.device, self.network_device, self.precision = device, network_device, precision
        self.planner, self.space = placed_on(planner, device), latent_space(planner)
        self._generator, self._inference = torch.Generator(device), None
        if is_replayable(planner.plan):
            placed, unpack = (
                self.planner if device == network_device else placed_on(planner, network_device),
                self.space.unpack,
            )
            self._inference = Inference(
                lambda latent, status: placed.plan(unpack(latent), status, {}, None)[0],
                placed,
                network_device,
                precision,
            )

    def plan(self, latent: Tensor, status: Tensor, memory: Tensors, seed: int) -> tuple[Tensor, Tensors]:
        """Return the plans for packed latents (envs, poses, 3), and the planner's next memory."""
        if self._inference is not None:
            return self._inference(latent, status), memory
        with torch.no_grad():
            return self.planner.plan(self.space.unpack(latent), status, memory, self._generator.manual_seed(seed))

    @torch.no_grad()
    def decode(self, latent: Tensor, status: Tensor, memory: Tensors | None = None) -> Tensors:
        """Return every head's output, always with the same noise. Without a `memory`, it is an episode's first."""
        memory = self.planner.initial_state(len(latent), self.device) if memory is None else memory
        return self.planner.decode(self.space.unpack(latent), status, memory, self._generator.manual_seed(0))[0]
