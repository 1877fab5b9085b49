"""Scores plans from wherever a simulator's egos are."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import expert, tracker
from flowsim_gym.sim.baselines import write_log_plan
from flowsim_gym.sim.geometry import copy_row, norm, write_at
from flowsim_gym.sim.kernels import Array, brief, inlined, launch, scalar
from flowsim_gym.sim.rows import Row, Table, TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, window_in
from flowsim_gym.sim.scoring import comfort, forecast, totals
from flowsim_gym.sim.scoring import rules as r
from flowsim_gym.sim.scoring.comfort import STATES
from flowsim_gym.sim.scoring.proposals import PROPOSALS, propose
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import SimState
from flowsim_gym.sim.vehicle import ego_box

SCORES = (
    *("pdms", "epdms", "progress_m", "collision_s", "v1_ep", "v2_ep", "v2_ec"),
    *("v1_nc", "v1_ddc", "v1_ttc", "v1_comfort", "v1_dac"),  # as in `rules`, up to DAC
    *("v2_dac", "v2_nc", "v2_ddc", "v2_tlc", "v2_ttc", "v2_lk", "v2_hc"),  # and from DAC on
)
TOTAL, RAW_PROGRESS, RAW_COLLISION, EP = map(SCORES.index, ("pdms", "progress_m", "collision_s", "v1_ep"))
V2_EC, V1_FOUND, V2_FOUND = map(SCORES.index, ("v2_ec", "v1_nc", "v2_dac"))
POSES = 8
SKIP, FROM_LOG, FROM_PRESENT = -1, 0, 1  # what a run is judged against
HAZARDS = 2  # their place in `Outlook.counts`, after the two forecasts


class Outlook(NamedTuple):
    """Holds what all the plans of one env are judged against."""

    forecasts: Any  # (envs, 2, rows, columns): FROM_LOG, and FROM_PRESENT alone
    hazards: TableBatch[expert.Hazard] | Any  # (envs, agents, 9)
    counts: Any  # (envs, 3), the rows in use of the three above
    human: Any  # (envs, 8, 3), the logged driver's plan
    ghost: Any  # (envs, 8), working memory


class Runs(NamedTuple):
    """Holds each env's runs of the tracker: its plans, the logged driver's, and then the expert's proposals."""

    against: Any  # (envs, runs)
    trails: Any  # (envs, runs, 41, 11), the ego at each substep
    findings: TableBatch[r.Finding] | Any  # (envs, runs, 13)
    work: Any  # (envs, runs, 41, 7): the tracker's reference, and later the footprint
    signals: Any  # (envs, runs, 5, 56), working memory


class Previous(NamedTuple):
    """The plans of 0.5 s ago, for extended comfort."""

    trails: Tensor  # (envs, plans, 41, 11)
    exists: Tensor  # (envs, plans), bool


class Scorer:
    """Computes NAVSIM's scores. A plan's scores never depend on any other env or plan."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.device = simulator, simulator.device
        self._filters = torch.from_numpy(comfort.comfort_filters()).to(self.device)

    def track(self, plans: Tensor, active: Tensor) -> Tensor:
        """Drive finite plans (envs, plans, poses, 3) for 4 s, in the `active` envs. (envs, plans, 41, 11)"""
        return self._track(plans, active, 0, active)[1].trails

    def score(
        self,
        plans: Tensor,
        active: Tensor,
        human_filter: Tensor,
        reference_m: Tensor,
        previous: Previous | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the SCORES (scores, envs, plans), and the plans' trails.

        Both hold anything where not `active` (envs,).

        `human_filter` (envs,) says where the logged driver's faults are forgiven. `reference_m` (envs, 2) is the
        progress to compare with in the two versions; where it is NaN, the expert's is written into it.
        """
        (envs, count), unknown = plans.shape[:2], reference_m[:, 0].isnan()
        outlook, runs = self._track(plans, active, 1 + PROPOSALS, unknown)
        self._launch(judge_run, runs.against.numel(), outlook, runs, self._filters)
        # The expert chooses on the present alone, and its choice then meets the log.
        chosen = runs.against.new_zeros(envs, 2)
        launch(choose_reference, envs, self.device, runs, chosen)
        self._launch(judge_run, runs.against.numel(), outlook, runs, self._filters)

        scores, trails = runs.trails.new_full((len(SCORES), envs, count), math.nan), runs.trails[:, :count]
        if previous is not None:
            scores[V2_EC] = comfort.extended_comfort(trails, previous.trails).where(previous.exists, scores[V2_EC])
        launch(add_up, envs * count, self.device, runs.findings, chosen, reference_m, human_filter, scores)
        return scores, trails

    def _track(self, plans: Tensor, active: Tensor, extra_runs: int, proposing: Tensor) -> tuple[Outlook, Runs]:
        state = self.simulator.state
        (envs, agents, columns), count = state.agents.shape, plans.shape[1]
        outlook = Outlook(
            forecasts=state.agents.new_empty(envs, 2, 2 * agents + 1, forecast.COLUMNS),
            hazards=state.ego.new_empty(envs, agents + 1, expert.HAZARD_COLUMNS),
            counts=state.slot.new_empty(envs, 3),
            human=state.agents.new_empty(envs, POSES, 3),
            ghost=state.agents.new_empty(envs, columns),
        )
        runs = Runs(
            against=state.slot.new_empty(envs, count + extra_runs),
            trails=state.ego.new_empty(envs, count + extra_runs, STATES, c.EGO_COLUMNS),
            findings=state.ego.new_zeros(envs, count + extra_runs, r.COLLISION_S + 1),
            work=state.ego.new_empty(envs, count + extra_runs, STATES, r.FOOTPRINT_COLUMNS),
            signals=state.ego.new_empty(envs, count + extra_runs, comfort.FILTERED + 1, comfort.MOST_STATES),
        )
        if extra_runs:
            self._launch(look_out, envs, outlook)
        plans = fit_length(plans.detach().float()).contiguous()
        self._launch(track_run, runs.against.numel(), outlook, runs, active, proposing, plans)
        return outlook, runs

    def _launch(self, kernel: Any, items: int, *arguments: Any) -> None:
        launch(kernel, items, self.device, self.simulator.scene_batch.slots, self.simulator.state, *arguments)


def fit_length(plans: Tensor) -> Tensor:
    """Return plans (..., poses, 3) cut to 4 s, or extended to it at their final speed and curvature. (..., 8, 3)"""
    missing = POSES - plans.shape[-2]
    if missing <= 0:
        return plans[..., :POSES, :]
    plans = plans.clamp(-tracker.PLAN_REACH_M, tracker.PLAN_REACH_M)
    step = plans.diff(dim=-2, prepend=torch.zeros_like(plans[..., :1, :]))[..., -1:, :]
    turns = ((step[..., 2] + math.pi) % math.tau - math.pi) * torch.arange(1, missing + 1, device=plans.device)
    moves = (torch.complex(step[..., 0], step[..., 1]) * torch.exp(1j * turns)).cumsum(-1)
    return torch.cat([plans, plans[..., -1:, :] + torch.stack([moves.real, moves.imag, turns], -1)], -2)


@scalar
def look_out(env: int, slots: SceneArrays, state: SimState, outlook: Outlook) -> None:
    window, ego, agents = window_in(slots, state.slot[env]), state.ego[env], state.agents[env]
    forecasts, counts = outlook.forecasts[env], outlook.counts[env]
    counts[FROM_LOG] = forecast.forecast_log(
        window, state.frame[env], ego, agents, outlook.ghost[env], forecasts[FROM_LOG]
    )
    counts[FROM_PRESENT] = forecast.forecast_present(window, ego, agents, forecasts[FROM_PRESENT])
    counts[HAZARDS] = expert.list_hazards(window, ego, agents, outlook.hazards[env], False)
    write_log_plan(env, slots, state, outlook.human)


@scalar
def track_run(
    item: int,
    slots: SceneArrays,
    state: SimState,
    outlook: Outlook,
    runs: Runs,
    active: Array,
    proposing: Array,
    plans: Array,
) -> None:
    env, run = divmod(item, runs.against.shape[1])
    ego, reference, trail = state.ego[env], runs.work[env, run], runs.trails[env, run]
    proposal = run - plans.shape[1] - 1
    against = FROM_LOG if proposal < 0 else FROM_PRESENT if proposing[env] else SKIP
    runs.against[env, run] = against if active[env] else SKIP
    if runs.against[env, run] == SKIP:
        return
    if proposal < 0:
        tracker.interpolate_plan(ego, outlook.human[env] if proposal == -1 else plans[env, run], reference)
    else:
        hazards = outlook.hazards[env][: outlook.counts[env, HAZARDS]]
        propose(window_in(slots, state.slot[env]), state.frame[env], ego, hazards, proposal, reference)
    tracker.fit_profiles(reference)
    copy_row(ego, trail[0])
    vehicle: Row[c.EgoVehicle] = slots.padded.vehicle[state.slot[env]]
    for substep in range(len(trail) - 1):
        copy_row(trail[substep], trail[substep + 1])
        tracker.track(trail[substep + 1], vehicle[c.WHEELBASE], reference, substep)


@inlined
def judge_run(item: int, slots: SceneArrays, state: SimState, outlook: Outlook, runs: Runs, filters: Array) -> None:
    env, run = divmod(item, runs.against.shape[1])
    if runs.against[env, run] != SKIP:  # most are skipped, and entering `_judge` alone takes most of a microsecond
        _judge(env, run, slots, state, outlook, runs, filters)


@scalar
def _judge(
    env: int, run: int, slots: SceneArrays, state: SimState, outlook: Outlook, runs: Runs, filters: Array
) -> None:
    against = runs.against[env, run]
    window, signals = window_in(slots, state.slot[env]), runs.signals[env, run]
    trail: Table[c.Ego] = runs.trails[env, run]
    footprint: Table[r.Footprint] = runs.work[env, run]
    found, vehicle = runs.findings[env, run], window.vehicle
    for step in range(len(trail)):
        row, ego = footprint[step], trail[step]
        write_at(row, c.X, ego_box(ego, vehicle))
        row[r.UNSIGNED_SPEED] = norm(ego[c.SPEED], ego[c.SIDE_SPEED])
    r.judge_agents(window, footprint, outlook.forecasts[env, against][: outlook.counts[env, against]], found)
    found[r.DAC] = r.stays_on_road(window, footprint)
    r.judge_route(window, trail[0, c.ROUTE_M], footprint, found)
    found[r.V2_TLC] = r.obeys_lights(window, state.frame[env], against == FROM_LOG, footprint)
    found[r.V1_COMFORT] = comfort.comfortable_v1(trail, filters, signals)
    found[r.V2_HC] = against == FROM_PRESENT or comfort.comfortable_v2(
        vehicle, state.past[env], trail, filters, signals
    )


@brief
def choose_reference(env: int, runs: Runs, chosen: Array) -> None:
    """Mark each version's best proposal, and nothing else, to be judged against the log."""
    against = runs.against[env]
    proposed = against[-1] == FROM_PRESENT
    for run in range(len(against)):
        against[run] = SKIP
    for version in range(2 if proposed else 0):
        first = len(against) - PROPOSALS
        chosen[env, version] = first + totals.best_proposal(runs.findings[env][first:], version)
        against[chosen[env, version]] = FROM_LOG


@brief
def add_up(item: int, findings: Array, chosen: Array, references_m: Array, human_filter: Array, scores: Array) -> None:
    """Fill in `scores`, which hold extended comfort already."""
    env, plan = divmod(item, scores.shape[2])
    found: Row[r.Finding] = findings[env, plan]
    human: Row[r.Finding] = findings[env, scores.shape[2]]
    scores[RAW_PROGRESS, env, plan], scores[RAW_COLLISION, env, plan] = found[r.GAINED_M], found[r.COLLISION_S]
    for version in range(2):
        reference_m = references_m[env, version]
        if chosen[env, version]:
            reference_m = references_m[env, version] = totals.earned_m(findings[env, chosen[env, version]], version)
        progress = scores[EP + version, env, plan] = totals.progress_score(found, version, reference_m)
        if version == totals.V1:
            for column in (r.V1_NC, r.V1_DDC, r.V1_TTC, r.V1_COMFORT, r.DAC):
                scores[V1_FOUND + column, env, plan] = found[column]
        else:  # EP keeps the unfiltered multiplier, and the human, who is scored without history, never fails HC
            for column in (r.DAC, r.V2_NC, r.V2_DDC, r.V2_TLC, r.V2_TTC, r.V2_LK, r.V2_HC):
                if human_filter[env] and human[column] == 0 and column != r.V2_HC:
                    found[column] = 1.0
                scores[V2_FOUND + column - r.DAC, env, plan] = found[column]
        scores[TOTAL + version, env, plan] = totals.total(found, version, progress, scores[V2_EC, env, plan])
