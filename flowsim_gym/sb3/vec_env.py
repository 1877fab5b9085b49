"""The env as a stable-baselines3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from flowsim_gym.errors import InputError


def make_vec_env(
    env_id: str = "FlowSim-NavSim-v0", num_envs: int = 1, seed: int | None = None, **keywords: Any
) -> VecEnv:
    """Return a `FlowSimVecEnv` in a `VecMonitor`. The keywords are the env's."""
    venv = FlowSimVecEnv(env_id, num_envs, **keywords)
    if seed is not None:
        venv.seed(seed)
    return VecMonitor(venv)


class BatchVecEnv(VecEnv):
    """A `VecEnv` whose envs are one object, `self.batch`, and so have their attributes and methods in common."""

    batch: Any

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.batch.render() or [None] * self.num_envs

    def close(self) -> None:
        self.batch.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.batch, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            raise InputError("The envs are one batch, so an attribute is set for all of them. Leave out `indices`.")
        setattr(self.batch, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **keywords: Any) -> list[Any]:
        """Call the batch's method once. Each env gets its row of an array, or else the whole result."""
        result = getattr(self.batch, method_name)(*args, **keywords)
        return [result[env] if isinstance(result, np.ndarray) else result for env in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class FlowSimVecEnv(BatchVecEnv):
    """Wraps the Gymnasium vector env."""

    def __init__(self, env_id: str, num_envs: int, **keywords: Any) -> None:
        check_keywords(keywords)
        mode = AutoresetMode.SAME_STEP
        batch: Any = gymnasium.make_vec(env_id, num_envs, autoreset_mode=mode, tensors=False, **keywords)
        self.batch, self.engine, self.settings, self.plan = batch, batch.engine, batch.settings, batch.plan
        super().__init__(num_envs, self.batch.single_observation_space, self.batch.single_action_space)
        self.metadata = self.metadata | {"render_fps": self.batch.metadata["render_fps"]}

    def reset(self) -> dict[str, np.ndarray]:
        options = self._options
        observation, info = self.batch.reset(seed=self._seeds, options=options[0])
        self.reset_infos = by_env(info, np.arange(self.num_envs))
        for env in [env for env, own in enumerate(options) if own != options[0]]:
            alone = options[env] | {"reset_mask": np.arange(self.num_envs) == env}
            observation, info = self.batch.reset(seed=self._seeds, options=alone)
            self.reset_infos[env] = by_env(info, np.array([env]))[0]
        self._reset_seeds()
        self._reset_options()
        return observation

    def step_wait(self) -> VecEnvStepReturn:
        observation, reward, terminated, truncated, info = self.batch.step(self._actions)
        infos, ended = by_env(info, np.arange(self.num_envs)), np.flatnonzero(terminated | truncated)
        for env, final in zip(ended, by_env(info.get("final_info", {}), ended), strict=True):
            self.reset_infos[env], final["is_success"] = infos[env], final["end"] == "horizon"
            infos[env] = final | {"terminal_observation": info["final_obs"][env]}
        for each, cut_short in zip(infos, truncated.tolist(), strict=True):
            each["TimeLimit.truncated"] = cut_short
        return observation, reward, terminated | truncated, infos


def check_keywords(keywords: dict[str, Any]) -> None:
    if fixed := keywords.keys() & {"tensors", "autoreset_mode"}:
        raise InputError(f"stable-baselines3 takes arrays and resets in the same step. Leave out {min(fixed)}.")


def by_env(info: dict[str, Any], envs: np.ndarray) -> list[dict[str, Any]]:
    keys = [key for key in info if not key.startswith(("_", "final_"))]
    return [dict(zip(keys, row, strict=True)) for row in zip(*(info[key][envs].tolist() for key in keys), strict=True)]
