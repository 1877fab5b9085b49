"""Small jobs of every kind that `torchrun` serves. As a program, it does them all, to start torch only once."""

import io
import json
import os
import runpy
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from flowsim_gym.adversary import attack
from flowsim_gym.distributed import distributed_context
from flowsim_gym.evaluation import episodes
from flowsim_gym.latent import training
from flowsim_gym.training import run as runs

TRAIN = "--steps 40 --batch 5 --width 16 --blocks 1 --pool-mb 3 --device cpu --json"
GRPO = "--scenes STORE --steps 150 --batch 16 --group 2 --envs 6 --device cpu"
JOBS = {
    "encode": "encode bare --device cpu --json",
    "train": f"train STORE predictor {TRAIN}",
    "drive": "drive STORE --episodes 10 --horizon-s 2 --device cpu --json",
    "attack": "attack STORE crashes --scenes 9 --rollouts 16 --device cpu --json",
    "scored": f"grpo scored.safetensors {GRPO}",
    "closed-loop": f"grpo closed-loop.safetensors {GRPO} --groups closed-loop",
    "generate": "generate generated --scenes 1 --json",
}


def smooth_l1():
    """Round off the L1 loss's corner. There, rounding can flip a gradient's sign, and two runs then drift apart."""
    return patch.object(torch.Tensor, "abs", lambda error: (error.square() + 0.01).sqrt())


@patch.multiple(training, SURVEYED_PAIRS=20, PROBED_PAIRS=40, VALIDATED_PAIRS=20)
@patch.object(episodes, "BATCH", 4)
@patch.object(attack, "FIRST_WAVE", 2)
@patch.dict(attack.ENVS, cpu=8)
def do(job, store):
    """What it prints, or else its error."""
    name, *arguments = (str(store) if word == "STORE" else word for word in job.split())
    with redirect_stdout(io.StringIO()) as printed, smooth_l1() if name == "train" else nullcontext():
        try:
            if name == "grpo":
                with patch.object(sys, "argv", [name, *arguments]):
                    runpy.run_path(str(Path(__file__).parents[2] / "agents/grpo.py"), run_name="__main__")
            else:
                with patch.object(sys, "argv", ["flowsim", name, *arguments]):
                    runpy.run_module("flowsim_gym", run_name="__main__")
        except SystemExit as stopped:
            return stopped.code or printed.getvalue()
    return printed.getvalue()


def work(store):
    with distributed_context() as dist:
        printed = {name: do(job, store) for name, job in JOBS.items()}
        printed["other seeds"] = do(f"{JOBS['drive']} --seed {dist.rank}", store)
        advance = runs.Run.advance

        def vanish(run, done, notes):
            runs.CHECKPOINT_S = 0 if done == 25 else 1e9
            advance(run, done, notes)
            if done == 30 and not dist.is_main:
                leave()

        def leave():  # as if all were well, so that torchrun does not stop the other, as from another machine
            Path(f"{dist.rank}.json").write_text(json.dumps(printed))
            os._exit(0)

        runs.Run.advance = vanish
        printed["deserted"] = do(f"train STORE deserted {TRAIN}", store)
        leave()


if __name__ == "__main__":
    work(sys.argv[1])
