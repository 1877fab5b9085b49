"""A weighted mixture of stores."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.phases import PhaseStore
from flowsim_gym.storage.shard import join_indices
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.view import StoreView

LEAST_WEIGHT, MOST_WEIGHT = 1e-12, 1e12


class MixedStore(StoreView):
    """The scenes of several stores, one store after another. Each store gets its weight's share of the episodes.

    A member that is itself a mixture divides its weight among its own members.
    """

    def __init__(self, weighted: Iterable[tuple[Store, Any]]) -> None:
        self.members, weights = [], list[float]()
        for store, weight in weighted:
            if isinstance(weight, bool) or not isinstance(weight, Real) or not LEAST_WEIGHT <= weight <= MOST_WEIGHT:  # type: ignore[operator]
                raise InputError(
                    f"The weight of {store.label} must be a positive number ({LEAST_WEIGHT:g} to {MOST_WEIGHT:g}), "
                    f"not {weight!r}. To do without a store, leave it out of the mixture."
                )
            self.members += store.members
            weights += (float(weight) * store.weights).tolist()
        members = self.members
        if not members:
            raise InputError("`scenes` is empty. Give at least one SceneEdit or store.")
        for one, other in combinations(members, 2):
            if one.identity == other.identity:
                raise InputError(f"{one.label} and {other.label} are the same store. Give it once, with a weight.")
        sources = [(number, index) for number, member in enumerate(members) for index in range(len(member))]
        super().__init__(members, sources)
        self.weights, self.member_of = np.divide(weights, sum(weights)), np.array(sources)[:, 0]
        shown = [f"={weight:g}" if len(set(weights)) > 1 else "" for weight in weights]
        self.label = ",".join(member.label + weight for member, weight in zip(members, shown, strict=True))
        shares = [f"{member.identity} {share:.12g}" for member, share in zip(members, self.weights, strict=True)]
        self.identity = hashlib.sha256(" ".join(shares).encode()).hexdigest()
        self.names = _distinct_names(members)
        self.skipped = [skip for member in members for skip in member.skipped]
        self.summary = join_indices([member.summary for member in members])

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        number, own_index = self.sources[index]
        return replace(self.members[number][own_index], name=self.names[index])

    def describe(self) -> dict[str, Any]:
        rows = [
            {"store": member.label, "share": share, "origin": member.origin, "split": member.split}
            | {"scenes": len(member), "anchors": int(member.summary.anchors.sum())}
            for member, share in zip(self.members, self.weights.tolist(), strict=True)
        ]
        return {"store": self.label, "origin": self.origin, "scenes": len(self), "stores": rows}

    @cached_property
    def logs(self) -> list[str]:
        """The log that each scene is from. A log has one name in all members, so that none is on both sides of a split.

        An edit of version 1 does not name its log, which is then recognised by the ego's track.
        """
        stores = [member.parent if isinstance(member, PhaseStore) else member for member in self.members]
        log_of_track, log_of_edit, untraced = dict[str, str](), {}, attrgetter("has_untraced_edits")
        for store in sorted(stores, key=untraced) if any(map(untraced, stores)) else ():
            for track, log in zip(store.tracks, store.logs, strict=True):
                first = log_of_track.setdefault(track, log)
                if store.has_untraced_edits:
                    log_of_edit[log] = first
        return [log_of_edit.get(log, log) for member in self.members for log in member.logs]

    @cached_property
    def all_frames(self) -> Store:
        views = [member.all_frames for member in self.members]
        return self if views == self.members else MixedStore(zip(views, self.weights, strict=True))


def refuse_mixture(store: Store, reason: str) -> None:
    """Stop a job that needs a single store. `reason` is a sentence that says why."""
    if isinstance(store, MixedStore):
        raise InputError(f"{store.label} is a mixture of stores. {reason} Give one store at a time.")


def _distinct_names(members: list[Store]) -> list[str]:
    """Return the names of all scenes. One that several stores have gets @ and its store's folder name, or number."""
    counts = Counter(name for member in members for name in member.names)
    tags = [Path(member.label).name for member in members]
    if len(set(tags)) < len(tags):
        tags = [str(number) for number in range(1, len(members) + 1)]
    tagged = zip(members, tags, strict=True)
    return [f"{name}@{tag}" if counts[name] > 1 else name for member, tag in tagged for name in member.names]
