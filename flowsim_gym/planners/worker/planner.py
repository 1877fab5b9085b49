"""A `Planner` that lives in another Python environment."""

import math
import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from flowsim_gym.errors import InputError, MismatchError, MissingError, unknown
from flowsim_gym.files import PACKAGE
from flowsim_gym.planners.base import Frame, Planner, Tensors
from flowsim_gym.planners.factory import names_a_factory
from flowsim_gym.planners.latent_spec import LatentSpace
from flowsim_gym.planners.lightning import read_state_dict
from flowsim_gym.planners.worker.process import Process
from flowsim_gym.scenes.sensors import SensorLog

ADAPTERS = {"uniad": f"{PACKAGE / 'planners/uniad/planner.py'}:UniAD"}
PathLike = str | os.PathLike[str]


class WorkerPlanner(Planner):
    """Runs a planner in a child process. Episodes' memory stays here, so copies share the one process.

    A process that has died or been closed is started anew by the next call.

    Args:
        python: The interpreter of the planner's environment: 3.8 or later, with torch and numpy.
        planner: "uniad", or FILE.py:FUNCTION, which returns a `Planner`.
        folder: Where the worker runs and looks first for imports, such as the planner's checkout.
        checkpoint: A file with a `state_dict`. It is read here, without running its code, and passed as `weights`.
        arguments: Other keywords for the function, of JSON's types.
        environment: Variables to set. The worker inherits ours, but for PYTHONPATH and the like.
        device: Where the worker computes. By default where the env does.
        timeout_s: For each call, and for loading.
    """

    has_gradient = False

    def __init__(
        self,
        python: PathLike,
        planner: str,
        folder: PathLike = ".",
        checkpoint: PathLike | None = None,
        arguments: Mapping[str, Any] | None = None,
        environment: Mapping[str, str] | None = None,
        device: str | torch.device | None = None,
        timeout_s: float = 600.0,
    ) -> None:
        super().__init__()
        if not isinstance(timeout_s, int | float) or not 0 < timeout_s <= math.inf:
            raise InputError(f"timeout_s must be a number of seconds above 0, not {timeout_s!r}.")
        if not (found := shutil.which(expanded(python))):
            raise MissingError(
                f"There is no Python at {python}. In the planner's environment, `which python` prints the path to give."
            )
        if not (folder := _absolute(folder)).is_dir():
            raise MissingError(f"There is no folder at {folder} for the worker to run in. Check the path.")
        weights = None if checkpoint is None else _absolute(checkpoint)
        if weights and not weights.is_file():
            raise MissingError(f"There is no checkpoint at {weights}. Check the path.")
        if planner not in ADAPTERS and not names_a_factory(planner):
            raise InputError(f"{unknown('planner for a worker', planner, ADAPTERS)} Or give FILE.py:FUNCTION.")
        try:
            self._device = None if device is None else torch.device(device)
        except RuntimeError as error:
            raise InputError(f"A worker's device is cpu, cuda or cuda:N, not {device!r}.") from error
        factory = ADAPTERS.get(planner) or str(_absolute(planner))
        variables = {name: os.path.expandvars(expanded(value)) for name, value in (environment or {}).items()}
        self._link = _Link(_absolute(found), folder, variables, timeout_s, factory, dict(arguments or {}), weights)
        described = self._link.start()
        vars(self).update(described["traits"])
        self.latent_spec, self.sensors = LatentSpace.from_json(described["latent"]).spec, described["sensors"]
        self._state, self._has_cuda = described["state"], described["cuda"]

    @property
    def fingerprint(self) -> str:
        return self._link.fingerprint

    @property
    def process(self) -> Process:
        """Return the running process, which knows its `versions` and how long the planner has computed."""
        return self._link.running()

    def close(self) -> None:
        """End the process now, and not when the last copy of this planner is dropped."""
        if self._link.process:
            self._link.process.stop()

    def read_sensors(self, log: SensorLog, frame: int) -> Tensors:
        scene = log.scene
        given = scene.name, torch.tensor(scene.ego), scene.origin, torch.tensor(scene.recording.sensors)
        with self._link.lock:
            return self.process.call("read_sensors", *given, _absolute(log.folder), frame, device=None, reply_on="cpu")

    def encode(self, sensors: Tensors) -> Any:
        return self._call("encode", next(iter(sensors.values())).device, sensors)

    def decode(
        self, latent: Any, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensors, Tensors]:
        return tuple(self._call("decode", status.device, latent, status, state, _seed_from(generator)))

    def plan(
        self, latent: Any, status: Tensor, state: Tensors, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensors]:
        return tuple(self._call("plan", status.device, latent, status, state, _seed_from(generator)))

    def uncut(self, frames: Sequence[Frame]) -> list[Tensors] | None:
        given = [frame._replace(generator=_seed_from(frame.generator)) for frame in frames]  # type: ignore[arg-type]
        return self._call("uncut", frames[0].status.device, given)

    def initial_state(self, batch: int, device: torch.device) -> Tensors:
        """Repeat the state that the worker gave once for one episode, since the env asks for it at every step."""
        return {name: part.to(device).repeat_interleave(batch, 0) for name, part in self._state.items()}

    def _call(self, method: str, ours: torch.device, *arguments: Any) -> Any:
        if (theirs := self._device or ours).type == "cuda" and not self._has_cuda:
            raise InputError(f'The torch of {self._link.python} finds no GPU. Give the worker device = "cpu".')
        with self._link.lock:
            return self.process.call(method, *arguments, device=theirs, reply_on=ours)


@dataclass
class _Link:
    """Holds a worker's process, and all that is needed to start another like it."""

    python: Path
    folder: Path
    environment: dict[str, str]
    timeout_s: float
    factory: str
    arguments: dict[str, Any]
    checkpoint: Path | None
    fingerprint: str = ""
    process: Process | None = None
    lock: Any = field(default_factory=threading.RLock)

    def start(self) -> dict[str, Any]:
        if self.process:
            self.process.stop()
        weights = {"weights": read_state_dict(self.checkpoint)} if self.checkpoint else {}
        process = Process(self.python, self.folder, self.environment, self.timeout_s)
        try:
            described = process.call("load", self.factory, self.arguments | weights, device=None, reply_on="cpu")
            if self.fingerprint not in ("", described["fingerprint"]):
                raise MismatchError(f"Started anew, {self.factory} has another encoder. Load or seed its weights.")
        except BaseException:
            process.stop()
            raise
        self.process, self.fingerprint = process, described["fingerprint"]
        return described

    def running(self) -> Process:
        with self.lock:
            if self.process is None or not self.process.usable:
                self.start()
            assert self.process
            return self.process

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the process, so that another program starts one of its own."""
        return _Link, tuple(value for name, value in vars(self).items() if name not in ("process", "lock"))


def expanded(text: object) -> str:
    """Expand ~ in a path. Unlike pathlib, leave a mistyped ~name alone, so that the error is of a missing file."""
    return os.path.expanduser(str(text))  # noqa: PTH111


def _absolute(path: PathLike) -> Path:
    """Make a path absolute without following links, because a virtual environment's Python is one."""
    return Path(expanded(path)).absolute()


def _seed_from(generator: torch.Generator | None) -> int | None:
    """Return a seed for the worker's generator, since a generator's state differs between versions of torch.

    One that was just seeded, as the env's is, gives its own seed, so the worker draws what it would have drawn.
    """
    if generator is None:
        return None
    seed = generator.initial_seed()
    fresh = generator.get_state().equal(torch.Generator(generator.device).manual_seed(seed).get_state())
    drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
    return seed if fresh else int(drawn)
