"""The file from which a killed training run or attack goes on."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import InputError
from flowsim_gym.files import dump_header, parse_header, reporting_full_disk, write_atomically

VERSION = 2


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.resume")


@contextmanager
def sole_run(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock file `path` during the block, or refuse at once if another run holds it."""
    lock = FileLock(path, timeout=0)
    try:
        with reporting_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
    except Timeout as error:
        raise InputError(f"{refusal} Stop it, or choose another path.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            path.unlink()
        lock.release()


class Checkpoint:
    """Keeps a job's state in `OUT.resume`, for a job with the same `settings`. Only the main process touches the disk.

    The file is a line of header and then torch's own format, whose reader compares no checksum.
    """

    def __init__(self, out: Path, settings: dict[str, Any], dist: DistributedContext = SINGLE_PROCESS) -> None:
        self.path, self._settings, self._dist = checkpoint_path(out), settings, dist

    def load(self) -> Any:
        """Return the state that was last saved, or None if there is none."""
        if (content := self._dist.on_main(lambda: self.path.read_bytes() if self.path.exists() else None)) is None:
            return None
        line, _, rest = content.partition(b"\n")
        if (header := parse_header(line, "checkpoint", VERSION, self.path))["version"] < VERSION:
            raise InputError(f"{self.path} is from an earlier release. Finish the run with that release, or delete it.")
        if header.get("content") != zlib.crc32(rest):
            raise InputError(f"{self.path} is damaged. Restore it from a copy, or delete it to start anew.")
        saved = torch.load(io.BytesIO(rest), map_location="cpu", weights_only=True)
        then = saved["settings"]
        if changed := {key: then.get(key) for key, now in self._settings.items() if then.get(key) != now}:
            raise InputError(f"{self.path} is from a run with other settings: {changed}. Use those, or delete it.")
        return saved["state"]

    def save(self, state: Any) -> None:
        if self._dist.is_main:
            torch.save({"settings": self._settings, "state": state}, file := io.BytesIO())
            header = dump_header("checkpoint", VERSION, content=zlib.crc32(file.getbuffer()))
            write_atomically(self.path, header.encode() + b"\n" + file.getvalue())
