"""The Gymnasium env."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle

from flowsim_gym.env.base import METADATA, EnvBase, take_seed, take_seeds
from flowsim_gym.env.ends import END_NAMES, RUNNING
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import InputError


class FlowSimEnv(EnvBase, gymnasium.Env[dict[str, Any], Any], EzPickle):
    """Closed-loop driving on a planner's latents; docs/env.md describes the keywords."""

    metadata = METADATA

    def __init__(self, **keywords: Any) -> None:
        EzPickle.__init__(self, **keywords)
        EnvBase.__init__(self, read_settings(**keywords), ())
        self.observation_space, self.action_space = self._spaces()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=(seed := take_seed(seed)))
        self.engine.reset(take_seeds(seed, 1, None if self._started else self.np_random), options)
        self._started = True
        return self._observe()

    def step(self, action: Any) -> tuple[dict[str, Any], Any, Any, Any, dict[str, Any]]:
        plans, finite = self._take_action(action)
        if (end := int(self.engine.end)) != RUNNING:
            raise ResetNeeded(f"The episode has ended ({END_NAMES[end]}). Call reset() to start another.")
        if not finite:
            raise InputError("The action holds NaN or infinity, so the env did not move. Give a finite plan.")
        self.engine.step(plans)
        self._show()
        outcome = self.engine.outcome()
        reward, terminated, truncated = map(self._give_value, outcome[1:4])
        return self._give_each(outcome.observation), reward, terminated, truncated, self._info(outcome)

    def render(self) -> np.ndarray | None:  # type: ignore[override]
        pictures = self._pictures()
        return pictures[0] if pictures else None
