"""The options, start and end of a fine-tuning program."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import torch

from flowsim_gym.command_line import given, new_app, options_from, run_app
from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.env.settings import read_config
from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free
from flowsim_gym.planners.loading import CUSTOM, architecture_of, load_planner, save_planner
from flowsim_gym.sim.noise import mix
from flowsim_gym.storage.splits import check_trainable, without_held_out
from flowsim_gym.training.options import AllowTestSplit, OptimiserName
from flowsim_gym.training.run import Run, finishing
from flowsim_gym.tuning.policy import GENTLE_NOISE, PlanPolicy
from flowsim_gym.weights.training_logs import merge_logs, record_logs
from flowsim_gym.world.opening import open_scenes

ENV_DEFAULTS = {"hazards": 8.0, "attacked_share": 0.5}
RATES = {"muon": 5e-4, "adamw": 1e-4}


@dataclass(kw_only=True)
class TuningArgs:
    """The options that all programs have. The text in each field's annotation is its `--help`."""

    out: Annotated[Path, "The .safetensors file to write. A killed run is resumed. Curves go to OUT.tensorboard."]
    env_id: Annotated[str, "The registered env."] = "FlowSim-NavSim-v0"
    config: Annotated[str | None, "A TOML file of the env's keywords, as in envs/. The next nine options win."] = None
    scenes: Annotated[str | None, "A store of scenes, or a weighted mixture of stores, as a=3,b=1."] = None
    planner: Annotated[str | None, "The planner to start from, named as for flowsim drive."] = None
    source: Annotated[str | None, "Where latents come from, named as for flowsim drive."] = None
    weights: Annotated[str | None, "Start from these weights, saved by an earlier run on that planner."] = None
    device: Annotated[str | None, "cpu or cuda. By default, CUDA where it works."] = None
    hazards: Annotated[float | None, "Random road users a minute that are put in the ego's way. By default 8."] = None
    favour_failures: Annotated[float | None, "How many times more often to start where the policy always fails."] = None
    adversary: Annotated[str | None, "A learned adversary's file. It takes over one road user."] = None
    attacked_share: Annotated[float | None, "The share of episodes in which it does so. By default a half."] = None
    steps: Annotated[int, "Steps of all envs together."] = 400_000
    batch: Annotated[int, "Samples in an update, of all processes together."] = 128
    optimiser: OptimiserName = "muon"
    learning_rate: Annotated[float | None, "By default {muon} for muon, {adamw} for adamw.".format(**RATES)] = None
    noise: Annotated[float | None, "The size of exploration. By default 1 where plans are scored, or else 0.4."] = None
    drift_weight: Annotated[float, "The cost of diverging from the pretrained planner."] = 0.01
    progress_weight: Annotated[float, "What a metre is worth in a scored plan. More costs safety."] = 0.0182
    allow_test_split: AllowTestSplit = False
    seed: Annotated[int, "Fixes all that is random."] = 0

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = RATES[self.optimiser]

    def check(self) -> None:
        for name, value in vars(self).items():
            least = int(type(value) is int and name != "seed")
            if type(value) in (int, float) and not least <= value < 2**32:
                option = name.replace("_", "-")
                raise InputError(f"--{option} must be {least} or more, and below {2**32:,}, not {value}.")

    def noise_for(self, scored: bool) -> float:
        return self.noise if self.noise is not None else 1.0 if scored else GENTLE_NOISE

    def rate_at(self, done: int) -> float:
        """Return the learning rate after `done` steps. It falls over the last two thirds of the run."""
        return (self.learning_rate or 0.0) * min(1.5 * (1 - done / self.steps) + 0.02, 1)

    def env_keywords(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("config", "scenes", "planner", "source", "device", "hazards", "favour_failures")
        names += ("adversary", "attacked_share")
        chosen = given(**{name: getattr(self, name) for name in names})
        configured = read_config(Path(self.config).expanduser()) if self.config else {}
        if self.weights:
            planner = (configured | chosen).get("planner", gymnasium.spec(self.env_id).kwargs["default_planner"])
            chosen["planner"] = load_planner(planner, self.weights)
        if scenes := (configured | chosen).get("scenes"):
            chosen["scenes"] = without_held_out(open_scenes(scenes), self.allow_test_split)
        defaults = {key: value for key, value in ENV_DEFAULTS.items() if key not in configured}
        return defaults | chosen | {"show_memory": True}


@contextmanager
def tuning_run(
    args: TuningArgs, env: Any, policy: PlanPolicy, parts: list[Any], dist: DistributedContext = SINGLE_PROCESS
) -> Iterator[Run]:
    """Restore `parts` and the anchors' failure rates if the run was killed, and save the planner at the end.

    The episodes in play are not kept, so a resumed run has a new seed for its envs: `resumed_seed`.
    """
    out, engine = args.out.expanduser(), env.engine
    check_trainable(engine.store, args.allow_test_split)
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
    policy.planner.training_logs = merge_logs(policy.pretrained.training_logs, record_logs(engine.store))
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
    """Call `train` with the command line's options. An error ends the program with a message."""
    app = new_app()

    @app.command(help=kind.__doc__)
    @options_from(kind, positional="out")
    def command(**options: Any) -> None:
        args = kind(**given(**options))
        args.check()
        train(args)

    try:
        run_app(app)
    except SystemExit as stopped:  # Typer exits after a success too, which would skip what the program does next
        if stopped.code:
            raise
