"""Keeps the built-in stores in the cache: generates them, mends them, and deletes those of unused versions."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from flowsim_gym.errors import InputError
from flowsim_gym.files import PACKAGE, cache_folder, dump_header, is_unused, parse_header, write_atomically
from flowsim_gym.progress import say
from flowsim_gym.storage import latents
from flowsim_gym.storage.shard import VERSION, read_contents, read_scene
from flowsim_gym.storage.store import HEADER, INDEX, Store
from flowsim_gym.world.generator import BUILTIN, generate, generator_version, header_fields

CHECKED = ".checked"  # lists a folder's files as they were when they were last found sound


def builtin_store(name: str) -> Store:
    """Return one of the `BUILTIN` stores. It is generated on first use, and whatever is damaged is made again."""
    seed, count = BUILTIN[name]
    folder = cache_folder() / generator_version() / name.replace(":", "-")
    with FileLock(folder / ".opening"):
        if not _is_as_checked(folder, "scenes/[!.]*"):
            for shard in folder.glob("scenes/[!.]*"):
                _delete_if_damaged(shard, partial(_read_scenes, shard))
            # Resuming an unfinished store writes the missing shards, and then the same index and header as before.
            unfinished = dump_header("store", VERSION, complete=False, **header_fields(seed))
            write_atomically(folder / HEADER, unfinished.encode())
        store = generate(folder, count, seed)
        _mark_checked(folder, "scenes/[!.]*")
        for encoder in folder.glob("latents/*/"):
            with suppress(Timeout), FileLock(encoder / ".lock", timeout=0):  # unless it is being encoded right now
                _mend_latents(latents.Latents(store, encoder.name))
    _prune()
    store.label = name
    return store


def _listing(folder: Path, shards: str) -> bytes:
    files = [*folder.glob("*.json"), *folder.glob(INDEX), *folder.glob(shards)]
    return repr(sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)).encode()


def _is_as_checked(folder: Path, shards: str) -> bool:
    return (folder / CHECKED).exists() and (folder / CHECKED).read_bytes() == _listing(folder, shards)


def _mark_checked(folder: Path, shards: str) -> None:
    """Record that a folder's files are sound. This also tells `_prune` that they are in use."""
    write_atomically(folder / CHECKED, _listing(folder, shards))


def _delete_if_damaged(path: Path, read: Callable[[], object]) -> None:
    try:
        if path.exists():
            read()
    except InputError:
        say(f"{path} is damaged, and will be made again.")
        path.unlink()


def _read_scenes(shard: Path) -> None:
    contents = read_contents(shard)
    for position, checksum in enumerate(contents.summary.checksums if contents.summary else ()):
        read_scene(shard, position, contents.names[position], checksum, {})


def _mend_latents(stored: latents.Latents) -> None:
    """Delete damaged files of latents, and mark the rest as unfinished, so that their next use encodes what is gone."""
    store, header, index = stored.store, stored.folder / latents.HEADER, stored.folder / INDEX
    _delete_if_damaged(header, lambda: stored.complete)
    if _is_as_checked(stored.folder, "[!.]*") and (stored.complete or not header.exists()):
        return

    def read(scenes: range) -> None:
        for scene in scenes:
            stored.read(scene, 0, len(store.anchors[scene]))

    # The header is written last, so a shard that is older is as the encoder left it.
    finished_ns = header.stat().st_mtime_ns if stored.complete else 0
    shards = [stored.folder / f"{file}.safetensors" for file in store.files]
    for shard, scenes in zip(shards, store.shards, strict=True):
        if shard.exists() and shard.stat().st_mtime_ns >= finished_ns:
            _delete_if_damaged(shard, partial(read, scenes))
    _delete_if_damaged(index, lambda: stored.encoded)
    if not stored.complete or not all(path.exists() for path in [index, *shards]):
        header.unlink(missing_ok=True)
    _mark_checked(stored.folder, "[!.]*")


def _prune() -> None:
    """Delete other versions' stores that have long been unused, unless they hold latents of a user's own planner."""
    for folder in cache_folder().glob(f"{'[0-9a-f]' * 12}/builtin-*/"):
        with suppress(OSError, InputError):  # another process is using or pruning it, or a header cannot be read
            unused = all(is_unused(path) for path in folder.rglob("*") if path.is_file())
            if folder.parent.name != generator_version() and unused and all(map(_is_shipped, folder.glob("latents/*"))):
                # Renaming comes first, so that no process finds half a store.
                shutil.rmtree(folder.rename(folder.with_suffix(".pruned")))
                folder.parent.rmdir()


def _is_shipped(encoder: Path) -> bool:
    path = encoder / latents.HEADER
    planner = parse_header(path.read_bytes(), "latents", latents.VERSION, path)["planner"]
    return planner in {weights.stem for weights in PACKAGE.glob("weights/*.safetensors")}
