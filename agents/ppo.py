"""Fine-tunes a planner with stable-baselines3's PPO; see docs/fine-tuning.md.

python agents/ppo.py tuned.safetensors
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from flowsim_gym.distributed import check_single_process
from flowsim_gym.env.ends import END_NAMES, is_failure
from flowsim_gym.env.step import Step
from flowsim_gym.sb3 import make_ppo, make_vec_env
from flowsim_gym.training.optimisers import OPTIMISERS
from flowsim_gym.training.run import Run
from flowsim_gym.tuning.policy import PlanPolicy
from flowsim_gym.tuning.program import TuningArgs, resumed_seed, run_program, tuning_run
from flowsim_gym.tuning.value import plan_value

ROLLOUT_STEPS = 32


@dataclass(kw_only=True)
class Args(TuningArgs):
    """Fine-tune a planner with PPO."""

    signal: Annotated[
        Literal["scored", "env"], "The reward: what exploration added to the plan's value over 4 s, or the env's own."
    ] = "scored"
    envs: Annotated[int, "Envs that are stepped together."] = 128
    batch: Annotated[int, "Samples in an update."] = 512
    epochs: Annotated[int, "Passes over each rollout."] = 1


class ScoredReward(VecEnvWrapper):
    """Pays half the difference between a plan's value and that of its counterpart, the opposite perturbation.

    What the state alone decides cancels, and with it nearly all the noise that a critic would have to learn.
    """

    policy: PlanPolicy

    def __init__(self, venv: Any, progress_weight: float) -> None:
        super().__init__(venv)
        self.progress_weight = progress_weight

    def reset(self) -> Any:
        self.obs = self.venv.reset()
        return self.obs

    @torch.no_grad()
    def step_async(self, actions: np.ndarray) -> None:
        engine = self.engine
        taken = torch.as_tensor(actions, device=engine.network_device)
        other = self.policy.counterpart(obs_as_tensor(self.obs, engine.network_device), taken)
        pairs = torch.stack([taken, other], 1).to(engine.device)
        scores = engine.score(pairs, pairs.new_zeros(len(pairs)))
        values = plan_value(scores, Step(engine.simulator.state).limit_mps, self.progress_weight)
        self.rewards = ((values[:, 0] - values[:, 1]) / 2).cpu().numpy()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self.obs, _, dones, infos = self.venv.step_wait()
        return self.obs, self.rewards, dones, infos


class Report(BaseCallback):
    """Logs the figures and lets the run write its checkpoint, between an update and the next rollout."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.first, self.ends = run, run.done, []

    def _on_step(self) -> bool:
        self.ends += [is_failure(END_NAMES.index(info["end"])) for info in self.locals["infos"] if info["end"]]
        return True

    def _on_rollout_start(self) -> None:
        self.run.advance(self.first + self.num_timesteps)
        if self.ends:
            trained = self.model.logger.name_to_value
            returns = [episode["r"] for episode in self.model.ep_info_buffer or ()]
            figures = {"return": np.mean(returns), "failure_rate": np.mean(self.ends)}
            self.run.log(self.run.done, trained, shown=False)
            self.run.log(self.run.done, figures | {"drift": trained["train/entropy_loss"]})
            self.ends = []

    _on_training_end = _on_rollout_start


def train(args: Args) -> None:
    check_single_process("ppo.py")
    venv: Any = make_vec_env(args.env_id, args.envs, **args.env_keywords())
    signal: dict[str, Any] = {}
    if args.signal == "scored":  # the reward is an advantage already, so there is nothing to discount or to predict
        venv = ScoredReward(venv, args.progress_weight)
        signal = {"gamma": 0.0, "vf_coef": 0.0, "normalize_advantage": False}
    model = make_ppo(
        venv,
        args.noise_for(args.signal == "scored"),
        args.allow_test_split,
        n_steps=ROLLOUT_STEPS,
        batch_size=max(args.batch, 2),
        n_epochs=args.epochs,
        clip_range=0.3,
        seed=args.seed,
        ent_coef=args.drift_weight,
        policy_kwargs={"optimizer_class": OPTIMISERS[args.optimiser]},
        **signal,
    )
    venv.policy = policy = model.policy.actor
    with tuning_run(args, venv, policy, [model.policy, model.policy.optimizer]) as run:
        model.learning_rate = model.lr_schedule = lambda _: args.rate_at(run.done)
        venv.seed(resumed_seed(args, run))
        model.learn(args.steps - run.done, Report(run), log_interval=None)


if __name__ == "__main__":
    run_program(train, Args)
