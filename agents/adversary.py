"""Trains an adversary against a planner, and then the planner against it, by turns; see docs/adversaries.md.

python agents/adversary.py duel
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import grpo
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from flowsim_gym.adversary.escape import AFTERMATH, BRAKING, Expert
from flowsim_gym.adversary.trials import LEAST_CONTACT_MPS
from flowsim_gym.distributed import check_single_process
from flowsim_gym.env.adversary_policy import load_adversary
from flowsim_gym.sb3.adversaries import AdversaryVecEnv, adversary_of, save_adversary
from flowsim_gym.scenes.window import MAX_STEPS
from flowsim_gym.sim.state import AGENT
from flowsim_gym.storage.splits import check_trainable
from flowsim_gym.training.checkpoint import Checkpoint
from flowsim_gym.training.run import Run, finishing
from flowsim_gym.tuning.program import resumed_seed, run_program

ROLLOUT_STEPS, WIDTHS = 16, [128, 128]
KEPT_OPTIONS = ("env_id", "config", "scenes", "planner", "weights", "source", "adversary", "seed")  # by every round


@dataclass(kw_only=True)
class Args(grpo.Args):
    """Train an adversary and a planner against each other. The planner's options are grpo.py's."""

    out: Annotated[Path, "A folder for each round's adversary-N and planner-N.safetensors. A killed run is resumed."]
    rounds: Annotated[int, "Rounds, in each of which the adversary and then the planner is trained."] = 2
    warm_up_steps: Annotated[int, "The adversary's first steps, against the logged driver."] = 800_000
    adversary_steps: Annotated[int, "The adversary's steps in each round."] = 120_000
    steps: Annotated[int, "The planner's steps in each round."] = 150_000
    hazards: Annotated[float | None, "Random road users a minute that are put in the ego's way."] = 4.0
    progress_weight: Annotated[float, "What a metre is worth in a scored plan. More costs safety."] = 0.021
    games: Annotated[int, "Episodes that the adversary plays at once."] = 256
    only_adversary: Annotated[bool, "Stop after the first adversary."] = False


class AvoidableOnly(VecEnvWrapper):
    """Takes back the pay for a nudge, and for a crash that the expert cannot escape. Else it learns to ambush."""

    def reset(self) -> Any:
        engine = self.engine
        self.expert, self.rows = Expert(engine), torch.arange(self.num_envs, device=engine.device)
        self.taken = torch.tensor(BRAKING, device=engine.device).repeat(self.num_envs, MAX_STEPS + AFTERMATH, 1)
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        specs, sim = self.engine.specs, self.engine.simulator.state
        self.start = specs.slot.clone(), specs.first_frame.clone(), sim.adversaries[:, 0, AGENT].long()
        self.steps = self.engine.steps_taken
        self.taken[self.rows, self.steps] = torch.as_tensor(actions).to(self.taken)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        paid = np.array([info["reward_failure"] for info in infos])
        kept = (paid > 0) & [info["off_road"] or info["contact_mps"] >= LEAST_CONTACT_MPS for info in infos]
        if kept.any():
            steps = (self.steps + 1 + AFTERMATH) * torch.from_numpy(kept).to(self.steps)
            kept = self.expert.play(*self.start, self.taken[:, : steps.max()], steps).escaped.cpu().numpy()
        self.taken[torch.from_numpy(dones)] = self.taken.new_tensor(BRAKING)
        for env in np.flatnonzero(dones):
            infos[env]["is_success"] = kept[env]
        return observations, rewards - paid * ~kept, dones, infos


def train_adversary(args: Args, out: Path, start: Path | None, steps: int, **keywords: Any) -> None:
    """Train an adversary with PPO and write it to `out`. It begins as the one at `start`, if that is given."""
    ordinary = {"hazards": 0, "adversary": None, "adversaries": 1, "attacked_share": 1}
    ordinary["default_planner"] = gym.spec(args.env_id).kwargs["default_planner"]
    venv = VecMonitor(AvoidableOnly(AdversaryVecEnv(args.games, **args.env_keywords() | ordinary | keywords)))
    check_trainable(venv.engine.store, args.allow_test_split)
    network = {"net_arch": WIDTHS, "log_std_init": -1.0 if start else -0.5}
    settings = {"n_steps": ROLLOUT_STEPS, "batch_size": 512, "n_epochs": 5, "gamma": 0.95, "stats_window_size": 1000}
    model = PPO("MlpPolicy", venv, policy_kwargs=network, seed=args.seed, device=venv.engine.device, **settings)
    if began_as := start and load_adversary(start, model.device):
        adversary_of(model).load_state_dict(began_as.state_dict())
    run_settings = venv.engine.describe() | {"steps": steps, "seed": args.seed, "device": None, "precision": None}
    with Run(out, run_settings, [model.policy, model.policy.optimizer], steps) as run:
        model.learning_rate = model.lr_schedule = lambda _: (3e-4 if start else 1e-3) * (1 - run.done / steps)
        venv.seed(resumed_seed(args, run))
        while run.done < steps:
            model.learn(args.games * ROLLOUT_STEPS, log_interval=None, reset_num_timesteps=False)
            run.advance(run.done + args.games * ROLLOUT_STEPS)
            returns = [episode["r"] for episode in model.ep_info_buffer]
            run.log(run.done, {"return": np.mean(returns), "kept_rate": np.mean(model.ep_success_buffer)})
    with finishing(out):
        save_adversary(model, out, began_as=began_as, **run_settings)
    print(f"Wrote {out}.")


def train(args: Args) -> None:
    check_single_process("adversary.py")
    folder, options = args.out.expanduser(), {name: getattr(args, name) for name in KEPT_OPTIONS}
    (record := Checkpoint(folder / "options", options)).load()  # which refuses to go on with other options
    adversary = Path(args.adversary) if args.adversary else folder / "adversary-0.safetensors"
    if not args.adversary and not adversary.exists():
        train_adversary(args, adversary, None, args.warm_up_steps, ego="log", source="copy")
    record.save(None)
    for number in range(1, args.rounds + 1):
        before, adversary = adversary, folder / f"adversary-{number}.safetensors"
        if not adversary.exists():
            train_adversary(args, adversary, before, args.adversary_steps)
        if args.only_adversary:
            return
        if not (planner := folder / f"planner-{number}.safetensors").exists():
            grpo.train(replace(args, out=planner, adversary=str(adversary)))
        args = replace(args, weights=str(planner))


if __name__ == "__main__":
    run_program(train, Args)
