"""The one batched engine, of which the Gymnasium, SB3 and PettingZoo envs are thin adapters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env import ends
from flowsim_gym.env.actors import Actor
from flowsim_gym.env.failure_rates import FailureRates
from flowsim_gym.env.finite_check import FiniteCheck, all_finite
from flowsim_gym.env.frozen_planner import FrozenPlanner
from flowsim_gym.env.reset_sampler import ResetSampler
from flowsim_gym.env.rewards import REWARDS, Reward
from flowsim_gym.env.state import EpisodeSpecs, EpisodeState, Snapshot, choose, choose_each
from flowsim_gym.env.step import Step
from flowsim_gym.env.unmapped import describe_unmapped
from flowsim_gym.errors import InputError, MismatchError
from flowsim_gym.latent.anchors import Anchors
from flowsim_gym.latent.conditions import Anchor
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.latent.pool import Pool
from flowsim_gym.latent.protocols import AnchorChoice, AnchorProtocol
from flowsim_gym.latent.sources import Source
from flowsim_gym.planners.base import MEMORY, Tensors
from flowsim_gym.planners.odometry import with_motion
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.window import SCORED_FRAMES
from flowsim_gym.sim import state as s
from flowsim_gym.sim.kernels import Array, brief, launch
from flowsim_gym.sim.noise import mix
from flowsim_gym.sim.rows import Table
from flowsim_gym.sim.scoring.comfort import STATES
from flowsim_gym.sim.scoring.scorer import SCORES, Previous, Scorer
from flowsim_gym.sim.simulator import Simulator

# The columns of `EpisodeState.tallies`. The reward's terms and its sub-scores come after the first two.
TALLIED_PROGRESS_M, TALLIED_ANCHOR_DISTANCE_M, FIRST_TERM = range(3)
# What an error blames for NaN in each of the keywords that actors give the simulator.
CULPRITS = {"actions": "The adversary's actions hold", "placed": "The traffic model predicted"}


class EpisodeRules(NamedTuple):
    """The settings that the engine itself reads. Those without a comment are the env's keywords of the same name."""

    protocol: AnchorProtocol  # which latent each prediction starts from
    horizon: tuple[int, int]  # the fewest and the most steps of an episode
    favour_failures: float = 0.0
    show_memory: bool = False
    pool_mb: float = 1000.0
    autoreset: bool = False  # if so, windows stay on the device, so that `restart` needs no host
    tensors: bool = False  # if so, a step does not wait for a GPU


class Outcome(NamedTuple):
    """How things stand after a step or a reset, as tensors that no later call changes."""

    observation: Tensors
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Tensors


class Engine:
    """Plays `num_envs` episodes at once. `build_engine` makes one from the env's settings.

    All its tensors are on `device`. The networks run on `network_device`, which differs for a few envs beside a GPU.
    `planner` is the `Planner` itself, and `heads` is the `FrozenPlanner` that runs it on packed latents.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        dataset: Dataset,
        actors: Sequence[Actor],
        source: Source,
        heads: FrozenPlanner,
        reward: Reward,
        num_envs: int,
        rules: EpisodeRules,
    ) -> None:
        self.dataset, self.store, self.actors, self.source = dataset, dataset.store, actors, source
        self.heads, self.planner, self.space, self.num_envs = heads, heads.planner, heads.space, num_envs
        self.device, self.network_device, self.rules = heads.device, heads.network_device, rules
        self.anchors = Anchors(dataset, margin=SCORED_FRAMES if reward.sub_scores else 0)
        self.failure_rates = FailureRates(len(dataset.spans), rules.favour_failures, self.device)
        self._pool = Pool(dataset, self.device, rules.pool_mb)
        self._sampler = ResetSampler(self.anchors, self._pool, self.failure_rates, rules.horizon, rules.autoreset)
        reactive, slots = any(actor.reactive for actor in actors), sum(actor.adversary_slots for actor in actors)
        self.simulator = Simulator(self._pool.scene_batch, num_envs, self.planner.poses, reactive, slots)
        self._reward, self._scorer, self._plan_key = reward, Scorer(self.simulator), 0
        self.finite_check = FiniteCheck(deferred=rules.tensors and self.device.type == "cuda")
        self._spans = torch.from_numpy(dataset.spans).to(self.device)

        zeros, memory = torch.zeros(num_envs, device=self.device), self.planner.initial_state(num_envs, self.device)
        self._term_names = list(
            reward.terms(Step(self.simulator.state, dict.fromkeys(SCORES if reward.sub_scores else (), zeros)))
        )
        self._tally_names = ["progress_m", "anchor_distance_m", *self._term_names, *reward.sub_scores]
        self._state = EpisodeState(
            specs=EpisodeSpecs._make(zeros.long() for _ in EpisodeSpecs._fields),
            latent=zeros.new_zeros((num_envs, *self.space.shape)),
            anchor_frame=zeros.long(),
            end=zeros.long(),
            tallies=zeros.new_zeros(num_envs, len(self._tally_names)),
            trail=self.simulator.state.ego.new_zeros(
                (num_envs, *((STATES, c.EGO_COLUMNS) if reward.sub_scores else (0, 0)))
            ),
            memory=memory,
            next_memory=memory,
            actors=[{} for _ in actors],
        )

    # One step.

    @torch.no_grad()
    def step(self, plans: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> None:
        """Drive the running envs of `mask` for 0.5 s along `plans`. The others stay as they are, and earn nothing.

        The adversaries' `actions` (envs, slots, 2) are by default those of their policy.
        """
        moving = self.running if mask is None else self.running & mask
        self._sampler.tick()  # the pool may swap in other windows for later resets
        controls, actor_states = self._ask_actors(moving, actions)
        scores = self._score_plans(plans, moving)
        previous, ego_before = self._remember_the_present()
        self.simulator.step(plans, moving, **controls)
        choice = self._predict_latents(moving, previous)
        self._end_episodes(moving, choice)
        self._advance_memories(moving, ego_before, actor_states)
        self._pay_rewards(moving, scores)  # late, so that the step is whole even if a user's reward function raises
        self._check_results(moving)

    def _ask_actors(self, moving: Tensor, actions: Tensor | None) -> tuple[dict[str, Any], list[Tensors]]:
        """Return what the actors want of the simulator's step, and their states after it."""
        controls, states = {}, []
        self.simulator.fit_scene_batch()
        for actor, state in zip(self.actors, self._state.actors, strict=True):
            if actions is None or not actor.adversary_slots:
                own, state = actor.act(self.simulator, self.specs, moving, state)
                controls.update(own)
            states.append(state)
        for keyword, values in controls.items():
            self.finite_check.add(moving & ~all_finite(values), CULPRITS[keyword])
            controls[keyword] = values.nan_to_num()
        return controls if actions is None else controls | {"actions": actions}, states

    def _score_plans(self, plans: Tensor, moving: Tensor) -> Tensors:
        """Return NAVSIM's scores of the plans from the present state, if the reward is one of those scores."""
        if not self._reward.sub_scores:
            return {}
        state, at_anchor = self._state, self.steps_taken == 0
        unknown_m = state.trail.new_full((self.num_envs, 2), torch.nan)
        previous = Previous(state.trail[:, None], ~at_anchor[:, None])
        scores, trails = self._scorer.score(plans[:, None], moving, at_anchor, unknown_m, previous)
        state.trail = choose(moving, trails[:, 0], state.trail)
        return dict(zip(SCORES, scores[..., 0].float(), strict=True))

    def _remember_the_present(self) -> tuple[Anchor | None, Tensor]:
        """Return what the protocol and the planner's memory need of the state that the step is about to leave."""
        state, ego = self._state, self.simulator.state.ego
        if self.rules.show_memory and state.memory:  # the user's policy may never call `plan`
            self.plan(state.latent)  # only to set `next_memory`
        return self.rules.protocol.remember(self.simulator, state.latent), ego.clone() if state.memory else ego

    def _predict_latents(self, moving: Tensor, previous: Anchor | None) -> AnchorChoice:
        """Choose each env's anchor, and replace the moving envs' latents with the source's."""
        state = self._state
        choice = self.rules.protocol.choose(self._pool, self.simulator, state.specs.first_frame, previous)
        state.latent = self._latents_from_source(choice.anchor, moving)
        if previous is None:  # otherwise predictions are chained, and `anchor_frame` stays the reset's
            state.anchor_frame = choice.anchor.frame.where(moving, state.anchor_frame)
        return choice

    def _end_episodes(self, moving: Tensor, choice: AnchorChoice) -> None:
        """Decide which of the moving envs' episodes end, and tally their progress and distance from the anchor."""
        state, sim = self._state, self.simulator.state
        state.end = state.end.clone()
        inputs = moving, sim.events, sim.frame, state.specs.first_frame, state.specs.horizon, choice.untrained
        launch(conclude_step, self.num_envs, self.device, *inputs, choice.distance_m, state.end, state.tallies)
        if self.failure_rates.favour:
            self.failure_rates.record(state.specs, moving & ~self.running, ends.is_failure(state.end))

    def _advance_memories(self, moving: Tensor, ego_before: Tensor, actor_states: list[Tensors]) -> None:
        state, self._plan_key = self._state, mix(self._plan_key, 1)
        memory = with_motion(state.next_memory, ego_before, self.simulator.state.ego)
        state.memory = state.next_memory = choose_each(moving, memory, state.memory)
        state.actors = actor_states

    def _pay_rewards(self, moving: Tensor, scores: Tensors) -> None:
        terms = self._reward.terms(Step(self.simulator.state, scores))
        earned = [*terms.values(), *(scores[name].nan_to_num(1) for name in self._reward.sub_scores)]
        self._state.tallies[:, FIRST_TERM:] = torch.stack(earned, 1).where(moving[:, None], 0)

    def _check_results(self, moving: Tensor) -> None:
        """Refuse NaN from users' code. Our own is spared the cost of looking."""
        if self.source.is_custom:
            self.finite_check.add(moving & ~all_finite(self.latent), f"The latents of source {self.source.name} hold")
        if self._reward not in REWARDS.values():
            self.finite_check.add(~self.reward().isfinite(), "The reward function gave")

    # Starting and ending episodes.

    def reset(
        self, seeds: Sequence[int | None], options: Mapping[str, Any] | None = None, mask: np.ndarray | None = None
    ) -> None:
        """Start new episodes in the envs of `mask`. An env with no seed goes on with the series of its last one."""
        self.finite_check.raise_any()
        mask = np.ones(self.num_envs, bool) if mask is None else mask
        self._begin(self._sampler.draw(self.specs, seeds, options, mask))
        if seeds[0] is not None and mask.all():
            self._plan_key = seeds[0] % 2**32

    def reset_at(self, seeds: Sequence[int], anchors: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Start each env of `mask` at its own one of `self.anchors`, as `reset` does. The other envs' episodes end."""
        mask, self._plan_key = np.ones(self.num_envs, bool) if mask is None else mask, seeds[0] % 2**32
        self._begin(started := self._sampler.draw_at(self.specs, seeds, anchors, mask))
        self._state.end = self._state.end.masked_fill(~started, ends.ENDED_AT_HORIZON)

    def restart(self, mask: Tensor) -> None:
        """Start new episodes in the envs of `mask`, from the pool, without reading anything back from the device."""
        self._sampler.redraw(self.specs, mask)
        self._begin(mask)

    def hold(self, anchors: np.ndarray) -> np.ndarray:
        """Keep just the windows of these anchors on the device, and return the anchors with their slots."""
        self._pool.hold(np.unique(anchors["window"]))
        return self._pool.resident_anchors(anchors)

    def offset_seeds(self, offset: int) -> None:
        """Make the coming episodes those of seeds that are this much larger, but leave the pool's order as it is."""
        self.specs.seed.add_(offset)

    def change_noise(self, seed: int) -> None:
        """Give the episodes in play other sensor and flow noise."""
        self.specs.key.copy_(mix(self.specs.key, seed))  # type: ignore[arg-type]

    @torch.no_grad()
    def _begin(self, mask: Tensor) -> None:
        state, slot, frame = self._state, self.specs.slot, self.specs.first_frame
        self.simulator.start(slot, frame, mask)
        actors = zip(self.actors, state.actors, strict=True)
        state.actors = [actor.init(self.simulator, state.specs, mask, own) for actor, own in actors]
        rows = self._rows_worth_picking(mask) if self._pool.resident else mask.nonzero()[:, 0]
        state.latent = _fill(mask, rows, lambda rows: self._pool.latent_at(slot, frame, rows), state.latent)
        if self.store.edited or self.dataset.hazards:  # a stored latent shows the log, so not what an edit changed
            touched = self.simulator.scene_batch.slots.padded.touched[slot, frame]
            state.latent = self._latents_from_source(Anchor(state.latent, frame), touched & mask)
        state.end, state.anchor_frame = state.end.masked_fill(mask, ends.RUNNING), frame.where(mask, state.anchor_frame)
        state.tallies.masked_fill_(mask[:, None], 0)
        fresh = self.planner.initial_state(self.num_envs, self.device)
        state.memory = choose_each(mask, fresh, state.memory)
        state.next_memory = choose_each(mask, fresh, state.next_memory)

    def _latents_from_source(self, anchor: Anchor, mask: Tensor) -> Tensor:
        """Return new latents for the envs in `mask`, and the present ones for the rest."""
        keys, rows = self.specs.key, self._rows_worth_picking(mask)
        return _fill(mask, rows, lambda rows: self.source(self.simulator, anchor, keys, rows).float(), self.latent)

    def _rows_worth_picking(self, mask: Tensor) -> Tensor | None:
        """Return the indices of the envs in `mask`, or None if it is quicker to compute every env.

        That is so on a GPU, where finding them would wait for the device, and each count would need a CUDA graph.
        """
        worth = self.network_device.type == "cpu" or (mask.is_cpu and not mask.any())
        return mask.nonzero()[:, 0] if worth else None

    # Reading the present. Callers must not change these tensors.

    @property
    def specs(self) -> EpisodeSpecs:
        return self._state.specs

    @property
    def latent(self) -> Tensor:
        """The present observations' latents, packed."""
        return self._state.latent

    @property
    def end(self) -> Tensor:
        """How each episode stands, as an index into `END_NAMES`. (envs,)"""
        return self._state.end

    @property
    def running(self) -> Tensor:
        return self._state.end == ends.RUNNING

    @property
    def steps_taken(self) -> Tensor:
        return self.simulator.state.frame - self.specs.first_frame

    @property
    def anchor_frame(self) -> Tensor:
        """The frame of each env's window from which its latent was read or predicted. (envs,)"""
        return self._state.anchor_frame

    @property
    def pool_windows(self) -> int:
        """How many windows the pool's budget holds."""
        return self._pool.capacity

    @property
    def pool_swaps(self) -> int:
        """How often a step has swapped half the pool. A rate that met no swap leaves out what swaps cost."""
        return self._pool.swaps

    def describe(self) -> dict[str, Any]:
        """Return what every report says of its setup."""
        report = {"scenes": self.store.label, "origin": self.store.origin, "planner": self.planner.name}
        report |= {"source": self.source.name, "protocol": self.rules.protocol.name}
        report |= {actor.role: actor.name for actor in self.actors if actor.name}
        return (
            report
            | {"device": str(self.network_device), "precision": self.heads.precision}
            | describe_unmapped(self.store)
        )

    def outcome(self) -> Outcome:
        """Return every env's observation, reward, ends and info, as of the last step or reset."""
        state, sim = self._state, self.simulator.state
        scene, first_frame, _ = self._spans.index_select(0, state.specs.window).unbind(1)
        info = {
            "scene": scene,
            "frame": first_frame + sim.frame,
            "horizon_s": state.specs.horizon * c.FRAME_S,
            "end": state.end.clone(),
            "collision": state.end == ends.ENDED_IN_COLLISION,
            "off_road": state.end == ends.ENDED_OFF_ROAD,
            "limit_mps": sim.events[:, s.LIMIT_MPS].clone(),
            **dict(zip(self._tally_names, torch.t_copy(state.tallies).unbind(), strict=True)),
        }
        observation = {
            **self.space.to_observation(state.latent),
            "status": sim.status.clone(),
            **{MEMORY + name: part.float().clone() for name, part in state.memory.items() if self.rules.show_memory},
        }
        terminated = ends.is_failure(state.end)
        return Outcome(observation, self.reward(), terminated, state.end.bool() ^ terminated, info)

    def reward(self) -> Tensor:
        """Return what each env earned in the last step. (envs,)"""
        return self._state.tallies[:, FIRST_TERM : FIRST_TERM + len(self._term_names)].sum(1)

    # Asking the planner and the scorer.

    def plan(self, latent: Tensor, status: Tensor | None = None) -> Tensor:
        """Plan from packed latents. The planner's memory and randomness move on only with a step. (envs, poses, 3)"""
        status = self.simulator.state.status if status is None else status
        plans, self._state.next_memory = self.heads.plan(latent, status, self._state.memory, self._plan_key)
        return plans

    @torch.no_grad()
    def own_plans(self) -> Tensor:
        """Plan from the present observations. What an env that has ended is given means nothing."""
        rows = self._rows_worth_picking(self.running)
        if rows is None or len(rows) in (0, self.num_envs) or self._state.memory:
            return self.plan(self.latent)
        plans = self.plan(self.latent[rows], self.simulator.state.status[rows])
        return plans.new_zeros(self.num_envs, *plans.shape[1:]).index_copy_(0, rows, plans)

    def decode(self, envs: slice = slice(None)) -> Tensors:
        """Return what every head of the planner makes of these envs' present observations."""
        memory = {name: values[envs] for name, values in self._state.memory.items()}
        return self.heads.decode(self.latent[envs], self.simulator.state.status[envs], memory)

    @torch.no_grad()
    def score(self, plans: Tensor, reference_m: Tensor | None = None) -> Tensors:
        """Return NAVSIM's scores of plans (envs, plans, poses, 3) from the present state, with no human filter.

        Progress is measured against `reference_m` (envs,), or else the expert's. Ended envs get NaN.
        """
        running, against_m = self.running, self._state.trail.new_full((self.num_envs, 2), torch.nan)
        if reference_m is not None:
            against_m[:] = reference_m[:, None]
        scores, _ = self._scorer.score(plans, running, torch.zeros_like(running), against_m)
        return dict(zip(SCORES, scores.float().where(running[:, None], torch.nan), strict=True))

    # Saving and forking.

    def save(self) -> Snapshot:
        return self._live().take(torch.arange(self.num_envs, device=self.device))

    def restore(self, snapshot: Snapshot, rows: Tensor, seed: int | None = None) -> None:
        """Make env `i` what env `rows[i]` of the snapshot was, on the same scenes and planner."""
        if self.dataset.hazards:
            raise InputError("A saved state does not hold the hazards, which keep changing. Use fork, or hazards=0.")
        for name, own in self._live().task.items():
            if snapshot.task[name] != own:
                raise MismatchError(f"That state was saved by an env with other {name}. Make this env the same way.")
        copy = snapshot.take(rows)
        specs = copy.episodes.specs
        specs.slot[:] = copy.sim.slot[:] = specs.slot.new_tensor(self._pool.require(specs.window.tolist()))
        self._adopt(copy, seed)

    def fork(self, rows: Tensor, seed: int | None = None) -> None:
        """Make env `i` what env `rows[i]` is now, without reading anything back from the device."""
        self._adopt(self._live().take(rows), seed)

    def _live(self) -> Snapshot:
        traffic = [(type(actor).__name__, actor.name) for actor in self.actors if actor.role == "traffic"]
        task: dict[str, Any] = {"traffic": traffic, "hazards": self.dataset.hazards, "scenes": self.store.identity}
        task |= {"encoder": self.dataset.latents.fingerprint, "reward": self._term_names}
        task |= {"adversaries": self.simulator.adversary_slots, "memory": list(self._state.memory)}
        return Snapshot(self.simulator.state, self._state, self._plan_key, task)

    def _adopt(self, copy: Snapshot, seed: int | None) -> None:
        """Take over the copy's episodes. Which ones come after them stays each env's own."""
        copy.episodes.specs = copy.episodes.specs._replace(seed=self.specs.seed, begun=self.specs.begun)
        self._state, self._plan_key = copy.episodes, copy.plan_key
        self.simulator.load(copy.sim)
        if seed is not None:
            self._plan_key, envs = mix(self._plan_key, seed), torch.arange(self.num_envs, device=self.device)
            self.specs.key.copy_(mix(mix(self.specs.key, seed), envs))  # type: ignore[arg-type]


@brief
def conclude_step(
    env: int,
    moving: Array,
    events: Table[s.Event],
    frames: Array,
    first_frames: Array,
    horizons: Array,
    no_anchor: Array,
    anchor_distances_m: Array,
    end: Array,
    tallies: Array,
) -> None:
    """Write one env's `end` and `tallies` after a step. This is the kernel of `Engine._end_episodes`."""
    if moving[env]:
        end[env] = ends.end_after(events[env], no_anchor[env], first_frames[env] + horizons[env] - frames[env])
        tallies[env, TALLIED_PROGRESS_M] += events[env, s.PROGRESS_M]
        tallies[env, TALLIED_ANCHOR_DISTANCE_M] = anchor_distances_m[env]


def _fill(mask: Tensor, rows: Tensor | None, make: Callable[[Tensor | None], Tensor], others: Tensor) -> Tensor:
    """Return `others`, with the rows of the envs in `mask` replaced by what `make` computes.

    `rows` lists those envs, so that only they are computed. If it is None, `make(None)` computes every env.
    """
    if rows is None:
        return choose(mask, make(None), others)
    if len(rows) == len(mask):
        return make(None)
    return others.index_copy(0, rows, make(rows)) if len(rows) else others
