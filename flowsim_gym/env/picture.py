"""A picture of one env: the scene and what the planner's heads decode, under the anchor's photograph if it has one."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env.ends import END_NAMES, is_failure
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.photographs import Photograph, anchor_photograph
from flowsim_gym.planners.base import Tensors
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim.raster import REACH_M
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.viz.frame import captioned, side_by_side
from flowsim_gym.viz.lettering import legible
from flowsim_gym.viz.scene import draw_decoded, draw_scene

ENDINGS = {
    "collision": "At-fault collision",
    "off_road": "Left the road",
    "struck": "Struck, not at fault",
    "out_of_range": "Out of range",
    "horizon": "Reached the horizon",
}
LATENTS = {"sensor": "true", "copy": "copied", "warp": "warped"}  # by source; any other's are predicted
PHOTOGRAPH_TITLE = "the anchor's photograph, with the agents, the ego and its plan where the simulation has them now"


class View(NamedTuple):
    """One moment of one env."""

    scene: np.ndarray  # (448, 448, 3), uint8
    decoded: np.ndarray  # the same
    latent: str  # what was decoded: "logged", "predicted" and so on
    note: str  # the time and the speed
    ending: str
    failed: bool
    photograph: Photograph | None


def draw_env(engine: Engine, env: int) -> np.ndarray:
    """Return a (512, 896, 3) uint8 picture, or a (992, 896, 3) one if the store has photographs."""
    return draw_view(engine, env, view_env(engine, env))


def draw_envs(engine: Engine) -> np.ndarray:
    """Draw the first four envs at most, two to a row."""
    pictures = [draw_env(engine, env) for env in range(min(engine.num_envs, 4))]
    if len(pictures) == 3:
        pictures.append(np.zeros_like(pictures[0]))
    return np.vstack([np.hstack(pictures[first : first + 2]) for first in range(0, len(pictures), 2)])


def draw_view(engine: Engine, env: int, view: View, label: str = "") -> np.ndarray:
    index = _scene_index(engine, env)
    name, origin = engine.store.names[index], legible(engine.store.member_with(index).origin, 12)
    origin += "" if engine.store.mapped[index] else ", no map"
    panels = {
        f"Scene {legible(name, 40)} ({origin})": view.scene,
        f"What the planner decodes from the {view.latent} latent": view.decoded,
    }
    picture = side_by_side(panels, " · ".join(filter(None, [label, view.note])), view.ending, view.failed)
    if view.photograph is None:
        return picture
    above = captioned(view.photograph.picture, PHOTOGRAPH_TITLE.capitalize(), view.photograph.note)
    return np.vstack([above, picture])


@torch.no_grad()
def view_env(engine: Engine, env: int, plans: Tensor | None = None) -> View:
    """Draw one env now. The scene shows the env's row of `plans`, or else the planner's plan."""
    sim, outputs = engine.simulator.state, engine.decode(slice(env, env + 1))
    end, steps = int(engine.end[env]), int(engine.steps_taken[env])
    logged = not steps and not engine.simulator.scene_batch.slots.padded.touched[sim.slot[env], sim.frame[env]]
    plan = outputs["plan"][0] if plans is None else plans[env]
    return View(
        scene_panel(engine.simulator, env, plan, bool(engine.store.mapped[_scene_index(engine, env)])),
        decoded_panel(engine, outputs, engine.simulator, env),
        "logged" if logged else LATENTS.get(engine.source.name, "predicted"),
        f"{steps * c.FRAME_S:.1f} s · {abs(float(sim.ego[env, c.SPEED])):.1f} m/s",
        ENDINGS.get(END_NAMES[end] or "", ""),
        is_failure(end),
        anchor_photograph(engine, env, plan.float().cpu().numpy()),
    )


def scene_panel(simulator: Simulator, env: int, plan: Tensor | None, mapped: bool) -> np.ndarray:
    sim = simulator.state
    window, ego, agents = simulator.scene_batch.get(int(sim.slot[env])), sim.ego[env].cpu(), sim.agents[env].cpu()
    shown = None if plan is None else plan.float().cpu().numpy()
    return draw_scene(window, int(sim.frame[env]), ego.numpy(), agents.numpy(), shown, mapped)


def decoded_panel(engine: Engine, outputs: Tensors, simulator: Simulator, env: int) -> np.ndarray:
    """Draw the first row of a planner's outputs around the ego of one env. Without a grid, maps span 32 m each way."""
    decoded = {name: values[0].float().cpu().numpy() for name, values in outputs.items()}
    grid, vehicle = engine.space.top_down, simulator.scene_batch.slots.padded.vehicle[simulator.state.slot[env]]
    front_m, y_m = (grid.x_m[1], grid.y_m) if grid else (REACH_M, (-REACH_M, REACH_M))
    return draw_decoded(decoded, front_m, y_m, vehicle.cpu().numpy())


def _scene_index(engine: Engine, env: int) -> int:
    return int(engine.dataset.spans[int(engine.specs.window[env]), 0])
