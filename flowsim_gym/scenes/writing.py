"""Writes a store a shard at a time, so that a killed job resumes."""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy
from filelock import FileLock

from flowsim_gym.errors import FlowSimError, InputError
from flowsim_gym.files import dump_header, remove_partials, write_atomically
from flowsim_gym.progress import progress
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.shard import Skipped, index_arrays, join_indices, pack_scenes, read_contents, read_index
from flowsim_gym.scenes.store import HEADER, INDEX, VERSION, Store, read_header, shard_path

SHARD_SCENES = 128


def write_store(
    path: str | os.PathLike[str], names: Sequence[str], make_scenes: Callable[[range], Sequence[Scene]], **header: Any
) -> Store:
    """Write the scenes called `names`. `header` is as for `write_shards`."""
    if not names or len(set(names)) < len(names):
        raise InputError("A store needs at least one scene, and a different name for each. Remove the duplicates.")
    runs = [range(start, min(start + SHARD_SCENES, len(names))) for start in range(0, len(names), SHARD_SCENES)]

    def make_shards(wanted: list[int]) -> Iterable[tuple[int, bytes]]:
        with progress("Writing scenes", "scene", total=sum(len(runs[shard]) for shard in wanted)) as bar:
            for shard in wanted:
                yield shard, pack_scenes(make_scenes(runs[shard]))
                bar.update(len(runs[shard]))

    return write_shards(path, [[names[index] for index in run] for run in runs], make_shards, **header)


def write_shards(
    path: str | os.PathLike[str],
    keys: Sequence[Any],
    make_shards: Callable[[list[int]], Iterable[tuple[int, bytes | Skipped]]],
    *,
    origin: str,
    split: str,
    recipe: dict[str, Any],
    sensor_folder: str | None = None,
) -> Store:
    """Write a shard for each key, which says in JSON's types what goes into it.

    `make_shards` is given the numbers of those not yet on disk, and yields them in any order, each with its content or
    with why it has none. Those that had none are tried again by the next call, even in a finished store. They, or any
    of an unfinished store, may then have other keys, as after a damaged source file is replaced or removed.
    """
    folder, files = Path(path).expanduser(), [_digest(key) for key in keys]
    fixed = {"origin": origin, "split": split, "recipe": recipe}
    taken = InputError(f"{folder} already holds something else. Choose another path, or delete it first.")
    if folder.is_file() or (not (folder / HEADER).exists() and any(folder.glob("[!.]*"))):
        raise taken
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        unfinished = dump_header("store", VERSION, complete=False, **fixed).encode()
        if not (folder / HEADER).exists():
            write_atomically(folder / HEADER, unfinished)
        old = read_header(folder)
        same = old.get("keys") == _digest(files)
        mended = old.get("failed") and old["shards"].keys() <= set(files)
        if any(old[key] != value for key, value in fixed.items()) or (old["complete"] and not same and not mended):
            raise taken
        missing = [shard for shard, file in enumerate(files) if not shard_path(folder, file).exists()]
        if same and not missing and (folder / INDEX).exists():
            return Store(path)
        remove_partials(folder / "scenes")
        failed = {}
        for shard, content in make_shards(missing):
            if isinstance(content, Skipped):
                failed[files[shard]] = content
            else:
                write_atomically(shard_path(folder, files[shard]), content)
        write_atomically(folder / HEADER, unfinished)
        contents = _finish(folder, files, failed) | {"keys": _digest(files), "sensor_folder": sensor_folder}
        write_atomically(folder / HEADER, dump_header("store", VERSION, complete=True, **fixed, **contents).encode())
    return Store(path)


def attempt_log(log: str, make_shard: Callable[[], bytes]) -> bytes | Skipped:
    """A log's shard, or what is wrong."""
    try:
        return make_shard()
    except (FlowSimError, OSError) as error:
        return Skipped(log, str(error))
    except Exception as error:  # one log's odd geometry must not hold up all the others
        return Skipped(log, f"It met an unexpected error ({error!r:.300}). Please report this.")


def gather_logs(
    results: Iterable[tuple[int, bytes | Skipped]], wanted: int, logs: int, skip_bad_logs: bool
) -> Iterator[tuple[int, bytes | Skipped]]:
    """For `write_shards`: the good shards of those `wanted`, and then one error for all the bad, unless skipped."""
    bad = {}
    for shard, result in progress("Converting", "log", results, total=wanted):
        if isinstance(result, Skipped):
            bad[shard] = result
        else:
            yield shard, result
    if bad and not skip_bad_logs:
        raise InputError(_complaint([bad[shard] for shard in sorted(bad)], logs))
    yield from bad.items()


def _complaint(bad: list[Skipped], logs: int) -> str:
    names = defaultdict(list)
    for skipped in bad:
        names[skipped.reason].append(skipped.log)
    lines = [f"  {', '.join(logs)}: {reason}" for reason, logs in names.items()]
    return "\n".join(
        [
            f"{len(bad)} of {logs} logs could not be converted:",
            *lines,
            "The others are done. Put this right and run the command again, or add --skip-bad-logs to do without them.",
        ]
    )


def _finish(folder: Path, files: list[str], failed: dict[str, Skipped]) -> dict[str, Any]:
    """Write the index, and return what the header says of the shards."""
    contents = {
        file: ([], [failed[file]]) if file in failed else read_contents(shard_path(folder, file)) for file in files
    }
    shards = {file: len(names) for file, (names, _) in contents.items() if names}
    skipped = [skip for _, skips in contents.values() for skip in skips]
    if not shards:
        shutil.rmtree(folder / "scenes", ignore_errors=True)
        (folder / HEADER).unlink()
        raise InputError(f"Nothing could be converted. The first of {len(files)} logs: {skipped[0].reason}")
    for stale in set((folder / "scenes").glob("*.safetensors")) - {shard_path(folder, file) for file in files}:
        stale.unlink()
    index = join_indices([read_index(shard_path(folder, file)) for file in shards])
    write_atomically(folder / INDEX, safetensors.numpy.save(index_arrays(index)))
    names = [name for names, _ in contents.values() for name in names]
    return {"shards": shards, "scenes": names, "skipped": skipped, "failed": len(failed)}


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
