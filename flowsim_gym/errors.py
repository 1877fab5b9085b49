"""The errors that bad input raises. Each message names the cause and the cure."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches


class FlowSimError(Exception):
    """Something that the user can put right. The command line prints it without a traceback."""


class InputError(FlowSimError, ValueError):
    """A value or a file is not what it has to be."""


class MissingError(FlowSimError, FileNotFoundError):
    """A store, a model or a package is not there."""


class DiskFullError(FlowSimError, OSError):
    """There is no room to write a result."""


class WorkerError(FlowSimError, RuntimeError):
    """A planner in another process raised an error, died or hung."""


class MismatchError(InputError):
    """Latents, planner and predictor do not come from one encoder."""


def unknown(what: str, name: object, known: Collection[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one."""
    nearest = get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = ", ".join(map(repr, list(known)[:12])) + (f" and {len(known) - 12} more" if len(known) > 12 else "")
    return InputError(f"Unknown {what} {name!r}.{hint} Choose from {choices}.")
