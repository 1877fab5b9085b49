import io
import logging
import sys
import threading

import pytest
from rich.text import Text

from flowsim_gym.cli.main import main
from flowsim_gym.evaluation import info


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.ticked = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "flowsim info [" in text:
            self.ticked.set()
        return super().write(text)

    def lines(self):
        """What is left to see, given that tqdm blanks a bar before it writes over it."""
        lines = (Text.from_ansi(line.rpartition("\r")[2]).plain.split() for line in self.getvalue().split("\n"))
        return [" ".join(words) for words in lines if words]


@pytest.mark.parametrize(("interrupted", "status", "left"), [(False, 0, ["scenes 3"]), (True, 130, [])])
def test_a_slow_command_shows_a_clock_that_leaves_no_trace(monkeypatch, interrupted, status, left):
    def slow(_):
        assert terminal.ticked.wait(60)
        logging.getLogger("flowsim_gym").warning("A remark.")
        if interrupted:
            raise KeyboardInterrupt
        return {"scenes": 3}

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(info, "describe", slow)
    monkeypatch.setattr(sys, "argv", ["flowsim", "info", "store"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert (stopped.value.code, terminal.lines()) == (status, ["A remark.", *left])
