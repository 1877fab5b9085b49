"""Rollout storage for large latents."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.latent_spec import LATENT
from flowsim_gym.tuning.memory import check_room


class LatentRolloutBuffer(DictRolloutBuffer):
    """Keeps latents once, as float16, on the policy's device. The stock one has them twice as float32, on the host."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        **keywords: Any,
    ) -> None:
        self._keys = [key for key in observation_space if key.split("_")[0] == LATENT]
        self._latents: Tensors = {}  # until the first rollout, which a model that is loaded to drive never makes
        others = spaces.Dict({key: space for key, space in observation_space.items() if key not in self._keys})
        super().__init__(buffer_size, others, action_space, device, n_envs=n_envs, **keywords)

    def add(self, obs: dict[str, np.ndarray], *rest: Any, **named: Any) -> None:  # type: ignore[override]
        if not self._latents:
            envs, steps, values = self.n_envs, self.buffer_size, sum(obs[key].size for key in self._keys)
            check_room(2 * steps * values, self.device, f"{steps} steps of {envs} envs", "n_steps or num_envs")
            for key in self._keys:
                shape = envs, steps, *obs[key].shape[1:]
                self._latents[key] = torch.empty(shape, dtype=torch.float16, device=self.device)
        for key, latents in self._latents.items():
            latents[:, self.pos] = torch.from_numpy(obs[key]).to(self.device)  # a GPU halves them faster
        super().add(obs, *rest, **named)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> DictRolloutBufferSamples:  # type: ignore[override]
        samples = super()._get_samples(batch_inds, env)
        for key, latents in self._latents.items():
            samples.observations[key] = latents.flatten(0, 1)[torch.from_numpy(batch_inds)].float()
        return samples
