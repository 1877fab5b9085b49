"""Draws each new episode's anchor and horizon from its env's seed, and sees to it that its window is in the pool."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env.failure_rates import FailureRates
from flowsim_gym.env.settings import horizon_steps
from flowsim_gym.env.state import EpisodeSpecs
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.latent.anchors import Anchors
from flowsim_gym.latent.pool import Pool
from flowsim_gym.scenes.window import MAX_STEPS
from flowsim_gym.sim.kernels import Array, brief, inlined, launch
from flowsim_gym.sim.noise import mix, uniform

RESET_OPTIONS = ("scene", "frame", "anchor", "horizon_s")


class Choices(NamedTuple):
    """Anchors to draw from, store by store. Each store's roomiest come first, so those that allow a horizon lead."""

    window: Any  # (anchors,)
    slot: Any
    frame: Any
    odds: Any  # (anchors,), summed from the first; or (0,) where all of a store's are equally likely
    store_odds: Any  # (stores,), summed from the first
    first: Any  # (stores,), where each one's anchors begin
    allowing: Any  # (stores, MAX_STEPS + 1), how many of them allow each horizon
    most_steps: Any  # (stores,)
    fewest_steps: int


class ResetSampler:
    """Writes new episodes into the rows of `EpisodeSpecs` that a mask marks. An env with no seed goes on with its last.

    With `resident`, windows stay on the device, so that `redraw` needs no host.
    """

    def __init__(
        self, anchors: Anchors, pool: Pool, rates: FailureRates, horizon: tuple[int, int], resident: bool
    ) -> None:
        self._anchors, self._pool, self._rates, self._horizon, self._resident = anchors, pool, rates, horizon, resident
        self._in_pool: Choices | None = None

    def draw(self, specs: EpisodeSpecs, seeds: Sequence[int | None], options: Any, mask: np.ndarray) -> Tensor:
        """Draw as a reset with these options does, and return the mask as a tensor."""
        steps, scene, frame = self._read({} if options is None else options)
        usual = steps == self._horizon and scene is None and frame is None
        anchors = self._usual_anchors if usual else self._anchors.select(steps[0], scene, frame)
        if self._resident and seeds[0] is not None and mask.all():
            self._pool.stock(np.unique(self._usual_anchors["window"]), seeds[0], self._pool.turn_steps_for(len(mask)))
            self._in_pool = None
        if self._resident and scene is None and len(resident := self._pool.resident_anchors(anchors)):
            anchors, usual = resident, False
        choices = self._usual if usual else self._choices(anchors, steps)
        return self._place(specs, self._draw(specs, seeds, mask, self._favouring(choices)))

    def draw_at(self, specs: EpisodeSpecs, seeds: Sequence[int], anchors: np.ndarray, mask: np.ndarray) -> Tensor:
        """Start each env of the mask at its own anchor, and return the mask as a tensor."""
        chosen = self._draw(specs, seeds, mask, self._usual)
        window, frame, room = (self._tensor(anchors[field][mask]) for field in ("window", "frame", "room"))
        specs.window[chosen], specs.first_frame[chosen] = window, frame
        specs.horizon[chosen] = specs.horizon[chosen].minimum(room)
        return self._place(specs, chosen)

    def redraw(self, specs: EpisodeSpecs, mask: Tensor) -> None:
        """Draw from the windows that are in the pool, without reading anything back from the device."""
        if self._in_pool is None:
            self._in_pool = self._choices(self._pool.resident_anchors(self._usual_anchors), self._horizon)
        launch(draw_episode, len(mask), mask.device, mask, self._favouring(self._in_pool), specs)

    def tick(self) -> None:
        """Count a step, after which the pool may hold other windows."""
        if self._pool.tick():
            self._in_pool = None

    @cached_property
    def _usual_anchors(self) -> np.ndarray:
        return self._anchors.select(self._horizon[0])

    @cached_property
    def _usual(self) -> Choices:
        return self._choices(self._usual_anchors, self._horizon)

    def _choices(self, anchors: np.ndarray, steps: tuple[int, int]) -> Choices:
        member = self._pool.dataset.member_of[anchors["scene"]]
        anchors = anchors[member.argsort(kind="stable")]
        members, first = np.unique(np.sort(member), return_index=True)
        counts = [np.bincount(rooms, minlength=MAX_STEPS + 1) for rooms in np.split(anchors["room"], first[1:])]
        allowing, most_steps = np.cumsum(np.flip(counts, 1), 1)[:, ::-1], anchors["room"][first].clip(max=steps[1])
        arrays = [anchors["window"], anchors["slot"], anchors["frame"], np.zeros(0)]
        arrays += [self._pool.dataset.weights[members].cumsum(), first, allowing, most_steps]
        return Choices._make([*map(self._tensor, arrays), steps[0]])

    def _favouring(self, choices: Choices) -> Choices:
        if not self._rates.favour:
            return choices
        return choices._replace(odds=self._rates.odds(choices.window, choices.frame).cumsum(0))

    def _read(self, options: Any) -> tuple[tuple[int, int], Any, Any]:
        """Return the fewest and most steps, the scene and the frame that a reset's options ask for."""
        if not isinstance(options, Mapping):
            raise InputError(f"options must be a dict with any of {', '.join(RESET_OPTIONS)}, not {options!r}.")
        for key in options:
            if key not in RESET_OPTIONS:
                raise unknown("reset option", key, RESET_OPTIONS)
        steps = horizon_steps(options["horizon_s"]) if options.get("horizon_s") is not None else self._horizon
        scene, frame = options.get("scene"), options.get("frame")
        if options.get("anchor") is not None:
            if scene is not None or frame is not None:
                raise InputError("The reset option 'anchor' names a scene and a frame. Leave those options out.")
            scene, frame = self._pool.dataset.store.find_token(options["anchor"])
        return steps, scene, frame

    def _draw(self, specs: EpisodeSpecs, seeds: Sequence[int | None], mask: np.ndarray, choices: Choices) -> Tensor:
        chosen = self._tensor(mask)
        if seeded := {env: seed % 2**63 for env, seed in enumerate(seeds) if seed is not None and mask[env]}:
            specs.seed[list(seeded)], specs.begun[list(seeded)] = specs.seed.new_tensor(list(seeded.values())), 0
        launch(draw_episode, len(mask), chosen.device, chosen, choices, specs)
        return chosen

    def _place(self, specs: EpisodeSpecs, mask: Tensor) -> Tensor:
        """Give the new episodes their slots, reading any windows that are not in the pool."""
        new, window, slot, key = (each.cpu().numpy() for each in (mask, specs.window, specs.slot, specs.key))
        slots = self._pool.require(window[new].tolist(), busy=set(slot[~new].tolist()), key=int(key[new].sum()))
        specs.slot[mask] = specs.slot.new_tensor(slots)
        return mask

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self._pool.device)


@brief
def draw_episode(env: int, mask: Array, choices: Choices, specs: EpisodeSpecs) -> None:
    """Draw a store by its weight, a horizon uniformly, and then an anchor that allows that horizon, by its odds."""
    if not mask[env]:
        return
    key = mix(mix(mix(0, specs.seed[env] >> 32), specs.seed[env]), specs.begun[env])
    store = _draw_by_odds(choices.store_odds, 0, len(choices.store_odds), uniform(key, 1))
    horizon = choices.fewest_steps + mix(key, -1) % (choices.most_steps[store] - choices.fewest_steps + 1)
    first, count = choices.first[store], choices.allowing[store, horizon]
    row = (
        _draw_by_odds(choices.odds, first, count, uniform(key, -2))
        if len(choices.odds)
        else first + mix(key, -2) % count
    )
    specs.window[env], specs.slot[env], specs.first_frame[env] = (
        choices.window[row],
        choices.slot[row],
        choices.frame[row],
    )
    specs.horizon[env], specs.key[env] = horizon, key
    specs.begun[env] += 1


@inlined
def _draw_by_odds(summed_odds: Array, first: int, count: int, chance: float) -> int:
    """Return one of `count` rows from `first` on, given a `chance` from 0 to 1."""
    low, high, before = first, first + count - 1, summed_odds[first - 1] if first else 0.0
    drawn = before + chance * (summed_odds[high] - before)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if summed_odds[middle] <= drawn else (low, middle)
    return low
