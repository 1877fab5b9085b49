"""A picture of one env: the scene, beside what the planner's heads decode from the observation."""

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env.anchors import FRAME, WINDOW
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.state import ENDS
from flowsim_gym.scenes import columns as c
from flowsim_gym.viz.scene import draw_decoded, draw_scene, side_by_side


@torch.no_grad()
def draw_env(engine: Engine, env: int, plans: Tensor | None = None, label: str = "") -> np.ndarray:
    """The scene shows the env's row of `plans`, or else the planner's plan. (512, 896, 3), uint8"""
    state, sim, one = engine.state, engine.simulator.state, slice(env, env + 1)
    memory = {name: values[one] for name, values in state.memory.items()}
    generator = torch.Generator(engine.device).manual_seed(0)
    outputs, _ = engine.planner.decode(state.latent[one], sim.status[one], memory, generator)
    decoded = {name: values[0].float().cpu().numpy() for name, values in outputs.items()}

    window, frame, ego = engine.pool.bank.get(int(sim.slot[env])), int(sim.frame[env]), sim.ego[env].cpu().numpy()
    steps = frame - int(state.draws[env, FRAME])
    real = not steps and not window.touched[frame]
    latent = (
        {"sensor": "true", "copy": "copied", "warp": "warped"}.get(engine.source.name, "predicted")
        if not real
        else "logged"
    )
    plan = decoded["plan"] if plans is None else plans[env].cpu().numpy()
    grid = engine.planner.latent_reach_m, engine.planner.latent_ahead_m
    panels = {
        f"Scene ({engine.store.origin})": draw_scene(window, frame, ego, sim.agents[env].cpu().numpy(), plan),
        f"Decoded from the {latent} latent": draw_decoded(decoded, *grid),
    }
    scene = engine.store.names[engine.pool.spans[int(state.draws[env, WINDOW]), 0]]
    figures = [f"{steps * c.FRAME_S:.1f} s", f"{abs(ego[c.SPEED]):.1f} m/s"]
    caption = [scene[:36], label, *figures, ENDS[int(state.end[env])]]
    return side_by_side(panels, "   |   ".join(filter(None, caption)))
