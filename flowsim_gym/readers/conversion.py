"""Converts a data set a log at a time, and reports all the logs that cannot be read in one error."""

import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flowsim_gym.errors import FlowSimError, InputError
from flowsim_gym.progress import progress
from flowsim_gym.storage.shard import Skipped
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import MadeShard, write_shards


def write_logs(
    path: str | os.PathLike[str],
    logs: Sequence[tuple[str, Any]],
    convert: Callable[[list[int]], Iterable[MadeShard]],
    skip_bad_logs: bool,
    **header: Any,
) -> Store:
    """Write a store with a shard for each log, which is given as its name and its key. See `write_shards`.

    A log that cannot be read leaves the store unfinished, once all others are written, unless `skip_bad_logs`.
    """

    def make_shards(wanted: list[int]) -> Iterator[MadeShard]:
        bad = {}
        for shard, result in progress("Converting", "log", convert(wanted), total=len(wanted)):
            if isinstance(result, Skipped):
                bad[shard] = result
            else:
                yield shard, result
        if bad and not skip_bad_logs:
            raise _unreadable([bad[shard] for shard in sorted(bad)], len(logs))
        yield from bad.items()

    return write_shards(path, [key for _, key in logs], make_shards, logs=[[name] for name, _ in logs], **header)


def checksum_files(*files: Path) -> str | None:
    """Return a checksum of what these files hold, or None if one cannot be read."""
    crc = 0
    try:
        for path in files:
            with path.open("rb") as file:
                for block in iter(partial(file.read, 2**20), b""):
                    crc = zlib.crc32(block, crc)
    except OSError:  # converting the log meets the same error, and reports it
        return None
    return f"{crc:08x}"


def checksum_sources(files: Mapping[str, Sequence[Path]]) -> dict[str, str | None]:
    """Return the `sources` of `write_shards`, given the files of each log or map."""
    return {name: checksum_files(*files[name]) for name in progress("Checking files", "log", list(files))}


def attempt_log(log: str, make_shard: Callable[..., bytes], *arguments: Any) -> bytes | Skipped:
    """Return the shard that `make_shard` makes of these arguments, or what is wrong with the log."""
    try:
        return make_shard(*arguments)
    except (FlowSimError, OSError) as error:
        return Skipped(log, str(error))
    except Exception as error:  # one log's odd geometry must not hold up all the others
        return Skipped(log, f"It met an unexpected error ({error!r:.300}). Please report this.")


def _unreadable(bad: list[Skipped], total: int) -> InputError:
    names = defaultdict(list)
    for skipped in bad:
        names[skipped.reason].append(skipped.log)
    lines = "".join(f"  {', '.join(logs)}: {reason}\n" for reason, logs in names.items())
    return InputError(
        f"{len(bad)} of {total} logs could not be converted:\n{lines}"
        "The others are done. Put this right and run the command again, or add --skip-bad-logs to do without them."
    )
