"""The search over manoeuvres, for a group of scenes at once."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from flowsim_gym.adversary.cases import Case
from flowsim_gym.adversary.escape import Escapes
from flowsim_gym.adversary.kinds import KINDS, kinds_of
from flowsim_gym.adversary.manoeuvres import GENES, Drafts, draft
from flowsim_gym.adversary.trials import Played, Trials
from flowsim_gym.env.adversary_slots import rate_for_attack
from flowsim_gym.env.ends import ENDED_AT_HORIZON, ENDED_OFF_ROAD, is_failure
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.progress import progress
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s

SEARCHES = ("guided", "random")
FEWEST, MOST = 4, 16  # rollouts of one scene in a round
DRAFTS = 48  # for each rollout, of which those that threaten are played
ELITES, MUTATION = 4, 0.1
PATIENCE = 6  # a scene is given up after this many rounds without a threatening draft
# After a crash of a kind that has more than its usual share, the search looks this long for another.
USUAL_SHARE, VARIETY_ROLLOUTS = 0.35, 48


@dataclass(frozen=True)
class Budget:
    rollouts: int = 256  # for each scene, the unattacked ones included
    starts: int = 4  # anchors of each scene
    scenes: int | None = None  # how many to attack; by default all
    search: str = "guided"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.search not in SEARCHES:
            raise unknown("search", self.search, SEARCHES)
        if self.rollouts <= self.starts:
            raise InputError(f"Each of the {self.starts} starts takes one rollout unattacked. Give more --rollouts.")


@dataclass
class SceneSearch:
    """The state of the search in one scene. A target is a start, with an agent to take over there."""

    scene: int
    rng: np.random.Generator
    rollouts: int  # spent so far
    failed_before: bool  # the planner fails there unattacked
    keepable_before: bool  # and the expert avoids that failure
    targets: np.ndarray  # (targets, 2), an index into the group's `starts` and an agent
    kinds: np.ndarray  # (targets,), the kind of crash that each would cause, as an index into KINDS
    odds: np.ndarray  # (targets,), of being drawn; 0 once the scene has had a case of that kind
    elites: list[tuple[float, int, np.ndarray]] = field(default_factory=list)  # danger, target, genes; the best first
    case: Case | None = None  # until the search ends, its agent is a row of the window, and not yet the scene's number
    window: int = 0  # the case's
    until: float = np.inf  # once it has a case, the search stops at this many rollouts
    rounds_without_threat: int = 0

    def propose(self, count: int, guided: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return targets and genes. The first half are mutants of those that came closest to a crash, if any did."""
        odds = self.odds / self.odds.sum() if guided else None
        targets, genes = self.rng.choice(len(self.targets), count, p=odds), self.rng.random((count, GENES))
        if guided and self.elites:
            _, parents, inherited = map(np.array, zip(*self.elites, strict=True))
            chosen = self.rng.integers(len(parents), size=count // 2)
            changes = self.rng.normal(0, MUTATION, (len(chosen), GENES))
            targets[: len(chosen)], genes[: len(chosen)] = parents[chosen], (inherited[chosen] + changes).clip(0, 1)
        return targets, genes

    def pick(self, targets: np.ndarray, threatens: np.ndarray, count: int) -> np.ndarray:
        """Choose among the drafts that threaten: mutants and new ones by turns, and new ones of each kind by turns."""
        drafts = np.flatnonzero(threatens)
        mutant = (drafts < len(threatens) // 2) & bool(self.elites)
        queues = np.where(mutant, -1, self.kinds[targets[drafts]])
        turns = np.tril(queues[:, None] == queues).sum(1) * np.where(mutant, 1, len(set(queues[~mutant].tolist())))
        return drafts[np.argsort(turns + self.rng.random(len(drafts)))[:count]]


class Manoeuvres(NamedTuple):
    """What a round plays. Each field has a row for each env."""

    owners: np.ndarray  # the scene's place among the round's searches
    targets: np.ndarray  # an index into that search's targets
    genes: np.ndarray
    starts: np.ndarray  # an index into the group's starts
    agents: np.ndarray
    actions: torch.Tensor


class GroupSearch:
    """Searches several scenes together, from `anchors` that have their slots. There are no more of those than envs.

    It first plays each anchor unattacked. Each round then drafts many manoeuvres without a planner, and plays those
    that threaten the ego: first with the expert, and with the planner where the expert escapes. `counts` says how many
    crashes of each kind have been kept so far, so that it can prefer rare ones.
    """

    def __init__(self, trials: Trials, budget: Budget, anchors: np.ndarray, counts: Counter[str]) -> None:
        self.trials, self.budget, self.starts, self.counts = trials, budget, anchors, counts
        self.engine, self._guided = trials.engine, budget.search == "guided"
        trials.begin(anchors)
        self._ratings = rate_for_attack(self.engine.simulator, self.engine.running).cpu().numpy()
        self._unattacked = trials.play_planner(trials.steps)
        before, nobody = self._unattacked, torch.full((len(anchors),), -1, device=self.engine.device)
        wanted = (before.blamed & (before.steps <= trials.last_step))[: len(anchors)]
        self._keepable = (
            trials.play_expert(anchors, nobody, before.actions[: len(anchors)], wanted).escaped.cpu().numpy()
        )
        self.searches = [self._scene_search(scene) for scene in np.unique(self.starts["scene"]).tolist()]

    def run(self) -> None:
        if self.trials.adversaries.policy is not None:
            return self._play_policy()
        with progress("Searching", "scene", total=len(self.searches), miniters=0) as bar:
            while searches := [search for search in self.searches if self._rollouts_left(search) > 0]:
                bar.update(len(self.searches) - len(searches) - bar.n)
                self._play_round(searches[: self.engine.num_envs // FEWEST])

    def _scene_search(self, scene: int) -> SceneSearch:
        starts = np.flatnonzero(self.starts["scene"] == scene)
        ends, window_in = self._unattacked.end[starts], cache(self.engine.simulator.scene_batch.get)  # read each once
        targets, kinds = [np.zeros((0, 2), int)], [np.zeros(0, int)]
        for start in starts[ends == ENDED_AT_HORIZON]:
            agents = np.flatnonzero(np.isfinite(self._ratings[start]))
            targets.append(np.column_stack([np.full_like(agents, start), agents]))
            kinds.append(kinds_of(window_in(self.starts["slot"][start]), self.starts["frame"][start], agents))
        found, rng = np.concatenate(targets), np.random.default_rng([self.budget.seed, scene])
        before = bool(is_failure(ends).any()), bool(self._keepable[starts].any())
        return SceneSearch(
            scene, rng, len(starts), *before, found, np.concatenate(kinds), 1 / self._ratings[tuple(found.T)]
        )

    def _rollouts_left(self, search: SceneSearch) -> int:
        hopeless = search.failed_before or not search.odds.any() or search.rounds_without_threat >= PATIENCE
        return 0 if hopeless else int(min(self.budget.rollouts, search.until)) - search.rollouts

    def _play_round(self, searches: list[SceneSearch]) -> None:
        """Play a few threatening manoeuvres in each of these scenes, and keep the crashes and near misses."""
        owners, targets, genes, starts, agents, actions = self._choose_manoeuvres(searches)
        if not len(owners):
            return
        # The expert costs far less than the planner, so it goes first.
        anchors, attackers = self.starts[starts], torch.from_numpy(agents).to(self.engine.device)
        escapes = self.trials.play_expert(anchors, attackers, actions)
        escaped = escapes.escaped[: len(anchors)].cpu().numpy()
        self.trials.begin(anchors, escaped)
        played = self.trials.play_planner(self.trials.last_step, attackers, actions)
        for env, target in enumerate(targets):
            search = searches[owners[env]]
            search.rollouts += 1
            if escaped[env] and played.blamed[env]:
                self._keep(search, target, played, escapes, env)
            elif escaped[env] and played.danger[env] > 0 and search.odds[target] > 0:
                elites = [*search.elites, (played.danger[env], target, genes[env])]
                search.elites = sorted(elites, key=lambda elite: -elite[0])[:ELITES]

    def _choose_manoeuvres(self, searches: list[SceneSearch]) -> Manoeuvres:
        """Draft many manoeuvres for these scenes. A guided search returns a few of those that threaten the ego."""
        per_scene = min(self.engine.num_envs // len(searches), MOST if self._guided else 4 * MOST)
        counts = [min(per_scene, self._rollouts_left(search)) for search in searches]
        proposed = [
            search.propose(per_scene * DRAFTS if self._guided else count, self._guided)
            for search, count in zip(searches, counts, strict=True)
        ]
        owners = np.arange(len(searches)).repeat([len(targets) for targets, _ in proposed])
        targets, genes = map(np.concatenate, zip(*proposed, strict=True))
        starts, agents = np.concatenate(
            [search.targets[own] for search, (own, _) in zip(searches, proposed, strict=True)]
        ).T
        drafts = self._draft(starts, agents, genes)
        chosen = np.arange(len(owners))
        if self._guided:
            threatens, parts = drafts.threatens.cpu().numpy(), np.split(chosen, len(searches))
            picks = [
                part[search.pick(targets[part], threatens[part], count)]
                for search, part, count in zip(searches, parts, counts, strict=True)
            ]
            for search, own in zip(searches, picks, strict=True):
                search.rounds_without_threat = 0 if len(own) else search.rounds_without_threat + 1
            chosen = np.concatenate(picks)
        return Manoeuvres._make(each[chosen] for each in (owners, targets, genes, starts, agents, drafts.actions))

    def _draft(self, starts: np.ndarray, agents: np.ndarray, genes: np.ndarray) -> Drafts:
        places = np.column_stack([self.starts["slot"][starts], self.starts["frame"][starts], agents, starts])
        given = (torch.from_numpy(np.ascontiguousarray(each)).to(self.engine.device) for each in (places, genes))
        return draft(
            self.engine.simulator.scene_batch, next(given), next(given), self._unattacked.ego, self.trials.last_step
        )

    def _play_policy(self) -> None:
        """Play the learned adversary once from each start, with the agent that an env would choose."""
        engine, count = self.engine, len(self.starts)
        self.trials.begin(self.starts, wanted := self._unattacked.end[:count] == ENDED_AT_HORIZON)
        agents = self.trials.adversaries.choose(engine.simulator, engine.specs, engine.running)[:count, 0]
        played = self.trials.play_planner(self.trials.last_step, agents)
        blamed = played.blamed[:count] & wanted & (agents >= 0).cpu().numpy()
        escapes = self.trials.play_expert(self.starts, agents, played.actions[:count], blamed)
        for search in (search for search in self.searches if not search.failed_before):
            search.rollouts *= 2
            for target, (start, agent) in enumerate(search.targets):
                if agent == agents[start] and escapes.escaped[start]:
                    self._keep(search, target, played, escapes, start)

    def _keep(self, search: SceneSearch, target: int, played: Played, escapes: Escapes, env: int) -> None:
        """Make a crash the scene's case, unless the scene has one of a rarer kind, or a harder one of the same kind.

        The scene's search then stops. If this kind of crash is common, it first tries other kinds for a while.
        """
        (start, agent), events = search.targets[target], played.events[env]
        kind = KINDS[search.kinds[target]] if events[s.CONTACT_AGENT] == agent else "bystander"
        kind = "off_road" if played.end[env] == ENDED_OFF_ROAD else kind
        first_found = search.case["rollouts"] if search.case else search.rollouts
        if old := search.case:
            harder = kind == old["kind"] and events[s.CONTACT_MPS] > old["ego_speed_mps"]
            if not harder and self.counts[kind] >= self.counts[old["kind"]] - 1:
                return
            self.counts[old["kind"]] -= 1
        self.counts[kind] += 1
        search.case = {
            "scene": self.engine.store.names[search.scene],
            "frame": int(self.starts["log_frame"][start]),
            "agent": int(agent),
            "kind": kind,
            "failure_s": float(played.steps[env] * c.FRAME_S),
            "impact_mps": float(events[s.IMPACT_MPS]),
            "ego_speed_mps": float(events[s.CONTACT_MPS]),
            "rollouts": first_found,
            "script": escapes.script[env].tolist(),
            "escape": escapes.ego[env].tolist(),
            "failure_rate": 1.0,
            "detected": None,
        }
        search.window = int(self.starts["window"][start])
        common = self._guided and self.counts[kind] > USUAL_SHARE * self.counts.total()
        search.until, search.elites = first_found + VARIETY_ROLLOUTS * common, []
        search.odds[search.kinds == search.kinds[target]] = 0
