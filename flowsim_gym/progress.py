"""Progress bars, on standard error."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from flowsim_gym.distributed import is_main

TICK_S = 0.5
# tqdm's own lock spans forked processes, so one that is killed while it draws would hang the others.
tqdm.set_lock(threading.RLock())
above_bars = tqdm.external_write_mode  # for what prints while a bar may be showing


def say(message: str) -> None:
    """Print a line that stays, above any bar. Under `torchrun`, lines and bars are the first process's alone."""
    if is_main():
        tqdm.write(message, sys.stderr)


@cache
def say_once(message: str) -> None:
    """Log a warning, unless this process has given the same one before."""
    logging.getLogger("flowsim_gym").warning(message)


def progress(title: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """Return a bar that vanishes when it is done, and that writes seldom where it goes to a log."""
    options |= {} if is_main() else {"disable": True}
    return tqdm(items, title, unit=unit, leave=False, mininterval=0.2 if sys.stderr.isatty() else 5, **options)


@contextmanager
def waiting(title: str, after_s: float = 0.0) -> Iterator[None]:
    """Show a clock on a terminal, or a line in a log, once work that cannot count its steps has taken `after_s`."""
    done = threading.Event()

    def keep_time() -> None:
        if after_s and done.wait(after_s):
            return
        if not sys.stderr.isatty():
            say(title)
            return
        with progress(title, "", bar_format="{desc} [{elapsed}]") as clock:
            while not done.wait(TICK_S):
                clock.refresh()

    (thread := threading.Thread(target=keep_time, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def running(command: str) -> Iterator[None]:
    """Show a clock for a whole command on a terminal, so that nothing slow is silent, not even importing torch."""
    if not sys.stderr.isatty():
        yield
        return
    logging.basicConfig(format="%(message)s")
    with logging_redirect_tqdm(), waiting(command, after_s=1.0):
        yield
