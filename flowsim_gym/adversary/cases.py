"""Turns what the search found into edited scenes, and measures how sure each failure is."""

from dataclasses import replace
from itertools import compress
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from flowsim_gym.adversary.escape import AFTERMATH
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.evaluation.episodes import play
from flowsim_gym.scenes.polyline import relative_poses
from flowsim_gym.storage.attack_record import RECORD_KEY, AttackRecord, EpisodeSettings
from flowsim_gym.storage.edited import EditedStore
from flowsim_gym.storage.edits import SceneEdit
from flowsim_gym.storage.store import Store

NOISE_SEEDS = 8
DETECTED_M = 2.0


class Case(TypedDict):
    """One crash, as attack.json lists it."""

    scene: str
    frame: int  # of its log, at which the episode starts
    agent: int  # the adversary's number in the scene
    kind: str  # one of KINDS
    failure_s: float  # since the start
    impact_mps: float  # the speed of the two relative to each other
    ego_speed_mps: float
    rollouts: int  # that the scene took until its first crash
    script: list[list[float]]  # the adversary's x, y, heading, vx and vy, from the start on
    escape: list[list[float]]  # the expert's x, y and heading against it
    failure_rate: float  # over other seeds of noise, once it is confirmed
    detected: bool | None  # whether the heads had a box on the adversary shortly before; None if they give no boxes


def store_of(store: Store, cases: list[Case], settings: Settings, seed: int) -> EditedStore:
    """Return a scene for each case, whose one anchor is the failure's, with what it takes to play them again."""

    def edit(case: Case) -> SceneEdit:
        scene = SceneEdit(store, case["scene"], case["scene"]).start_at(case["frame"])
        return scene.set_trajectory(case["agent"], case["script"][1:], case["frame"] + 1, scripted=True)

    view = EditedStore(map(edit, cases))
    recorded: Any = {key: getattr(settings, key) for key in EpisodeSettings.__annotations__}
    view.recipe[RECORD_KEY] = AttackRecord(seed=seed, settings=recorded)
    return view


def confirmed(store: Store, cases: list[Case], settings: Settings, seed: int) -> list[Case]:
    """Return the cases that fail again as stored scenes, each with its `failure_rate` and whether it was `detected`."""
    settings = replace(settings, scenes=store_of(store, cases, settings, seed), adversary=None, adversaries=None)
    engine, places = build_engine(settings, len(cases)), np.array([case["script"] for case in cases])[..., :3]
    seen: list[np.ndarray | None] = []

    def watching(engine: Engine) -> Tensor:
        seen.append(_detected(engine, places[:, len(seen)]))
        return engine.own_plans()

    again = play(engine, watching, len(cases), seed, "Replaying")
    rates = play(engine, Engine.own_plans, NOISE_SEEDS * len(cases), seed + 1, "Other noise").failed
    for number, (case, rate) in enumerate(zip(cases, rates.reshape(NOISE_SEEDS, -1).mean(0), strict=True)):
        last_chance = seen[max(len(again.plans[number]) - 2, 0)]
        case["failure_rate"], case["detected"] = float(rate), None if last_chance is None else bool(last_chance[number])
    in_time = [(len(plans) + AFTERMATH) < places.shape[1] for plans in again.plans]
    return list(compress(cases, again.failed & in_time))


def _detected(engine: Engine, poses: np.ndarray) -> np.ndarray | None:
    """Return whether the heads put a box near each of these poses (envs, 3); None if they give no boxes."""
    sim, outputs = engine.simulator.state, engine.decode()
    if "boxes" not in outputs:
        return None
    centres, sure = outputs["boxes"][..., :2].float().cpu().numpy(), outputs["box_logits"].float().cpu().numpy() > 0
    wanted = relative_poses(poses, sim.ego[:, :3].cpu().numpy())[:, None, :2]
    return (sure & (np.linalg.norm(centres - wanted, axis=2) < DETECTED_M)).any(1)
