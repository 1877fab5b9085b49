"""Refuses a bad path for a video, plot or report before the work starts."""

import os
from collections.abc import Sequence
from pathlib import Path

from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free


def check_output(path: Path, what: str, suffixes: Sequence[str]) -> None:
    """Refuse a path that cannot take the file. Make no folder, since it may be a store that is about to be written."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The {what}'s name must end in {' or '.join(suffixes)}, unlike {path}.")
    if len(os.fsencode(path.name)) > 255:
        raise InputError(f"The {what}'s name, {path.name}, is too long for a file. Choose a shorter one.")
    nearest = next(place for place in (path, *path.parents) if place.parent.exists())
    if not nearest.parent.is_dir():
        raise InputError(f"{nearest.parent} is a file, so {path} cannot be in it. Choose another path.")
    check_free(nearest)
