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

from flowsim_gym.env.engine import Engine, Outcome
from flowsim_gym.env.face import METADATA, Face, take_seed
from flowsim_gym.env.settings import read_settings
from flowsim_gym.env.state import RUNNING
from flowsim_gym.errors import InputError, unknown


class FlowSimVectorEnv(Face, VectorEnv[dict[str, Any], Any, Any], EzPickle):
    """Env `i` with seed `s` plays the episodes of a single env with seed `s + i`, if the store fits in the pool."""

    metadata = METADATA

    def __init__(
        self, num_envs: int = 1, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP, **keywords: Any
    ) -> None:
        EzPickle.__init__(self, num_envs, autoreset_mode, **keywords)
        if autoreset_mode not in [*AutoresetMode, *(modes := [mode.value for mode in AutoresetMode])]:
            raise unknown("autoreset_mode", autoreset_mode, modes)
        self.autoreset_mode, self.num_envs = AutoresetMode(autoreset_mode), num_envs
        Face.__init__(self, Engine(read_settings(**keywords), num_envs, autoreset=True), (num_envs,))
        self.metadata = METADATA | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = self.engine.settings.render_mode
        self.single_observation_space, self.single_action_space = self._spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

        # With tensors on a GPU, a step must not wait for the device. Bad actions are flagged there, and the flags
        # are copied to pinned memory, where a later call finds them.
        device = self.engine.device
        self._deferred = self._tensors and device.type == "cuda"
        self._refused = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._refused_seen = torch.zeros(num_envs, dtype=torch.bool, pin_memory=device.type == "cuda")

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        self._raise_for(self._refused)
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
        self.engine.reset(self._seeds(seed), options, mask)
        self._started = True
        return self._observe(mask)

    def step(self, actions: Any) -> tuple[dict[str, Any], Any, Any, Any, dict[str, Any]]:
        engine, mode = self.engine, self.autoreset_mode
        plans, finite = self._take_action(actions)
        ended = engine.state.end != RUNNING
        if mode is AutoresetMode.DISABLED and not self._deferred and ended.any():
            raise ResetNeeded(
                f"Envs {_listed(ended)} have ended. Call reset(options={{'reset_mask': mask}}) for them first."
            )
        self._refuse(~finite & ~ended)
        engine.step(plans, finite)
        if mode is AutoresetMode.NEXT_STEP:
            self._restart(ended)
        outcome = after = engine.outcome()
        final: dict[str, Any] = {}
        if mode is AutoresetMode.SAME_STEP and self._restart(ended := outcome.terminated | outcome.truncated):
            after, final = engine.outcome(), self._final(outcome, ended)
        reward, terminated, truncated = map(self._give, outcome[1:4])
        return self._give_each(after.observation), reward, terminated, truncated, self._info(after) | final

    def render(self) -> tuple[np.ndarray, ...] | None:  # type: ignore[override]
        pictures = self._pictures()
        return tuple(pictures) if pictures else None

    def fork(self, rows: Any, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Make env `i` a copy of env `rows[i]`, and return the observation and info.

        Copies share their sensor and flow noise, unless a `seed` gives each its own.
        """
        self._check_started()
        self.engine.fork(self._take_rows(rows, self.num_envs), take_seed(seed))
        return self._observe()

    def _seeds(self, seed: Any) -> list[int | None]:
        if isinstance(seed, list | tuple | range | np.ndarray):
            seeds = [take_seed(each) for each in seed]
        else:
            super().reset(seed=(first := take_seed(seed)))
            seeds = [None if first is None else first + env for env in range(self.num_envs)]
        if len(seeds) != self.num_envs:
            raise InputError(f"Give one seed, or a list of {self.num_envs}; this list has {len(seeds)}.")
        return [int(self.np_random.integers(2**62)) if s is None and not self._started else s for s in seeds]

    def _refuse(self, bad: Tensor) -> None:
        if self._deferred:
            self._refused |= bad
            if not self._refused_seen.any():
                self._refused_seen.copy_(self._refused, non_blocking=True)
                return
            bad = self._refused
        self._raise_for(bad)

    def _raise_for(self, bad: Tensor) -> None:
        if bad.any():
            which, envs = "An earlier action" if self._deferred else "The action", _listed(bad)
            self._refused.zero_()
            self._refused_seen.zero_()
            raise InputError(f"{which} held NaN or infinity for envs {envs}, which did not move. Give finite plans.")

    def _restart(self, ended: Tensor) -> bool:
        needed = self._deferred or bool(ended.any())
        if needed:
            self.engine.restart(ended)
        return needed

    def _info(self, outcome: Outcome, mask: np.ndarray | None = None) -> dict[str, Any]:
        """In NumPy, each key has Gymnasium's mask beside it."""
        info = self._give_info(outcome.info)
        if self._tensors:
            return info
        return info | {f"_{key}": np.ones(self.num_envs, bool) if mask is None else mask.copy() for key in info}

    def _final(self, outcome: Outcome, ended: Tensor) -> dict[str, Any]:
        """The last observation and info of the episodes that a same-step reset replaced."""
        observation, mask = self._give_each(outcome.observation), self._give(ended)
        final: Any = observation
        if not self._tensors:
            final = np.full(self.num_envs, None, object)
            final[mask] = [
                {key: value[env].copy() for key, value in observation.items()} for env in np.flatnonzero(mask)
            ]
        return {"final_obs": final, "_final_obs": mask, "final_info": self._info(outcome, mask), "_final_info": mask}


def _listed(mask: Tensor) -> str:
    envs = mask.nonzero()[:, 0].tolist()
    return ", ".join(map(str, envs[:8])) + (f" and {len(envs) - 8} more" if len(envs) > 8 else "")
