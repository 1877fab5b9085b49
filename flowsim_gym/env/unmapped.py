"""What reports say about scenes that have no map."""

from typing import Any

from flowsim_gym.storage.store import Store


def describe_unmapped(store: Store) -> dict[str, Any]:
    """Return the entries of a report that say where leaving the road was not judged; none if every scene has a map."""
    if not (count := len(store) - int(store.mapped.sum())):
        return {}
    sentence = f"not judged on {count:,} of {len(store):,} scenes, for lack of a map"
    return {"scenes_without_map": count, "leaving_the_road": sentence}
