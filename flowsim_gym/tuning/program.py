"""The options, start and end of a fine-tuning program."""

import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import gymnasium
import torch
import tyro

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env.settings import read_config
from flowsim_gym.errors import FlowSimError, InputError
from flowsim_gym.files import check_free
from flowsim_gym.planners.loading import CUSTOM, architecture_of, load_planner, save_planner
from flowsim_gym.sim.noise import mix
from flowsim_gym.training.run import Run, finishing
from flowsim_gym.tuning.policy import GENTLE_NOISE, PlanPolicy

ENV_DEFAULTS = {"hazards": 8.0, "attacked_share": 0.5}


@dataclass(kw_only=True)
class TuningArgs:
    out: tyro.conf.Positional[Path]
    """The planner to write, as .safetensors. A killed run goes on from OUT.resume; curves are in OUT.tensorboard."""
    env_id: str = "FlowSim-NavSim-v0"
    config: str | None = None
    """A TOML file of the env's keywords, such as those in envs/. The next nine options win over it."""
    scenes: str | None = None
    planner: str | None = None
    source: str | None = None
    weights: str | None = None
    """Start from these, saved by an earlier run on that planner."""
    device: str | None = None
    hazards: float | None = None
    """Random road users a minute that are put in the ego's way. By default 8."""
    favour_failures: float | None = None
    """An anchor at which the policy always fails is drawn this many times more often. By default 0."""
    adversary: str | None = None
    """A learned adversary, which takes over an agent."""
    attacked_share: float | None = None
    """Of episodes, where there is an adversary. By default a half."""
    steps: int = 400_000
    """Of all envs together."""
    batch: int = 128
    learning_rate: float = 5e-4
    noise: float | None = None
    """The size of exploration. By default 1 where plans are scored, and 0.4 on the env's reward."""
    drift_weight: float = 0.01
    """The cost of diverging from the pretrained planner."""
    progress_weight: float = 0.0182
    """What a metre is worth in a scored plan. More buys progress with safety."""
    allow_test_split: bool = False
    seed: int = 0

    def check(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), field.type is int and field.name != "seed"
            if field.type in (int, float) and not least <= value < 2**32:
                option = field.name.replace("_", "-")
                raise InputError(f"--{option} must be {least:d} or more, and below {2**32:,}, not {value}.")

    def noise_for(self, scored: bool) -> float:
        return self.noise if self.noise is not None else 1.0 if scored else GENTLE_NOISE

    def rate_at(self, done: int) -> float:
        """The learning rate, which falls over the last two thirds of the run."""
        return self.learning_rate * min(1.5 * (1 - done / self.steps) + 0.02, 1)

    def env_keywords(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("config", "scenes", "planner", "source", "device", "hazards", "favour_failures")
        names += ("adversary", "attacked_share")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        configured = read_config(Path(self.config).expanduser()) if self.config else {}
        if self.weights:
            planner = (configured | given).get("planner", gymnasium.spec(self.env_id).kwargs["default_planner"])
            given["planner"] = load_planner(planner, self.weights)
        defaults = {key: value for key, value in ENV_DEFAULTS.items() if key not in configured}
        return defaults | given | {"show_memory": True}


@contextmanager
def tuning_run(
    args: TuningArgs, env: Any, policy: PlanPolicy, parts: list[Any], dist: DistributedContext = SINGLE_PROCESS
) -> Iterator[Run]:
    """Restores `parts` and the anchors' failure rates if the run was killed, and saves the planner at the end.

    The episodes in play are not kept, so a resumed run has a new seed for its envs: `resumed_seed`.
    """
    out, engine = args.out.expanduser(), env.engine
    engine.store.check_trainable(args.allow_test_split)
    dist.on_main(lambda: check_free(out))
    settings = (
        asdict(args) | engine.describe() | {"store": engine.store.identity, "encoder": engine.planner.fingerprint}
    )
    settings |= {
        key: getattr(env.settings, key)
        for key in ("reward", "horizon_s", "later_anchors", "hazards", "favour_failures")
    }
    settings = {key: value for key, value in settings.items() if key not in ("out", "device", "precision")}
    dist.agree(engine.network_device, settings)
    with Run(out, settings, [*parts, engine.failure_rates], args.steps, dist) as run:
        torch.manual_seed(resumed_seed(args, run) + dist.rank)  # for a planner that draws its own samples
        try:
            yield run
        finally:  # before whatever the env made of such plans
            if not all(weight.isfinite().all() for weight in policy.planner.parameters()):
                raise InputError("Training diverged, so no planner was written. Lower the learning rate.")
    if not dist.is_main:
        return
    with finishing(out):
        save_planner(policy.planner, out, **settings)
    if architecture_of(policy.planner) == CUSTOM:
        print(f"Wrote {out}. Load it with flowsim_gym.load_planner({engine.planner.name!r}, weights={str(out)!r}).")
    else:
        options = ["--planner", str(out), "--against", engine.planner.name, "--source", engine.source.name]
        print(f"Wrote {out}. Compare it with: flowsim drive STORE {shlex.join(options)}")


def resumed_seed(args: TuningArgs, run: Run) -> int:
    return mix(mix(0, args.seed), run.done)


def run_program[Args: TuningArgs](train: Callable[[Args], None], kind: type[Args]) -> None:
    """Call `train` with the command line's options. Errors that the user can put right get no traceback."""
    try:
        (args := tyro.cli(kind)).check()
        train(args)
    except (FlowSimError, OSError, gymnasium.error.Error) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
