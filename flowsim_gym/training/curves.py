"""Writes a run's curves as a TensorBoard event file."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from flowsim_gym.files import reporting_full_disk


class Curves:
    """A new event file in `folder`. TensorBoard drops what earlier runs wrote there from `first_step` on.

    Torch's `SummaryWriter` is not used, because its thread prints a traceback when a write fails.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        now_s, now_ns = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names
        self._path = folder / f"events.out.tfevents.{now_s}.{now_ns:09d}.{os.getpid()}"
        self._append(first_step, file_version="brain.Event:2")
        self._append(first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Add a point to each of the named curves."""
        points = [Summary.Value(tag=name, simple_value=float(value)) for name, value in values.items()]
        self._append(step, summary=Summary(value=points))

    def _append(self, step: int, **content: Any) -> None:
        with reporting_full_disk(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
