"""What every training run has: a checkpoint to resume from, curves, and a progress bar."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import InputError
from flowsim_gym.progress import progress
from flowsim_gym.training.checkpoint import Checkpoint, checkpoint_path, sole_run

CHECKPOINT_S = 60.0


@contextmanager
def finishing(out: Path) -> Iterator[None]:
    """Delete the run's checkpoint once the block has written its result. If that fails, the checkpoint stays."""
    yield
    checkpoint_path(out).unlink(missing_ok=True)


class Run(ExitStack):
    """Tracks a run that trains `parts`, its modules and optimisers. A checkpoint beside `out` restores them.

    A checkpoint with other `settings` is refused. All processes hold equal parts and only the main one touches the
    disk, so a run resumes with any number of them.
    """

    def __init__(
        self,
        out: Path,
        settings: dict[str, Any],
        parts: Sequence[Any],
        steps: int,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        super().__init__()
        self._checkpoint, self._parts, self._saved_at = Checkpoint(out, settings, dist), parts, time.monotonic()
        self.done, self.steps, self._is_main = 0, steps, dist.is_main
        self.notes: dict[str, Tensor] = {}  # as last given to `advance` before the checkpoint
        if saved := self._checkpoint.load():
            self._restore(saved)
        if self._is_main:
            self._take_over(out)

    def log(self, step: int, values: Mapping[str, Any], shown: bool = True) -> None:
        if not self._is_main:
            return
        self._curves.add(step, values)
        if shown:
            self._bar.set_postfix({name.split("/")[-1]: f"{x:.3f}" for name, x in values.items()}, refresh=False)

    def advance(self, done: int, notes: dict[str, Tensor] | None = None) -> None:
        """Say how many steps are done. A checkpoint is written every minute."""
        before, self.done = self.done, done
        if not self._is_main:
            return
        self._bar.update(min(done, self.steps) - before)
        if time.monotonic() - self._saved_at > CHECKPOINT_S and done < self.steps:
            states = [part.state_dict() for part in self._parts]
            self._checkpoint.save({"step": done, "notes": notes or {}, "states": states})
            self._saved_at = time.monotonic()

    def _take_over(self, out: Path) -> None:
        from flowsim_gym.training.curves import Curves  # slow to import

        folder = out.with_name(f"{out.name}.tensorboard")
        with ExitStack() as taken:
            taken.enter_context(sole_run(folder / ".lock", f"Another run is training {out} now."))
            self._curves = Curves(folder, self.done + 1)
            self.enter_context(taken.pop_all())
        self._bar = self.enter_context(progress("Training", "step", initial=self.done, total=self.steps))

    def _restore(self, saved: dict[str, Any]) -> None:
        try:
            for part, state in zip(self._parts, saved["states"], strict=True):
                part.load_state_dict(state)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(
                f"{self._checkpoint.path} is a checkpoint of another model. Delete it to start anew."
            ) from error
        self.done, self.notes = saved["step"], saved["notes"]
