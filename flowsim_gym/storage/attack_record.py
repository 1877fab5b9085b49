"""What a store of crashes records of the attack that found them, so that they can be played again."""

from typing import NotRequired, TypedDict

from flowsim_gym.storage.store import Store

RECORD_KEY = "replay"  # in the store's header


class EpisodeSettings(TypedDict):
    traffic: str
    horizon_s: float
    protocol: str


class RecordedModel(TypedDict):
    name: str  # a shipped model's, the path of a file, or a description of an object
    sha256: str | None  # of that file


class AttackRecord(TypedDict):
    seed: int
    settings: EpisodeSettings
    models: NotRequired[dict[str, RecordedModel]]  # the "planner" and the "source"


def attack_record(store: Store) -> AttackRecord | None:
    """Return the record of a store that `flowsim attack` wrote, and None for any other store."""
    return store.recipe.get(RECORD_KEY)
