"""Draws episodes, and sees to it that their windows are in the pool."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsim_gym.env import anchors as a
from flowsim_gym.env.settings import horizon_steps
from flowsim_gym.errors import InputError, unknown
from flowsim_gym.sim.kernels import launch

RESET_OPTIONS = ("scene", "frame", "anchor", "horizon_s")


class ResetSampler:
    """Writes into the rows of `draws` (envs, 7) that a mask marks. An env with no seed goes on with its last.

    With `resident`, windows stay on the device, so that `redraw` needs no host.
    """

    def __init__(self, anchors: a.Anchors, horizon_s: Any, resident: bool) -> None:
        self._anchors, self._pool, self._horizon = anchors, anchors.pool, horizon_steps(horizon_s)
        self._resident, self._drawable = resident, None  # type: bool, a.Choices | None

    def draw(self, episode_specs: Tensor, seeds: Sequence[int | None], options: Any, mask: np.ndarray) -> Tensor:
        """As a reset with these options does. It returns the mask as a tensor."""
        steps, scene, frame = self._read({} if options is None else options)
        usual = steps == self._horizon and scene is None and frame is None
        rows = self._usual_rows if usual else self._anchors.select(steps[0], scene, frame)
        if self._resident and seeds[0] is not None and mask.all():
            windows = np.unique(self._usual_rows[:, a.WINDOW])
            self._pool.stock(windows, seeds[0], self._pool.turn_steps_for(len(episode_specs)))
            self._drawable = None
        if self._resident and scene is None and len(resident := self._anchors.drawable(rows)):
            rows, usual = resident, False
        choices = self._usual if usual else self._anchors.choices(rows, steps)
        return self._place(episode_specs, self._draw(episode_specs, seeds, mask, self._anchors.favouring(choices)))

    def draw_at(self, episode_specs: Tensor, seeds: Sequence[int], rows: np.ndarray, mask: np.ndarray) -> Tensor:
        """The same, with each env at its row of the anchors' `rows`."""
        chosen, wanted = (
            self._draw(episode_specs, seeds, mask, self._usual),
            torch.from_numpy(rows).to(episode_specs.device),
        )
        wanted = torch.cat(
            [wanted[:, : a.HORIZON], wanted[:, a.ROOM, None].minimum(episode_specs[:, a.HORIZON, None])], 1
        )
        episode_specs[chosen, : a.KEY] = wanted[chosen]
        return self._place(episode_specs, chosen)

    def redraw(self, episode_specs: Tensor, mask: Tensor) -> None:
        """From the resident windows, without reading anything back from the device."""
        if self._drawable is None:
            self._drawable = self._anchors.choices(self._anchors.drawable(self._usual_rows), self._horizon)
        launch(
            a.draw_episode,
            len(episode_specs),
            episode_specs.device,
            mask,
            self._anchors.favouring(self._drawable),
            episode_specs,
        )

    def tick(self) -> None:
        """Count a step."""
        if self._pool.tick():
            self._drawable = None

    @cached_property
    def _usual_rows(self) -> np.ndarray:
        return self._anchors.select(self._horizon[0])

    @cached_property
    def _usual(self) -> a.Choices:
        return self._anchors.choices(self._usual_rows, self._horizon)

    def _read(self, options: Any) -> tuple[tuple[int, int], Any, Any]:
        """The fewest and most steps, the scene and the frame that a reset's options ask for."""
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
            scene, frame = self._anchors.store.find_token(options["anchor"])
        return steps, scene, frame

    def _draw(self, episode_specs: Tensor, seeds: Sequence[int | None], mask: np.ndarray, choices: a.Choices) -> Tensor:
        chosen = torch.tensor(mask, device=episode_specs.device)
        if seeded := {env: (seed % 2**63, 0) for env, seed in enumerate(seeds) if seed is not None and mask[env]}:
            episode_specs[list(seeded), a.SEED :] = episode_specs.new_tensor(list(seeded.values()))
        launch(a.draw_episode, len(episode_specs), episode_specs.device, chosen, choices, episode_specs)
        return chosen

    def _place(self, episode_specs: Tensor, mask: Tensor) -> Tensor:
        """Give the new episodes their slots, reading any windows that are not resident."""
        rows, new = episode_specs.cpu().numpy(), mask.cpu().numpy()
        busy, hazard_key = set(rows[~new, a.SLOT].tolist()), int(rows[new, a.KEY].sum())
        episode_specs[mask, a.SLOT] = episode_specs.new_tensor(
            self._pool.require(rows[new, a.WINDOW].tolist(), busy, hazard_key)
        )
        return mask
