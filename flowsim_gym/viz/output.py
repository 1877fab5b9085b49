"""Videos, plots and reports are written whole or not at all, and never over another file."""

from collections.abc import Sequence
from pathlib import Path

from flowsim_gym.errors import InputError
from flowsim_gym.files import check_free, write_atomically


def check_output(path: Path, what: str, suffixes: Sequence[str]) -> None:
    """Refuse a path before the work starts. It makes no folder, because the work may be about to."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The {what}'s name must end in {' or '.join(suffixes)}, unlike {path}.")
    nearest = next(place for place in (path, *path.parents) if place.parent.exists())
    if not nearest.parent.is_dir():
        raise InputError(f"{nearest.parent} is a file, so {path} cannot be in it. Choose another path.")
    check_free(nearest)


def write_output(path: Path, content: bytes) -> None:
    check_free(path)  # again, since the work took a while
    write_atomically(path, content)
