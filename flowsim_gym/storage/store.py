"""The scene store: a folder of shards, whose header says that it is whole only once it is."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.files import parse_header
from flowsim_gym.scenes.anchors import why_no_anchors
from flowsim_gym.scenes.full_rate import phase_scene
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.shard import VERSION, Index, Skipped, own_splits, read_index, read_scene, token_names

HEADER, INDEX = "store.json", "index.safetensors"
ALL_FRAMES = "all_frames"  # the folder, within a store, for the latents of its phases
MOST_EXPLAINED = 10  # of the scenes without anchors, since each has to be read
TEST_SPLIT = re.compile(r"(?i)(?<![a-z])(val|validation|test|testing|navtest|navhard|navsafe|warmup)(?![a-z])")


class Store(Sequence[Scene]):
    """The scenes of a folder, read one at a time."""

    in_memory = False  # as edits are until they are saved
    version = VERSION  # of its format

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / HEADER).is_file():
            raise MissingError(
                f"There is no scene store at {self.path}. Check the path, "
                "or make a store with `flowsim generate` or `flowsim convert`."
            )
        header = read_header(self.path)
        if not header["complete"]:
            raise InputError(f"The store {self.path} is unfinished. Run the command that began it again to resume.")
        self.label = str(path)  # what reports and messages call it
        self.identity = hashlib.sha256(json.dumps(header).encode()).hexdigest()  # the same for a copy
        self.origin: str = header["origin"]  # "generated", or the data set
        self.split: str = header["split"]
        self.recipe: dict[str, Any] = header["recipe"]  # what else decided its content
        self.sensor_folder: str | None = header["sensor_folder"]  # where the data set had its sensor files
        self.names: list[str] = header["scenes"]
        self.skipped = [Skipped(*row) for row in header["skipped"]]
        self.files = list(header["shards"])
        self.shards = [range(*ends) for ends in pairwise(accumulate(header["shards"].values(), initial=0))]
        self.version = header["version"]
        self._own_splits = own_splits(header)
        self._index_checksum: int = header["index"]
        self._verified: dict[str, int] = {}
        self._shard_of = np.arange(len(self.shards)).repeat(list(header["shards"].values()))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        name = self.names[index]
        shard, position = self.place(index)
        path = shard_path(self.path, self.files[shard])
        listed = {"split": self._own_splits[index], "has_map": bool(self.mapped[index])}
        return read_scene(path, position, name, self.summary.checksums[index], self._verified, **listed)

    def describe(self) -> dict[str, Any]:
        report = {"store": self.label, "origin": self.origin, "split": self.split, "logs": len(set(self.logs))}
        report |= {"scenes": len(self), "frames": len(self.summary.anchors), "anchors": int(self.summary.anchors.sum())}
        if self.summary.named.any():
            kept, lost = len(self.summary.tokens), sum(len(skip.anchors) for skip in self.skipped)
            report |= {"filter": self.recipe.get("filter"), "tokens": kept, "skipped_tokens": lost}
            report["tokens_not_found"] = max((self.recipe.get("tokens") or 0) - kept - lost, 0)
            report["skipped_logs"] = len({skip.log for skip in self.skipped if skip.whole})
        rows = [
            {"log": s.log, "whole": s.whole, "tokens": len(s.anchors) or None, "why": s.reason} for s in self.skipped
        ]
        if not self.mapped.all():
            report["scenes_without_map"] = int((~self.mapped).sum())
        if barren := [scene for scene, anchors in enumerate(self.anchors) if not anchors.any()]:
            report["scenes_without_anchors"] = len(barren)
        whys = [{"scene": self.names[scene], "why": why_no_anchors(self[scene])} for scene in barren[:MOST_EXPLAINED]]
        tables = {"skipped": rows, "no_anchors": whys, "missing": self.recipe.get("missing")}
        return report | {name: table for name, table in tables.items() if table}

    def check_trainable(self, allow_test_split: bool) -> None:
        found = TEST_SPLIT.search(f"{self.recipe.get('filter')} {self.split}")
        if found and not allow_test_split:
            raise InputError(
                f"{self.label} is from the validation or test split {found[0]!r}, and scores mean nothing after "
                "training on it. Train on another store, or ask for this with --allow-test-split, or "
                "allow_test_split=True."
            )

    def place(self, index: int) -> tuple[int, int]:
        """A scene's shard, and its position there."""
        shard = int(self._shard_of[index])
        return shard, int(index) % len(self) - self.shards[shard].start

    def find(self, scene: str | int) -> int:
        """The index of a scene, given by name or by index."""
        if isinstance(scene, int | np.integer):
            if not 0 <= scene < len(self):
                raise InputError(f"There is no scene {scene} in {self.label}. Give 0 to {len(self) - 1}, or a name.")
            return int(scene)
        if not isinstance(scene, str) or scene not in self._index_of:
            raise unknown("scene", scene, self.names)
        return self._index_of[scene]

    def find_token(self, token: str) -> tuple[int, int]:
        """The scene and the frame that the data set calls `token`."""
        if isinstance(token, str) and token in self.tokens:
            if len(self.tokens) < len(self.summary.tokens) and token_names(self.summary).count(token) > 1:
                raise InputError(f"Several edits in {self.label} have the anchor {token!r}. Give a scene and a frame.")
            return self.tokens[token]
        reason = next((f" It was skipped: {s.reason}" for s in self.skipped if token in s.anchors), "")
        cure = "Choose one of `Store.tokens`." if self.tokens else "It has no tokens; give a scene and a frame."
        raise InputError(f"{self.label} has no anchor named {token!r}.{reason} {cure}")

    def by_scene(self, values: np.ndarray) -> list[np.ndarray]:
        """Values for all the store's frames, split up."""
        return np.split(values, self.summary.frames.cumsum()[:-1])

    @cached_property
    def summary(self) -> Index:
        return read_index(self.path / INDEX, self._index_checksum, self.version)

    @property
    def mapped(self) -> np.ndarray:
        """Whether each scene has a map. Without one, leaving the road cannot be judged. (scenes,), bool"""
        return self.summary.mapped

    @cached_property
    def splits(self) -> list[str]:
        """The split of each scene: that of its own log where the source said, and otherwise the store's."""
        return [split or self.split for split in self._own_splits]

    @cached_property
    def anchors(self) -> list[np.ndarray]:
        """For each scene, whether an episode may start at each frame."""
        return self.by_scene(self.summary.anchors)

    @cached_property
    def tokens(self) -> dict[str, tuple[int, int]]:
        """The scene and the frame of each anchor that the data set's split lists, by its name there."""
        named, ends = np.flatnonzero(self.summary.named), self.summary.frames.cumsum()
        scenes = np.searchsorted(ends, named, "right")
        places = zip(scenes.tolist(), (named - (ends - self.summary.frames)[scenes]).tolist(), strict=True)
        return dict(zip(token_names(self.summary), places, strict=True))

    @cached_property
    def logs(self) -> list[str]:
        """The log that each scene is, or is a piece of."""
        return [name.partition("#")[0] for name in self.names]

    @cached_property
    def edited(self) -> bool:
        """Whether any scene has an overlay."""
        return bool(self.summary.edited.any())

    @cached_property
    def all_frames(self) -> "Store":
        """The store to train on: this one if all its frames are on the 0.5 s ticks, and otherwise a `PhaseStore`."""
        return PhaseStore(self) if self.summary.phases.any() else self

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


class PhaseStore(Store):
    """A view of a store in which each log that has frames between its ticks is replaced by its phases.

    A phase is a sequence of recorded frames at about 2 Hz, with their own poses, boxes and sensor files. Together the
    phases hold every recorded frame, up to about 10 Hz. The view has its own latents, and is never written or edited.
    """

    in_memory = True

    def __init__(self, parent: Store) -> None:
        self.parent, index = parent, parent.summary
        counts = index.phases.clip(1)  # a scene without phases stands for itself
        self.indices = np.arange(len(parent)).repeat(counts)  # the parent's scene that each comes from
        self._phases = np.arange(len(self.indices)) - (counts.cumsum() - counts)[self.indices]
        self._phased = index.phases[self.indices] > 0
        self.path, self.label, self.origin, self.split = (
            parent.path / ALL_FRAMES,
            parent.label,
            parent.origin,
            parent.split,
        )
        self.identity = hashlib.sha256(f"{parent.identity} {ALL_FRAMES}".encode()).hexdigest()
        self.recipe, self.sensor_folder, self.skipped = parent.recipe, parent.sensor_folder, []
        places = list(zip(self.indices.tolist(), self._phases.tolist(), strict=True))
        self.names = [parent.names[scene] + f"#phase-{phase}" * bool(index.phases[scene]) for scene, phase in places]
        self._own_splits = [parent._own_splits[scene] for scene, _ in places]
        self.files, self._shard_of = parent.files, parent._shard_of[self.indices]
        self.shards = [range(*ends) for ends in pairwise(np.searchsorted(self._shard_of, range(len(self.files) + 1)))]

        of_phases = iter(np.split(index.phase_anchors, index.phase_lengths.cumsum()))
        anchors = [next(of_phases) if index.phases[scene] else parent.anchors[scene] for scene, _ in places]
        checksums = [zlib.crc32(f"{index.checksums[scene]} {phase}".encode()) for scene, phase in places]
        self.summary = Index(
            frames=np.array([len(each) for each in anchors], np.int64),
            anchors=np.concatenate(anchors),
            named=np.zeros(sum(map(len, anchors)), bool),
            tokens=index.tokens[:0],
            edited=index.edited[self.indices],
            window_bytes=index.window_bytes[self.indices],  # near enough for a pool's budget
            checksums=np.array(checksums, np.int64),
            mapped=index.mapped[self.indices],
            phases=np.zeros(len(places), np.int64),
            phase_lengths=index.phase_lengths[:0],
            phase_anchors=index.phase_anchors[:0],
        )

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        scene = self.parent[int(self.indices[index])]
        return phase_scene(scene, int(self._phases[index]), self.names[index]) if self._phased[index] else scene


def read_header(folder: Path) -> dict[str, Any]:
    return parse_header((folder / HEADER).read_bytes(), "store", VERSION, folder / HEADER)


def shard_path(folder: Path, file: str) -> Path:
    return folder / "scenes" / f"{file}.safetensors"
