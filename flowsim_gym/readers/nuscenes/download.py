"""Finds the tables and the scenes of a split in a nuScenes download."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from nuscenes import NuScenes
from nuscenes.utils.splits import create_splits_scenes

from flowsim_gym.errors import InputError, MissingError, unknown

MINI, TRAINVAL, TEST = "v1.0-mini", "v1.0-trainval", "v1.0-test"


class Download(NamedTuple):
    root: Path
    split: str
    tables: NuScenes
    scenes: list[dict[str, Any]]  # the split's rows of the scene table, by name
    cities: list[tuple[str, str]]  # each one's location and raster map
    split_of: dict[str, str]  # by a scene's name: train or val, or in v1.0-mini, mini_train or mini_val


def open_download(source: str | os.PathLike[str], split: str | None) -> Download:
    """Open a split, given the data root or a folder of tables in it. Only mini is taken whole without being named."""
    root = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100, because a link's target may lie elsewhere
    versions = [MINI, TRAINVAL, TEST]
    if root.name in versions and (root / "scene.json").is_file():
        root, versions = root.parent, [root.name]
    versions = [version for version in versions if (root / version).is_dir()]
    if not versions:
        raise MissingError(f"There is no {MINI} or {TRAINVAL} in {root}. Give the folder that nuScenes is unpacked in.")
    if split == "test" or versions == [TEST]:
        raise InputError("nuScenes' test split has no boxes, so its roads would be empty. Evaluate on --split val.")

    splits = create_splits_scenes()
    del splits["test"]
    splits |= {"trainval": splits["train"] + splits["val"], "mini": splits["mini_train"] + splits["mini_val"]}
    if split is None and TRAINVAL in versions:
        raise InputError(f"{root} has the full data set. Choose --split train or --split val.")
    if (split := split or "mini") not in splits:
        raise unknown("split", split, splits)
    if (version := MINI if split.startswith("mini") else TRAINVAL) not in versions:
        others = "mini, mini_train or mini_val" if version == TRAINVAL else "train or val"
        raise MissingError(f"The split {split} needs {root / version}. Download it, or choose --split {others}.")

    tables, wanted = _read_tables(root, version), set(splits[split])
    try:
        scenes = sorted((scene for scene in tables.scene if scene["name"] in wanted), key=lambda scene: scene["name"])
        logs = [tables.get("log", scene["log_token"]) for scene in scenes]
        cities = [(str(log["location"]), str(tables.get("map", log["map_token"])["filename"])) for log in logs]
    except (LookupError, TypeError) as error:
        raise InputError(
            f"The scene, log or map table in {root / version} is damaged ({error!r:.200}). Download the metadata again."
        ) from error
    if lacking := wanted - {scene["name"] for scene in scenes}:
        raise InputError(
            f"{root / version} lacks {len(lacking)} of the {len(wanted)} scenes of {split}, such as {min(lacking)}. "
            "Download its metadata again."
        )
    parts = ("mini_train", "mini_val") if version == MINI else ("train", "val")
    return Download(root, split, tables, scenes, cities, {name: part for part in parts for name in splits[part]})


class _Tables(NuScenes):
    def __load_table__(self, table_name: str) -> Any:
        """Load a table, and say which file is damaged, as the devkit's own error does not."""
        try:
            rows = super().__load_table__(table_name)
            if len({row["token"] for row in rows}) < len(rows):  # the devkit would let the last one win
                raise ValueError("two rows have the same token")
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{table_name}.json: {error}") from error
        return rows


def _read_tables(root: Path, version: str) -> NuScenes:
    try:
        return _Tables(version, str(root), verbose=False)
    except MemoryError:
        raise
    except Exception as error:  # the devkit asserts, and raises bare exceptions
        raise InputError(
            f"The devkit cannot open {root / version} ({type(error).__name__}: {error!s:.300}). "
            "Unpack the metadata archive there again; it holds the tables and maps/*.png."
        ) from error
