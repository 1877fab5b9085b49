"""The interface of simulated sensors, which show a planner any state of any scene."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from flowsim_gym.scenes.scene import Scene
from flowsim_gym.scenes.window import cut_window
from flowsim_gym.sim.scene_batch import SceneBatch
from flowsim_gym.sim.simulator import Simulator


class Sensor(ABC):
    """A planner that sets `reads_builtin_sensor` is given what its `builtin_sensor` renders."""

    @abstractmethod
    def render(self, simulator: Simulator, keys: Tensor, rows: Tensor | None = None) -> dict[str, Tensor]:
        """Return the inputs of a planner's `encode` for every env's present state, or for the envs in `rows`.

        Any noise must follow from `keys` (envs,) and the frame, so that seeds and forks repeat it.
        """

    def render_log(self, scene: Scene, frames: range, device: torch.device) -> dict[str, Tensor]:
        """Return what the logged ego sensed at these frames of the unedited scene."""
        window = cut_window(scene, frames.start, frames.stop, edits=False)
        within = torch.arange(len(frames), device=device)
        simulator = Simulator(SceneBatch(device, [window]), len(frames))
        simulator.start(torch.zeros_like(within), within)
        return self.render(simulator, torch.full_like(within, frames.start))
