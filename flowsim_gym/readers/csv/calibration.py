"""Reads a drive's cameras.json."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from flowsim_gym.errors import InputError
from flowsim_gym.readers.csv.table import read_text
from flowsim_gym.scenes.cameras import Camera, read_camera

CAMERAS, MAX_CAMERAS_BYTES = "cameras.json", 1_000_000


def read_cameras(path: Path | None) -> dict[str, Camera]:
    """Return the checked cameras by name, or none if there is no file."""
    if path is None:
        return {}
    text = read_text(path, MAX_CAMERAS_BYTES)
    try:
        entries = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
            raise InputError('It must give each camera under its name, as in {"front": {"width": 1600, ...}}.')
        for name in (name for name in entries if Path(name).name != name or name in ("", "..")):
            raise InputError(f"The camera {name!r} must have the name of its folder, which is beside this file.")
        return {name: read_camera(entry, name) for name, entry in sorted(entries.items())}
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "Correct it; JSON has no comments, and no comma after a last item."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, as after a camera was copied and not renamed. The JSON parser would keep the last."""
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise InputError(f"It gives {key!r} {count} times. Rename or remove all but one.")
    return dict(pairs)
