"""One encoder's latents for a store. Any of a scene's frames may be left without one."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import safetensors.numpy
from filelock import FileLock

from flowsim_gym.errors import InputError
from flowsim_gym.files import dump_header, parse_header, remove_partials, write_atomically
from flowsim_gym.progress import progress
from flowsim_gym.scenes.shard import open_arrays
from flowsim_gym.scenes.store import INDEX, Store

VERSION = 1
HEADER = "latents.json"
LONGEST_GAP = 16  # frames: what a predictor is trained for by default

# Given a scene and some of its frames, yields those that it can encode, in batches, each with their latents.
Encode: TypeAlias = Callable[[int, np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]


class Latents:
    """The latents that the encoder with this fingerprint made, or is to make, of a store's frames."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        self.store = store
        self.folder = store.path / "latents" / fingerprint

    @property
    def complete(self) -> bool:
        """Whether an encoding has finished since the store last gained a log."""
        return self.folder.name in encoders(self.store)

    @cached_property
    def encoded(self) -> list[np.ndarray]:
        """For each scene, whether each frame has a latent."""
        with open_arrays(self.folder / INDEX) as file:
            return self.store.by_scene(file.get_tensor("encoded"))

    @cached_property
    def longest_gap(self) -> int:
        """The most frames between two encoded ones that training on this store would pair."""
        spaced = np.concatenate([part for mask in self.encoded for part in (mask, np.zeros(LONGEST_GAP, bool))])
        return next((gap for gap in range(LONGEST_GAP, 0, -1) if (spaced[gap:] & spaced[:-gap]).any()), 0)

    def covered_steps(self, scene: int) -> np.ndarray:
        """How many steps the log goes on after each frame, with a latent never over `longest_gap` old. (frames,)"""
        frames = np.arange(len(self.encoded[scene]))
        ages = frames - np.maximum.accumulate(np.where(self.encoded[scene], frames, -1 - LONGEST_GAP))
        ends = np.append(frames[ages > self.longest_gap], len(frames))
        return ends[np.searchsorted(ends, frames, "right")] - 1 - frames

    def read(self, scene: int, start: int, stop: int) -> np.ndarray:
        """Latents of frames `start` to `stop`, zero where there is none. (frames, C, H, W), float16"""
        shard, position = self.store.place(scene)
        with open_arrays(self._path(shard)) as file:
            # The shard's own mask, because frames may have been added since the index was read.
            rows, mask = file.get_slice(str(position)), file.get_tensor(f"{position}.encoded")
            latents = np.zeros((stop - start, *rows.get_shape()[1:]), np.float16)
            if mask[start:stop].any():
                latents[mask[start:stop]] = rows[int(mask[:start].sum()) : int(mask[:stop].sum())]
        return latents

    def write(
        self, encode: Encode, shape: Sequence[int], planner: str, offered: Sequence[np.ndarray] | None = None
    ) -> None:
        """Add latents of this shape, a shard at a time; none is lost or made twice.

        With masks of the `offered` frames, finished shards get those that they lack. Without, they are left alone.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            remove_partials(self.folder)
            masks = [mask for shard in range(len(self.store.shards)) for mask in self._masks(shard)]
            begun = [self._path(shard).exists() for shard in range(len(self.store.shards))]
            if offered is None:
                offered = [np.full_like(mask, not begun[self.store.place(n)[0]]) for n, mask in enumerate(masks)]
            wanted = [np.flatnonzero(offer & ~mask) for offer, mask in zip(offered, masks, strict=True)]
            with progress("Encoding", "frame", total=sum(map(len, wanted))) as bar:
                for shard, scenes in enumerate(self.store.shards):
                    if begun[shard] and not any(len(wanted[scene]) for scene in scenes):
                        continue
                    arrays: dict[str, np.ndarray] = {}
                    for position, scene in enumerate(scenes):
                        batches = [(np.flatnonzero(masks[scene]), self._rows(shard, position, shape))]
                        for frames, latents in encode(scene, wanted[scene]) if len(wanted[scene]) else ():
                            batches.append((frames, self._checked(latents, shape, planner, scene)))
                            masks[scene][frames] = True
                            bar.update(len(frames))
                        frames, latents = map(np.concatenate, zip(*batches, strict=True))
                        arrays |= {str(position): latents[frames.argsort()], f"{position}.encoded": masks[scene]}
                    write_atomically(self._path(shard), safetensors.numpy.save(arrays))
            write_atomically(self.folder / INDEX, safetensors.numpy.save({"encoded": np.concatenate(masks)}))
            header = dump_header("latents", VERSION, planner=planner, store=self.store.identity)
            write_atomically(self.folder / HEADER, header.encode())
        self.encoded = masks

    def _checked(self, latents: np.ndarray, shape: Sequence[int], planner: str, scene: int) -> np.ndarray:
        if latents.shape[1:] != tuple(shape):
            raise InputError(f"{planner} made latents of shape {latents.shape[1:]}. Set its latent_shape to that.")
        if not (np.abs(latents) <= np.finfo(np.float16).max).all():
            name = self.store.names[scene]
            raise InputError(f"{planner} made NaN or huge latents of scene {name!r}. Check its weights.")
        return np.ascontiguousarray(latents, np.float16)

    def _masks(self, shard: int) -> list[np.ndarray]:
        scenes = self.store.shards[shard]
        if not self._path(shard).exists():
            return [np.zeros_like(self.store.anchors[scene]) for scene in scenes]
        with open_arrays(self._path(shard)) as file:
            return [file.get_tensor(f"{position}.encoded").copy() for position in range(len(scenes))]

    def _rows(self, shard: int, position: int, shape: Sequence[int]) -> np.ndarray:
        if not (path := self._path(shard)).exists():
            return np.zeros((0, *shape), np.float16)
        with open_arrays(path) as file:
            return file.get_tensor(str(position))

    def _path(self, shard: int) -> Path:
        return self.folder / f"{self.store.files[shard]}.safetensors"


def encoders(store: Store) -> dict[str, str]:
    """The planner that made each finished set of latents in a store, by fingerprint."""
    paths = sorted(store.path.glob(f"latents/*/{HEADER}"))
    headers = {path.parent.name: parse_header(path.read_bytes(), "latents", VERSION, path) for path in paths}
    return {name: header["planner"] for name, header in headers.items() if header["store"] == store.identity}
