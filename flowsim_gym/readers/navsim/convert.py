"""Writes a NAVSIM split to a store: a shard for each log, made in parallel."""

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import joblib
import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.readers.conversion import attempt_log, checksum_sources, write_logs
from flowsim_gym.readers.navsim.city import open_city
from flowsim_gym.readers.navsim.filters import SceneFilter, read_filter
from flowsim_gym.readers.navsim.folders import find_folders, log_files
from flowsim_gym.readers.navsim.logs import read_log
from flowsim_gym.readers.navsim.routes import Course, find_course
from flowsim_gym.readers.navsim.stretch import build_scene
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.limits import check_frames
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.shard import Skipped, pack_scenes
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.writing import MadeShard

SPLITS = ("trainval", "test", "mini")  # OpenScene has a folder of logs for each
FASTEST_MPS = 80.0  # a pose that jumps farther than this allows is a break in the log
LOGS_PER_WORKER = 8  # with fewer, starting a process and reading the maps again costs more than it saves


def convert_navsim(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    scene_filter: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    maps: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    skip_bad_logs: bool = False,
) -> Store:
    """Write the logs that a scene filter names, whole, with its frames as their anchors. docs/navsim.md has more.

    A log that cannot be read leaves the store unfinished, once all others are written, unless `skip_bad_logs`.
    """
    chosen = read_filter(scene_filter) if scene_filter else SceneFilter()
    folders = find_folders(source, split, maps, chosen.logs)
    present = log_files(folders.logs)
    files = [folders.logs / f"{name}.pkl" for name in chosen.logs or present]
    if not any(file.stem in present for file in files):
        raise InputError(f"{folders.logs} has none of the logs of {chosen.name}. Give the split that they are from.")

    def convert(wanted: list[int]) -> Iterator[MadeShard]:
        jobs = (joblib.delayed(_job)(n, files[n], replace(chosen, logs=None), folders.maps) for n in wanted)
        processes = workers or max(min(joblib.cpu_count(), len(wanted) // LOGS_PER_WORKER), 1)
        try:
            yield from joblib.Parallel(processes, return_as="generator_unordered")(jobs)
        except BrokenExecutor as error:
            raise InputError("A worker was killed, likely for memory. Run again with fewer --workers.") from error

    sources = {file.stem: [file] for file in files} | {f"the map {name}": [at] for name, at in folders.maps.items()}
    return write_logs(
        path,
        [(file.stem, [file.stem, file.stat().st_size if file.is_file() else None]) for file in files],
        convert,
        skip_bad_logs,
        sources=checksum_sources(sources),
        origin="navsim",
        split=split or folders.logs.name,
        recipe=chosen.describe(),
        sensor_folder=str(folders.sensors),
        distinct_tokens=True,
    )


def read_scenes(file: Path, chosen: SceneFilter, maps: dict[str, Path]) -> tuple[list[Scene], list[Skipped]]:
    """Return a scene for each unbroken stretch of a log that has a listed frame, and what was left out."""
    log, name = read_log(file), file.stem
    if log is None or not (listed := chosen.lists(log.tokens)).any():
        return [], [Skipped(name, "The filter takes none of its frames, or it is too short.")]
    check_frames(len(log.tokens))
    split = file.parent.name if file.parent.name in SPLITS else None
    city, scenes, lost = open_city(log.location, maps), [], defaultdict(list)
    late_s, moved_m = np.diff(log.time_us) / 1e6 - FRAME_S, np.hypot(*np.diff(log.poses[:, :2], axis=0).T)
    breaks = np.flatnonzero((np.abs(late_s) > FRAME_S / 2) | (moved_m > FASTEST_MPS * FRAME_S)) + 1
    for piece, (start, stop) in enumerate(pairwise([0, *breaks.tolist(), len(listed)])):
        courses: dict[int, Course] = {}
        for frame in (start + np.flatnonzero(listed[start:stop])).tolist():
            token, route = log.tokens[frame].decode(), log.routes[frame]
            if not start + chosen.history - 1 <= frame < stop - chosen.future:
                lost["Frames are missing just before or after it."].append(token)
            elif strange := [block for block in route if block not in city.block_named]:
                lost[f"Its route has the roadblock {strange[0]}, which the map lacks."].append(token)
            elif route and (course := find_course(city, [city.block_named[b] for b in route], log.poses[frame])):
                courses[frame] = course
            else:
                lost["It has no route."].append(token)
        if courses:
            title = f"{name}#{piece + 1}" if len(breaks) else name
            scenes.append(build_scene(title, log, slice(start, stop), courses, city, split))
    flaws = [Skipped(name, flaw, whole=False) for flaw in city.flaws_near(log.poses) if scenes]
    return scenes, [Skipped(name, reason, tokens, not scenes) for reason, tokens in lost.items()] + flaws


def _job(shard: int, file: Path, chosen: SceneFilter, maps: dict[str, Path]) -> MadeShard:
    return shard, attempt_log(file.stem, lambda: pack_scenes(*read_scenes(file, chosen, maps)))
