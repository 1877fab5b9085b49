"""Decides which logs may be trained on, from the names of their splits."""

import copy
import re
from collections import Counter
from itertools import compress

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.progress import say
from flowsim_gym.storage.store import Store

DATA_SETS = ("navsim", "nuscenes", "av2")  # the origins whose logs must be known to be for training
# A folder with one of these names says the split of the logs in it.
SPLIT_FOLDERS = {"train", "training", "val", "valid", "validation", "test", "testing", "eval", "holdout"}
TRAINING = re.compile(r"(?i)(?<![a-z])(train|training|navtrain)(?![a-z])")
HELD_OUT = re.compile(
    r"(?i)(?<![a-z])(val|valid|validation|test|testing|eval|evaluation|h[eo]ld[-_ ]?out"
    r"|navtest|navhard|navsafe)(?![a-z])"
)
# nuScenes lists these in both mini_train and the full data set's val.
NUSCENES_VAL_IN_MINI_TRAIN = ("scene-0553", "scene-0796")
UNKNOWN = "of no known split"
ALLOW = "To train on them all the same, give --allow-test-split, or allow_test_split=True."


def names_a_split(folder: str) -> bool:
    """Return whether a folder's name has a word for a split in it, as "val_2024" has."""
    return bool(TRAINING.search(folder) or HELD_OUT.search(folder))


def trainable_scenes(store: Store, allow_test_split: bool) -> np.ndarray:
    """Return whether each scene may be trained on, and say how many logs may not. (scenes,), bool

    A store, or a member of a mixture, in which no log may be trained on is refused.
    """
    left_out = set[str]()
    for member in () if allow_test_split else store.members:
        if reasons := _reasons(member):
            if len(reasons) == len(set(member.logs)):
                raise InputError(_refusal(member, reasons, "Train on another store."))
            say(f"{_summary(member, reasons)} Training leaves them out.")
            left_out |= reasons.keys()
    return np.array([log not in left_out for member in store.members for log in member.logs])


def without_held_out(store: Store, allow_test_split: bool) -> Store:
    """Return a store for an env to train in, in which episodes start only in the `trainable_scenes`."""
    if (trainable := trainable_scenes(store, allow_test_split)).all():
        return store
    narrowed = copy.copy(store)
    narrowed.anchors = [anchors & kept for anchors, kept in zip(store.anchors, trainable, strict=True)]
    return narrowed


def played_scenes(store: Store) -> np.ndarray:
    """Return whether an env can start an episode in each scene. (scenes,), bool"""
    return np.array([anchors.any() for anchors in store.anchors])


def check_trainable(store: Store, allow_test_split: bool) -> None:
    """Refuse the store of an env that has been made already, unless every log that it plays may be trained on."""
    played = played_scenes(store)
    for number, member in enumerate(() if allow_test_split else store.members):
        reasons = _reasons(member)
        if not reasons.keys().isdisjoint(compress(member.logs, played[store.member_of == number])):
            raise InputError(_refusal(member, reasons, "This env would play them, so give it a store without them."))


def _reasons(store: Store) -> dict[str, str]:
    """Return why each log that is not for training is not."""
    scenes = zip(store.logs, store.splits, strict=True)
    return {log: reason for log, split in scenes if (reason := _reason(store, log, split))}


def _reason(store: Store, log: str, split: str) -> str | None:
    """Return why a log of this `split` is not for training, or None if it is."""
    names = [split, store.recipe.get("filter") or ""]
    if not (TRAINING.search(store.split) and split != store.split):  # a store named "train_val" has both kinds
        names.append(store.split)
    if store.origin == "nuscenes" and log in NUSCENES_VAL_IN_MINI_TRAIN:
        names.append("val")
    for name in names:
        if HELD_OUT.search(name) or (store.origin == "navsim" and "warmup" in name):
            return f"from the validation or test split {name!r}"
    if store.origin == "navsim" and "trainval" in names:  # NAVSIM trains on all of it, and tests on other logs
        return None
    known = store.origin not in DATA_SETS or any(TRAINING.search(name) for name in (*names, store.split))
    return None if known else UNKNOWN


def _summary(store: Store, reasons: dict[str, str]) -> str:
    counts = " and ".join(f"{count:,} {reason}" for reason, count in Counter(reasons.values()).items())
    return f"{store.label} has logs that are not for training, of {len(set(store.logs)):,} in all: {counts}."


def _refusal(store: Store, reasons: dict[str, str], cure: str) -> str:
    if UNKNOWN in reasons.values():
        hint = "" if store.origin == "nuscenes" else ", and add --split train if all of them are for training"
        cure = (
            f"The store's split, {store.split!r}, does not say what its logs are for. Convert them again into a new "
            f"store with `flowsim convert {store.origin}`, which records each log's own split{hint}."
        )
    return f"{_summary(store, reasons)} Scores mean nothing after training on held-out logs. {cure} {ALLOW}"
