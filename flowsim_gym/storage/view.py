"""Stores that exist only in memory, because their scenes are made from those of other stores."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from flowsim_gym.storage.latents import COPIED_BYTES, Latents
from flowsim_gym.storage.store import Store


class StoreView(Store):
    """A store whose every scene comes from a scene of one of its `parents`.

    `sources` has, for each scene, the number of that parent and the scene's index there. A subclass adds the `label`,
    `identity`, `names` and `summary`, and reads the scenes.
    """

    in_memory = True

    def __init__(self, parents: Sequence[Store], sources: Sequence[tuple[int, int]]) -> None:
        self.parents, self.sources = list(parents), sources
        self.origin = " and ".join(dict.fromkeys(parent.origin for parent in parents))
        self.split = " and ".join(dict.fromkeys(parent.split for parent in parents))
        self.splits = [parents[parent].splits[index] for parent, index in sources]
        folders = {parent.sensor_folder for parent in parents}
        self.sensor_folder = folders.pop() if len(folders) == 1 else None
        self.recipe, self.skipped = {}, []

    @cached_property
    def logs(self) -> list[str]:
        return [self.parents[parent].logs[index] for parent, index in self.sources]


class ViewLatents(Latents):
    """The latents of a view's parents, numbered by the view's scenes. They can only be read."""

    def __init__(self, view: StoreView, parents: Sequence[Latents]) -> None:
        self.store, self.fingerprint, self.parents = view, parents[0].fingerprint, parents
        self._sources = [(parents[parent], index) for parent, index in view.sources]

    @property
    def on_disk(self) -> list[Latents]:
        return [stored for parent in self.parents for stored in parent.on_disk]

    @cached_property
    def encoded(self) -> list[np.ndarray]:
        return [parent.encoded[index] for parent, index in self._sources]

    @cached_property
    def longest_gap(self) -> int:
        return max(parent.longest_gap for parent in self.parents)

    def covered_steps(self, scene: int) -> np.ndarray:
        parent, index = self._sources[scene]
        return parent.covered_steps(index)

    def read(self, scene: int, start: int, stop: int) -> np.ndarray:
        parent, index = self._sources[scene]
        return parent.read(index, start, stop)

    def copy(self, scene: int, frames: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the latents of these frames a few at a time, as `Latents.write` takes them."""
        count = int(COPIED_BYTES / self.read(scene, 0, 1).nbytes) + 1
        for part in np.split(frames, np.flatnonzero(np.diff(frames // count)) + 1):
            yield part, self.read(scene, part[0], part[-1] + 1)[part - part[0]]
