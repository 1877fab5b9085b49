"""NAVSIM's scene filters, which say what frames of what logs make up a split."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from flowsim_gym.errors import InputError, MissingError, unknown
from flowsim_gym.scenes.scene import TOKEN_BYTES

FOLDER = "navsim/planning/script/config/common/train_test_split/scene_filter"
TOKEN = rf"[\w-]{{1,{TOKEN_BYTES}}}"  # which a spreadsheet's 1.23E+15 is not
NULLS = ("", "~", "null", "Null", "NULL")
KEYS = ("num_history_frames", "num_future_frames", "frame_interval", "has_route", "max_scenes", "log_names", "tokens")
# Hydra's own keys, and those of the second stage's synthetic scenes, which are not in the logs.
IGNORED = ("_target_", "_convert_", "include_synthetic_scenes", "all_mapping", "synthetic_scene_tokens")
IGNORED_ENDING = "_synthetic_initial_tokens"


@dataclass(frozen=True)
class SceneFilter:
    """Chooses the frames of a split. By default it takes every frame that NAVSIM can score."""

    name: str | None = None
    history: int = 4  # frames, the present one included
    future: int = 10
    interval: int = 1
    logs: tuple[str, ...] | None = None
    tokens: np.ndarray | None = None  # sorted bytes

    def lists(self, tokens: np.ndarray) -> np.ndarray:
        """Return whether the filter takes each frame of a log, given their tokens as bytes. (frames,)"""
        taken = np.zeros(len(tokens), bool)
        taken[self.history - 1 : max(len(tokens) - self.future, 0) : self.interval] = True
        if self.tokens is not None:
            taken &= self.tokens.take(np.searchsorted(self.tokens, tokens), mode="clip") == tokens
        return taken

    def describe(self) -> dict[str, Any]:
        listed = [] if self.tokens is None else self.tokens.tolist()
        digest = hashlib.sha256(repr([self.history, self.future, self.interval, self.logs, listed]).encode())
        return {"filter": self.name, "filter_digest": digest.hexdigest()[:16], "tokens": len(listed) or None}


class _Loader(yaml.CBaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse two equal keys, of which PyYAML would keep the last."""
        if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
            raise yaml.YAMLError("a key stands twice")
        return mapping


def read_filter(name: str | os.PathLike[str]) -> SceneFilter:
    """Read a filter from a YAML file, or by a split's name from the NAVSIM checkout at `$NAVSIM_DEVKIT_ROOT`."""
    path = Path(name).expanduser()
    if not path.is_file() and not path.suffix and (devkit := os.environ.get("NAVSIM_DEVKIT_ROOT")):
        path = Path(devkit).expanduser() / FOLDER / f"{name}.yaml"
    if not path.is_file():
        raise MissingError(
            f"There is no scene filter at {path}. Give a YAML file from {FOLDER} in NAVSIM's repository, "
            "or set NAVSIM_DEVKIT_ROOT and give a name such as navtrain."
        )
    try:
        # The base loader leaves every value as text, so an unquoted token such as 0123e456 does not become a number.
        given = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        cure = "Correct it, and save it as UTF-8. In pasted text, look for no-break spaces."
        raise InputError(f"{path} is not valid YAML in UTF-8: {error}\n{cure}") from error
    if not isinstance(given, dict) or not given.keys() & KEYS:
        raise InputError(f"{path} is not a scene filter. Give a file from {FOLDER} in NAVSIM's repository.")
    for key in given:
        if key not in KEYS + IGNORED and not key.endswith(IGNORED_ENDING):
            raise InputError(f"{path}: {unknown('key', key, KEYS)}")
    given = {key: value for key, value in given.items() if value not in NULLS}
    if "max_scenes" in given:
        raise InputError(f"{path} sets max_scenes, which NAVSIM applies in no fixed order. List log_names instead.")

    def count(key: str, default: int, least: int = 1) -> int:
        if not re.fullmatch(r"\d{1,9}", str(value := given.get(key, default))) or int(value) < least:
            raise InputError(f"{path}: {key} must be a whole number of {least} or more, not {value!r:.50}.")
        return int(value)

    def names(key: str) -> tuple[str, ...] | None:
        values = given.get(key)
        if values is not None and not (isinstance(values, list) and {*map(type, values)} == {str}):
            raise InputError(f"{path}: {key} must be a list of one or more names, or null for all.")
        for value in values or ():
            if not (value := value.strip()) or (key == "tokens" and not re.fullmatch(TOKEN, value)):
                raise InputError(f"{path}: {value!r:.50} in {key} is not one name. Give each a line of its own.")
        return None if values is None else tuple(sorted({value.strip() for value in values}))

    history, future, tokens = count("num_history_frames", 4), count("num_future_frames", 10, 0), names("tokens")
    listed = None if tokens is None else np.sort(np.char.encode(tokens))
    return SceneFilter(
        path.stem, history, future, count("frame_interval", history + future), names("log_names"), listed
    )
