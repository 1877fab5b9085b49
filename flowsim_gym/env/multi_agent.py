"""The multi-agent envs: PettingZoo's, and a batch of them. docs/adversaries.md describes both."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from pettingzoo import ParallelEnv
from torch import Tensor

from flowsim_gym.env.adversary_slots import adversary_views
from flowsim_gym.env.base import METADATA, EnvBase, take_seeds
from flowsim_gym.env.engine import Outcome
from flowsim_gym.env.finite_check import all_finite
from flowsim_gym.env.reset_sampler import RESET_OPTIONS
from flowsim_gym.env.rewards import adversary_terms
from flowsim_gym.env.settings import read_settings
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.sim import state as s
from flowsim_gym.sim.adversary_view import FEATURES, LARGEST
from flowsim_gym.sim.baselines import log_plans

EGO, EGOS = "ego", ("player", "planner", "log")
MOST_DRAWS = 200
SHARED_INFO = ("scene", "frame", "end", "collision", "off_road")

ByAgent = dict[str, Any]


class MultiAgentBase(EnvBase):
    steers_adversaries = True

    def __init__(self, batch: tuple[int, ...], ego: str, keywords: dict[str, Any]) -> None:
        if ego not in EGOS:
            raise unknown("ego", ego, EGOS)
        settings = read_settings(default_adversaries=1, **keywords)
        if settings.adversary is not None:
            raise InputError("Here the adversaries are players. Leave out `adversary`, or give it to gym.make.")
        if ego != "player" and not settings.adversary_slots:
            raise InputError(f"With ego={ego!r} and no adversaries, nobody plays. Ask for 1 or more adversaries.")
        super().__init__(settings, batch)
        self._ego = ego
        self._adversaries = [f"adversary_{slot}" for slot in range(settings.adversary_slots)]
        self.possible_agents = [EGO] * (ego == "player") + self._adversaries
        own = {EGO: self._spaces()} | {
            name: (spaces.Box(-LARGEST, LARGEST, (FEATURES,)), spaces.Box(-1, 1, (2,))) for name in self._adversaries
        }
        self.observation_spaces: ByAgent = {name: own[name][0] for name in self.possible_agents}
        self.action_spaces: ByAgent = {name: own[name][1] for name in self.possible_agents}

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def _reset(self, seed: Any, options: Any) -> None:
        self.engine.reset(
            take_seeds(seed, self.engine.num_envs, None if self._started else np.random.default_rng()), options
        )
        self._started = True

    def _playing(self) -> Tensor:
        """Return which adversary slots are taken and not out, in episodes that go on. (envs, slots)"""
        adversaries, running = self.engine.simulator.state.adversaries, self.engine.running
        return (adversaries[..., s.AGENT] >= 0) & (adversaries[..., s.OUT] == 0) & running[:, None]

    def _play(self, actions: Mapping[str, Any], players: list[str]) -> dict[str, Outcome]:
        self._check_started()
        if not isinstance(actions, Mapping) or not set(players) <= actions.keys():
            raise InputError(f"The actions must be a dict with an entry for each of {', '.join(players)}.")
        for name in actions.keys() - self.possible_agents:
            raise unknown("agent", name, self.possible_agents)
        engine, playing = self.engine, self._playing()
        if EGO in self.possible_agents:
            plans, finite = self._take_action(actions[EGO])
        else:
            plans = engine.own_plans() if self._ego == "planner" else log_plans(engine.simulator)
            finite = all_finite(plans)
        steering = plans.new_zeros(*playing.shape, 2)
        for slot, name in enumerate(self._adversaries):
            if name in players:
                steering[:, slot] = self._take(actions[name], (2,), f"action of {name}")
        finite = finite & (steering.isfinite().all(2) | ~playing).all(1)
        engine.finite_check.add(~finite, "The action held")
        engine.step(plans, finite, steering.nan_to_num() if self._adversaries else None)
        self._show()
        return self._outcomes(playing & finite[:, None])

    def _outcomes(self, played: Tensor | None = None) -> dict[str, Outcome]:
        """Return every possible agent's outcome, after a step that the slots in `played` (envs, slots) took part in."""
        ego, adversaries = self.engine.outcome(), self.engine.simulator.state.adversaries
        outcomes = {EGO: ego} if EGO in self.possible_agents else {}
        if not self._adversaries:
            return outcomes
        playing, views = self._playing(), adversary_views(self.engine.simulator, self.engine.specs)
        played = torch.zeros_like(playing) if played is None else played
        terms = {f"reward_{name}": term * played for name, term in adversary_terms(self.engine.simulator.state).items()}
        terminated = played & (ego.terminated[:, None] | (adversaries[..., s.OUT] > 0))
        results = sum(terms.values()), terminated, played & ~terminated & ego.truncated[:, None]
        own = terms | {"playing": playing}
        shared = {key: ego.info[key] for key in SHARED_INFO}
        shared["contact_mps"] = self.engine.simulator.state.events[:, s.CONTACT_MPS].clone()
        for slot, name in enumerate(self._adversaries):
            info = shared | {key: values[:, slot] for key, values in own.items()}
            outcomes[name] = Outcome(views[:, slot], *(values[:, slot] for values in results), info)  # type: ignore
        return outcomes

    def _observations(self, outcomes: dict[str, Outcome]) -> ByAgent:
        give: Any = {EGO: self._give_each}
        return {name: give.get(name, self._give)(outcome.observation) for name, outcome in outcomes.items()}

    def _results(self, outcomes: dict[str, Outcome]) -> tuple[ByAgent, ...]:
        """Return the rewards, terminations, truncations and infos."""
        results = ({name: self._give_value(each[part]) for name, each in outcomes.items()} for part in (1, 2, 3))  # type: ignore
        return *results, {name: self._info(outcome) for name, outcome in outcomes.items()}

    def _observe(self, mask: np.ndarray | None = None) -> tuple[ByAgent, ByAgent]:
        self._show_start()
        outcomes = self._outcomes()
        return self._observations(outcomes), self._results(outcomes)[-1]


class parallel_env(MultiAgentBase, ParallelEnv, EzPickle):  # the name is PettingZoo's convention
    """The PettingZoo env. Its players are `adversaries` agents of the scene and, if `ego` is "player", the ego.

    Otherwise the "planner" or the "log" drives the ego.
    """

    metadata = METADATA | {"name": "flowsim_v0"}

    def __init__(self, ego: str = "player", **keywords: Any) -> None:
        EzPickle.__init__(self, ego, **keywords)
        MultiAgentBase.__init__(self, (), ego, keywords)
        self.agents: list[str] = []

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        if isinstance(options, Mapping):
            for key in options.keys() - RESET_OPTIONS:  # PettingZoo's own test passes one, so it cannot be an error
                warnings.warn(f"{unknown('reset option', key, RESET_OPTIONS)} It is ignored.", stacklevel=2)
            options = {key: value for key, value in options.items() if key in RESET_OPTIONS}
        chosen = isinstance(options, Mapping) and any(options.get(key) is not None for key in ("scene", "anchor"))
        for draw in range(MOST_DRAWS):  # PettingZoo needs a player, and without the ego a scene may have none
            self._reset(None if draw else seed, options)
            if chosen or self._live():
                return self._observe()
        self.agents = []
        raise InputError(
            f"In {MOST_DRAWS} episodes, no road user was near enough to become an adversary, so nobody plays. "
            "Choose busier scenes, a larger attacked_share, or ego='player'."
        )

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if not self.agents and (actions or not self._started):
            raise ResetNeeded("Nobody is playing. Call reset() to start an episode.")
        if not self.agents:
            return {}, {}, {}, {}, {}
        outcomes = self._play(actions, self.agents)
        outcomes, self.agents = {name: outcomes[name] for name in self.agents}, self._live()
        return self._observations(outcomes), *self._results(outcomes)  # type: ignore[return-value]

    def render(self) -> np.ndarray | None:
        pictures = self._pictures()
        return pictures[0] if pictures else None

    def _live(self) -> list[str]:
        playing = dict(zip(self._adversaries, self._playing()[0].tolist(), strict=True))
        return [name for name in self.possible_agents if playing.get(name, self.engine.running)]

    def _observe(self, mask: np.ndarray | None = None) -> tuple[ByAgent, ByAgent]:
        self.agents = self._live()
        observations, infos = ({name: each[name] for name in self.agents} for each in super()._observe())
        return observations, infos


class parallel_vector_env(MultiAgentBase, EzPickle):
    """Plays `num_envs` games at once. Every agent always has a batch, and a game that ends restarts in that step."""

    metadata = METADATA

    def __init__(self, num_envs: int = 1, ego: str = "player", **keywords: Any) -> None:
        EzPickle.__init__(self, num_envs, ego, **keywords)
        MultiAgentBase.__init__(self, (num_envs,), ego, keywords)
        self.num_envs = num_envs

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        self._reset(seed, options)
        return self._observe()

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Play one step. Its infos have its "final_obs", and say whether the game then "restarted"."""
        outcomes = self._play(actions, self.possible_agents)
        over = ~self.engine.running if EGO in self.possible_agents else ~self._playing().any(1)
        observations = last = self._observations(outcomes)
        *results, infos = self._results(outcomes)
        if self.engine.finite_check.deferred or over.any():
            self.engine.restart(over)
            observations = self._observations(self._outcomes())
        infos = {name: info | {"final_obs": last[name], "restarted": self._give(over)} for name, info in infos.items()}
        return observations, *results, infos

    def render(self) -> list[np.ndarray] | None:
        return self._pictures()
