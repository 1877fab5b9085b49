"""An actor-critic whose actor is the planner itself."""

import os
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor, nn
from torch.optim import RMSprop

from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Planner, Tensors, latent_space, placed_on
from flowsim_gym.planners.factory import names_a_factory
from flowsim_gym.planners.latent_spec import LatentSpace, Part, Tokens
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.sb3.buffer import LatentRolloutBuffer
from flowsim_gym.storage.splits import check_trainable
from flowsim_gym.training.optimisers import Muon
from flowsim_gym.tuning.policy import GENTLE_NOISE, PlanPolicy
from flowsim_gym.weights.training_logs import TrainingLogs, merge_logs, record_logs

PPO_DEFAULTS = dict(learning_rate=3e-4, n_steps=32, batch_size=256, n_epochs=2, gamma=0.9, ent_coef=0.02)
STATUS_UNITS = (1, 1, 1, 1, 8, 1, 3, 3)


class Critic(nn.Module):
    """Estimates the value of an observation, from a latent of any kind and scale."""

    def __init__(self, space: LatentSpace, width: int = 128) -> None:
        super().__init__()
        first, *others = (_part_reader(part, width) for part in space.parts.values())
        self.space, self.read, self.read_others = space, first, nn.ModuleList(others)
        self.read_status, self.judge = nn.Linear(len(STATUS_UNITS), width), nn.Linear(width, 1)
        nn.init.zeros_(self.judge.weight)
        nn.init.zeros_(self.judge.bias)

    def forward(self, observation: Tensors) -> Tensor:
        status = observation["status"] / observation["status"].new_tensor(STATUS_UNITS)
        parts = zip(
            [self.read, *self.read_others], self.space.as_images(self.space.from_observation(observation)), strict=True
        )
        return self.judge(sum((read(image) for read, image in parts), self.read_status(status)).relu())


def _part_reader(part: Part, width: int) -> nn.Sequential:
    channels, cells = part.image_shape[0], (64, 1) if isinstance(part, Tokens) else (8, 8)
    return nn.Sequential(
        *(nn.AdaptiveAvgPool2d(cells), nn.GroupNorm(1, channels), nn.Conv2d(channels, 16, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 64, width)),
    )


class PlannerPolicy(BasePolicy):
    """A policy for PPO, or A2C without RMSprop, given `policy_kwargs={"planner": ...}`. It trains `self.planner`.

    Its entropy is relative to the pretrained planner, so `ent_coef` weighs the drift from that. `logs` is the
    record of the env's logs, which `make_ppo` gives it.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        planner: str | os.PathLike[str] | Planner,
        noise: float = GENTLE_NOISE,
        use_sde: bool = False,
        logs: TrainingLogs | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **{"optimizer_class": Muon} | keywords)  # type: ignore[arg-type]
        pretrained, self._given = load_planner(planner), {"planner": planner, "noise": noise, "logs": logs}
        space, observed = latent_space(pretrained), {key: box.shape for key, box in observation_space.items()}
        if (
            use_sde
            or space.observation_shapes.items() - observed.items()
            or action_space.shape != (pretrained.poses, 3)
        ):
            raise InputError(
                f"PlannerPolicy needs an env of planner {pretrained.name} with actions='plan', and no use_sde."
            )
        if self.optimizer_class is RMSprop:
            raise InputError("RMSprop's first steps are large enough to wreck a planner. Give A2C use_rms_prop=False.")
        self.actor, self.critic = PlanPolicy(pretrained, noise), Critic(space)
        self.planner.training_logs = merge_logs(pretrained.training_logs, logs)
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        self.optimizer = self.optimizer_class(trained, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    @property
    def planner(self) -> Planner:
        return self.actor.planner

    def forward(self, obs: Tensors, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        if deterministic:
            plans = self.actor(obs)[:, None]
            log_prob = self.actor.evaluate(obs, plans)[0]
        else:
            plans, log_prob = self.actor.sample(obs)
        return plans[:, 0], self.critic(obs), log_prob[:, 0]

    def evaluate_actions(self, obs: Tensors, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_prob, drift = self.actor.evaluate(obs, actions.view(len(actions), 1, -1, 3))
        return self.critic(obs), log_prob[:, 0], -drift

    def predict_values(self, obs: Tensors) -> Tensor:
        return self.critic(obs)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        observation = {key: values.float() for key, values in observation.items()}
        return self.actor(observation) if deterministic else self.actor.sample(observation)[0][:, 0]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        given = dict(self._given)
        if names_a_factory(name := self.actor.pretrained.name):  # pickle cannot find a class that was defined there
            given["planner"] = name
        return super()._get_constructor_parameters() | given | {"lr_schedule": self._dummy_schedule}


def make_ppo(venv: VecEnv, noise: float = GENTLE_NOISE, allow_test_split: bool = False, **keywords: Any) -> PPO:
    """Return stock PPO with this policy on the env's planner and device, our buffer, and suitable settings."""
    engine = venv.get_attr("engine", [0])[0]
    check_trainable(engine.store, allow_test_split)
    if (normaliser := unwrap_vec_normalize(venv)) and normaliser.norm_obs:
        raise InputError("A planner needs its latents and status as they are. Give VecNormalize norm_obs=False.")
    ours = {"device": engine.network_device, "rollout_buffer_class": LatentRolloutBuffer}
    # The planner is saved with the model, which could not be loaded without a GPU if it were on one.
    planner = placed_on(engine.planner, torch.device("cpu"))
    policy = {"planner": planner, "noise": noise, "logs": record_logs(engine.store)} | keywords.pop("policy_kwargs", {})
    return PPO(PlannerPolicy, venv, policy_kwargs=policy, **PPO_DEFAULTS | ours | keywords)  # type: ignore[arg-type]
