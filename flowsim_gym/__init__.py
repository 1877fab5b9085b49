"""Closed-loop driving on an end-to-end planner's own latents. Importing this package registers the envs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium
import pettingzoo

if TYPE_CHECKING:  # for editors and type checkers, which cannot follow __getattr__
    from flowsim_gym import sb3 as sb3
    from flowsim_gym.env.multi_agent import parallel_env as parallel_env
    from flowsim_gym.env.multi_agent import parallel_vector_env as parallel_vector_env
    from flowsim_gym.env.traffic_model import TrafficModel as TrafficModel
    from flowsim_gym.evaluation.agreement.report import agreement as agreement
    from flowsim_gym.evaluation.score import score_plans as score_plans
    from flowsim_gym.inference.backends import replayable as replayable
    from flowsim_gym.latent.conditions import Condition as Condition
    from flowsim_gym.latent.predictor import Predictor as Predictor
    from flowsim_gym.planners.base import Planner as Planner
    from flowsim_gym.planners.checking import check_planner as check_planner
    from flowsim_gym.planners.latent_spec import Grid as Grid
    from flowsim_gym.planners.latent_spec import Tokens as Tokens
    from flowsim_gym.planners.latent_spec import Views as Views
    from flowsim_gym.planners.loading import load_planner as load_planner
    from flowsim_gym.planners.loading import save_planner as save_planner
    from flowsim_gym.planners.navsim_agent import NavsimAgent as NavsimAgent
    from flowsim_gym.planners.worker.planner import WorkerPlanner as WorkerPlanner
    from flowsim_gym.scenes.own import make_map as make_map
    from flowsim_gym.scenes.own import make_scene as make_scene
    from flowsim_gym.scenes.roadmap import Lane as Lane
    from flowsim_gym.storage.edited import save_edits as save_edits
    from flowsim_gym.storage.edits import SceneEdit as SceneEdit
    from flowsim_gym.storage.saving import save_scenes as save_scenes
    from flowsim_gym.world.opening import open_scenes as open_scenes
    from flowsim_gym.world.sensing import Sensor as Sensor

_HOMES = {
    "Condition": "latent.conditions",
    "Sensor": "world.sensing",
    "TrafficModel": "env.traffic_model",
    "Grid": "planners.latent_spec",
    "Lane": "scenes.roadmap",
    "NavsimAgent": "planners.navsim_agent",
    "Planner": "planners.base",
    "Predictor": "latent.predictor",
    "SceneEdit": "storage.edits",
    "Tokens": "planners.latent_spec",
    "Views": "planners.latent_spec",
    "WorkerPlanner": "planners.worker.planner",
    "agreement": "evaluation.agreement.report",
    "check_planner": "planners.checking",
    "load_planner": "planners.loading",
    "make_map": "scenes.own",
    "make_scene": "scenes.own",
    "open_scenes": "world.opening",
    "parallel_env": "env.multi_agent",
    "parallel_vector_env": "env.multi_agent",
    "replayable": "inference.backends",
    "save_edits": "storage.edited",
    "save_planner": "planners.loading",
    "save_scenes": "storage.saving",
    "score_plans": "evaluation.score",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Public names are imported on first use, because torch takes seconds to load."""
    if name == "sb3":
        return import_module(f"{__name__}.sb3")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES, "sb3"]


for _id, _planner in {"FlowSim-NavSim-v0": "compact-sparse", "FlowSim-NuScenes-v0": "compact-dense"}.items():
    gymnasium.register(
        _id,
        entry_point="flowsim_gym.env.single:FlowSimEnv",
        vector_entry_point="flowsim_gym.env.vector:FlowSimVectorEnv",
        kwargs={"default_planner": _planner},  # as `planner`, it would win over a config file's
        # The passive checker only repeats the tests, and breaks for good when an env's first reset or step is refused.
        disable_env_checker=True,
    )
    pettingzoo.register(
        "parallel", _id, "flowsim_gym.env.multi_agent:parallel_env", kwargs={"default_planner": _planner}
    )
