"""The batched simulator: start at logged frames, then step by plans."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import adversaries, checks, expert, tracker, traffic
from flowsim_gym.sim import state as s
from flowsim_gym.sim.geometry import (
    MISS,
    agent_box,
    clear_row,
    copy_row,
    first_touch,
    norm,
    pose_of,
    project,
    route_pose,
    route_row,
    seen_from,
)
from flowsim_gym.sim.kernels import Array, Lasting, brief, launch, scalar
from flowsim_gym.sim.polygons import corners_on_road
from flowsim_gym.sim.rows import Row, Table, TableBatch
from flowsim_gym.sim.scene_batch import SceneArrays, SceneBatch, grown, window_in
from flowsim_gym.sim.state import SimState
from flowsim_gym.sim.vehicle import ego_box, extra_nose_m


class Scratch(NamedTuple):
    """Working memory for kernels, which cannot allocate. Nothing in it outlives a call."""

    reference: TableBatch[tracker.Reference] | Any  # (envs, substeps of a plan + 1, 6)
    trail: TableBatch[c.Ego] | Any  # (envs, 6, 11), the ego before and after each substep
    others: Any  # (envs, agents + 1, 9), obstacles or hazards


class Simulator:
    """Drives many egos, each in a window of one `SceneBatch`, along plans of `poses` poses."""

    def __init__(
        self, scene_batch: SceneBatch, envs: int, poses: int = 8, reactive: bool = True, adversary_slots: int = 0
    ) -> None:
        self.scene_batch, self.device, self.envs = scene_batch, scene_batch.device, envs
        self.poses, self.reactive, self.adversary_slots = poses, reactive, adversary_slots
        self.state = s.empty_state(envs, self.device, adversary_slots)
        self._slots = self._state = Lasting(None)
        self._all = torch.ones(envs, dtype=torch.bool, device=self.device)
        self.running = self._all  # the envs that `rollout` moves; its caller says which
        self._rows = torch.arange(envs, device=self.device)
        self._unplaced = torch.zeros(envs, 0, s.PRESENT + 1, device=self.device)
        self._plain_styles = self.state.ego.new_tensor(expert.PLAIN_STYLE).repeat(envs, 1)
        self._scratch = Scratch(
            reference=self.state.ego.new_zeros(envs, poses * tracker.SUBSTEPS + 1, tracker.REFERENCE_COLUMNS),
            trail=self.state.ego.new_zeros(envs, tracker.SUBSTEPS + 1, self.state.ego.shape[1]),
            others=self.state.ego.new_zeros(envs, 1, max(traffic.OBSTACLE_COLUMNS, expert.HAZARD_COLUMNS)),
        )

    def start(self, slot: Tensor, frame: Tensor, mask: Tensor | None = None, ego: Tensor | None = None) -> None:
        """Put the envs in `mask` at a logged frame, with the ego as logged or as given (envs, 11)."""
        self.fit_scene_batch()
        mask = self._all if mask is None else mask
        torch.where(mask, slot, self.state.slot, out=self.state.slot)
        torch.where(mask, frame, self.state.frame, out=self.state.frame)
        if ego is None:
            ego = self.scene_batch.slots.padded.ego[self.state.slot, self.state.frame]
        self.run(start_episode, mask, ego.double().contiguous())

    def take_over(self, agents: Tensor, mask: Tensor | None = None) -> None:
        """Let adversaries take over these agents (envs, adversary slots) in the envs of `mask`; -1 takes none."""
        self.run(adversaries.take_over, self._all if mask is None else mask, agents.contiguous())

    def step(
        self, plans: Tensor, mask: Tensor | None = None, actions: Tensor | None = None, placed: Tensor | None = None
    ) -> None:
        """Drive the envs in `mask` for 0.5 s along finite plans (envs, poses, 3), and fill in `state.events`.

        Adversaries need finite `actions` (envs, slots, 2). `placed` (envs, agents, 6)
        has an x, y, heading, vx and vy for each agent, and then a 1 if it is to go there and not along its log.
        """
        self.fit_scene_batch()
        mask = self._all if mask is None else mask
        if actions is not None:
            before = self.state.agents.clone()
            self.run(adversaries.steer, mask, actions.detach().float().contiguous())
        self.run(
            advance,
            mask,
            plans.detach().float().contiguous(),
            self._unplaced if placed is None else placed.contiguous(),
            self._scratch,
            self.reactive,
        )
        if actions is not None:
            self.run(adversaries.judge, mask, before)

    def load(self, state: SimState) -> None:
        """Take over a state, which may be from a simulator whose scenes have more or fewer agents."""
        self.fit_scene_batch()
        agents = self.state.agents.shape
        self.state = state._replace(agents=grown(state.agents, agents)[:, : agents[1]].contiguous())

    def expert_plans(self, styles: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Return the expert's plans for the envs of `mask`, plain or in `styles` (envs, 3). (envs, poses, 3)"""
        plans = torch.zeros(self.envs, self.poses, 3, device=self.device)
        styles, mask = self._plain_styles if styles is None else styles, self._all if mask is None else mask
        self.run(expert.plan_expert, mask, styles, self._scratch.others, plans)
        return plans

    def run(self, kernel: Any, *arguments: Any) -> None:
        """Launch `kernel(env, slots, state, *arguments)` for every env."""
        launch(kernel, self.envs, self.device, *self._scene(), *arguments)

    def run_on(self, rows: Tensor | None, kernel: Any, *arguments: Any) -> None:
        """Launch `kernel(row, rows, slots, state, *arguments)` for some envs, or for all. Its env is `rows[row]`."""
        rows = self._rows if rows is None else rows
        launch(kernel, len(rows), self.device, rows, *self._scene(), *arguments)

    def _scene(self) -> tuple[Lasting, Lasting]:
        if self._slots.value is not self.scene_batch.slots or self._state.value is not self.state:
            self._slots, self._state = Lasting(self.scene_batch.slots), Lasting(self.state)
        return self._slots, self._state

    def fit_scene_batch(self) -> None:
        """Make room for the agents of the most crowded window, which may have been loaded since the last call."""
        if (agents := self.scene_batch.max_agents) > self.state.agents.shape[1]:
            self.state = self.state._replace(agents=grown(self.state.agents, (self.envs, agents, 0)))
            self._scratch = self._scratch._replace(others=grown(self._scratch.others, (self.envs, agents + 1, 0)))


@scalar
def _write_status(route: Table[c.Route], ego: Row[c.Ego], logged_command: int, status: Row[s.Status]) -> None:
    command = logged_command
    if command == c.UNSAID:
        command = int(route[route_row(route, ego[c.ROUTE_M] + 0.5), c.COMMAND])
    if command == c.UNSAID:
        x, y, _ = route_pose(route, ego[c.ROUTE_M] + c.COMMAND_AHEAD_M)
        left = seen_from(pose_of(ego), x, y)[1]
        command = c.LEFT if left > c.COMMAND_ASIDE_M else c.RIGHT if left < -c.COMMAND_ASIDE_M else c.STRAIGHT
    clear_row(status)
    status[: s.STATUS_VX][command] = 1.0
    status[s.STATUS_VX], status[s.STATUS_VY] = ego[c.SPEED], ego[c.SIDE_SPEED]
    status[s.STATUS_AX], status[s.STATUS_AY] = ego[c.ACCELERATION], ego[c.SIDE_ACCELERATION]


@brief
def start_episode(env: int, slots: SceneArrays, state: SimState, mask: Array, egos: Array) -> None:
    if not mask[env]:
        return
    window, ego, agents = window_in(slots, state.slot[env]), state.ego[env], state.agents[env]
    copy_row(egos[env], ego)
    for row in range(state.past.shape[1]):
        frame, past = state.frame[env] + row - state.past.shape[1], state.past[env, row]
        copy_row(window.ego[max(frame, 0)], past)
        # Before the log begins, the ego was turning as it is at its start.
        past[c.HEADING] += min(frame, 0) * c.FRAME_S * tracker.yaw_rate(past, window.vehicle[c.WHEELBASE])
    ego[c.ROUTE_M] = project(window.route, ego[c.X], ego[c.Y], ego[c.ROUTE_M] - 10, ego[c.ROUTE_M] + 10)[0]
    own = ego_box(ego, window.vehicle)
    for index in range(len(agents)):
        clear_row(agents[index])
        if index < len(window.bodies):
            agent, body = agents[index], window.bodies[index]
            traffic.place_on_track(agent, window.tracks[index], body, 1.0 * state.frame[env])
            # Anchors know nothing of random hazards, so one that is on top of the ego waits, as blocked traffic does.
            if body[c.ORIGINAL] < 0 and first_touch(own, 0.0, 0.0, agent_box(agent, body)) != MISS:
                agents[index, s.PRESENT] = 0.0
    clear_row(state.events[env])
    for number in range(state.adversaries.shape[1]):
        clear_row(state.adversaries[env, number])
        state.adversaries[env, number, s.AGENT] = -1.0
    state.events[env, s.LIMIT_MPS] = window.route[route_row(window.route, ego[c.ROUTE_M]), c.LIMIT]
    logged = window.ego[int(state.frame[env])]
    on_log = ego[c.X] == logged[c.X] and ego[c.Y] == logged[c.Y]
    _write_status(window.route, ego, window.commands[state.frame[env]] if on_log else c.UNSAID, state.status[env])


@scalar
def advance(
    env: int,
    slots: SceneArrays,
    state: SimState,
    mask: Array,
    plans: Array,
    placed: TableBatch[s.Agent],
    scratch: Scratch,
    reactive: bool,
) -> None:
    """Move one env on by 0.5 s: move its agents, track the plan in substeps, and then write its events and status."""
    window, frame = window_in(slots, state.slot[env]), state.frame[env]
    if not mask[env] or frame + 1 >= len(window.ego):
        return
    ego, agents, events = state.ego[env], state.agents[env], state.events[env]
    reference, trail = scratch.reference[env], scratch.trail[env]
    vehicle, wheelbase_m = window.vehicle, window.vehicle[c.WHEELBASE]

    off_log, count = traffic.list_obstacles(window.bodies, vehicle, ego, agents, scratch.others[env])
    obstacles = scratch.others[env][:count]
    for index in range(placed.shape[1]):
        if placed[env, index, s.PRESENT]:
            copy_row(placed[env, index], agents[index][: s.PRESENT + 1])
            agents[index, s.DRIVEN] = s.STEERED
    traffic.move_agents(window, frame, agents, obstacles, off_log, reactive)
    for number in range(state.adversaries.shape[1]):
        adversary = state.adversaries[env, number]
        if adversary[s.AGENT] >= 0:
            copy_row(adversary, agents[int(adversary[s.AGENT])][: c.VY + 1])

    tracker.interpolate_plan(ego, plans[env], reference)
    tracker.fit_profiles(reference)
    off_road, most, least, lateral = False, 0.0, 0.0, 0.0
    for substep in range(tracker.SUBSTEPS + 1):
        if substep > 0:
            tracker.track(ego, wheelbase_m, reference, substep - 1)
            off_road = off_road or corners_on_road(window.polygons, window.edges, ego_box(ego, vehicle)) < 4
            most, least = max(most, ego[c.ACCELERATION]), min(least, ego[c.ACCELERATION])
            lateral = max(lateral, abs(ego[c.SPEED] * tracker.yaw_rate(ego, wheelbase_m)))
        copy_row(ego, trail[substep])

    before = trail[0]
    moved_m = norm(ego[c.X] - before[c.X], ego[c.Y] - before[c.Y])
    search_m = 2 * moved_m + 3
    along, left, _ = project(window.route, ego[c.X], ego[c.Y], ego[c.ROUTE_M] - search_m, ego[c.ROUTE_M] + search_m)
    checks.judge_contact(window, trail, obstacles, agents, events)
    events[s.OFF_ROAD] = off_road
    events[s.RAN_RED] = checks.ran_red(window.lights, window.light_states, frame, vehicle, before, ego)
    events[s.WRONG_WAY_M] = moved_m if checks.against_lane(window.marks, vehicle, ego) else 0.0
    events[s.PROGRESS_M], events[s.ROUTE_OFFSET_M] = along - ego[c.ROUTE_M], left
    events[s.TIME_GAP_S] = checks.time_gap(window.bodies, vehicle, ego, agents)
    # A long ego meets the edge of the map sooner.
    events[s.ROUTE_LEFT_M] = len(window.route) - 1 - along - extra_nose_m(vehicle)
    events[s.LIMIT_MPS] = window.route[route_row(window.route, along), c.LIMIT]
    events[s.PEAK_ACCELERATION], events[s.PEAK_BRAKING], events[s.PEAK_LATERAL] = most, -least, lateral
    events[s.JERK] = (ego[c.ACCELERATION] - before[c.ACCELERATION]) / c.FRAME_S
    ego[c.ROUTE_M], state.frame[env] = along, frame + 1
    ego[c.SIDE_ACCELERATION] = ego[c.SPEED] * tracker.yaw_rate(ego, wheelbase_m)
    past = state.past[env]
    for row in range(len(past)):
        copy_row(past[row + 1] if row + 1 < len(past) else before, past[row])
    _write_status(window.route, ego, c.UNSAID, state.status[env])
