"""Agreement on the log: how far the plan from a predicted latent is from the plan from the real one."""

from typing import Any

import torch

from flowsim_gym.env.anchors import FRAME, KEY, SLOT
from flowsim_gym.env.engine import Engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.errors import InputError
from flowsim_gym.progress import progress
from flowsim_gym.scenes.columns import FRAME_S

BATCH = 125
GAPS_S = (0.5, 1.0, 2.0, 4.0)


@torch.no_grad()
def plan_agreement(settings: Settings, anchors: int = 1000, seed: int = 0) -> dict[str, Any]:
    """Plan ADE in metres, at each gap after an anchor, for the source and for a copy of the anchor."""
    if anchors < 1 or seed < 0:
        raise InputError(f"Give 1 or more anchors and a seed of 0 or more, not {anchors} and {seed}.")
    engine = Engine(settings, min(anchors, BATCH))
    if engine.store.edited:
        raise InputError(
            f"{engine.store.label} has edited scenes, of which no real latents exist. Give the store of their logs."
        )
    pool, simulator = engine.pool, engine.simulator
    errors: dict[str, dict[float, list[torch.Tensor]]] = {
        name: {gap: [] for gap in GAPS_S} for name in ("source", "copy")
    }
    for first in progress("Comparing", "batch", range(0, anchors, engine.envs)):
        engine.reset(range(seed + first, seed + first + engine.envs), {"horizon_s": max(GAPS_S)})
        slot, anchor_frame, key = engine.state.draws[:, [SLOT, FRAME, KEY]].T.contiguous()
        anchor, wanted = engine.state.latent, torch.arange(engine.envs, device=engine.device) < anchors - first
        for gap_s in GAPS_S:
            frame = anchor_frame + round(gap_s / FRAME_S)
            simulator.start(slot, frame)
            true_plan = engine.plan(pool.latent_at(slot, frame), simulator.state.status)
            for name, latent in {"source": engine.source(simulator, anchor, anchor_frame, key), "copy": anchor}.items():
                apart_m = (engine.plan(latent, simulator.state.status) - true_plan)[..., :2].norm(dim=-1).mean(1)
                errors[name][gap_s].append(apart_m[wanted & pool.encoded[slot, frame]])
    return engine.describe() | {
        "protocol": "anchored",
        "traffic": "log",
        "anchors": anchors,
        **{
            f"{name}_ade_m": {f"{gap:g} s": float(torch.cat(parts).mean()) for gap, parts in by_gap.items()}
            for name, by_gap in errors.items()
        },
    }
