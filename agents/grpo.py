"""Fine-tunes a planner with group-relative policy optimisation; see docs/fine-tuning.md.

python agents/grpo.py tuned.safetensors
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import torch
from torch import Tensor

from flowsim_gym.env.settings import horizon_steps
from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.muon import Muon
from flowsim_gym.tuning.memory import check_room
from flowsim_gym.tuning.policy import PlanPolicy
from flowsim_gym.tuning.program import TuningArgs, resumed_seed, run_program, tuning_run
from flowsim_gym.tuning.value import plan_value

ROLLOUT_STEPS, EPOCHS, CLIP = 16, 2, 0.3
TELLING, LEAST_KEPT = 0.25, 0.15  # a group whose advantages are smaller than TELLING is kept only now and then
RETURN_UNIT = 20.0  # the dense reward's cost of a failure


@dataclass(kw_only=True)
class Args(TuningArgs):
    """Fine-tune a planner with GRPO."""

    groups: Literal["scored", "closed-loop"] = "scored"
    """A group is several plans from one state, each scored over 4 s; or several episodes forked from one start."""
    group: int = 12
    """Plans or episodes in a group."""
    envs: int = 120


class Rollouts:
    """Each method returns samples, one for each env at each step, and figures to log."""

    def __init__(self, envs: Any, policy: PlanPolicy, args: Args, seed: int) -> None:
        self.envs, self.policy, self.args = envs, policy, args
        self.obs, self.info = envs.reset(seed=seed)

    def scored(self) -> tuple[list[Tensors], Tensors]:
        """Drives on with one plan of each group, so that the states are those that the policy gets itself into."""
        samples, values, failed, ended = [], [], 0, 0
        for _ in range(ROLLOUT_STEPS):
            sample = self._sample(self.args.group)
            scores = self.envs.score_plans(sample["plans"], torch.zeros(self.args.envs))  # EP is not needed
            values.append(value := plan_value(scores, self.info["limit_mps"], self.args.progress_weight))
            samples.append(sample | {"advantage": value - value.mean(1, keepdim=True)})
            self.obs, _, terminated, truncated, self.info = self.envs.step(sample["plans"][:, 0])
            failed, ended = failed + terminated.sum(), ended + (terminated | truncated).sum()
        return samples, {"value": torch.stack(values).mean(), "failure_rate": failed / max(ended, 1)}

    def closed_loop(self) -> tuple[list[Tensors], Tensors]:
        """Plays episodes to their ends. A step is judged by the reward still to come, against the rest of its group."""
        group, samples, rewards, failed = self.args.group, [], [], 0
        self.envs.reset()
        self.obs, info = self.envs.fork(torch.arange(self.args.envs) // group * group)
        alive = [info["end"] == 0]
        while alive[-1].any():
            samples.append(self._sample(1))
            self.obs, reward, terminated, truncated, _ = self.envs.step(samples[-1]["plans"][:, 0])
            rewards.append(reward * alive[-1])
            failed = failed + (terminated & alive[-1]).sum()
            alive.append(alive[-1] & ~terminated & ~truncated)
        to_come = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        for sample, returns, counted in zip(samples, to_come, alive, strict=False):
            usual = returns.view(-1, group).sum(1) / counted.view(-1, group).sum(1)
            sample["advantage"] = (returns - usual.repeat_interleave(group))[:, None] / RETURN_UNIT
            sample.update({key: values[counted] for key, values in sample.items()})
        return samples, {"return": to_come[0].mean(), "failure_rate": failed / self.args.envs}

    def _sample(self, count: int) -> Tensors:
        plans, log_prob = self.policy.sample(self.obs, count)
        return self.obs | {"plans": plans, "log_prob": log_prob}


def thinned(sample: Tensors) -> Tensors:
    """Most groups teach little. A share of those stands for them all, which saves most of the training."""
    chance = (sample["advantage"].abs().mean(1) / TELLING).clamp(LEAST_KEPT, 1)
    kept = torch.rand_like(chance) < chance
    return {key: values[kept] for key, values in (sample | {"weight": 1 / chance}).items()}


def update(policy: PlanPolicy, optimiser: Muon, samples: Tensors, args: Args) -> Tensor:
    """Advantages are not divided by their group's spread, which would make a wobble count as much as a crash."""
    count, drifts, original = len(samples["plans"]), [], policy.original(samples)
    for _ in range(EPOCHS):
        for rows in torch.randperm(count).tensor_split(math.ceil(count / args.batch)):
            batch = {key: values[rows] for key, values in samples.items()}
            log_prob, drift = policy.evaluate(batch, batch["plans"], original[rows])
            ratio, advantage = (log_prob - batch["log_prob"]).clamp(max=2).exp(), batch["advantage"]
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean(1)
            optimiser.zero_grad()
            (batch["weight"] * (args.drift_weight * drift - gain)).mean().backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimiser.step()
            drifts.append((batch["weight"] * drift.detach()).sum() / batch["weight"].sum())
    return torch.stack(drifts).mean()


def train(args: Args) -> None:
    if args.group < 2 or (args.groups == "closed-loop" and args.envs % args.group):
        raise InputError("--group must be 2 or more, and for closed-loop groups it must divide --envs.")
    envs: Any = gym.make_vec(args.env_id, args.envs, tensors=True, autoreset_mode="SameStep", **args.env_keywords())
    engine = envs.engine
    latent_bytes = 4 * math.prod(engine.planner.latent_shape)
    kept_steps = ROLLOUT_STEPS if args.groups == "scored" else horizon_steps(engine.settings.horizon_s)[1]
    check_room(2 * kept_steps * args.envs * latent_bytes, engine.device, f"{args.envs} envs", "--envs")
    policy = PlanPolicy(engine.planner, args.noise_for(args.groups == "scored"))
    optimiser = Muon(weight for weight in policy.parameters() if weight.requires_grad)
    with tuning_run(args, engine, policy, [policy.planner, optimiser]) as run:
        rollouts = Rollouts(envs, policy, args, resumed_seed(args, run))
        while run.done < args.steps:
            samples, figures = rollouts.scored() if args.groups == "scored" else rollouts.closed_loop()
            steps, samples = sum(len(sample["plans"]) for sample in samples), list(map(thinned, samples))
            kept = {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}
            if len(kept["plans"]):
                optimiser.set_rate(args.rate_at(run.done))
                figures["drift"] = update(policy, optimiser, kept, args)
            run.advance(run.done + steps)
            run.log(run.done, figures)


if __name__ == "__main__":
    run_program(train, Args)
