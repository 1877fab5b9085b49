"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """A line that stays, above any bar."""
    tqdm.write(message, sys.stderr)


def progress(title: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A bar that vanishes when it is done, and that writes seldom where it goes to a log."""
    return tqdm(items, title, unit=unit, leave=False, mininterval=0.2 if sys.stderr.isatty() else 5, **options)
