"""The host's side: starts a worker, calls it, and says what became of it."""

import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from flowsim_gym.errors import InputError, WorkerError
from flowsim_gym.planners.worker.channel import Channel

LAUNCH = Path(__file__).with_name("launch.py")
HOSTS_OWN = ("PYTHONPATH", "PYTHONHOME", "PYTHONSAFEPATH", "VIRTUAL_ENV")
KEPT_LINES, GRACE_S = 100, 1.0


class Process:
    """Runs one worker as a child process, which ends with this object or with this program."""

    def __init__(self, python: Path, folder: Path, environment: Mapping[str, str], timeout_s: float) -> None:
        if os.name != "posix":
            raise InputError("Workers run on Linux and macOS. On Windows, use WSL.")
        self._python, self._timeout_s, self._owner = python, timeout_s, os.getpid()
        self.computed_s = 0.0  # by the planner, within all calls
        (their_in, our_out), (our_in, their_out), memory = os.pipe(), os.pipe(), _shared_memory()
        self._channel = Channel(our_in, our_out, memory)
        inherited = {name: value for name, value in os.environ.items() if name not in HOSTS_OWN}
        path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
        try:
            self._child = subprocess.Popen(
                [python, "-u", LAUNCH, *map(str, (their_in, their_out, memory))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=inherited | {"PATH": path} | dict(environment),
                pass_fds=(their_in, their_out, memory),
                start_new_session=True,  # so that whatever it starts can be ended with it
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        self._output: deque[str] = deque(maxlen=KEPT_LINES)
        self._reader = threading.Thread(target=_relay, args=(self._child.stdout, self._output), daemon=True)
        self._reader.start()
        self.stop = weakref.finalize(self, _stop, self._child, self._channel, self._owner)
        self.versions: str = self._exchange("start", None)

    @property
    def usable(self) -> bool:
        """Return False once the worker is stopped or dead, and in a fork of the program that started it."""
        return self.stop.alive and self._owner == os.getpid() and self._child.poll() is None

    def call(self, method: str, *arguments: Any, device: torch.device | None, reply_on: torch.device | str) -> Any:
        """Call a method of the worker's `Service` on `device`, and return its result with tensors on `reply_on`.

        With no `device`, the worker is given CPU tensors and its planner stays where it is.
        """
        call = {"method": method, "arguments": arguments, "device": device and str(device), "reply_on": str(reply_on)}
        result = self._exchange(method, call)
        if method == "load":  # the weights were far larger than any later message
            self._channel.release_memory()
        return result

    def _exchange(self, method: str, call: dict[str, Any] | None) -> Any:
        try:
            if call:
                self._output.clear()
                self._channel.send(call, call["device"] or "cpu")
            reply = self._channel.receive() if self._answers() else None
        except (EOFError, BrokenPipeError):
            reply = None
        except BaseException:  # such as Ctrl-C: the answer would be taken for that of the next call
            self.stop()
            raise
        if reply is None:
            raise self._lost(method)
        if "error" not in reply:
            self.computed_s += reply["seconds"]
            return reply["result"]
        if reply["advice"]:
            raise InputError(reply["error"])
        raise WorkerError(f"The planner in {self._python} failed in `{method}`:\n\n{reply['error']}")

    def _answers(self) -> bool:
        """Wait for an answer, and return False if the worker dies or times out first.

        Forks of a dead worker may hold its pipe open, so the process itself is watched too.
        """
        deadline = time.monotonic() + self._timeout_s
        while not self._channel.ready(min(GRACE_S, self._timeout_s)):
            if self._child.poll() is not None or time.monotonic() > deadline:
                return False
        return True

    def _lost(self, method: str) -> WorkerError:
        try:
            status = self._child.wait(GRACE_S)
            what = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            cure = "It may have run out of memory." if status == -signal.SIGKILL else ""
            if method == "start":
                cure = "It needs Python 3.8 or later, with torch and numpy."
        except subprocess.TimeoutExpired:
            self._child.send_signal(signal.SIGUSR1)  # which makes it print where each thread is
            time.sleep(GRACE_S / 2)
            what, cure = f"gave no answer for {self._timeout_s:g} s", "If it is only slow, raise `timeout_s`."
        self.stop()
        self._reader.join(GRACE_S)
        output = "".join(self._output).rstrip()
        told = f"Its last output:\n\n{output}" if output else "It printed nothing."
        return WorkerError(" ".join(filter(None, [f"The worker in {self._python} {what} in `{method}`.", cure, told])))


def _shared_memory() -> int:
    """Return the descriptor of a file with no name. A memfd is not bound by the small /dev/shm of containers."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("flowsim-worker")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _relay(stream: IO[bytes], kept: deque[str]) -> None:
    with stream:
        for line in stream:
            kept.append(text := line.decode(errors="replace"))
            logging.getLogger("flowsim_gym.worker").info(text.rstrip())


def _stop(child: subprocess.Popen[bytes], channel: Channel, owner: int) -> None:
    if owner == os.getpid():
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    channel.close()
    if child.stdin:
        child.stdin.close()
