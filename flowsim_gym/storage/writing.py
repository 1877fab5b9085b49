"""Writes a store a shard at a time, so that a killed job resumes."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from flowsim_gym.errors import InputError
from flowsim_gym.files import checksum, dump_header, remove_partials, write_atomically
from flowsim_gym.progress import progress, say
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.shard import (
    VERSION,
    Contents,
    Index,
    Skipped,
    index_arrays,
    join_indices,
    pack_scenes,
    read_contents,
    token_names,
)
from flowsim_gym.storage.store import HEADER, INDEX, Store, is_store, read_header, shard_path
from flowsim_gym.storage.version_1 import fits_version_1

SHARD_SCENES = 128
MENDED = "mended"  # ends the key of the shard of a scene that was added after it had been skipped

type MadeShard = tuple[int, bytes | Skipped]  # a shard's number, with its content or with why it has none


def write_scenes(
    path: str | os.PathLike[str], scenes: Sequence[Scene], recipe: Callable[[int], dict[str, Any]], **header: Any
) -> Store:
    """Write scenes that are in memory. `recipe` gives that field of the header for a version of the format.

    If these scenes were written to `path` in version 1, that store is kept, resumed or mended in version 1.
    """
    folder, version, wanted = Path(path).expanduser(), VERSION, recipe(VERSION)
    found = read_header(folder)["recipe"] if is_store(folder) else wanted
    if found != wanted and all(map(fits_version_1, scenes)) and found == recipe(1):
        version, wanted = 1, found
    names = [scene.name for scene in scenes]
    return write_store(path, names, lambda at: [scenes[index] for index in at], version, recipe=wanted, **header)


def write_store(
    path: str | os.PathLike[str],
    names: Sequence[str],
    make_scenes: Callable[[range], Sequence[Scene | Skipped]],
    version: int = VERSION,
    **header: Any,
) -> Store:
    """Write the scenes called `names`, but for those that are made as `Skipped`. `header` is as for `write_shards`.

    The next call tries the skipped ones again. Each that can then be made gets a shard of its own after all the others,
    because latents are stored by shard, and so the shards of a finished store must not change.
    """
    if not names:
        raise InputError("A store needs at least one scene.")
    _check_names(names)
    runs = [range(start, min(start + SHARD_SCENES, len(names))) for start in range(0, len(names), SHARD_SCENES)]
    mended = _mended(Path(path).expanduser(), names, make_scenes)
    keys: list[Any] = [[names[index] for index in run] for run in runs] + [[[names[index]], MENDED] for index in mended]
    added, runs = {names[index] for index in mended}, runs + [range(index, index + 1) for index in mended]

    def make_shards(wanted: list[int]) -> Iterable[tuple[int, bytes]]:
        with progress("Writing scenes", "scene", total=sum(len(runs[shard]) for shard in wanted)) as bar:
            for shard in wanted:
                made, elsewhere = make_scenes(runs[shard]), added if shard < len(runs) - len(mended) else ()
                scenes = [each for each in made if isinstance(each, Scene) and each.name not in elsewhere]
                yield shard, pack_scenes(scenes, [each for each in made if isinstance(each, Skipped)], version)
                bar.update(len(runs[shard]))

    logs = [[names[index] for index in run] for run in runs]
    return write_shards(path, keys, make_shards, logs=logs, may_grow=bool(mended), **header)


def _mended(folder: Path, names: Sequence[str], make_scenes: Callable[[range], Sequence[Scene | Skipped]]) -> list[int]:
    """Return the scenes that the store in `folder` once skipped, and that it has gained since or can gain now."""
    old = read_header(folder) if is_store(folder) else {}
    files = {*old.get("shards", ()), *(file.stem for file in folder.glob("scenes/*.safetensors"))}
    skipped = _skipped_logs(old)
    return [
        index
        for index, name in enumerate(names)
        if _digest([[name], MENDED]) in files
        or (name in skipped and isinstance(make_scenes(range(index, index + 1))[0], Scene))
    ]


def _skipped_logs(header: dict[str, Any]) -> set[str]:
    """Return the logs of which a store has nothing."""
    return {skip.log for row in header.get("skipped", ()) if (skip := Skipped(*row)).whole}


def _changed(header: dict[str, Any], sources: Mapping[str, str | None]) -> list[str]:
    """Return the sources whose checksum is not the one in a store's header. Those that either lacks do not count."""
    recorded = header.get("sources", {})
    return [name for name, now in sources.items() if now and recorded.get(name) not in (now, None)]


def write_shards(
    path: str | os.PathLike[str],
    keys: Sequence[Any],
    make_shards: Callable[[list[int]], Iterable[MadeShard]],
    *,
    logs: Sequence[Sequence[str]] = (),
    sources: Mapping[str, str | None] = MappingProxyType({}),
    may_grow: bool = False,
    origin: str,
    split: str,
    recipe: dict[str, Any],
    sensor_folder: str | None = None,
    distinct_tokens: bool = False,
) -> Store:
    """Write a shard for each key, which says in JSON's types what goes into it.

    `make_shards` is given the numbers of those not yet on disk, and yields them in any order. Those that it skipped
    are tried again by the next call, even in a finished store. They, or any of an unfinished store, may then have
    other keys, as after a damaged source file is replaced or removed. `logs` names those in each shard.
    `sources` has a checksum of each log's files by its name, and of anything that logs share, such as a map, by another
    name. A finished store of other sources is refused, and an unfinished one writes the changed logs again.
    With `may_grow`, a finished store gains the shards that it lacks.
    A data set's logs have `distinct_tokens`, unlike several edits of one.
    """
    folder, files = Path(path).expanduser(), [_digest(key) for key in keys]
    fixed = {"origin": origin, "split": split, "recipe": recipe}

    def taken(what: str) -> InputError:
        return InputError(f"{folder} already holds something else: {what}. Choose another path, or delete it first.")

    # In this order, because another process that begins this store writes the header first.
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / HEADER).exists()):
        raise taken("files that are not a store")

    def left_to_do() -> list[int] | None:
        """Return the shards to make, or None if the store is whole."""
        missing = [shard for shard, file in enumerate(files) if not shard_path(folder, file).exists()]
        if not (folder / HEADER).exists():
            return missing
        old = read_header(folder)
        same, empty = old.get("keys") == _digest(files), not old["complete"] and not any(folder.glob("scenes/[!.]*"))
        mended = (may_grow or old.get("failed")) and old["shards"].keys() <= set(files)
        for key in (key for key in fixed if old[key] != fixed[key] and not empty):
            differs = "other settings or content" if key == "recipe" else f"the {key} {old[key]!r}, not {fixed[key]!r}"
            raise taken(f"a store with {differs}")
        if old["complete"] and not same and not mended:
            if logs and missing and len(new := logs[missing[0]]) == 1:
                raise taken(f"a finished store, since which {new[0]!r} is new or has other files or options")
            raise taken("a finished store of other logs")
        if old["complete"]:
            # A shared file may be what was repaired for the sake of the logs that failed.
            repaired = _skipped_logs(old) | (sources.keys() - set(chain(*logs)) if old["failed"] else set())
            for name in (name for name in _changed(old, sources) if name not in repaired):
                raise taken(f"a finished store, since which {name!r} has other content")
        return None if same and not missing and (folder / INDEX).exists() else missing

    def kept() -> Store:
        """Return the store that was whole already."""
        found = (store := Store(path)).sensor_folder
        if found and sensor_folder and Path(found).resolve() != Path(sensor_folder).resolve():
            raise InputError(
                f"{store.path} holds the same logs, but with the images of {found}. Choose another path. If the "
                f"images have only moved, keep this store, and give `flowsim encode` --sensors {sensor_folder}."
            )
        return store

    if sources and is_store(folder) and "sources" not in read_header(folder) and any(folder.glob("scenes/[!.]*")):
        sources = {}  # its header stays as it is, since its latents belong to that
        say(
            f"An earlier release wrote {folder}, and recorded no checksums of its sources. The logs that it has are "
            "kept as they are. If their files have changed since, convert to a new store."
        )
    recorded = {"sources": dict(sources)} if sources else {}

    if left_to_do() is None:  # which needs no lock, and so no right to write
        return kept()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (missing := left_to_do()) is None:
            return kept()
        unfinished = dump_header("store", VERSION, complete=False, **fixed, **recorded).encode()
        if not (old := read_header(folder) if is_store(folder) else {}).get("complete"):
            changed = set(_changed(old, sources))
            outdated = [shard for shard, names in enumerate(logs) if not changed.isdisjoint(names)]
            for shard in outdated:
                shard_path(folder, files[shard]).unlink(missing_ok=True)
            missing = sorted({*missing, *outdated})
            write_atomically(folder / HEADER, unfinished)
        remove_partials(folder)
        remove_partials(folder / "scenes")
        failed = {}
        for shard, content in make_shards(missing):
            if isinstance(content, Skipped):
                failed[files[shard]] = content
            else:
                write_atomically(shard_path(folder, files[shard]), content)
        contents, index, version = _gather(folder, files, failed, distinct_tokens)
        contents |= {"keys": _digest(files), "sensor_folder": sensor_folder} | recorded
        write_atomically(folder / HEADER, unfinished)
        for stale in set((folder / "scenes").glob("*.safetensors")) - {shard_path(folder, file) for file in files}:
            stale.unlink()
        write_atomically(folder / INDEX, safetensors.numpy.save(index))
        write_atomically(folder / HEADER, dump_header("store", version, complete=True, **fixed, **contents).encode())
    return Store(path)


def _gather(
    folder: Path, files: list[str], failed: dict[str, Skipped], distinct_tokens: bool
) -> tuple[dict[str, Any], dict[str, np.ndarray], int]:
    """Return what the header says of the shards, the arrays of their index, and the store's version.

    The version is that of the newest shard. So mending the index of an older store gives back the very same store,
    to which its latents still belong.
    """
    contents = {
        file: Contents([], [failed[file]], None) if file in failed else read_contents(shard_path(folder, file))
        for file in files
    }
    shards = {file: len(shard.names) for file, shard in contents.items() if shard.names}
    skipped = [skip for shard in contents.values() for skip in shard.skipped]
    if not shards:
        if not read_header(folder)["complete"]:
            shutil.rmtree(folder / "scenes", ignore_errors=True)
            (folder / HEADER).unlink()
        raise InputError(f"Nothing could be converted. The first of {len(files)} logs: {skipped[0].reason}")
    index = join_indices([shard.summary for shard in contents.values() if shard.summary])
    _check_names(names := [name for shard in contents.values() for name in shard.names])
    present = set(names)  # a shard goes on listing a skipped log that a later shard has
    skipped = [skip for skip in skipped if not (skip.whole and skip.log in present)]
    if distinct_tokens:
        _check_tokens(names, index)
    described = {"shards": shards, "scenes": names, "skipped": skipped, "failed": len(failed)}
    if any(splits := [split for shard in contents.values() for split in shard.splits]):
        described["splits"] = splits
    version = max(shard.version for shard in contents.values())
    arrays = index_arrays(index, version)
    return described | {"index": checksum(arrays)}, arrays, version


def _check_names(names: Sequence[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{count} scenes are named {name!r}. Remove or rename all but one, and try again.")


def _check_tokens(names: list[str], index: Index) -> None:
    owners, seen = np.arange(len(names)).repeat(index.frames)[index.named].tolist(), dict[str, int]()
    for token, scene in zip(token_names(index), owners, strict=True):
        if token in seen:
            raise InputError(
                f"The logs {names[seen[token]]!r} and {names[scene]!r} both have the token {token!r}, so one is "
                "probably a copy. Remove it, and run the command again."
            )
        seen[token] = scene


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
