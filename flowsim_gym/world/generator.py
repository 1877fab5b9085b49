"""Generates scenes: a cast is put on a layout, and the simulator plays it with the expert at the wheel."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flowsim_gym.digests import code_digest
from flowsim_gym.errors import InputError
from flowsim_gym.progress import say
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.roadmap import SEEN_REACH_M
from flowsim_gym.scenes.scene import Scene, assemble_scene, track_rows
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import launch
from flowsim_gym.sim.rollout import rollout
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.storage.shard import pack_scenes
from flowsim_gym.storage.store import HEADER, INDEX, Store, read_header, shard_path
from flowsim_gym.storage.writing import SHARD_SCENES, write_store
from flowsim_gym.world.cast import Cast
from flowsim_gym.world.layouts import Layout, random_layout

FRAMES = 33  # 16 s
WARM_UP_FRAMES = 6  # played first and dropped, so that traffic has settled
RUN_OUT_FRAMES = 6  # of intended track beyond the end, for drivers to look along
SCENES_PER_LAYOUT = 8
ATTEMPTS_PER_LAYOUT = 4
MAX_SCENES = 1_000_000
BUILTIN = {"builtin:train": (0, 1024), "builtin:test": (1, 512)}  # seed and scenes


def generate(path: str | os.PathLike[str], scenes: int, seed: int) -> Store:
    """Write generated scenes. Each depends only on `seed` and its index, and each seed has its own layouts.

    If another version of the generator has finished this store, it is returned as it is. Two versions are never mixed.
    """
    if not 1 <= scenes <= MAX_SCENES or seed < 0:
        raise InputError(f"Give 1 to {MAX_SCENES:,} scenes and a seed of 0 or more, not {scenes} and {seed}.")
    names, folder = [_name(seed, index) for index in range(scenes)], Path(path).expanduser()
    found = read_header(folder) if (folder / HEADER).is_file() else {}
    version = found.get("recipe", {}).get("generator")
    if found.get("recipe") == {"seed": seed, "generator": version} and version != generator_version():
        files = [folder / INDEX, *(shard_path(folder, file) for file in found.get("shards", ()))]
        if found.get("scenes") != names or not all(file.exists() for file in files):
            raise InputError(
                f"{folder} was begun by another version of the generator, whose scenes may differ, so this version "
                "cannot add to it. Choose another path, or delete it first."
            )
        say(f"{folder} was made by another version of the generator, and is kept as it is.")
        return Store(path)
    return write_store(path, names, lambda indices: generate_scenes(seed, indices), **header_fields(seed))


def header_fields(seed: int) -> dict[str, Any]:
    """Return what the header of a generated store says of where its scenes come from."""
    split = "test" if seed == BUILTIN["builtin:test"][0] else "train"
    return {"origin": "generated", "split": split, "recipe": {"seed": seed, "generator": generator_version()}}


def generate_scenes(seed: int, indices: Sequence[int]) -> list[Scene]:
    """Return the scenes with these indices. One in which the expert comes to harm is drawn again."""
    layouts: dict[tuple[int, int], Layout] = {}
    scenes: dict[int, Scene] = {}
    attempt = 0
    while pending := [index for index in indices if index not in scenes]:
        casts = []
        for index in pending:
            key = (index // SCENES_PER_LAYOUT, attempt // ATTEMPTS_PER_LAYOUT)
            if key not in layouts:
                layouts[key] = random_layout(np.random.default_rng([seed, 0, *key]))
            rng = np.random.default_rng([seed, 1, index, attempt])
            casts.append(Cast(rng, layouts[key], WARM_UP_FRAMES + FRAMES + RUN_OUT_FRAMES))
        played = _play(casts, [_name(seed, index) for index in pending])
        scenes |= {index: scene for index, scene in zip(pending, played, strict=True) if scene}
        attempt += 1
    return [scenes[index] for index in indices]


def _play(casts: list[Cast], names: list[str]) -> list[Scene | None]:
    """Let the expert drive each cast, and return its log, or None if it came to harm.

    This always runs on the CPU, so that a seed gives the same scenes with or without a GPU.
    """
    drafts = [cast.draft(name) for cast, name in zip(casts, names, strict=True)]
    simulator = Simulator(SceneBatch(torch.device("cpu"), [cut_window(d, 0, len(d.ego)) for d in drafts]), len(drafts))
    simulator.start(torch.arange(len(drafts)), torch.zeros(len(drafts), dtype=torch.int64))
    state = simulator.state
    state.agents[..., s.DRIVEN] = 1
    styles = torch.from_numpy(np.stack([_driver(cast.rng) for cast in casts], 1))
    egos, agents, harmed = [], [], np.zeros(len(drafts), bool)
    each_style = iter(styles)
    for frame, *_ in rollout(simulator, lambda simulator: simulator.expert_plans(next(each_style)), len(styles)):
        if frame >= WARM_UP_FRAMES:
            egos.append(state.ego.numpy().copy())
            agents.append(state.agents.numpy().copy())
            harmed |= state.events[:, [s.COLLISION, s.STRUCK, s.OFF_ROAD, s.RAN_RED]].numpy().any(1)
    logs = zip(casts, drafts, np.stack(egos, 1), np.stack(agents, 2), harmed, strict=True)
    return [None if harm else _record(cast, draft, ego, others) for cast, draft, ego, others, harm in logs]


def _driver(rng: np.random.Generator) -> np.ndarray:
    """Return an expert style that drifts: nobody holds one speed or the middle of the lane. (frames, 3)"""
    time_s = np.arange(WARM_UP_FRAMES + FRAMES) * c.FRAME_S
    waves = np.sin(2 * np.pi * (time_s / rng.uniform(5, 14, (2, 1)) + rng.random((2, 1))))
    pace = rng.uniform(0.8, 1.05) + 0.08 * waves[0]
    bias_m = rng.normal(0, 0.15) + rng.uniform(0.1, 1.0) * waves[1]
    return np.column_stack([pace, bias_m, np.full_like(time_s, rng.uniform(1.0, 1.8))])


def _record(cast: Cast, draft: Scene, ego: np.ndarray, agents: np.ndarray) -> Scene:
    """Return the log of a played draft, from its ego (frames, 11) and agents (agents, frames, 8) that came near."""
    present = agents[..., s.PRESENT] > 0
    near = present & (np.linalg.norm(agents[..., :2] - ego[:, :2], axis=-1) < SEEN_REACH_M)
    kept = np.flatnonzero(near.any(1))
    bodies = draft.bodies[kept]
    bodies[:, c.LAST] = present[kept].sum(1) - 1
    first = WARM_UP_FRAMES + 1
    return assemble_scene(
        draft.name,
        ego=ego[:, : c.ROUTE_M],
        bodies=bodies,
        tracks=agents[kept][track_rows(bodies)][:, : s.PRESENT + 1],  # present is annotated
        route=draft.route[max(int(ego[0, c.ROUTE_M]) - 20, 0) :],
        route_lanes=cast.route_lanes,
        road=draft.road,
        drivable=cast.layout.drivable,
        lights=draft.lights,
        light_states=draft.light_states[:, first : first + FRAMES],
        guarded_lanes=draft.guarded_lanes,
    )


def _name(seed: int, index: int) -> str:
    return f"s{seed}-{index:05d}"


@cache
def generator_version() -> str:
    """Return a name for the code that makes and packs scenes. How its kernels are launched does not affect them."""
    return code_digest(generate_scenes, pack_scenes, SHARD_SCENES, BUILTIN, without=[launch])
