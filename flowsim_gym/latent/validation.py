"""Judges a predictor by its validation, which compares its errors with those of the baselines on the same pairs."""

from collections.abc import Mapping

MEASURES = {"plan_ade_m": "plan error, in metres,", "latent": "latent error"}
# The prefix of each one's entries in a validation, in the order predictor, copy, warp.
PREFIXES = ("", "copy_", "warp_")


def has_baselines(validation: Mapping[str, float]) -> bool:
    return all(prefix + measure in validation for prefix in PREFIXES for measure in MEASURES)


def copying_warning(subject: str, validation: Mapping[str, float]) -> str | None:
    """Return a warning if a predictor, which `subject` names, did worse than copying by either measure."""
    for measure, words in MEASURES.items() if has_baselines(validation) else ():
        if (own := validation[measure]) > (copied := validation[f"copy_{measure}"]):
            return (
                f"{subject} is worse than copying the anchor's latent: its {words} on its validation logs is "
                f"{own:.3g}, against {copied:.3g}. Do not trust its results; train it longer or on more logs."
            )
    return None
