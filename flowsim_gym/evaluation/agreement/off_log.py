"""Agreement with the built-in sensor in states that the log never had, under the `nearest` protocol."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
import torch
from torch import Tensor

from flowsim_gym.evaluation.agreement.batch import EvalBatch, EvalSet
from flowsim_gym.evaluation.agreement.metrics import Metrics, plan_distances
from flowsim_gym.evaluation.tally import Tally
from flowsim_gym.latent.protocols import AnchorChoice, Nearest
from flowsim_gym.planners.base import Tensors
from flowsim_gym.scenes import columns as c
from flowsim_gym.scenes.polyline import box_corners, relative_poses
from flowsim_gym.scenes.scene import ego_boxes
from flowsim_gym.scenes.window import Window
from flowsim_gym.sim.simulator import Simulator
from flowsim_gym.sim.state import PRESENT
from flowsim_gym.storage.edits import KINDS

SHIFT_STEPS = 4  # the present is this long after the anchor, and the ego is up to this much early or late
ASIDE_M, TURN_RAD = 2.0, math.radians(15)
CHANGED_SHARE, MOVED_AHEAD_M, MOVED_ASIDE_M = 0.3, 4.0, 1.0  # of agents
CHANGES = ("aside", "turned", "early or late", "agents removed", "agents moved")
DIFFERENT_M = 1.0  # whose plan a prediction follows is asked only where the two are this far apart
AHEAD_M, DETECTED_M = (10, 26), 2.0

Finding = tuple[str, str, Metrics, np.ndarray]  # table, case, metrics, and which samples count


def off_log(within: EvalSet, anchors: int) -> dict[str, list[dict[str, Any]]]:
    """Return tables of rows, by name. States in which the ego touches an agent, which end an episode, are left out."""
    tables: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    rng = np.random.default_rng([within.seed, 1])
    for batch in within.batches(within.engine.anchors.select(2 * SHIFT_STEPS), anchors, "Off the log"):
        probe = _Probe(batch, rng)
        probes = [probe.displaced, probe.other_speeds, probe.switched_lights, probe.changed_future]
        if "boxes" in batch.decode(batch.pool.latent_at(batch.slot, batch.frame)):
            probes += [probe.removed, probe.inserted]
        for findings in probes:
            for table, case, metrics, counted in findings():
                tables[table][case].add(batch.scenes, metrics, counted)
    return {name: [{"case": case} | tally.summary() for case, tally in rows.items()] for name, rows in tables.items()}


class _Probe:
    def __init__(self, batch: EvalBatch, rng: np.random.Generator) -> None:
        self.batch, self.rng, self.simulator = batch, rng, batch.simulator
        self.now, self.source = batch.frame + SHIFT_STEPS, batch.engine.source

    @property
    def windows(self) -> Window:
        return self.batch.pool.scene_batch.slots.padded

    def displaced(self) -> Iterator[Finding]:
        for case, changes in [*((change, [change]) for change in CHANGES), ("all at once", CHANGES)]:
            shift = self.rng.integers(-SHIFT_STEPS, SHIFT_STEPS + 1, len(self.now)) * ("early or late" in changes)
            ego = self._logged_ego(self.now.new_tensor(shift))
            ego[:, :2] += _offsets(ego, 0, self._spread(ASIDE_M, ego) * ("aside" in changes))
            ego[:, c.HEADING] += self._spread(TURN_RAD, ego) * ("turned" in changes)
            agents = self._start(ego)
            if "agents removed" in changes:
                agents[..., PRESENT] *= ~self._some(agents)
            if "agents moved" in changes:
                moves = _offsets(agents, self._spread(MOVED_AHEAD_M, agents), self._spread(MOVED_ASIDE_M, agents))
                agents[..., :2] += moves * self._some(agents)[..., None]
            true = self._true_plan()
            metrics, counted = self._plan_errors(true)
            errors = {name: metrics[name] for name in ("plan_ade_m", "copy_ade_m")}
            yield "off_log", case, errors | {"noise_ade_m": self._noise_m(true)}, counted

    def other_speeds(self) -> Iterator[Finding]:
        """Probe states in which the ego has driven along the logged path at another speed since the anchor."""
        for factor in (0.5, 1.5):
            ego = self._logged_ego(round((factor - 1) * SHIFT_STEPS))
            ego[:, c.SPEED] = factor * self._logged_ego(0)[:, c.SPEED]
            self._start(ego)
            yield self._following(f"{factor} times the speed")

    def switched_lights(self) -> Iterator[Finding]:
        self._start(self._logged_ego(0))
        self._switch_lights(self._frames() == self.now[:, None])
        lights = self.batch.pool.scene_batch.slots.rows[self.batch.slot, Window._fields.index("lights")]
        yield self._following("lights switched", (lights > 0).cpu().numpy())
        self.batch.restore()

    def changed_future(self) -> Iterator[Finding]:
        """Probe whether the log's future leaks: with the ego early, make agents stand and lights switch from now on."""
        batch, clear = self.batch, self._clear(self._start(self._logged_ego(SHIFT_STEPS)))
        choices = {"default": self._choose(), "later anchors": self._choose(later_anchors=True)}
        plans = {case: self._plan_from_sensed_anchor(choice) for case, choice in choices.items()}
        later, tracks, bodies = self._frames() > self.now[:, None], self.windows.tracks, self.windows.bodies
        standing = tracks[batch.slot, :, self.now]
        standing[..., c.VX : c.VY + 1] = 0
        tracks[batch.slot] = standing[:, :, None].where(later[:, None, :, None], tracks[batch.slot])
        bodies[batch.slot, :, c.HIDDEN] += bodies[batch.slot, :, c.FIRST] > self.now[:, None]
        self._switch_lights(later)
        for case, choice in choices.items():
            moved_m = plan_distances(self._plan_from_sensed_anchor(choice), plans[case]).mean(1)
            yield "changed_future", case, {"plan_moves_m": moved_m}, clear & ~choice.untrained.cpu().numpy()
        batch.restore()
        yield "changed_future", "sensor noise alone", {"plan_moves_m": self._noise_m(self._true_plan())}, clear

    def removed(self) -> Iterator[Finding]:
        """Remove the nearest vehicle ahead. That counts where the heads saw it before."""
        batch, agents = self.batch, self._start(self._logged_ego(0))
        offsets = self._seen(agents[..., :3])
        candidates = (agents[..., PRESENT] > 0) & (self.windows.bodies[batch.slot, :, c.KIND] == c.VEHICLE)
        distance_m, row = offsets.norm(dim=-1).where(candidates & (offsets[..., 0] > 0), math.inf).min(1)
        place = offsets[batch.slot, row]
        seen = _detects(batch.decode(batch.sensed()), place) & distance_m.isfinite().cpu().numpy()
        agents[batch.slot, row, PRESENT] = 0
        yield self._detections("removed", place, seen)

    def inserted(self) -> Iterator[Finding]:
        """Insert a vehicle on the route ahead, at up to the ego's speed, in the row of the farthest agent."""
        batch, ego = self.batch, self._logged_ego(0)
        agents, lengths = self._start(ego), batch.pool.scene_batch.slots.rows[: len(ego)]
        bodies, route = (lengths[:, Window._fields.index(name)] for name in ("bodies", "route"))
        along = ego[:, c.ROUTE_M].long() + self.now.new_tensor(self.rng.integers(*AHEAD_M, len(ego)))
        pose = self.windows.route[batch.slot, along.minimum(route - 1), :3]
        *size, kind = KINDS["vehicle"]
        free = self._clear(agents, box_corners(pose.cpu().numpy(), np.array(size))) & (along < route).cpu().numpy()
        distance_m = self._seen(agents[..., :3]).norm(dim=-1).where(agents[..., PRESENT] > 0, math.inf)
        padding = torch.arange(agents.shape[1], device=ego.device) >= bodies.clamp_(min=1)[:, None]
        row = distance_m.masked_fill(padding, -1).argmax(1)
        self.windows.bodies[batch.slot, row] = pose.new_tensor([*size, kind, 0, 0, -1, 0, 0])
        velocity = _offsets(pose, ego[:, c.SPEED] * self._spread(1, ego).abs(), 0)
        agents[batch.slot, row, : PRESENT + 1] = torch.cat([pose, velocity, torch.ones_like(pose[:, :1])], 1)
        yield self._detections("inserted", self._seen(pose[:, None])[:, 0], free)
        batch.restore()

    def _following(self, case: str, applies: np.ndarray | bool = True) -> Finding:
        metrics, counted = self._plan_errors(self._true_plan())
        return "follows", case, metrics, applies & counted & (metrics["copy_ade_m"] > DIFFERENT_M)

    def _true_plan(self, draw: int = 0) -> Tensor:
        return self.batch.plan(self.batch.sensed(draw))

    def _plan_errors(self, true: Tensor) -> tuple[Metrics, np.ndarray]:
        batch, choice = self.batch, self._choose()
        predicted = batch.plan(self.source(self.simulator, choice.anchor, batch.keys))
        copied = batch.plan(choice.anchor.latent)
        error_m, to_copy_m = (plan_distances(predicted, other).mean(1) for other in (true, copied))
        metrics = {"plan_ade_m": error_m, "copy_ade_m": plan_distances(copied, true).mean(1)}
        counted = self._clear(self.simulator.state.agents) & ~choice.untrained.cpu().numpy()
        return metrics | {"nearer_true_share": error_m < to_copy_m}, counted

    def _noise_m(self, true: Tensor) -> np.ndarray:
        """Return the plan ADE between two true latents."""
        return plan_distances(true, self._true_plan(draw=1)).mean(1)

    def _detections(self, case: str, place: Tensor, counted: np.ndarray) -> Finding:
        batch, choice = self.batch, self._choose()
        latents = {"predicted": self.source(self.simulator, choice.anchor, batch.keys), "true": batch.sensed()}
        metrics = {f"{name}_share": _detects(batch.decode(latent), place) for name, latent in latents.items()}
        return "detected", case, metrics, counted & ~choice.untrained.cpu().numpy()

    def _plan_from_sensed_anchor(self, choice: AnchorChoice) -> Tensor:
        """Plan with the anchor encoded anew from the log as it now stands."""
        batch, then = self.batch, Simulator(self.batch.pool.scene_batch, len(self.now))
        then.start(batch.slot, choice.anchor.frame)
        anchor = choice.anchor._replace(latent=batch.sensed(simulator=then))
        return batch.plan(self.source(self.simulator, anchor, batch.keys))

    def _choose(self, later_anchors: bool = False) -> AnchorChoice:
        return Nearest(self.source, later_anchors).choose(self.batch.pool, self.simulator, self.batch.frame)

    def _logged_ego(self, steps_early: Tensor | int) -> Tensor:
        return self.windows.ego[self.batch.slot, self.now + steps_early]

    def _start(self, ego: Tensor) -> Tensor:
        """Start there, and return the simulator's agents, to be changed in place."""
        self.simulator.start(self.batch.slot, self.now, ego=ego)
        return self.simulator.state.agents

    def _some(self, agents: Tensor) -> Tensor:
        """Choose agents at random and the one that is most nearly in the ego's way. (envs, agents)"""
        chosen, (ahead_m, left_m) = (
            self._spread(1, agents).abs() < CHANGED_SHARE,
            self._seen(agents[..., :3]).unbind(-1),
        )
        cost = (ahead_m + 10 * left_m.abs()).where((agents[..., PRESENT] > 0) & (ahead_m > 0), math.inf)
        chosen[self.batch.slot, cost.argmin(1)] = True
        return chosen

    def _frames(self) -> Tensor:
        return torch.arange(self.windows.ego.shape[1], device=self.now.device)

    def _switch_lights(self, frames: Tensor) -> None:
        states = self.windows.light_states[: len(frames)]
        states[:] = torch.where(frames[:, None], c.RED * (states == c.GREEN), states)

    def _spread(self, most: float, like: Tensor) -> Tensor:
        """Draw uniformly within ±`most`, one for each row of `like`."""
        return like.new_tensor(self.rng.uniform(-most, most, like.shape[:-1]))

    def _seen(self, poses: Tensor) -> Tensor:
        """Return where poses (envs, n, 3) are in the ego's frame. (envs, n, 2)"""
        ego = self.simulator.state.ego[:, None, :3].cpu().numpy()
        return poses.new_tensor(relative_poses(poses.cpu().numpy(), ego)[..., :2])

    def _clear(self, agents: Tensor, corners: np.ndarray | None = None) -> np.ndarray:
        """Return whether a box for each env, by default the ego's, touches no agent."""
        if corners is None:
            egos, vehicles = self.simulator.state.ego.cpu().numpy(), self.windows.vehicle[self.batch.slot].cpu().numpy()
            corners = np.stack(list(map(ego_boxes, egos, vehicles)))
        states, sizes = agents.cpu().numpy(), self.windows.bodies[self.batch.slot, :, :2].cpu().numpy()
        others = shapely.polygons(box_corners(states[..., :3], sizes))
        return ~(shapely.intersects(shapely.polygons(corners)[:, None], others) & (states[..., PRESENT] > 0)).any(1)


def _offsets(poses: Tensor, ahead_m: Tensor | float, left_m: Tensor | float) -> Tensor:
    cos, sin = poses[..., c.HEADING].cos(), poses[..., c.HEADING].sin()
    return torch.stack([ahead_m * cos - left_m * sin, ahead_m * sin + left_m * cos], -1)


def _detects(outputs: Tensors, place: Tensor) -> np.ndarray:
    near = (outputs["boxes"][..., :2] - place[:, None]).norm(dim=-1) < DETECTED_M
    return (near & (outputs["box_logits"] > 0)).any(1).cpu().numpy()
