"""Fine-tunes a planner with group-relative policy optimisation. docs/fine-tuning.md explains it.

python agents/grpo.py tuned.safetensors
"""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import torch
from torch import Tensor

from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.perturbations import plan_length_m
from flowsim_gym.tuning.policy import PlanPolicy
from flowsim_gym.tuning.program import TuningArgs, resumed_seed, run_program, tuning_run

ROLLOUT_STEPS = 16
CLIP = 0.2


@dataclass(kw_only=True)
class Args(TuningArgs):
    """Fine-tune a planner with GRPO."""

    groups: Literal["scored", "closed-loop"] = "scored"
    """What a group is: plans from one state, each given NAVSIM's score; or episodes forked from one start."""
    metric: Literal["epdms", "pdms"] = "epdms"
    """The score of scored groups. Closed-loop ones get the env's reward."""
    steps: int = 400_000
    """Of all envs together."""
    envs: int = 128
    group: int = 16
    """Plans or episodes in a group."""
    noise: float = 1.0
    """The size of exploration."""
    drift_weight: float = 0.003
    """Of the divergence from the pretrained planner."""
    learning_rate: float = 1e-4
    epochs: int = 2
    batch: int = 128


def scored_groups(envs: Any, policy: PlanPolicy, obs: Tensors, args: Args) -> tuple[list[Tensors], Tensors, dict]:
    """Drives on, and at each state scores a group of plans. Progress counts up to the pretrained planner's."""
    samples, scores, failed, ended = [], [], 0, 0
    for _ in range(ROLLOUT_STEPS):
        (plans, log_prob), original = policy.sample(obs, args.group), policy.original(obs)
        score = envs.score_plans(plans, plan_length_m(original))[args.metric]
        advantage = score - score.mean(1, keepdim=True)
        samples.append(obs | {"plans": plans, "log_prob": log_prob, "original": original, "advantage": advantage})
        obs, _, terminated, truncated, _ = envs.step(plans[:, 0])
        scores.append(score.mean())
        failed, ended = failed + terminated.sum(), ended + (terminated | truncated).sum()
    return samples, obs, {"score": torch.stack(scores).mean(), "failures": failed / max(ended, 1)}


def closed_loop_groups(envs: Any, policy: PlanPolicy, obs: Tensors, args: Args) -> tuple[list[Tensors], Tensors, dict]:
    """Plays each group's episodes to their ends. A step is judged by what follows it, against its group."""
    envs.reset()
    obs, _ = envs.fork(torch.arange(args.envs) // args.group * args.group)
    samples, rewards, alive, failed = [], [], torch.ones_like(obs["status"][:, 0], dtype=torch.bool), 0
    while alive.any():
        (plans, log_prob), original = policy.sample(obs), policy.original(obs)
        samples.append(obs | {"plans": plans, "log_prob": log_prob, "original": original, "alive": alive})
        obs, reward, terminated, truncated, _ = envs.step(plans[:, 0])
        rewards.append(reward * alive)
        failed, alive = failed + (terminated & alive).sum(), alive & ~terminated & ~truncated
    to_come = torch.stack(rewards).flip(0).cumsum(0).flip(0)
    for sample, returns in zip(samples, to_come, strict=True):
        alive = sample.pop("alive")
        usual = (returns.view(-1, args.group).sum(1) / alive.view(-1, args.group).sum(1)).repeat_interleave(args.group)
        sample["advantage"] = (returns - usual)[:, None] / 20
        sample.update({key: values[alive] for key, values in sample.items()})
    return samples, obs, {"return": to_come[0].mean(), "failures": failed / args.envs}


def update(policy: PlanPolicy, optimiser: torch.optim.Optimizer, samples: Tensors, args: Args) -> Tensor:
    """Returns the mean drift."""
    drifts = []
    for _ in range(args.epochs):
        for rows in torch.randperm(len(samples["plans"])).split(args.batch):
            batch = {key: values[rows] for key, values in samples.items()}
            log_prob, drift = policy.evaluate(batch, batch["plans"], batch["original"])
            ratio, advantage = (log_prob - batch["log_prob"]).clamp(max=2).exp(), batch["advantage"]
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            optimiser.zero_grad()
            (args.drift_weight * drift.mean() - gain.mean()).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimiser.step()
            drifts.append(drift.detach().mean())
    return torch.stack(drifts).mean()


def train(args: Args) -> None:
    envs: Any = gym.make_vec(args.env_id, args.envs, tensors=True, autoreset_mode="SameStep", **args.env_keywords())
    policy = PlanPolicy(envs.engine.planner, args.noise)
    optimiser = torch.optim.Adam([weight for weight in policy.parameters() if weight.requires_grad], fused=True)
    collect = scored_groups if args.groups == "scored" else closed_loop_groups
    with tuning_run(args, envs.engine, policy, [policy.planner, optimiser], args.steps) as run:
        obs, _ = envs.reset(seed=resumed_seed(args, run))
        while run.done < args.steps:
            parts, obs, figures = collect(envs, policy, obs, args)
            samples = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
            optimiser.param_groups[0]["lr"] = args.learning_rate * (1 - run.done / args.steps)
            figures["drift"] = update(policy, optimiser, samples, args)
            run.advance(run.done + len(samples["plans"]))
            run.log(run.done, figures)


if __name__ == "__main__":
    run_program(train, Args)
