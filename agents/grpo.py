"""Fine-tunes a planner with group-relative policy optimisation; see docs/fine-tuning.md.

python agents/grpo.py tuned.safetensors
torchrun --nproc-per-node 2 agents/grpo.py tuned.safetensors
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import gymnasium as gym
import torch
from torch import Tensor

from flowsim_gym.distributed import distributed_context
from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Tensors
from flowsim_gym.training.optimisers import OPTIMISERS, AdamW
from flowsim_gym.tuning.env_shard import EnvShard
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

    groups: Annotated[
        Literal["scored", "closed-loop"],
        "A group is several plans from one state, each scored over 4 s; or several episodes forked from one start.",
    ] = "scored"
    group: Annotated[int, "Plans or episodes in a group."] = 12
    envs: Annotated[int, "Envs of all processes together."] = 120


class Rollouts:
    """Collects a round of samples, one for each of this process's envs at each step, and figures of all processes."""

    def __init__(self, envs: Any, policy: PlanPolicy, shard: EnvShard, args: Args, seed: int) -> None:
        self.envs, self.policy, self.shard, self.dist, self.args = envs, policy, shard, shard.dist, args
        self.obs, self.info = shard.reset(envs, seed)

    def scored(self) -> tuple[list[Tensors], Tensors]:
        """Drive on with one plan of each group, so that the states are those that the policy gets itself into."""
        samples, totals = [], 0
        for _ in range(ROLLOUT_STEPS):
            sample = self._sample(self.args.group, torch.ones_like(self.info["collision"]))
            scores = self.envs.score_plans(sample["plans"], torch.zeros(self.shard.envs))  # EP is not needed
            value = plan_value(scores, self.info["limit_mps"], self.args.progress_weight)
            samples.append(sample | {"advantage": value - value.mean(1, keepdim=True)})
            self.obs, _, terminated, truncated, self.info = self.envs.step(sample["plans"][:, 0])
            totals = totals + torch.stack([value.mean(1), terminated, terminated | truncated]).sum(1)
        value, failed, ended = self.dist.sum(totals)
        return samples, {"value": value / (ROLLOUT_STEPS * self.args.envs), "failure_rate": failed / max(ended, 1)}

    def closed_loop(self) -> tuple[list[Tensors], Tensors]:
        """Play episodes to their ends. A step is judged by the reward still to come, against the rest of its group."""
        group, samples, rewards, failed = self.args.group, [], [], 0
        self.envs.reset()
        self.obs, info = self.envs.fork(torch.arange(self.shard.envs) // group * group)
        alive = info["end"] == 0
        while self.dist.sum(alive.sum()):
            samples.append(self._sample(1, alive))
            self.obs, reward, terminated, truncated, _ = self.envs.step(samples[-1]["plans"][:, 0])
            rewards.append(reward * alive)
            failed, alive = failed + (terminated & alive).sum(), alive & ~terminated & ~truncated
        to_come = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        for sample, returns in zip(samples, to_come, strict=True):
            usual = returns.view(-1, group).sum(1) / sample["alive"].view(-1, group).sum(1)
            sample["advantage"] = (returns - usual.repeat_interleave(group))[:, None] / RETURN_UNIT
        means = self.dist.sum(torch.stack([to_come[0].sum(), failed])) / self.args.envs
        return samples, {"return": means[0], "failure_rate": means[1]}

    def _sample(self, count: int, alive: Tensor) -> Tensors:
        plans, log_prob = self.policy.sample(self.obs, count, lambda _, *shape: self.shard.draw(torch.randn, *shape))
        return self.obs | {"plans": plans, "log_prob": log_prob, "alive": alive}


def thinned(samples: list[Tensors], shard: EnvShard) -> tuple[Tensors, Tensor]:
    """Drop most of the groups that teach little, and weigh up the rest of those. That saves most of the training.

    Return the samples that are kept, and a mask of them. (steps, envs)
    """
    advantage, alive = (torch.stack([sample[key] for sample in samples]) for key in ("advantage", "alive"))
    chance = (advantage.abs().mean(2) / TELLING).clamp(LEAST_KEPT, 1)
    kept = alive & (shard.draw(torch.rand, len(samples)).T.to(chance) < chance)
    taken = {key: torch.cat([each[key][rows] for each, rows in zip(samples, kept, strict=True)]) for key in samples[0]}
    return taken | {"weight": 1 / chance[kept]}, kept


def update(
    policy: PlanPolicy, optimiser: AdamW, samples: Tensors, kept: Tensor, shard: EnvShard, args: Args
) -> Tensors:
    """Train the policy on one round's samples, and return how far it has drifted from the pretrained planner.

    Advantages are not divided by their group's spread, which would make a wobble count as much as a crash.
    Batches are dealt from the samples of all processes. Each process adds the gradient of those that it holds.
    """
    (places, count), weights = shard.places(kept), [weight for weight in policy.parameters() if weight.requires_grad]
    if not count:
        return {}
    batches, drifts = math.ceil(count / args.batch), samples["weight"].new_zeros(2)
    original = policy.original(samples) if len(places) else samples["plans"]
    for _ in range(EPOCHS):
        batch_of = torch.randperm(count, generator=shard.generator) % batches
        for number, size in enumerate(batch_of.bincount().tolist()):
            optimiser.zero_grad()
            if len(rows := (batch_of[places] == number).nonzero()[:, 0]):
                batch = {key: values[rows] for key, values in samples.items()}
                log_prob, drift = policy.evaluate(batch, batch["plans"], original[rows])
                ratio, advantage = (log_prob - batch["log_prob"]).clamp(max=2).exp(), batch["advantage"]
                gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean(1)
                ((batch["weight"] * (args.drift_weight * drift - gain)).sum() / size).backward()
                drifts += torch.stack([batch["weight"] @ drift.detach(), batch["weight"].sum()])
            shard.dist.sum_gradients(weights)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step()
    drift, weight = shard.dist.sum(drifts)
    return {"drift": drift / weight}


def train(args: Args) -> None:
    scored = args.groups == "scored"
    if args.group < 2 or (not scored and args.envs % args.group):
        raise InputError("--group must be 2 or more, and for closed-loop groups it must divide --envs.")
    with distributed_context() as dist:
        shard = EnvShard(dist, args.envs, 1 if scored else args.group)
        keywords = {"tensors": True, "autoreset_mode": "SameStep", **args.env_keywords()}
        envs: Any = gym.make_vec(args.env_id, shard.envs, **keywords)
        engine = envs.engine
        held = shard.envs if engine.device.type == "cuda" else args.envs  # processes may share the host's memory
        kept_steps = ROLLOUT_STEPS if scored else engine.rules.horizon[1]
        check_room(8 * engine.space.size * kept_steps * held, engine.device, f"{held} envs", "--envs")
        policy = PlanPolicy(engine.planner, args.noise_for(scored))
        optimiser = OPTIMISERS[args.optimiser](weight for weight in policy.parameters() if weight.requires_grad)
        with tuning_run(args, envs, policy, [policy.planner, optimiser], dist) as run:
            rollouts = Rollouts(envs, policy, shard, args, resumed_seed(args, run))
            while run.done < args.steps:
                samples, figures = rollouts.scored() if scored else rollouts.closed_loop()
                steps = int(dist.sum(sum(sample["alive"].sum() for sample in samples)))
                samples, kept = thinned(samples, shard)
                optimiser.set_rate(args.rate_at(run.done))
                figures |= update(policy, optimiser, samples, kept, shard, args)
                shard.merge_failure_rates()
                run.log(run.done + steps, figures)
                run.advance(run.done + steps)


if __name__ == "__main__":
    run_program(train, Args)
