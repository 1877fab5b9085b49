"""One encoder's latents for a store. Any of a scene's frames may be left without one."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from filelock import FileLock

from flowsim_gym.errors import InputError
from flowsim_gym.files import dump_header, parse_header, write_atomically
from flowsim_gym.progress import progress
from flowsim_gym.scenes.shard import open_arrays
from flowsim_gym.scenes.store import Store

VERSION = 1
HEADER = "latents.json"


class Latents:
    """The latents that the encoder with this fingerprint made, or is to make, of a store's frames."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        self.store = store
        self.folder = store.path / "latents" / fingerprint

    @property
    def complete(self) -> bool:
        header = self.folder / HEADER
        return header.exists() and bool(parse_header(header.read_bytes(), "latents", VERSION, header))

    @cached_property
    def encoded(self) -> list[np.ndarray]:
        """For each scene, whether each frame has a latent."""
        masks = []
        for shard, scenes in enumerate(self.store.shards):
            with open_arrays(self._path(shard)) as file:
                masks += np.split(
                    file.get_tensor("encoded"), np.cumsum([len(self.store.anchors[i]) for i in scenes])[:-1]
                )
        return masks

    def read(self, scene: int, start: int, stop: int) -> np.ndarray:
        """Latents of frames `start` to `stop`, zero where there is none. (frames, C, H, W), float16"""
        mask = self.encoded[scene]
        with open_arrays(self._path(self.store.place(scene)[0])) as file:
            rows = file.get_slice(str(scene))
            latents = np.zeros((stop - start, *rows.get_shape()[1:]), np.float16)
            if mask[start:stop].any():
                latents[mask[start:stop]] = rows[int(mask[:start].sum()) : int(mask[:stop].sum())]
        return latents

    def read_encoded(self, scene: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of a scene's frames are encoded, and their latents, as `write` takes them."""
        mask = self.encoded[scene]
        return mask, self.read(scene, 0, len(mask))[mask]

    def write(self, encode_scene: Callable[[int], tuple[np.ndarray, np.ndarray]], planner: str) -> None:
        """Store what `encode_scene` gives: which frames it encoded, and their latents. Run again, it resumes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            missing = [(n, scenes) for n, scenes in enumerate(self.store.shards) if not self._path(n).exists()]
            total = sum(len(scenes) for _, scenes in missing)
            with progress("Encoding", "scene", total=total) as bar:
                for shard, scenes in missing:
                    arrays, masks = {}, []
                    for scene in scenes:
                        mask, latents = encode_scene(scene)
                        if not (np.abs(latents) <= np.finfo(np.float16).max).all():
                            name = self.store.names[scene]
                            raise InputError(
                                f"{planner} made NaN or huge latents of scene {name!r}. Check its weights."
                            )
                        arrays[str(scene)] = np.ascontiguousarray(latents, np.float16)
                        masks.append(mask)
                        bar.update()
                    write_atomically(
                        self._path(shard), safetensors.numpy.save(arrays | {"encoded": np.concatenate(masks)})
                    )
            write_atomically(self.folder / HEADER, dump_header("latents", VERSION, planner=planner).encode())

    def _path(self, shard: int) -> Path:
        return self.folder / f"{shard:05d}.safetensors"


def encoders(store: Store) -> dict[str, str]:
    """The planner that made each finished set of latents in a store, by fingerprint."""
    headers = sorted(store.path.glob(f"latents/*/{HEADER}"))
    return {path.parent.name: parse_header(path.read_bytes(), "latents", VERSION, path)["planner"] for path in headers}
