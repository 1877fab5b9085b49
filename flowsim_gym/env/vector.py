"""The native Gymnasium vector env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from flowsim_gym.env.base import METADATA, EnvBase, take_seed, take_seeds
from flowsim_gym.env.engine import Outcome
from flowsim_gym.env.finite_check import listed
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import InputError, unknown


class FlowSimVectorEnv(EnvBase, VectorEnv[dict[str, Any], Any, Any], EzPickle):
    """Plays a batch of episodes in one engine.

    Env `i` with seed `s` plays the episodes of a single env with seed `s + i`, if the store fits in the pool.
    """

    metadata = METADATA

    def __init__(
        self, num_envs: int = 1, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP, **keywords: Any
    ) -> None:
        EzPickle.__init__(self, num_envs, autoreset_mode, **keywords)
        if autoreset_mode not in [*AutoresetMode, *(modes := [mode.value for mode in AutoresetMode])]:
            raise unknown("autoreset_mode", autoreset_mode, modes)
        self.autoreset_mode, self.num_envs = AutoresetMode(autoreset_mode), num_envs
        EnvBase.__init__(self, read_settings(**keywords), (num_envs,))
        self.metadata = METADATA | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = self._spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        mask = None
        if isinstance(options, dict):
            options = dict(options)
            mask = options.pop("reset_mask", None)
        if mask is not None:
            self._check_started()
            mask = torch.as_tensor(mask).cpu().numpy()
            if mask.shape != (self.num_envs,) or mask.dtype != bool:
                raise InputError(
                    f"reset_mask must be {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}."
                )
        if not isinstance(seed, list | tuple | range | np.ndarray):
            super().reset(seed=take_seed(seed))
        self.engine.reset(take_seeds(seed, self.num_envs, None if self._started else self.np_random), options, mask)
        self._started = True
        return self._observe(mask)

    def step(self, actions: Any) -> tuple[dict[str, Any], Any, Any, Any, dict[str, Any]]:
        engine, mode = self.engine, self.autoreset_mode
        plans, finite = self._take_action(actions)
        ended = ~engine.running
        if mode is AutoresetMode.DISABLED and not engine.finite_check.deferred and ended.any():
            raise ResetNeeded(
                f"Envs {listed(ended)} have ended. Call reset(options={{'reset_mask': mask}}) for them first."
            )
        engine.finite_check.add(~finite & ~ended, "The action held")
        engine.step(plans, finite)
        if mode is AutoresetMode.NEXT_STEP:
            self._restart(ended)
        self._show()
        outcome = after = engine.outcome()
        final: dict[str, Any] = {}
        if mode is AutoresetMode.SAME_STEP and self._restart(ended := outcome.terminated | outcome.truncated):
            after, final = engine.outcome(), self._final(outcome, ended)
        reward, terminated, truncated = map(self._give, outcome[1:4])
        return self._give_each(after.observation), reward, terminated, truncated, self._info(after) | final

    def render(self) -> tuple[np.ndarray, ...] | None:  # type: ignore[override]
        pictures = self._pictures()
        return tuple(pictures) if pictures else None

    def close(self, **keywords: Any) -> None:
        super().close()
        self.closed = True

    def fork(self, rows: Any, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Make env `i` a copy of env `rows[i]`, and return the observation and info.

        Copies share their sensor and flow noise, unless a `seed` gives each its own.
        """
        self._check_started()
        self.engine.fork(self._take_rows(rows, self.num_envs), take_seed(seed))
        return self._observe()

    def _restart(self, ended: Tensor) -> bool:
        needed = self.engine.finite_check.deferred or bool(ended.any())
        if needed:
            self.engine.restart(ended)
        return needed

    def _info(self, outcome: Outcome, mask: np.ndarray | None = None) -> dict[str, Any]:
        """Return the info, in which each NumPy key has Gymnasium's mask beside it."""
        info = self._give_info(outcome.info)
        if self._tensors:
            return info
        return info | {f"_{key}": np.ones(self.num_envs, bool) if mask is None else mask.copy() for key in info}

    def _final(self, outcome: Outcome, ended: Tensor) -> dict[str, Any]:
        """Return the last observation and info of the episodes that a same-step reset replaced."""
        final: Any = outcome.observation
        mask = self._give(ended)
        if not self._tensors:
            last = self._give_each({key: values[ended] for key, values in final.items()})
            final = np.full(self.num_envs, None, object)
            final[mask] = [{key: values[row].copy() for key, values in last.items()} for row in range(mask.sum())]
        return {"final_obs": final, "_final_obs": mask, "final_info": self._info(outcome, mask), "_final_info": mask}
