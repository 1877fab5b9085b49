"""A model's record of the logs that trained it, and which scenes of a store are among those."""

from collections import defaultdict

import numpy as np

from flowsim_gym.storage.splits import DATA_SETS, played_scenes
from flowsim_gym.storage.store import Store

type TrainingLogs = dict[str, list[str]]  # names, by the origin of their store

UNRECORDED = "unrecorded"  # an empty entry under this key says that the model has seen other logs too
NAMED_ORIGINS = ("generated", *DATA_SETS)  # a log of these has one name everywhere, which no other log has
# The shipped models' files predate this record. These are the checksums of their weights.
SHIPPED_CHECKSUMS = (4165311628, 1605094425, 3041150754, 3280102367, 1472700470)
SHIPPED_SEED, SHIPPED_SCENES = 0, 4096


def shipped_logs() -> TrainingLogs:
    """Return the generated scenes from which all the shipped models were made."""
    return {"generated": [f"s{SHIPPED_SEED}-{index:05d}" for index in range(SHIPPED_SCENES)]}


def record_logs(store: Store, used: np.ndarray | None = None) -> TrainingLogs:
    """Return the record of the logs of a store's `used` scenes, which by default are those that an env plays.

    A user may give any name to any log, so such a log is recorded as NAME#TRACK, with a digest of the ego's track.
    """
    used = played_scenes(store) if used is None else used
    found = defaultdict[str, dict[str, None]](dict)
    for (origin, log, track), wanted in zip(_identities(store), used, strict=True):
        if wanted:
            found[origin][f"{log}#{track}" if track else log] = None
    return {origin: list(logs) for origin, logs in found.items()}


def merge_logs(*records: TrainingLogs | None) -> TrainingLogs:
    """Return the record of a model that was trained in stages. None stands for a stage whose logs are unknown."""
    merged: TrainingLogs = {}
    for record in records:
        for origin, logs in ({UNRECORDED: []} if record is None else record).items():
            merged[origin] = list(dict.fromkeys(merged.get(origin, []) + logs))
    return merged


def scenes_among(store: Store, record: TrainingLogs) -> np.ndarray:
    """Return whether each scene is a recorded log, or a piece or an edit of one. (scenes,), bool"""
    named = {(origin, log) for origin in NAMED_ORIGINS for log in record.get(origin, ())}
    own = [log.rpartition("#") for origin, logs in record.items() if origin not in NAMED_ORIGINS for log in logs]
    own_logs, tracks = {log for log, _, _ in own}, {track for _, _, track in own}
    scenes = zip(store.names, _identities(store, with_tracks=bool(own)), strict=True)
    # Two pieces of one log have different tracks, so only their names can match them.
    return np.array(
        [
            (track in tracks or ("#" in name and log in own_logs)) if track else (origin, log) in named
            for name, (origin, log, track) in scenes
        ]
    )


def _identities(store: Store, with_tracks: bool = True) -> list[tuple[str, str, str]]:
    """Return each scene's origin and log, and its track's digest if it is a user's own."""
    tracks = [
        track
        for member in store.members
        for track in (member.tracks if with_tracks and member.origin not in NAMED_ORIGINS else [""] * len(member))
    ]
    return [(store.member_with(scene).origin, store.logs[scene], track) for scene, track in enumerate(tracks)]
