"""The env's keywords, checked."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from flowsim_gym.env.actors import TRAFFIC
from flowsim_gym.env.recorded_models import recall_model
from flowsim_gym.env.rewards import REWARDS, RewardFunction
from flowsim_gym.env.traffic_model import TrafficModel
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.files import read_toml
from flowsim_gym.inference.backends import PRECISIONS
from flowsim_gym.latent.predictor import Predictor
from flowsim_gym.latent.protocols import PROTOCOLS
from flowsim_gym.latent.sources import SOURCES
from flowsim_gym.planners.base import Planner
from flowsim_gym.planners.factory import names_a_factory
from flowsim_gym.planners.lightning import HUB
from flowsim_gym.planners.loading import DEFAULT_PLANNER, NAMED_PLANNERS
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import MAX_STEPS
from flowsim_gym.storage.attack_record import attack_record
from flowsim_gym.storage.store import Store, is_store
from flowsim_gym.weights.format import names_a_file
from flowsim_gym.world.generator import BUILTIN
from flowsim_gym.world.opening import Scenes, names_a_mixture, parse_mixture

RENDER_MODES = ("human", "rgb_array")
# Besides these, each takes a path.
NAMES = {"scenes": BUILTIN, "planner": NAMED_PLANNERS, "source": SOURCES, "adversary": (), "traffic": TRAFFIC}
MOST_ADVERSARIES = 16


@dataclass(frozen=True)
class Settings:
    """The keywords of an env. docs/env.md says what each means."""

    scenes: Scenes = "builtin:train"
    planner: str | os.PathLike[str] | Planner = DEFAULT_PLANNER
    source: str | os.PathLike[str] | Predictor = "flowsim"
    protocol: str = "nearest"
    traffic: str | os.PathLike[str] | TrafficModel = "reactive"
    reward: str | RewardFunction = "dense"
    horizon_s: float | tuple[float, float] = (4.0, 8.0)
    device: str | torch.device | None = None
    precision: str = "auto"
    tensors: bool = False
    render_mode: str | None = None
    pool_mb: float = 1000.0
    later_anchors: bool = False
    actions: str = "plan"
    favour_failures: float = 0.0
    hazards: float = 0.0
    show_memory: bool = False
    adversary: str | os.PathLike[str] | Callable[[torch.Tensor], torch.Tensor] | None = None
    adversaries: int | None = None
    attacked_share: float = 1.0

    @property
    def adversary_slots(self) -> int:
        """How many adversaries an episode has room for."""
        return int(self.adversary is not None) if self.adversaries is None else int(self.adversaries)

    def __post_init__(self) -> None:
        choices = {"protocol": list(PROTOCOLS), "precision": PRECISIONS, "actions": ["plan", "residual"]}
        if not callable(self.reward):
            choices["reward"] = list(REWARDS)
        if self.render_mode:
            choices["render_mode"] = RENDER_MODES
        for key, known in choices.items():
            if (value := getattr(self, key)) not in known:
                raise unknown(key, value, known)
        named = self.traffic in list(TRAFFIC) or names_a_factory(str(self.traffic))
        if not named and not isinstance(self.traffic, TrafficModel):
            raise InputError(
                f"{unknown('traffic', self.traffic, TRAFFIC)} Or give a TrafficModel, or FILE.py:FUNCTION."
            )
        for key in ("tensors", "later_anchors", "show_memory"):
            if not isinstance(getattr(self, key), bool):
                raise InputError(f"{key} must be True or False, not {getattr(self, key)!r}.")
        if not isinstance(self.pool_mb, Real) or not 0 < self.pool_mb < math.inf:
            raise InputError(f"pool_mb must be a positive number of megabytes, not {self.pool_mb!r}.")
        for key, most in {"favour_failures": 1_000_000, "hazards": 600, "attacked_share": 1}.items():
            if not isinstance(value := getattr(self, key), Real) or not 0 <= float(value) <= most:
                raise InputError(f"{key} must be a number from 0 to {most:,}, not {value!r}.")
        if not isinstance(self.adversaries, Integral | None) or not 0 <= self.adversary_slots <= MOST_ADVERSARIES:
            raise InputError(
                f"adversaries must be a whole number from 0 to {MOST_ADVERSARIES}, not {self.adversaries!r}."
            )
        horizon_steps(self.horizon_s)


def read_settings(
    config: str | os.PathLike[str] | None = None,
    default_planner: str = DEFAULT_PLANNER,
    default_adversaries: int | None = None,
    **keywords: Any,
) -> Settings:
    """Return the settings. Keywords win over a TOML file's, and those over what a store of crashes records."""
    from_file = {} if config is None else read_config(Path(config).expanduser())
    keywords = {"adversaries": default_adversaries} | from_file | keywords
    known = [field.name for field in fields(Settings)]
    for key in keywords:
        if key not in known:
            raise unknown("keyword", key, [*known, "config"])
    store = keywords.get("scenes")
    if isinstance(store, str | os.PathLike) and not names_a_mixture(store) and is_store(store):
        store = keywords["scenes"] = Store(store)
    recorded = _recorded_settings(store, keywords) if isinstance(store, Store) else {}
    keywords = {"planner": default_planner} | recorded | keywords
    return Settings(**keywords)


def _recorded_settings(store: Store, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with which the crashes in a store from `flowsim attack` happened."""
    if not (record := attack_record(store)):
        return {}
    models = {key: model for key, model in record.get("models", {}).items() if key not in given}
    return {
        **record["settings"],
        **{key: recall_model(each, key, NAMES[key], store.label) for key, each in models.items()},
    }


def horizon_steps(horizon_s: Any) -> tuple[int, int]:
    """Return the fewest and the most steps that a horizon, or a range of them, allows."""
    ends = tuple(horizon_s) if isinstance(horizon_s, tuple | list) else (horizon_s, horizon_s)
    if len(ends) == 2 and all(isinstance(end, Real) and FRAME_S <= float(end) <= MAX_STEPS * FRAME_S for end in ends):
        low, high = math.ceil(ends[0] / FRAME_S), math.floor(ends[1] / FRAME_S)
        if low <= high:
            return low, high
    raise InputError(
        f"horizon_s must be a multiple of {FRAME_S} from {FRAME_S} to {MAX_STEPS * FRAME_S:g} seconds, "
        f"or a (low, high) range of them, not {horizon_s!r}."
    )


def read_config(path: Path) -> dict[str, Any]:
    """Return a TOML file's keywords. Paths count from the file."""
    config, known = read_toml(path), [field.name for field in fields(Settings)]
    if not config:
        raise InputError(f'{path} sets nothing. Write keywords in it, such as scenes = "STORE", or leave `config` out.')
    for key, value in config.items():
        if key not in known:
            raise InputError(f"{path}: {unknown('key', key, known)}")
        if key in NAMES:
            config[key] = _resolved(key, value, path)
    return config


def _resolved(key: str, value: Any, file: Path) -> Any:
    """Return a name or a path from a TOML file, or a mixture of scenes, with every path counted from the file."""
    if key == "scenes":
        if names_a_mixture(value, file.parent):
            value = parse_mixture(value, file.parent)
        if isinstance(value, list):
            return [_resolved(key, member, file) for member in value]
        if isinstance(value, dict):
            weights = {_resolved(key, member, file): weight for member, weight in value.items()}
            if len(weights) < len(value) or any(isinstance(weight, dict) for weight in weights.values()):
                raise InputError(f'{file}: name each store once, in quotes, as in scenes = {{"a.1" = 3, "b" = 1}}.')
            return weights
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{file}: {key} must be a name or a path in quotes, not {value!r}.")
    return _name_or_path(key, value, file.parent)


def _name_or_path(key: str, value: str, folder: Path) -> str | Path:
    """Resolve a path. A misspelt name stays a name, so that its error gives the nearest right one."""
    path = folder / os.path.expanduser(value)  # noqa: PTH111, as pathlib's fails on a name such as ~old
    misspelt = key in ("planner", "source", "traffic") and not names_a_file(value) and not os.path.lexists(path)
    return value if value in NAMES[key] or value.startswith((HUB, "builtin:")) or misspelt else path
