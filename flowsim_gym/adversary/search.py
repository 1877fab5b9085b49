"""The search over manoeuvres, for a group of scenes at once."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch

from flowsim_gym.adversary.escape import Escapes
from flowsim_gym.adversary.kinds import KINDS, kinds_of
from flowsim_gym.adversary.manoeuvres import GENES, Drafts, draft
from flowsim_gym.adversary.trials import Played, Trials
from flowsim_gym.env import anchors as a
from flowsim_gym.env.state import COLLISION, HORIZON, OFF_ROAD
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.progress import progress
from flowsim_gym.scenes import columns as c
from flowsim_gym.sim import state as s

SEARCHES = ("guided", "random")
FEWEST, MOST = 4, 16  # rollouts of one scene in a round
DRAFTS = 48  # for each rollout, of which those that threaten are played
ELITES, MUTATION = 4, 0.1
PATIENCE = 6  # rounds without a threatening draft
# After a crash of a kind that has more than its usual share, the search looks this long for another.
USUAL_SHARE, VARIETY_ROLLOUTS = 0.35, 48


@dataclass(frozen=True)
class Budget:
    rollouts: int = 256  # for each scene, the unattacked ones included
    starts: int = 4
    scenes: int | None = None
    search: str = "guided"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.search not in SEARCHES:
            raise unknown("search", self.search, SEARCHES)
        if self.rollouts <= self.starts:
            raise InputError(f"Each of the {self.starts} starts takes one rollout unattacked. Give more --rollouts.")


@dataclass
class SceneSearch:
    """The search in one scene. A target is a start, and an agent there."""

    scene: int
    rng: np.random.Generator
    rollouts: int
    failed_before: bool
    keepable_before: bool
    targets: np.ndarray  # (targets, 2)
    kinds: np.ndarray  # (targets,)
    odds: np.ndarray  # (targets,)
    elites: list[tuple[float, int, np.ndarray]] = field(default_factory=list)  # danger, target, genes; the best first
    case: dict[str, Any] | None = None
    until: float = np.inf  # in rollouts, once it has a case
    barren: int = 0

    def propose(self, count: int, guided: bool) -> tuple[np.ndarray, np.ndarray]:
        """Targets and genes. The first half are near those that came closest to a crash, if any did."""
        odds = self.odds / self.odds.sum() if guided else None
        targets, genes = self.rng.choice(len(self.targets), count, p=odds), self.rng.random((count, GENES))
        if guided and self.elites:
            _, parents, inherited = map(np.array, zip(*self.elites, strict=True))
            chosen = self.rng.integers(len(parents), size=count // 2)
            changes = self.rng.normal(0, MUTATION, (len(chosen), GENES))
            targets[: len(chosen)], genes[: len(chosen)] = parents[chosen], (inherited[chosen] + changes).clip(0, 1)
        return targets, genes

    def pick(self, targets: np.ndarray, threatens: np.ndarray, count: int) -> np.ndarray:
        """Some of the drafts that threaten: mutants and new ones by turns, and the new ones of each kind by turns."""
        drafts = np.flatnonzero(threatens)
        mutant = (drafts < len(threatens) // 2) & bool(self.elites)
        queues = np.where(mutant, -1, self.kinds[targets[drafts]])
        turns = np.tril(queues[:, None] == queues).sum(1) * np.where(mutant, 1, len(set(queues[~mutant].tolist())))
        return drafts[np.argsort(turns + self.rng.random(len(drafts)))[:count]]


class Search:
    """`rows` are the starts, with their slots; there are no more of them than envs. `counts` is of the kinds so far."""

    def __init__(self, trials: Trials, budget: Budget, rows: np.ndarray, counts: Counter[str]) -> None:
        self.trials, self.budget, self.rows, self.counts = trials, budget, rows, counts
        self.engine, self._guided = trials.engine, budget.search == "guided"
        self._scenes, self._frames = self.engine.anchors.locate(rows)
        playing = trials.begin(rows)
        self._ratings = self.engine.adversary_slots.ratings(playing).cpu().numpy()
        self._before = trials.planner(playing, trials.steps)
        before, nobody = self._before, torch.full((len(rows),), -1, device=self.engine.device)
        wanted = (before.blamed & (before.steps <= trials.last_step))[: len(rows)]
        self._keepable = trials.expert(rows, nobody, before.actions[: len(rows)], wanted).escaped.cpu().numpy()
        self.searches = [self._scene_search(scene) for scene in np.unique(self._scenes).tolist()]

    def run(self) -> None:
        if self.engine.adversary is not None:
            return self._play_policy()
        with progress("Searching", "scene", total=len(self.searches), miniters=0) as bar:
            while searches := [search for search in self.searches if self._left(search) > 0]:
                bar.update(len(self.searches) - len(searches) - bar.n)
                self._play_round(searches[: self.engine.envs // FEWEST])

    def _scene_search(self, scene: int) -> SceneSearch:
        starts = np.flatnonzero(self._scenes == scene)
        ends, window_in = self._before.end[starts], cache(self.engine.pool.scene_batch.get)  # starts share windows
        targets, kinds = [np.zeros((0, 2), int)], [np.zeros(0, int)]
        for start in starts[ends == HORIZON]:
            agents = np.flatnonzero(np.isfinite(self._ratings[start]))
            targets.append(np.column_stack([np.full_like(agents, start), agents]))
            kinds.append(kinds_of(window_in(self.rows[start, a.SLOT]), self.rows[start, a.FRAME], agents))
        found, rng = np.concatenate(targets), np.random.default_rng([self.budget.seed, scene])
        before = bool(np.isin(ends, [COLLISION, OFF_ROAD]).any()), bool(self._keepable[starts].any())
        return SceneSearch(
            scene, rng, len(starts), *before, found, np.concatenate(kinds), 1 / self._ratings[tuple(found.T)]
        )

    def _left(self, search: SceneSearch) -> int:
        hopeless = search.failed_before or not search.odds.any() or search.barren >= PATIENCE
        return 0 if hopeless else int(min(self.budget.rollouts, search.until)) - search.rollouts

    def _play_round(self, searches: list[SceneSearch]) -> None:
        share = min(self.engine.envs // len(searches), MOST if self._guided else 4 * MOST)
        counts = [min(share, self._left(search)) for search in searches]
        proposed = [
            search.propose(share * DRAFTS if self._guided else count, self._guided)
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
                search.barren = 0 if len(own) else search.barren + 1
            if not len(chosen := np.concatenate(picks)):
                return

        # The expert costs far less than the planner, so it goes first.
        rows, seated = self.rows[starts[chosen]], torch.from_numpy(agents[chosen]).to(self.engine.device)
        escapes = self.trials.expert(rows, seated, actions := drafts.actions[chosen])
        escaped = escapes.escaped[: len(rows)].cpu().numpy()
        played = self.trials.planner(self.trials.begin(rows, escaped), self.trials.last_step, seated, actions)
        for env, number in enumerate(chosen):
            search, target = searches[owners[number]], targets[number]
            search.rollouts += 1
            if escaped[env] and played.blamed[env]:
                self._keep(search, target, played, escapes, env)
            elif escaped[env] and played.danger[env] > 0 and search.odds[target] > 0:
                elites = [*search.elites, (played.danger[env], target, genes[number])]
                search.elites = sorted(elites, key=lambda elite: -elite[0])[:ELITES]

    def _draft(self, starts: np.ndarray, agents: np.ndarray, genes: np.ndarray) -> Drafts:
        places = np.column_stack([self.rows[starts][:, [a.SLOT, a.FRAME]], agents, starts])
        given = (torch.from_numpy(np.ascontiguousarray(each)).to(self.engine.device) for each in (places, genes))
        return draft(self.engine.pool.scene_batch, next(given), next(given), self._before.ego, self.trials.last_step)

    def _play_policy(self) -> None:
        """One rollout from each start, with the agent that an env would choose."""
        engine, count = self.engine, len(self.rows)
        playing = self.trials.begin(self.rows, wanted := self._before.end[:count] == HORIZON)
        agents = engine.adversary_slots.choose(engine.state.episode_specs, playing, 1.0)[:count, 0]
        played = self.trials.planner(playing, self.trials.last_step, agents)
        blamed = played.blamed[:count] & wanted & (agents >= 0).cpu().numpy()
        escapes = self.trials.expert(self.rows, agents, played.actions[:count], blamed)
        for search in (search for search in self.searches if not search.failed_before):
            search.rollouts *= 2
            for target, (start, agent) in enumerate(search.targets):
                if agent == agents[start] and escapes.escaped[start]:
                    self._keep(search, target, played, escapes, start)

    def _keep(self, search: SceneSearch, target: int, played: Played, escapes: Escapes, env: int) -> None:
        """A crash replaces the scene's case if its kind is rarer, or is the same and it is harder."""
        (start, agent), events = search.targets[target], played.events[env]
        kind = KINDS[search.kinds[target]] if events[s.CONTACT_AGENT] == agent else "bystander"
        kind = "off_road" if played.end[env] == OFF_ROAD else kind
        first_found = search.case["rollouts"] if search.case else search.rollouts
        if old := search.case:
            harder = kind == old["kind"] and events[s.CONTACT_MPS] > old["ego_speed_mps"]
            if not harder and self.counts[kind] >= self.counts[old["kind"]] - 1:
                return
            self.counts[old["kind"]] -= 1
        self.counts[kind] += 1
        search.case = {
            "frame": int(self._frames[start]),
            "window": self.engine.pool.spans[self.rows[start, a.WINDOW], 1:].tolist(),
            "agent": int(agent),
            "kind": kind,
            "failure_s": float(played.steps[env] * c.FRAME_S),
            "impact_mps": float(events[s.IMPACT_MPS]),
            "ego_speed_mps": float(events[s.CONTACT_MPS]),
            "rollouts": first_found,
            "script": escapes.script[env].tolist(),
            "escape": escapes.ego[env].tolist(),
        }
        usual = self._guided and self.counts[kind] > USUAL_SHARE * self.counts.total()
        search.until, search.elites = first_found + VARIETY_ROLLOUTS * usual, []
        search.odds[search.kinds == search.kinds[target]] = 0
