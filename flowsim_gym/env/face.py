"""What the single and the vector env share: spaces, checking actions, and turning tensors into what users get."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from torch import Tensor

from flowsim_gym.env.engine import ENDS, Engine
from flowsim_gym.env.picture import draw_env
from flowsim_gym.errors import InputError
from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.transfuser_heads import STATUS
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.sim.baselines import log_plans
from flowsim_gym.sim.tracker import PLAN_REACH_M

METADATA = {"render_modes": ["rgb_array"], "render_fps": round(1 / FRAME_S)}
LARGEST = float(np.finfo(np.float16).max)  # stores hold latents as float16


class Face:
    """`batch` is `(envs,)` for a vector env, and `()` for a single one."""

    def __init__(self, engine: Engine, batch: tuple[int, ...]) -> None:
        self.engine, self._batch, self._started = engine, batch, False
        self._tensors = engine.settings.tensors
        self._names = {"scene": np.array(engine.store.names, object), "end": np.array(ENDS, object)}

    def plan(self, observation: Mapping[str, Any]) -> Any:
        """The frozen planner's action for an observation."""
        if not isinstance(observation, Mapping) or not {"latent", "status"} <= observation.keys():
            raise InputError(
                "plan() takes an observation: the dict with 'latent' and 'status' that reset() and step() return first."
            )
        latent = self._take(observation["latent"], self.engine.planner.latent_shape, "latent")
        return self._give(self.engine.plan(latent, self._take(observation["status"], (STATUS,), "status")))

    def expert_plan(self) -> Any:
        """The privileged expert's action now."""
        self._check_started()
        return self._give(self.engine.simulator.expert_plans())

    def log_plan(self) -> Any:
        """The action that follows the logged driver from here."""
        self._check_started()
        return self._give(log_plans(self.engine.simulator))

    def _spaces(self) -> tuple[spaces.Dict, spaces.Box]:
        """One env's observation space and action space."""
        planner = self.engine.planner
        shapes = {"latent": planner.latent_shape, "status": (STATUS,)}
        reach = np.tile(np.array([PLAN_REACH_M, PLAN_REACH_M, np.pi], np.float32), (planner.poses, 1))
        return spaces.Dict({key: spaces.Box(-LARGEST, LARGEST, shape) for key, shape in shapes.items()}), spaces.Box(
            -reach, reach
        )

    def _pictures(self) -> list[np.ndarray] | None:
        self._check_started()
        return (
            [draw_env(self.engine, env) for env in range(self.engine.envs)]
            if self.engine.settings.render_mode
            else None
        )

    def _check_started(self) -> None:
        if not self._started:
            raise ResetNeeded("There is no episode yet. Call reset() first.")

    def _take_action(self, action: Any) -> tuple[Tensor, Tensor]:
        """Plans (envs, poses, 3), and which are finite (envs,)."""
        self._check_started()
        plans = self._take(action, (self.engine.planner.poses, 3), "action")
        return plans, plans.isfinite().flatten(1).all(1)

    def _take(self, value: Any, shape: tuple[int, ...], what: str) -> Tensor:
        """A user's array or tensor as a batch on the device."""
        try:
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float32, order="C"))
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
        return tensor if self._tensors else tensor.cpu().numpy()

    def _give_each(self, batches: Tensors) -> dict[str, Any]:
        return {key: self._give(batch) for key, batch in batches.items()}

    def _give_info(self, info: Tensors) -> dict[str, Any]:
        """With names for scenes and ends, unless everything is to stay on the device."""
        given = self._give_each(info)
        return given if self._tensors else given | {key: names[given[key]] for key, names in self._names.items()}
