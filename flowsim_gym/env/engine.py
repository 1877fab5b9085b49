"""The one batched engine. Every env is a thin face on it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env import anchors as a
from flowsim_gym.env.rewards import REWARDS, Step
from flowsim_gym.env.settings import Settings, horizon_steps
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.protocols import PROTOCOLS
from flowsim_gym.latent.sources import open_source
from flowsim_gym.planners.base import Tensors
from flowsim_gym.planners.checkpoints import load_planner
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.scene import ROUTE_END_M, ROUTE_REACH_M
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import choose_device, launch
from flowsim_gym.sim.noise import mix
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.world.generator import open_scenes

# Why an episode ended, by code. Where several apply, the first wins. The first two terminate; the others truncate.
ENDS = (None, "collision", "off_road", "struck", "out_of_range", "horizon")
RUNNING, COLLISION, OFF_ROAD, STRUCK, OUT_OF_RANGE, HORIZON = range(len(ENDS))
RESET_OPTIONS = ("scene", "frame", "horizon_s")


@dataclass
class EpisodeState:
    """What the engine holds besides the simulator's state. Only `draws` is changed in place."""

    draws: Tensor  # (envs, 7); `anchors` names the columns
    latent: Tensor  # (envs, C, H, W)
    end: Tensor  # (envs,), an index into ENDS
    progress_m: Tensor  # (envs,), since the reset
    anchor_distance_m: Tensor  # (envs,)
    rewards: Tensor  # (terms, envs), of the last step
    memory: Tensors  # the planner's
    next_memory: Tensors  # what the last call of `plan` made of it; the next step keeps that


class Outcome(NamedTuple):
    """Tensors that no later call changes."""

    observation: Tensors
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Tensors


class Engine:
    """`envs` episodes at once. With `autoreset`, windows stay on the device, so that `restart` needs no host."""

    def __init__(self, settings: Settings, envs: int, autoreset: bool = False) -> None:
        if not isinstance(envs, int | np.integer) or envs < 1:
            raise InputError(f"num_envs must be a whole number of 1 or more, not {envs!r}.")
        self.settings, self.envs, self.autoreset = settings, envs, autoreset
        self.device = device = choose_device(settings.device)
        self.planner = load_planner(settings.planner).to(device).eval()
        self.source = open_source(settings.source, self.planner, device)
        self.store = open_scenes(settings.scenes)
        self.pool = Pool(open_latents(self.store, self.planner, device), device, settings.pool_mb)
        self.anchors = a.Anchors(self.pool)
        self.simulator = Simulator(self.pool.bank, envs, self.planner.poses, settings.traffic == "reactive")
        self._horizon = horizon_steps(settings.horizon_s)
        self._reward = REWARDS[settings.reward] if isinstance(settings.reward, str) else settings.reward
        self._spans = torch.from_numpy(self.pool.spans).to(device)
        self._generator, self._plan_key = torch.Generator(device), 0

        zeros = torch.zeros(envs, device=device)
        self.reward_terms = list(self._terms(Step(*[zeros.bool()] * 5, *[zeros + 1] * (len(Step._fields) - 5))))
        memory = self.planner.initial_state(envs, device)
        self.state = EpisodeState(
            draws=zeros.new_zeros((envs, a.COUNT + 1), dtype=torch.int64),
            latent=zeros.new_zeros((envs, *self.planner.latent_shape)),
            end=zeros.long(),
            progress_m=zeros,
            anchor_distance_m=zeros,
            rewards=zeros.new_zeros((len(self.reward_terms), envs)),
            memory=memory,
            next_memory=memory,
        )
        if self.store.origin == "generated" or self.planner.reads_builtin_sensor:
            _say_once(
                f"FlowSim: {self.store.origin} scenes, seen through a synthetic sensor by the stand-in planner "
                f"{self.planner.name}. These are not NAVSIM or nuScenes results."
            )

    def describe(self) -> dict[str, Any]:
        """What every report says of itself."""
        return {
            "scenes": self.store.label,
            "origin": self.store.origin,
            "planner": self.planner.name,
            "source": self.source.name,
            "protocol": self.settings.protocol,
            "traffic": self.settings.traffic,
            "device": str(self.device),
        }

    def reset(
        self, seeds: Sequence[int | None], options: Mapping[str, Any] | None = None, mask: np.ndarray | None = None
    ) -> None:
        """Start new episodes in the envs of `mask`. An env with no seed goes on with the draws of its last one."""
        options = options or {}
        for key in options:
            if key not in RESET_OPTIONS:
                raise unknown("reset option", key, RESET_OPTIONS)
        steps = horizon_steps(options["horizon_s"]) if options.get("horizon_s") is not None else self._horizon
        rows = self.anchors.select(steps[0], options.get("scene"), options.get("frame"))
        mask = np.ones(self.envs, bool) if mask is None else mask
        if seeds[0] is not None and mask.all():
            self._plan_key = seeds[0] % 2**32
            if self.autoreset:
                self._usual_rows = self.anchors.select(self._horizon[0])
                self.pool.stock(np.unique(self._usual_rows[:, a.WINDOW]), seeds[0])
                self._refresh_choices()
        if self.autoreset and options.get("scene") is None and len(resident := self.anchors.drawable(rows)):
            rows = resident

        draws, chosen = self.state.draws, torch.tensor(mask, device=self.device)
        if seeded := [env for env, seed in enumerate(seeds) if seed is not None and mask[env]]:
            draws[seeded, a.SEED :] = draws.new_tensor(
                [(seed % 2**63, 0) for env in seeded if (seed := seeds[env]) is not None]
            )
        launch(a.draw_episode, self.envs, self.device, chosen, self.anchors.choices(rows, steps), draws)
        slots = self.pool.require(draws[chosen, a.WINDOW].tolist(), busy=set(draws[~chosen, a.SLOT].tolist()))
        draws[chosen, a.SLOT] = draws.new_tensor(slots)
        self._begin(chosen)

    def restart(self, mask: Tensor) -> None:
        """Start new episodes in the envs of `mask`, from the pool, without reading anything back from the device."""
        launch(a.draw_episode, self.envs, self.device, mask, self._choices, self.state.draws)
        self._begin(mask)

    @torch.no_grad()
    def step(self, plans: Tensor, mask: Tensor | None = None) -> None:
        """Drive the running envs of `mask` for 0.5 s. The others stay as they are, and earn nothing."""
        state, moving = self.state, self.state.end == RUNNING
        moving = moving if mask is None else moving & mask
        if self.pool.tick():
            self._refresh_choices()
        self.simulator.step(plans, moving)
        sim, (_, _, reset_frame, horizon, key, _, _) = self.simulator.state, state.draws.T.contiguous()

        anchor_frame = PROTOCOLS[self.settings.protocol](self.pool, sim, reset_frame)
        distance_m = (self.pool.bank.slots.padded.ego[sim.slot, anchor_frame, :2] - sim.ego[:, :2]).norm(dim=1).float()
        latent = self.source(self.simulator, self.pool.latent_at(sim.slot, anchor_frame), anchor_frame, key)

        step, at_map_edge = self._read_events(distance_m)
        reasons = [~moving, step.collision, step.off_road, step.struck, step.strayed | at_map_edge]
        end = torch.stack([*reasons, sim.frame - reset_frame >= horizon]).byte().argmax(0)
        state.end = end.where(moving, state.end)
        state.rewards = torch.stack(list(self._terms(step).values())).where(moving, 0)
        state.progress_m = state.progress_m + step.progress_m * moving
        state.anchor_distance_m = distance_m.where(moving, state.anchor_distance_m)
        state.latent = _choose(moving, latent.float(), state.latent)
        state.memory = state.next_memory = _choose_each(moving, state.next_memory, state.memory)
        self._plan_key = mix(self._plan_key, 1)

    @torch.no_grad()
    def plan(self, latent: Tensor, status: Tensor) -> Tensor:
        """The frozen planner's plans. Its memory and its randomness move on only with a step. (envs, poses, 3)"""
        generator = self._generator.manual_seed(self._plan_key)
        plans, self.state.next_memory = self.planner.plan(latent, status, self.state.memory, generator)
        return plans

    def outcome(self) -> Outcome:
        """How things stand after the last step or reset."""
        state, sim = self.state, self.simulator.state
        scene, first_frame, _ = self._spans[state.draws[:, a.WINDOW]].T
        info = {
            "scene": scene,
            "frame": first_frame + sim.frame,
            "horizon_s": state.draws[:, a.HORIZON] * c.FRAME_S,
            "end": state.end.clone(),
            "collision": state.end == COLLISION,
            "off_road": state.end == OFF_ROAD,
            "progress_m": state.progress_m.clone(),
            "anchor_distance_m": state.anchor_distance_m.clone(),
            **{f"reward_{name}": term for name, term in zip(self.reward_terms, state.rewards.clone(), strict=True)},
        }
        observation = {
            "latent": state.latent.clone(memory_format=torch.contiguous_format),
            "status": sim.status.clone(),
        }
        return Outcome(
            observation, state.rewards.sum(0), info["collision"] | info["off_road"], state.end > OFF_ROAD, info
        )

    def _begin(self, mask: Tensor) -> None:
        state = self.state
        slot, frame = state.draws[:, a.SLOT], state.draws[:, a.FRAME]
        self.simulator.start(slot, frame, mask)
        state.latent = _choose(mask, self.pool.latent_at(slot, frame), state.latent)
        state.end, state.progress_m, state.anchor_distance_m, state.rewards = (
            values.masked_fill(mask, 0)
            for values in (state.end, state.progress_m, state.anchor_distance_m, state.rewards)
        )
        fresh = self.planner.initial_state(self.envs, self.device)
        state.memory, state.next_memory = (
            _choose_each(mask, fresh, state.memory),
            _choose_each(mask, fresh, state.next_memory),
        )

    def _read_events(self, anchor_distance_m: Tensor) -> tuple[Step, Tensor]:
        """The step, and whether the ego has come to the end of the map, where a missing road is not its fault."""
        sim = self.simulator.state
        events = sim.events.T.clone(memory_format=torch.contiguous_format)
        flags, at_map_edge = events.bool().unbind(), events[s.ROUTE_LEFT_M] < ROUTE_END_M
        values = events.unbind()
        step = Step(
            collision=flags[s.COLLISION],
            struck=flags[s.STRUCK],
            off_road=flags[s.OFF_ROAD] & ~at_map_edge,
            strayed=(values[s.ROUTE_OFFSET_M].abs() > ROUTE_REACH_M) | (anchor_distance_m > self.source.max_distance_m),
            ran_red=flags[s.RAN_RED],
            progress_m=values[s.PROGRESS_M],
            wrong_way_m=values[s.WRONG_WAY_M],
            route_offset_m=values[s.ROUTE_OFFSET_M],
            speed_mps=sim.ego[:, c.SPEED].float(),
            limit_mps=values[s.LIMIT_MPS],
            acceleration_mps2=values[s.PEAK_ACCELERATION],
            braking_mps2=values[s.PEAK_BRAKING],
            lateral_mps2=values[s.PEAK_LATERAL],
            jerk_mps3=values[s.JERK],
        )
        return step, at_map_edge

    def _terms(self, step: Step) -> Tensors:
        terms = self._reward(step)
        terms = terms if isinstance(terms, dict) else {"custom": terms}
        if not terms or not all(isinstance(term, Tensor) and term.shape == (self.envs,) for term in terms.values()):
            raise InputError(
                "A reward function must return a tensor with one value per env, or a dict of such tensors."
            )
        return {name: term.float() for name, term in terms.items()}

    def _refresh_choices(self) -> None:
        self._choices = self.anchors.choices(self.anchors.drawable(self._usual_rows), self._horizon)


def _choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(mask.view(-1, *[1] * (chosen.ndim - 1)), other)


def _choose_each(mask: Tensor, chosen: Tensors, other: Tensors) -> Tensors:
    return {name: _choose(mask, chosen[name], other[name]) for name in other}


@cache
def _say_once(message: str) -> None:
    logging.getLogger("flowsim_gym").warning(message)
