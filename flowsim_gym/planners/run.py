"""What every training run has: a checkpoint to resume from, curves, and a progress bar."""

import io
import pickle
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from flowsim_gym.errors import InputError
from flowsim_gym.files import dump_header, parse_header, write_atomically
from flowsim_gym.progress import progress

VERSION = 1
CHECKPOINT_S = 60.0


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.resume")


def check_recipe(path: Path, saved: dict[str, Any], recipe: dict[str, Any]) -> None:
    if changed := {key: saved.get(key) for key, now in recipe.items() if saved.get(key) != now}:
        raise InputError(f"{path} is from a run with other settings: {changed}. Use those, or delete it.")


class Run:
    """`parts` are modules and optimisers. A checkpoint beside `out` restores them, if its `recipe` is the same."""

    def __init__(self, out: Path, recipe: dict[str, Any], parts: Sequence[Any], steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self._path, self._recipe, self._parts, self._saved_at = checkpoint_path(out), recipe, parts, time.monotonic()
        self.done, self.steps = 0, steps
        self.notes: dict[str, Tensor] = {}  # as last given to `advance` before the checkpoint
        if self._path.exists():
            saved = self._read()
            for part, state in zip(parts, saved["states"], strict=True):
                part.load_state_dict(state)
            self.done, self.notes = saved["step"], saved["notes"]
        self._board = SummaryWriter(out.with_name(f"{out.name}.tensorboard"), purge_step=self.done + 1)
        self._bar = progress("Training", "step", initial=self.done, total=steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._board.close()

    def log(self, step: int, values: Mapping[str, Any], shown: bool = True) -> None:
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        if shown:
            self._bar.set_postfix({name.split("/")[-1]: f"{x:.3f}" for name, x in values.items()}, refresh=False)

    def advance(self, done: int, notes: dict[str, Tensor] | None = None) -> None:
        """Say how many steps are done. A checkpoint is written every minute."""
        self._bar.update(min(done, self.steps) - self.done)
        self.done = done
        if time.monotonic() - self._saved_at > CHECKPOINT_S and done < self.steps:
            states = [part.state_dict() for part in self._parts]
            saved = {"recipe": self._recipe, "step": done, "notes": notes or {}, "states": states}
            torch.save({"header": dump_header("checkpoint", VERSION), **saved}, file := io.BytesIO())
            write_atomically(self._path, file.getvalue())
            self._board.flush()
            self._saved_at = time.monotonic()

    def _read(self) -> dict[str, Any]:
        try:
            saved = torch.load(self._path, map_location="cpu", weights_only=True)
            parse_header(saved["header"], "checkpoint", VERSION, self._path)
        except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise InputError(f"{self._path} is damaged or is not a checkpoint. Delete it to start anew.") from error
        check_recipe(self._path, saved["recipe"], self._recipe)
        return saved
