"""The script that a worker's interpreter runs, with the channel's three file descriptors as arguments."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import types
from pathlib import Path


def _end_with_host() -> None:
    """Kill this worker when the host ends. The host never writes to standard input, and closes it only by ending."""
    with contextlib.suppress(OSError):
        os.read(_lifeline, 1)
    os.killpg(0, signal.SIGKILL)  # it leads a session of its own, so this also ends what it has started


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a prompt for input fails, and does not hang
    threading.Thread(target=_end_with_host, daemon=True).start()
    for descriptor in sys.argv[1:]:  # or a program that the planner starts would keep the pipes open after a crash
        os.set_inheritable(int(descriptor), False)

    # The package's own __init__ needs gymnasium, and the folder above it may hold the host's torch.
    package = sys.modules["flowsim_gym"] = types.ModuleType("flowsim_gym")
    package.__path__ = [str(Path(__file__).resolve().parents[2])]
    sys.path[0] = str(Path.cwd())

    from flowsim_gym.planners.base import Planner
    from flowsim_gym.planners.latent_spec import Grid, Tokens, Views
    from flowsim_gym.planners.worker.channel import Channel
    from flowsim_gym.planners.worker.service import serve

    vars(package).update(Planner=Planner, Grid=Grid, Tokens=Tokens, Views=Views)
    channel = Channel(*map(int, sys.argv[1:]))
    del sys.argv[1:]
    serve(channel)
