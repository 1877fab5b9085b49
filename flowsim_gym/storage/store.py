"""The scene store: a folder of shards, whose header says that it is whole only once it is."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.files import parse_header
from flowsim_gym.scenes.anchors import why_no_anchors
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.shard import VERSION, Index, Skipped, own_splits, read_index, read_scene, token_names

HEADER, INDEX = "store.json", "index.safetensors"
MOST_EXPLAINED = 10  # of the scenes without anchors, since each has to be read


class Store(Sequence[Scene]):
    """The scenes of a folder, read one at a time."""

    in_memory = False  # True for a `StoreView`

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if not is_store(self.path):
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
        self.recipe: dict[str, Any] = header["recipe"]  # the settings and inputs that decided its content
        self.sensor_folder: str | None = header["sensor_folder"]  # where the data set had its sensor files
        self.names: list[str] = header["scenes"]
        self.skipped = [Skipped(*row) for row in header["skipped"]]
        self.files = list(header["shards"])
        self.shards = [range(*ends) for ends in pairwise(accumulate(header["shards"].values(), initial=0))]
        self.version: int = header["version"]  # of its format
        self._own_splits = own_splits(header)
        self._index_checksum: int = header["index"]
        self._verified: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        name = self.names[index]
        shard, position = self.place(index)
        path = shard_path(self.path, self.files[shard])
        listed = {"split": self._own_splits[index], "has_map": bool(self.mapped[index])}
        return read_scene(path, position, name, self.summary.checksums[index], self._verified, **listed)

    def describe(self) -> dict[str, Any]:
        """Return what `flowsim info` says of the scenes."""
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

    def place(self, index: int) -> tuple[int, int]:
        """Return the number of a scene's shard, and the scene's position there."""
        index = int(index) % len(self)
        shard = bisect_right(self.shards, index, key=lambda scenes: scenes.stop)
        return shard, index - self.shards[shard].start

    def member_with(self, scene: int) -> "Store":
        """Return the member that a scene is from, which knows its origin and its folder of sensor files."""
        return self.members[self.member_of[scene]]

    def latents_folder(self, fingerprint: str) -> Path:
        return self.path / "latents" / fingerprint

    def find(self, scene: str | int) -> int:
        """Return the index of a scene, given by name or by index."""
        if isinstance(scene, int | np.integer):
            if not 0 <= scene < len(self):
                raise InputError(f"There is no scene {scene} in {self.label}. Give 0 to {len(self) - 1}, or a name.")
            return int(scene)
        if not isinstance(scene, str) or scene not in self._index_of:
            raise unknown("scene", scene, self.names)
        return self._index_of[scene]

    def find_token(self, token: str) -> tuple[int, int]:
        """Return the scene and the frame that the data set calls `token`."""
        if isinstance(token, str) and token in self.tokens:
            if len(self.tokens) < len(self.summary.tokens) and token_names(self.summary).count(token) > 1:
                raise InputError(f"Several scenes of {self.label} have the anchor {token!r}. Give a scene and frame.")
            return self.tokens[token]
        reason = next((f" It was skipped: {s.reason}" for s in self.skipped if token in s.anchors), "")
        cure = "Choose one of `Store.tokens`." if self.tokens else "It has no tokens; give a scene and a frame."
        raise InputError(f"{self.label} has no anchor named {token!r}.{reason} {cure}")

    def by_scene(self, values: np.ndarray) -> list[np.ndarray]:
        """Split an array that has a value for each of the store's frames into one array for each scene."""
        return np.split(values, self.summary.frames.cumsum()[:-1])

    @cached_property
    def summary(self) -> Index:
        return read_index(self.path / INDEX, self._index_checksum, self.version)

    @cached_property
    def members(self) -> list["Store"]:
        """The stores that this one mixes. An ordinary store is its own only member."""
        return [self]

    @cached_property
    def weights(self) -> np.ndarray:
        """Each member's share of the episodes and of the training pairs. (members,), summing to 1"""
        return np.ones(1)

    @cached_property
    def member_of(self) -> np.ndarray:
        """The number of the member that each scene is from. (scenes,)"""
        return np.zeros(len(self), int)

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
        """The log that each scene is, or is a piece or an edit of."""
        logs = self.recipe.get("logs") or [name.partition("#")[0] for name in self.names]
        if not self.has_untraced_edits:
            return logs
        log_of_track = dict[str, str]()
        scenes = zip(self.tracks, logs, strict=True)
        return [log_of_track.setdefault(track, log.removesuffix("-edited")) for track, log in scenes]

    @property
    def has_untraced_edits(self) -> bool:
        """Whether its scenes are edits whose logs were not recorded, as in version 1. Their tracks then tell."""
        return "edits" in self.recipe and "logs" not in self.recipe

    @cached_property
    def tracks(self) -> list[str]:
        """A digest of each scene's ego positions, which neither edits nor names change. This reads every scene."""
        return [hashlib.sha256(scene.ego[:, :2].tobytes()).hexdigest()[:16] for scene in self]

    @cached_property
    def edited(self) -> bool:
        """Whether any scene has an overlay."""
        return bool(self.summary.edited.any())

    @cached_property
    def all_frames(self) -> "Store":
        """The store to train on, which also has the frames between the 0.5 s ticks. Edits keep only the ticks."""
        from flowsim_gym.storage.phases import PhaseStore  # which is a subclass of this one

        return PhaseStore(self) if self.summary.phases.any() and not self.edited else self

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


def is_store(path: str | os.PathLike[str]) -> bool:
    """Return whether a folder holds a store, finished or not."""
    return (Path(path).expanduser() / HEADER).is_file()


def read_header(folder: Path) -> dict[str, Any]:
    return parse_header((folder / HEADER).read_bytes(), "store", VERSION, folder / HEADER)


def shard_path(folder: Path, file: str) -> Path:
    return folder / "scenes" / f"{file}.safetensors"
