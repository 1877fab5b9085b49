"""The adversaries' side of the game, for stable-baselines3."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import nn

from flowsim_gym.env.adversary_policy import AdversaryPolicy
from flowsim_gym.env.multi_agent import parallel_vector_env
from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free
from flowsim_gym.sb3.vec_env import BatchVecEnv, by_env, check_keywords
from flowsim_gym.weights.format import save_weights
from flowsim_gym.weights.training_logs import merge_logs, record_logs


def make_adversary_vec_env(num_envs: int = 1, seed: int | None = None, **keywords: Any) -> VecEnv:
    """Return an `AdversaryVecEnv` of `num_envs` games in a `VecMonitor`. The keywords are the env's."""
    venv = AdversaryVecEnv(num_envs, **keywords)
    if seed is not None:
        venv.seed(seed)
    return VecMonitor(venv)


class AdversaryVecEnv(BatchVecEnv):
    """Makes each adversary of each game an env: first all of adversary_0's, and so on.

    An adversary that is out sees zeros and earns nothing until its game ends.
    """

    def __init__(self, games: int, ego: str = "planner", **keywords: Any) -> None:
        check_keywords(keywords)
        if ego == "player":
            raise InputError("Here only the adversaries play. To train the ego, give make_vec_env an `adversary`.")
        self.batch = batch = parallel_vector_env(games, ego, tensors=False, **keywords)
        self.engine, self._names = batch.engine, batch.possible_agents
        own_spaces = batch.observation_space(self._names[0]), batch.action_space(self._names[0])
        super().__init__(games * len(self._names), *own_spaces)

    def reset(self) -> np.ndarray:
        observations, _ = self.batch.reset(self._seeds[: self.batch.num_envs], self._options[0])
        self._reset_seeds()
        self._reset_options()
        return _joined(observations)

    def step_wait(self) -> VecEnvStepReturn:
        actions = dict(zip(self._names, np.split(np.asarray(self._actions), len(self._names)), strict=True))
        observations, rewards, _, _, by_agent = self.batch.step(actions)
        info = {key: _joined({name: by_agent[name][key] for name in by_agent}) for key in by_agent[self._names[0]]}
        infos = by_env(info, np.arange(self.num_envs))
        # An adversary sees how much time is left, so the horizon is a true end and not a TimeLimit.
        for env in np.flatnonzero(info["restarted"]):
            infos[env] |= {
                "terminal_observation": info["final_obs"][env],
                "is_success": infos[env]["reward_failure"] > 0,
            }
        return _joined(observations), _joined(rewards), info["restarted"], infos


def _joined(by_agent: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(by_agent.values()))


def adversary_of(model: PPO) -> AdversaryPolicy:
    """Return the deterministic part of an `MlpPolicy` of PPO or A2C, on the same weights."""
    if type(policy := model.policy) is not ActorCriticPolicy or policy.activation_fn is not nn.Tanh:
        raise InputError("Only MlpPolicy of PPO or A2C, with tanh, can be saved. Give any other as a function.")
    hidden: Any = policy.mlp_extractor
    return AdversaryPolicy([*hidden.policy_net[::2], policy.action_net], [*hidden.value_net[::2], policy.value_net])


def save_adversary(model: PPO, path: str | os.PathLike[str], /, *, began_as: Any = None, **training: Any) -> None:
    """Write a trained adversary as a file that `adversary=` and `--adversary` take.

    The file records the logs of the model's env, and those of `began_as`, the adversary that it started from, if any.
    """
    check_free(Path(path).expanduser())
    adversary = adversary_of(model)
    engine = getattr(model.get_env(), "engine", None)  # a model that was loaded has no env
    logs = merge_logs({} if began_as is None else began_as.training_logs, engine and record_logs(engine.store))
    save_weights(path, "adversary", adversary.state_dict(), logs, widths=adversary.widths, training=training)
