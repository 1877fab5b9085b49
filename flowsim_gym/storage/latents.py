"""One encoder's latents for a store. Any of a scene's frames may be left without one."""

import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from flowsim_gym.distributed import SINGLE_PROCESS, DistributedContext
from flowsim_gym.errors import DiskFullError, InputError
from flowsim_gym.files import checksum, dump_header, parse_header, remove_partials, write_atomically
from flowsim_gym.progress import progress, say
from flowsim_gym.storage.shard import damaged, open_arrays
from flowsim_gym.storage.store import INDEX, Store
from flowsim_gym.storage.streaming import streaming_arrays

VERSION = 2
HEADER = "latents.json"
LONGEST_GAP = 16  # frames: what a predictor is trained for by default
COPIED_BYTES = 50e6  # of the latents that a shard has already, at a time

# Given a scene and some of its frames, yields those that it can encode, with their latents, in order and in batches.
type Encode = Callable[[int, np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]


class Latents:
    """The latents that the encoder with this fingerprint made, or is to make, of a store's frames."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        if not isinstance(fingerprint, str) or not re.fullmatch(r"\w[\w.+=@ -]{0,99}", fingerprint):
            raise InputError(
                f"The planner's fingerprint {fingerprint!r} cannot name a folder. Use letters, digits, _, - and dots."
            )
        self.store, self.fingerprint, self.folder = store, fingerprint, store.latents_folder(fingerprint)

    @property
    def on_disk(self) -> list["Latents"]:
        """The sets of files that these latents are read from. Those of a mixture have one for each member."""
        return [self]

    @property
    def complete(self) -> bool:
        """Whether an encoding has finished since the store last gained a log."""
        return _read_header(self.folder).get("store") == self.store.identity

    @property
    def signature(self) -> dict[str, Any] | None:
        """The record that shows whether the encoder has changed since it made these; see `planners.signature`."""
        return _read_header(self.folder).get("signature")

    @cached_property
    def encoded(self) -> list[np.ndarray]:
        """For each scene, whether each frame has a latent."""
        with open_arrays(path := self.folder / INDEX) as file:
            encoded, expected = file.get_tensor("encoded"), file.metadata()["checksum"]
        if self._index_checksum(encoded) != expected:
            raise damaged(path)
        return self.store.by_scene(encoded)

    @cached_property
    def longest_gap(self) -> int:
        """The most frames between two encoded ones that training on this store, or on its parent, would pair."""
        spaced = np.concatenate([part for mask in self.encoded for part in (mask, np.zeros(LONGEST_GAP, bool))])
        own = next((gap for gap in range(LONGEST_GAP, 0, -1) if (spaced[gap:] & spaced[:-gap]).any()), 0)
        return max(own, _read_header(self.folder).get("parent_gap", 0))

    def covered_steps(self, scene: int) -> np.ndarray:
        """Count the steps that the log goes on after each frame, with no latent over `longest_gap` old. (frames,)"""
        frames = np.arange(len(self.encoded[scene]))
        ages = frames - np.maximum.accumulate(np.where(self.encoded[scene], frames, -1 - LONGEST_GAP))
        ends = np.append(frames[ages > self.longest_gap], len(frames))
        return ends[np.searchsorted(ends, frames, "right")] - 1 - frames

    def read(self, scene: int, start: int, stop: int) -> np.ndarray:
        """Read the latents of frames `start` to `stop`, with zeros where there is none. (frames, *shape), float16"""
        shard, position = self.store.place(scene)
        with open_arrays(path := self._path(shard)) as file:
            # The shard's own mask, because frames may have been added since the index was read.
            rows, mask = file.get_slice(str(position)), self._mask(file, scene)
            if "encoded" in vars(self) and (self.encoded[scene] > mask).any():
                raise damaged(path, "it lacks frames that the index lists")
            latents = np.zeros((stop - start, *rows.get_shape()[1:]), np.float16)
            if mask[start:stop].any():
                latents[mask[start:stop]] = rows[int(mask[:start].sum()) : int(mask[:stop].sum())]
            unverified = start + np.flatnonzero((mask & ~self._verified[scene])[start:stop])
            if len(unverified):
                sum_of = self._summer(scene, latents.shape[1:])
                found = [sum_of(frame, latents[frame - start]) for frame in unverified.tolist()]
                if file.get_tensor(f"{position}.checksums")[unverified].tolist() != found:
                    raise damaged(path, f"a checksum of scene {self.store.names[scene]!r} differs")
                self._verified[scene][unverified] = True
        return latents

    def find(self, scene: int, frame: int) -> np.ndarray | None:
        """Return a frame's latent as a batch of one, or None if it has none yet, even while others are written."""
        shard, position = self.store.place(scene)
        return self.read(scene, frame, frame + 1) if frame >= 0 and self._masks(shard)[position][frame] else None

    def some_frames(self, shards: int) -> list[tuple[int, int]]:
        """Return a scene and its first encoded frame from each of at most this many shards, finished or not."""
        written = [shard for shard in range(len(self.store.shards)) if self._path(shard).exists()]
        frames = []
        for shard in written[:: max(math.ceil(len(written) / shards), 1)]:
            with open_arrays(self._path(shard)) as file:
                masks = ((scene, self._mask(file, scene)) for scene in self.store.shards[shard])
                frames += list(islice(((scene, int(mask.argmax())) for scene, mask in masks if mask.any()), 1))
        return frames

    def write(
        self,
        encode: Encode,
        shape: Sequence[int],
        planner: str,
        offered: Sequence[np.ndarray] | None = None,
        parent_gap: int = 0,
        chained: bool = False,
        signature: dict[str, Any] | None = None,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """Add latents of this shape, straight to disk; none is lost.

        With masks of the `offered` frames, finished shards get those that they lack. Without, they are left alone.
        Copies are given the `longest_gap` of the store that they come from. `chained` latents each depend on the one
        before, so those that follow a new one are made again. Several processes take whole shards, by turns.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        vars(self).pop("encoded", None)
        with FileLock(self.folder / ".lock") if dist.is_main else nullcontext():
            masks, work = dist.on_main(lambda: self._plan(offered, shape, chained))
            dist.check_shared(self.folder)
            # The largest shards go first, so that the processes get equal work.
            by_size = sorted(work, key=lambda shard: -sum(map(len, work[shard])))
            own = sorted(by_size[dist.rank :: dist.size])
            with progress("Encoding", "frame", total=sum(len(some) for shard in own for some in work[shard])) as bar:
                for shard in own:
                    self._write_shard(shard, work[shard], masks, encode, shape, planner, bar)
            for written in dist.gather({scene: masks[scene] for shard in own for scene in self.store.shards[shard]}):
                masks = [written.get(scene, mask) for scene, mask in enumerate(masks)]
            dist.on_main(lambda: self._finish(np.concatenate(masks), planner, parent_gap, signature))
        self.encoded = masks

    def _plan(
        self, offered: Sequence[np.ndarray] | None, shape: Sequence[int], chained: bool
    ) -> tuple[list[np.ndarray], dict[int, list[np.ndarray]]]:
        """Return the frames that each scene has, and for each shard to be written, those that its scenes want."""
        _read_header(self.folder)  # which refuses to mix with a later release's
        remove_partials(self.folder)
        masks = [mask for shard in range(len(self.store.shards)) for mask in self._masks(shard)]
        begun = [self._path(shard).exists() for shard in range(len(self.store.shards))]
        if offered is None:
            offered = [np.full_like(mask, not begun[self.store.place(n)[0]]) for n, mask in enumerate(masks)]
        wanted = [_wanted(offer, mask, chained) for offer, mask in zip(offered, masks, strict=True)]
        self._check_room(wanted, shape)
        work = {shard: wanted[scenes.start : scenes.stop] for shard, scenes in enumerate(self.store.shards)}
        return masks, {shard: frames for shard, frames in work.items() if not begun[shard] or any(map(len, frames))}

    def _write_shard(
        self,
        shard: int,
        wanted: list[np.ndarray],
        masks: list[np.ndarray],
        encode: Encode,
        shape: Sequence[int],
        planner: str,
        bar: Any,
    ) -> None:
        scenes = self.store.shards[shard]
        sums = [np.zeros(len(masks[scene]), np.uint32) for scene in scenes]

        def summed(position: int, latents: Iterable[tuple[int, np.ndarray]]) -> Iterator[np.ndarray]:
            sum_of = self._summer(scenes[position], shape)
            for frame, latent in latents:
                sums[position][frame] = sum_of(frame, latent)
                yield latent[None]

        with streaming_arrays(self._path(shard), 3 * len(scenes)) as add:
            for position, (scene, frames) in enumerate(zip(scenes, wanted, strict=True)):
                batches = encode(scene, frames) if len(frames) else ()
                checked = ((at, self._checked(new, planner, scene)) for at, new in batches)
                add(str(position), summed(position, self._merged(scene, masks[scene], checked, bar)), np.float16, shape)
            for position, scene in enumerate(scenes):
                add(f"{position}.checksums", [sums[position]], np.uint32, ())
                add(f"{position}.encoded", [masks[scene]], np.bool_, ())

    def _finish(self, encoded: np.ndarray, planner: str, parent_gap: int, signature: dict[str, Any] | None) -> None:
        parent_gap = max(parent_gap, _read_header(self.folder).get("parent_gap", 0))
        index = safetensors.numpy.save({"encoded": encoded}, {"checksum": self._index_checksum(encoded)})
        write_atomically(self.folder / INDEX, index)
        fields = {"planner": planner, "store": self.store.identity, "parent_gap": parent_gap, "signature": signature}
        write_atomically(self.folder / HEADER, dump_header("latents", VERSION, **fields).encode())

    def _check_room(self, wanted: list[np.ndarray], shape: Sequence[int]) -> None:
        """Refuse to begin if the disk is too small. A shard that gains frames is on it twice until it is whole."""
        if not (frames := sum(map(len, wanted))):
            return
        growing = {self._path(self.store.place(scene)[0]) for scene, some in enumerate(wanted) if len(some)}
        needed = 2 * frames * math.prod(shape) + max(path.stat().st_size if path.exists() else 0 for path in growing)
        free = shutil.disk_usage(self.folder).free
        message = f"Storing latents of {frames:,} frames needs up to {_size(needed)} in {self.folder}, "
        message += f"which has {_size(free)} free."
        if needed > free:
            raise DiskFullError(f"{message} Make room, move the store to a larger disk, or convert fewer scenes.")
        say(message)

    def _merged(
        self, scene: int, mask: np.ndarray, batches: Iterable[tuple[np.ndarray, np.ndarray]], bar: Any
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a scene's frames in order, each with its stored or new latent. The new ones are added to `mask`."""
        stored, done = mask.copy(), 0

        def stored_before(stop: int) -> Iterator[tuple[int, np.ndarray]]:
            start, count = done, 1
            while stored[start:stop].any():
                rows = self.read(scene, start, end := min(start + count, stop))
                yield from compress(enumerate(rows, start), stored[start:end])
                start, count = end, math.ceil(COPIED_BYTES / rows[0].nbytes)

        for frames, latents in batches:
            for frame, latent in zip(frames.tolist(), latents, strict=True):
                yield from stored_before(frame)
                yield frame, latent
                mask[frame], done = True, frame + 1
            bar.update(len(frames))
        yield from stored_before(len(mask))

    def _checked(self, latents: np.ndarray, planner: str, scene: int) -> np.ndarray:
        if not (np.abs(latents) <= np.finfo(np.float16).max).all():
            name = self.store.names[scene]
            raise InputError(f"{planner} made NaN or huge latents of scene {name!r}. Check its weights.")
        return np.ascontiguousarray(latents, np.float16)

    def _masks(self, shard: int) -> list[np.ndarray]:
        scenes = self.store.shards[shard]
        if not self._path(shard).exists():
            return [np.zeros_like(self.store.anchors[scene]) for scene in scenes]
        with open_arrays(self._path(shard)) as file:
            return [self._mask(file, scene).copy() for scene in scenes]

    def _mask(self, file: Any, scene: int) -> np.ndarray:
        shard, position = self.store.place(scene)
        mask, rows = file.get_tensor(f"{position}.encoded"), file.get_slice(str(position))
        sound = mask.dtype == bool and mask.shape == self.store.anchors[scene].shape and mask.view(np.uint8).max() <= 1
        if not sound or rows.get_shape()[:1] != [mask.sum()] or rows.get_dtype() != "F16":
            raise damaged(self._path(shard), f"it does not fit scene {self.store.names[scene]!r}")
        return mask

    def _summer(self, scene: int, shape: Sequence[int]) -> Callable[[int, np.ndarray], int]:
        """Return a function for the checksum of a frame's latent, which covers its encoder, scene and frame too."""
        origin = " ".join(map(str, [self.fingerprint, self.store.summary.checksums[scene], *shape]))
        start = zlib.crc32(origin.encode())
        return lambda frame, latent: zlib.crc32(latent.data, start ^ frame)

    def _index_checksum(self, encoded: np.ndarray) -> str:
        return str(checksum({"encoded": encoded, "scenes": self.store.summary.checksums}))

    @cached_property
    def _verified(self) -> list[np.ndarray]:
        """A large latent is read at every use, and its checksum takes longer than that, so it is compared once."""
        return [np.zeros_like(anchors) for anchors in self.store.anchors]

    def _path(self, shard: int) -> Path:
        return self.folder / f"{self.store.files[shard]}.safetensors"


def _wanted(offered: np.ndarray, stored: np.ndarray, chained: bool) -> np.ndarray:
    frames, new = np.arange(len(offered)), offered & ~stored
    last_new, last_gap = (np.maximum.accumulate(np.where(mask, frames, -1)) for mask in (new, ~offered))
    return np.flatnonzero(last_new > last_gap if chained else new)


def _read_header(folder: Path) -> dict[str, Any]:
    """Return the header of a folder of latents, or an empty dict until an encoding has finished."""
    path = folder / HEADER
    return parse_header(path.read_bytes(), "latents", VERSION, path) if path.exists() else {}


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def encoders(store: Store) -> dict[str, str]:
    """Return the planner that made each finished set of latents in a store, by fingerprint."""
    paths = sorted(store.path.glob(f"latents/*/{HEADER}"))
    headers = {path.parent.name: _read_header(path.parent) for path in paths}
    return {name: header["planner"] for name, header in headers.items() if header["store"] == store.identity}
