"""What all the envs share: spaces, checking actions, and turning tensors into what users get."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from torch import Tensor

from flowsim_gym.env.build import build_engine
from flowsim_gym.env.ends import END_NAMES
from flowsim_gym.env.engine import Outcome
from flowsim_gym.env.finite_check import all_finite
from flowsim_gym.env.picture import draw_env, draw_envs
from flowsim_gym.env.settings import RENDER_MODES, Settings
from flowsim_gym.env.state import Snapshot
from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.planners.base import MEMORY, Tensors
from flowsim_gym.planners.perturbations import MODES, Perturbations
from flowsim_gym.planners.transfuser.heads import STATUS
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim.baselines import log_plans
from flowsim_gym.sim.tracker import PLAN_REACH_M
from flowsim_gym.viz.window import Viewer

METADATA: dict[str, Any] = {"render_modes": list(RENDER_MODES), "render_fps": round(1 / FRAME_S)}
RESIDUAL_REACH = 3.0  # a residual action of 1 is this many of the usual perturbations
PINNED_BYTES = 1e6
LARGEST = float(np.finfo(np.float16).max)  # stores hold latents as float16


def take_seed(seed: Any) -> int | None:
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise InputError(f"A seed must be a whole number of 0 or more, not {seed!r}.")
    return None if seed is None else int(seed) % 2**63


def take_seeds(seed: Any, envs: int, entropy: np.random.Generator | None) -> list[int | None]:
    """Return a seed for each env, from a list or from the first. Where there is none, `entropy` gives one."""
    if isinstance(seed, list | tuple | range | np.ndarray):
        seeds = [take_seed(each) for each in seed]
    else:
        seeds = [None if (first := take_seed(seed)) is None else first + env for env in range(envs)]
    if len(seeds) != envs:
        raise InputError(f"Give one seed, or a list of {envs}; this list has {len(seeds)}.")
    return [int(entropy.integers(2**62)) if each is None and entropy else each for each in seeds]


def to_host(tensor: Tensor) -> np.ndarray:
    """Copy to NumPy. A large tensor leaves a GPU many times faster for pinned memory, which torch later reuses."""
    if tensor.is_cuda and tensor.nbytes >= PINNED_BYTES:
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor).numpy()
    return tensor.cpu().numpy()


class EnvBase:
    """What the Gymnasium and PettingZoo envs have in common. It converts between users' values and the engine's.

    The `_take` methods turn what users pass into batched tensors, and the `_give` methods convert back.
    `batch` is `(envs,)` for a vector env, and `()` for a single one.
    """

    metadata: dict[str, Any]
    render_mode: str | None
    steers_adversaries = False

    def __init__(self, settings: Settings, batch: tuple[int, ...]) -> None:
        if settings.adversary_slots and settings.adversary is None and not self.steers_adversaries:
            raise InputError("Nothing steers the adversaries. Give a policy as `adversary`, or use parallel_env.")
        self.engine = engine = build_engine(settings, batch[0] if batch else 1, autoreset=bool(batch))
        self.settings, self.render_mode, self._batch, self._started = settings, settings.render_mode, batch, False
        self._tensors, self._residual = self.settings.tensors, self.settings.actions == "residual"
        self._names = {"scene": np.array(engine.store.names, object), "end": np.array(END_NAMES, object)}
        self._shapes = engine.space.observation_shapes | {"status": (STATUS,)}
        self._viewer, self.metadata = Viewer(), dict(self.metadata)  # users and wrappers write into it

    def plan(self, observation: Mapping[str, Any]) -> Any:
        """Return the frozen planner's plan for an observation."""
        if not isinstance(observation, Mapping) or not self._shapes.keys() <= observation.keys():
            raise InputError(
                f"plan() takes an observation: the dict with {' and '.join(map(repr, self._shapes))} that reset() and "
                "step() return first."
            )
        *parts, status = (self._take(observation[key], shape, key) for key, shape in self._shapes.items())
        return self._give(self.engine.plan(self.engine.space.join(parts), status))

    def expert_plan(self) -> Any:
        """Return the privileged expert's plan now."""
        self._check_started()
        return self._give(self.engine.simulator.expert_plans())

    def log_plan(self) -> Any:
        """Return the plan that follows the logged driver from here."""
        self._check_started()
        return self._give(log_plans(self.engine.simulator))

    def score_plans(self, plans: Any, reference_progress_m: Any = None) -> dict[str, Any]:
        """Return NAVSIM's scores of several plans from each env's present state, named as by `flowsim_gym.score_plans`.

        `plans` is (plans, poses, 3) for each env. Progress is measured against the expert's, unless it is given.
        """
        self._check_started()
        count = np.shape(plans)[len(self._batch) :][:1]
        batch = self._take(plans, (*count, self.engine.planner.poses, 3), "plans")
        reference_m = None if reference_progress_m is None else self._take(reference_progress_m, (), "reference")
        finite = batch.isfinite().flatten(2).all(2)
        scores = self.engine.score(batch.nan_to_num(0, 0, 0), reference_m)
        return self._give_each({name: values.where(finite, torch.nan) for name, values in scores.items()})

    def save_state(self) -> Snapshot:
        """Return the present moment of every env, for `restore_state`."""
        self._check_started()
        return self.engine.save()

    def restore_state(self, state: Snapshot, rows: Any = None, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Go back to a saved moment, and return its observation and info.

        Env `i` becomes the saved env `rows[i]`. By default that is env `i`, or the only one. With a `seed`, each env
        gets new sensor and flow noise from here on.
        """
        self._check_started()
        if not isinstance(state, Snapshot):
            raise InputError(f"restore_state takes what save_state returned, not a {type(state).__name__}.")
        saved, envs = len(state.sim.slot), self.engine.num_envs
        if rows is None and saved not in (1, envs):
            raise InputError(
                f"The state is of {saved} envs, and there are {envs} here. Give `rows` to choose among them."
            )
        self.engine.restore(
            state, self._take_rows(np.arange(envs) % saved if rows is None else rows, saved), take_seed(seed)
        )
        return self._observe()

    def close(self, **keywords: Any) -> None:
        """Close the window, if there is one."""
        self._viewer.close()

    def _observe(self, mask: np.ndarray | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._show_start()
        outcome = self.engine.outcome()
        return self._give_each(outcome.observation), self._info(outcome, mask)

    def _info(self, outcome: Outcome, mask: np.ndarray | None = None) -> dict[str, Any]:
        """Return the info as users get it. In a vector env, `mask` says which envs it is news of."""
        return self._give_info(outcome.info)

    def _take_rows(self, rows: Any, available: int) -> Tensor:
        """Return an index for each env. Those that are on a GPU already are not read back to be checked."""
        if not isinstance(rows, Tensor) and np.asarray(rows).dtype.kind in "iu":
            rows = torch.tensor(np.array(rows, np.int64))
        whole = (
            isinstance(rows, Tensor)
            and rows.dtype in (torch.int32, torch.int64)
            and rows.numel() == self.engine.num_envs
        )
        if not whole or (rows.is_cpu and not 0 <= rows.min() <= rows.max() < available):
            raise InputError(f"rows must be {self.engine.num_envs} whole numbers from 0 to {available - 1}.")
        return rows.reshape(-1).to(self.engine.device)

    def _spaces(self) -> tuple[spaces.Dict, spaces.Box]:
        """Return one env's observation space and action space."""
        planner = self.engine.planner
        observation = {key: spaces.Box(-LARGEST, LARGEST, shape) for key, shape in self._shapes.items()}
        for name, part in planner.initial_state(1, self.engine.device).items() if self.settings.show_memory else ():
            observation[MEMORY + name] = spaces.Box(-np.inf, np.inf, part.shape[1:])
        reach = np.tile(np.array([PLAN_REACH_M, PLAN_REACH_M, np.pi], np.float32), (planner.poses, 1))
        actions = spaces.Box(-1, 1, (MODES,)) if self._residual else spaces.Box(-reach, reach)
        return spaces.Dict(observation), actions  # type: ignore[arg-type]

    def _pictures(self) -> list[np.ndarray] | None:
        self._check_started()
        return (
            [draw_env(self.engine, env) for env in range(self.engine.num_envs)]
            if self.settings.render_mode == "rgb_array"
            else None
        )

    def _show(self) -> None:
        if self.settings.render_mode == "human":
            self._viewer.show(draw_envs(self.engine), self.metadata["render_fps"])

    def _show_start(self) -> None:
        try:
            self._show()
        except MissingError as error:  # Gymnasium's checker resets in every mode, on servers too; a step does raise it
            warnings.warn(str(error), stacklevel=4)

    def _check_started(self) -> None:
        if not self._started:
            raise ResetNeeded("There is no episode yet. Call reset() first.")

    def _take_action(self, action: Any) -> tuple[Tensor, Tensor]:
        """Return the action as plans (envs, poses, 3), and which are finite (envs,)."""
        self._check_started()
        engine = self.engine
        if not self._residual:
            plans = self._take(action, (engine.planner.poses, 3), "action")
            return plans, all_finite(plans)
        amounts = self._take(action, (MODES,), "residual action")
        plans = Perturbations(engine.own_plans()).apply(RESIDUAL_REACH * amounts.clamp(-1, 1)[:, None])[:, 0]
        return plans, all_finite(plans) & all_finite(amounts)

    def _take(self, value: Any, shape: tuple[int, ...], what: str) -> Tensor:
        """Return a user's array or tensor as a batch on the device."""
        try:
            tensor = (
                value if isinstance(value, Tensor) else torch.from_numpy(np.require(value, np.float32, ["C", "W", "E"]))
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The {what} must be an array of numbers with shape {(*self._batch, *shape)}: {error}"
            ) from error
        if tensor.shape != (*self._batch, *shape):
            hint = " It is a plan: x, y and heading in the ego's frame, every 0.5 s." if what == "action" else ""
            raise InputError(f"The {what} must have shape {(*self._batch, *shape)}, not {tuple(tensor.shape)}.{hint}")
        return tensor.to(self.engine.device, torch.float32).reshape(-1, *shape)

    def _give(self, batch: Tensor) -> Any:
        tensor = batch if self._batch else batch[0]
        return tensor if self._tensors else to_host(tensor)

    def _give_each(self, batches: Tensors) -> dict[str, Any]:
        return {key: self._give(batch) for key, batch in batches.items()}

    def _give_value(self, batch: Tensor) -> Any:
        """Return one value for each env. A single env's is a Python number."""
        return self._give(batch) if self._batch or self._tensors else batch.item()

    def _give_info(self, info: Tensors) -> dict[str, Any]:
        """Convert an info, and name its scenes and ends, unless everything is to stay on the device."""
        given = {key: self._give_value(values) for key, values in info.items()}
        return given if self._tensors else given | {key: names[given[key]] for key, names in self._names.items()}
