"""The one batched engine. Every env is a thin face on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env import anchors as a
from flowsim_gym.env.adversary_policy import load_adversary
from flowsim_gym.env.adversary_slots import AdversarySlots
from flowsim_gym.env.reset_sampler import ResetSampler
from flowsim_gym.env.rewards import PLAN_REWARDS, REWARDS
from flowsim_gym.env.settings import Settings
from flowsim_gym.env.state import (
    COLLISION,
    EARNED,
    HORIZON,
    OFF_ROAD,
    RUNNING,
    EpisodeState,
    Snapshot,
    choose,
    choose_each,
)
from flowsim_gym.env.step import Step, conclude
from flowsim_gym.errors import InputError, MismatchError
from flowsim_gym.inference.backends import Inference, choose_precision, is_replayable
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.protocols import Protocol
from flowsim_gym.latent.sources import check_same_latents, open_source
from flowsim_gym.planners.base import MEMORY, Planner, Tensors, latent_space, placed_on
from flowsim_gym.planners.compact import CompactPlanner
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.planners.loading import load_planner
from flowsim_gym.planners.odometry import with_motion
from flowsim_gym.progress import say_once
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import SCORED_FRAMES
from flowsim_gym.sim.kernels import choose_device, launch
from flowsim_gym.sim.noise import mix
from flowsim_gym.sim.scoring.comfort import STATES
from flowsim_gym.sim.scoring.scorer import SCORES, Previous, Scorer
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import LIMIT_MPS
from flowsim_gym.world.generator import open_scenes

# A GPU takes as long over one env's simulation as over thousands, so a few are better left to the host.
MOST_HOSTED_ENVS, MOST_HOSTED_VALUES = 32, 2**20  # the second of all their latents, which cross at each step


class Outcome(NamedTuple):
    """Tensors that no later call changes."""

    observation: Tensors
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Tensors


class Engine:
    """`envs` episodes at once. With `autoreset`, windows stay on the device, so that `restart` needs no host.

    All its tensors are on `device`. The networks run on `network_device`, which differs for a few envs beside a GPU.
    """

    @torch.inference_mode(False)
    def __init__(self, settings: Settings, envs: int, autoreset: bool = False) -> None:
        if not isinstance(envs, int | np.integer) or envs < 1:
            raise InputError(f"num_envs must be a whole number of 1 or more, not {envs!r}.")
        self.settings, self.envs, planner = settings, envs, load_planner(settings.planner)
        self.network_device = choose_device(settings.device)
        self.precision = choose_precision(settings.precision, self.network_device)
        self.device = device = torch.device("cpu") if _suits_the_host(settings, envs, planner) else self.network_device
        self.planner, self.space = placed_on(planner, device), latent_space(planner)
        planner = self.planner if device == self.network_device else planner
        self._plan = _inference_of(planner, self.network_device, self.precision)
        self.source = open_source(settings.source, self.planner, self.network_device, self.precision)
        self.protocol = Protocol(settings.protocol, self.source, settings.later_anchors)
        self.store = open_scenes(settings.scenes)
        latents = open_latents(self.store, self.planner, device)
        check_same_latents(self.source, latents, self.planner)
        self.pool = Pool(latents, device, settings.pool_mb, hazards=settings.hazards, cameras=self.space.cameras)
        reactive = settings.traffic == "reactive"
        self.simulator = Simulator(self.pool.scene_batch, envs, self.planner.poses, reactive, settings.adversary_slots)
        self.adversary = None if settings.adversary is None else load_adversary(settings.adversary, device)
        self.adversary_slots = AdversarySlots(self.simulator, self.adversary)
        self._reward: Any = REWARDS[settings.reward] if isinstance(settings.reward, str) else settings.reward
        self._scored, self._scorer = settings.reward in list(PLAN_REWARDS), Scorer(self.simulator)
        self.anchors = a.Anchors(self.pool, SCORED_FRAMES if self._scored else 0, settings.favour_failures)
        self._starts = ResetSampler(self.anchors, settings.horizon_s, autoreset)
        self._spans = torch.from_numpy(self.pool.spans).to(device)
        self._generator, self._plan_key = torch.Generator(device), 0

        zeros = torch.zeros(envs, device=device)
        scores = dict.fromkeys(SCORES if self._scored else (), zeros)
        self._reward_terms = list(self._terms(Step(self.simulator.state, scores)))
        self._sub_scores = PLAN_REWARDS[str(settings.reward)] if self._scored else []
        self._tallied = ["progress_m", "anchor_distance_m", *self._reward_terms, *self._sub_scores]
        memory = self.planner.initial_state(envs, device)
        self.state = EpisodeState(
            episode_specs=zeros.new_zeros((envs, a.COUNT + 1), dtype=torch.int64),
            latent=zeros.new_zeros((envs, *self.space.shape)),
            anchor_frame=zeros.long(),
            end=zeros.long(),
            tallies=zeros.new_zeros(envs, len(self._tallied)),
            trail=self.simulator.state.ego.new_zeros((envs, STATES, c.EGO_COLUMNS) if self._scored else (envs, 0, 0)),
            memory=memory,
            next_memory=memory,
        )
        if self.store.origin == "generated" or self.planner.reads_builtin_sensor:
            seen = ", seen through a synthetic sensor" * self.planner.reads_builtin_sensor
            seen += " by a stand-in planner" * isinstance(self.planner, CompactPlanner)
            say_once(f"FlowSim: {self.store.origin} scenes{seen}. These are not NAVSIM or nuScenes results.")

    def describe(self) -> dict[str, Any]:
        """What every report says of itself."""
        return {
            "scenes": self.store.label,
            "origin": self.store.origin,
            "planner": self.planner.name,
            "source": self.source.name,
            "protocol": self.settings.protocol,
            "traffic": self.settings.traffic,
            "device": str(self.network_device),
            "precision": self.precision,
        } | ({} if self.adversary is None else {"adversary": getattr(self.adversary, "name", "custom")})

    def reset(
        self, seeds: Sequence[int | None], options: Mapping[str, Any] | None = None, mask: np.ndarray | None = None
    ) -> None:
        """Start new episodes in the envs of `mask`. An env with no seed goes on with the draws of its last one."""
        mask = np.ones(self.envs, bool) if mask is None else mask
        self._begin(self._starts.draw(self.state.episode_specs, seeds, options, mask))
        if seeds[0] is not None and mask.all():
            self._plan_key = seeds[0] % 2**32

    def reset_at(self, seeds: Sequence[int], rows: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Start each env of `mask` at its row of `anchors.rows`, as `reset` does at a given scene and frame."""
        mask, self._plan_key = np.ones(self.envs, bool) if mask is None else mask, seeds[0] % 2**32
        self._begin(self._starts.draw_at(self.state.episode_specs, seeds, rows, mask))

    def abandon(self, mask: Tensor) -> None:
        """End the episodes of `mask`, as at their horizon."""
        self.state.end = self.state.end.masked_fill(mask, HORIZON)

    def restart(self, mask: Tensor) -> None:
        """Start new episodes in the envs of `mask`, from the pool, without reading anything back from the device."""
        self._starts.redraw(self.state.episode_specs, mask)
        self._begin(mask)

    @torch.no_grad()
    def step(self, plans: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> None:
        """Drive the running envs of `mask` for 0.5 s. The others stay as they are, and earn nothing.

        The adversaries' `actions` (envs, seats, 2) are by default those of the settings' policy.
        """
        state, moving = self.state, self.state.end == RUNNING
        moving = moving if mask is None else moving & mask
        self._starts.tick()
        reset_frame = state.episode_specs[:, a.FRAME]
        scores = self._score(plans, moving, reset_frame)
        if self.settings.show_memory and state.memory:  # the policy outside cannot move it on
            self.plan(state.latent, self.simulator.state.status)
        previous = self.protocol.remember(self.simulator, state.latent)
        before = self.simulator.state.ego.clone() if state.memory else self.simulator.state.ego
        self.simulator.step(
            plans, moving, self.adversary_slots.actions(state.episode_specs) if actions is None else actions
        )
        sim = self.simulator.state

        anchor, distance_m, untrained = self.protocol.choose(self.pool, self.simulator, reset_frame, previous)
        state.latent = self._observe(anchor, moving, state.latent)
        if previous is None:  # a chain of predictions goes back to the reset's frame
            state.anchor_frame = anchor.frame.where(moving, state.anchor_frame)

        state.end = state.end.clone()
        news = moving, sim.events, sim.frame, state.episode_specs, untrained, distance_m
        launch(conclude, self.envs, self.device, *news, state.end, state.tallies)
        step = Step(sim, scores)
        if self.settings.favour_failures:
            self.anchors.record(state.episode_specs, moving & (state.end != RUNNING), step.collision | step.off_road)
        memory = with_motion(state.next_memory, before, sim.ego)
        state.memory = state.next_memory = choose_each(moving, memory, state.memory)
        self._plan_key = mix(self._plan_key, 1)
        # Last, so that the step is whole even if a user's reward function raises.
        earned = [*self._terms(step).values(), *(scores[name].nan_to_num(1) for name in self._sub_scores)]
        state.tallies[:, EARNED:] = torch.stack(earned, 1).where(moving[:, None], 0)

    def plan(self, latent: Tensor, status: Tensor) -> Tensor:
        """Plan from packed latents. The planner's memory and randomness move on only with a step. (envs, poses, 3)"""
        if self._plan is not None:
            return self._plan(latent, status)
        with torch.no_grad():
            generator = self._generator.manual_seed(self._plan_key)
            plans, self.state.next_memory = self.planner.plan(
                self.space.unpack(latent), status, self.state.memory, generator
            )
        return plans

    @torch.no_grad()
    def own_plans(self) -> Tensor:
        """`plan` for the present observations. What it gives an env that has ended means nothing."""
        state, status = self.state, self.simulator.state.status
        rows = self._rows_worth_picking(state.end == RUNNING)
        if rows is None or len(rows) in (0, self.envs) or state.memory:
            return self.plan(state.latent, status)
        plans = self.plan(state.latent[rows], status[rows])
        return plans.new_zeros(self.envs, *plans.shape[1:]).index_copy_(0, rows, plans)

    @torch.no_grad()
    def score(self, plans: Tensor, reference_m: Tensor | None = None) -> Tensors:
        """NAVSIM's scores of plans (envs, plans, poses, 3) from the present state, with no human filter.

        Progress is measured against `reference_m` (envs,), or else the expert's. Ended envs get NaN.
        """
        running, against_m = self.state.end == RUNNING, self.state.trail.new_full((self.envs, 2), torch.nan)
        if reference_m is not None:
            against_m[:] = reference_m[:, None]
        scores, _ = self._scorer.score(plans, running, torch.zeros_like(running), against_m)
        return dict(zip(SCORES, scores.float().where(running[:, None], torch.nan), strict=True))

    def outcome(self) -> Outcome:
        """How things stand after the last step or reset."""
        state, sim = self.state, self.simulator.state
        scene, first_frame, _ = self._spans.index_select(0, state.episode_specs[:, a.WINDOW]).unbind(1)
        info = {
            "scene": scene,
            "frame": first_frame + sim.frame,
            "horizon_s": state.episode_specs[:, a.HORIZON] * c.FRAME_S,
            "end": state.end.clone(),
            "collision": state.end == COLLISION,
            "off_road": state.end == OFF_ROAD,
            "limit_mps": sim.events[:, LIMIT_MPS].clone(),
            **dict(zip(self._tallied, torch.t_copy(state.tallies).unbind(), strict=True)),
        }
        observation = {
            **self.space.to_observation(state.latent),
            "status": sim.status.clone(),
            **{MEMORY + name: part.float().clone() for name, part in state.memory.items() if self.settings.show_memory},
        }
        return Outcome(observation, self.reward(), info["collision"] | info["off_road"], state.end > OFF_ROAD, info)

    def reward(self) -> Tensor:
        """Of the last step. (envs,)"""
        return self.state.tallies[:, EARNED : EARNED + len(self._reward_terms)].sum(1)

    def save(self) -> Snapshot:
        return self._live().take(torch.arange(self.envs, device=self.device))

    def restore(self, snapshot: Snapshot, rows: Tensor, seed: int | None = None) -> None:
        """Make env `i` what env `rows[i]` of the snapshot was, on the same scenes and planner."""
        if self.settings.hazards:
            raise InputError("A saved state does not hold the hazards, which keep changing. Use fork, or hazards=0.")
        for name, own in self._live().task.items():
            if snapshot.task[name] != own:
                raise MismatchError(f"That state was saved by an env with other {name}. Make this env the same way.")
        copy = snapshot.take(rows)
        episode_specs = copy.episodes.episode_specs
        episode_specs[:, a.SLOT] = copy.sim.slot[:] = episode_specs.new_tensor(
            self.pool.require(episode_specs[:, a.WINDOW].tolist())
        )
        self._adopt(copy, seed)

    def fork(self, rows: Tensor, seed: int | None = None) -> None:
        """Make env `i` what env `rows[i]` is now, without reading anything back from the device."""
        self._adopt(self._live().take(rows), seed)

    def _live(self) -> Snapshot:
        task: dict[str, Any] = {name: getattr(self.settings, name) for name in ("traffic", "hazards")}
        task |= {"scenes": self.store.identity, "encoder": self.pool.source.fingerprint, "reward": self._reward_terms}
        task |= {"adversaries": self.settings.adversary_slots, "memory": list(self.state.memory)}
        return Snapshot(self.simulator.state, self.state, self._plan_key, task)

    def _adopt(self, copy: Snapshot, seed: int | None) -> None:
        """The episodes become the copy's. Which ones come after them stays each env's own."""
        episode_specs = copy.episodes.episode_specs
        episode_specs[:, a.SEED :], self._plan_key = self.state.episode_specs[:, a.SEED :], copy.plan_key
        if seed is not None:
            self._plan_key = mix(self._plan_key, seed)
            episode_specs[:, a.KEY] = mix(
                mix(episode_specs[:, a.KEY], seed), torch.arange(self.envs, device=self.device)
            )  # type: ignore
        self.state = copy.episodes
        self.simulator.load(copy.sim)

    @torch.no_grad()
    def _begin(self, mask: Tensor) -> None:
        state = self.state
        slot, frame = state.episode_specs[:, a.SLOT], state.episode_specs[:, a.FRAME].contiguous()
        self.simulator.start(slot, frame, mask)
        if self.simulator.adversary_slots and self.settings.attacked_share:
            self.simulator.take_over(
                self.adversary_slots.choose(state.episode_specs, mask, self.settings.attacked_share), mask
            )
        rows = self._rows_worth_picking(mask) if self.pool.resident else mask.nonzero()[:, 0]
        state.latent = _fill(mask, rows, lambda rows: self.pool.latent_at(slot, frame, rows), state.latent)
        # The stored latent shows the log, so it does not serve where an edit shows.
        if self.store.edited or self.settings.hazards:
            touched = self.pool.scene_batch.slots.padded.touched[slot, frame]
            state.latent = self._observe(Anchor(state.latent, frame), touched & mask, state.latent)
        state.end, state.anchor_frame = state.end.masked_fill(mask, RUNNING), frame.where(mask, state.anchor_frame)
        state.tallies.masked_fill_(mask[:, None], 0)
        fresh = self.planner.initial_state(self.envs, self.device)
        state.memory = choose_each(mask, fresh, state.memory)
        state.next_memory = choose_each(mask, fresh, state.next_memory)

    def _observe(self, anchor: Anchor, mask: Tensor, others: Tensor) -> Tensor:
        """The present latents of the envs in `mask`, and `others` for the rest."""
        keys, rows = self.state.episode_specs[:, a.KEY].contiguous(), self._rows_worth_picking(mask)
        return _fill(mask, rows, lambda rows: self.source(self.simulator, anchor, keys, rows).float(), others)

    def _rows_worth_picking(self, mask: Tensor) -> Tensor | None:
        """None on a GPU, where finding them would wait for the device, and each number of them would need a graph."""
        worth = self.network_device.type == "cpu" or (mask.is_cpu and not mask.any())
        return mask.nonzero()[:, 0] if worth else None

    def _score(self, plans: Tensor, moving: Tensor, reset_frame: Tensor) -> Tensors:
        """NAVSIM's scores of the plans from the present state, where the reward is one of them."""
        if not self._scored:
            return {}
        at_anchor = self.simulator.state.frame == reset_frame
        unknown_m = self.state.trail.new_full((self.envs, 2), torch.nan)
        previous = Previous(self.state.trail[:, None], ~at_anchor[:, None])
        scores, trails = self._scorer.score(plans[:, None], moving, at_anchor, unknown_m, previous)
        self.state.trail = choose(moving, trails[:, 0], self.state.trail)
        return dict(zip(SCORES, scores[..., 0].float(), strict=True))

    def _terms(self, step: Step) -> Tensors:
        terms = self._reward(step)
        terms = terms if isinstance(terms, dict) else {"custom": terms}
        if not terms or not all(isinstance(term, Tensor) and term.shape == (self.envs,) for term in terms.values()):
            raise InputError(
                "A reward function must return a tensor with one value per env, or a dict of such tensors."
            )
        return {f"reward_{name}": term for name, term in terms.items()}


def _fill(mask: Tensor, rows: Tensor | None, make: Callable[[Tensor | None], Tensor], others: Tensor) -> Tensor:
    """`others`, but for the envs of `mask`, whose `rows` may be known. `make(None)` makes every row."""
    if rows is None:
        return choose(mask, make(None), others)
    if len(rows) == len(mask):
        return make(None)
    return others.index_copy(0, rows, make(rows)) if len(rows) else others


def _suits_the_host(settings: Settings, envs: int, planner: Planner) -> bool:
    few = envs <= MOST_HOSTED_ENVS and envs * latent_space(planner).size <= MOST_HOSTED_VALUES
    expecting_the_gpu = settings.tensors or callable(settings.adversary) or callable(settings.reward)
    return few and is_replayable(planner.plan) and not expecting_the_gpu


def _inference_of(planner: Planner, device: torch.device, precision: str) -> Inference | None:
    if not is_replayable(planner.plan):
        return None
    placed, unpack = placed_on(planner, device), latent_space(planner).unpack
    return Inference(lambda latent, status: placed.plan(unpack(latent), status, {}, None)[0], placed, device, precision)
