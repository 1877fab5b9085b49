"""What episodes and training pairs are drawn from: numbered windows of logs, with one encoder's latents."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from flowsim_gym.planners.base import Planner, latent_space
from flowsim_gym.planners.calibration import calibration
from flowsim_gym.planners.encoding import open_latents
from flowsim_gym.scenes.hazards import with_hazards
from flowsim_gym.scenes.window import Window, cut_window, window_spans
from flowsim_gym.storage.latents import Latents
from flowsim_gym.world.opening import Scenes, open_scenes


class LoadedWindow(NamedTuple):
    window: Window
    latents: np.ndarray  # those that it has, if they were asked for
    encoded: np.ndarray  # (frames,), bool: which frames have one
    cameras: np.ndarray  # as `calibration` gives them


class Dataset:
    """Cuts the scenes of stored, edited or mixed stores into windows, and loads them with their latents.

    Each window also gets the calibration of the named `cameras`, its scene's `edits` unless that is False, and
    `hazards` random road users a minute, which are new at each loading.
    """

    def __init__(self, latents: Latents, cameras: Sequence[str] = (), edits: bool = True, hazards: float = 0.0) -> None:
        self.store, self.latents = latents.store, latents
        self.cameras, self.edits, self.hazards = cameras, edits, hazards
        spans = [(scene, *span) for scene, mask in enumerate(latents.encoded) for span in window_spans(len(mask))]
        self.spans = np.array(spans)  # (windows, 3): the scene, the first frame and the end of each
        self.members, self.weights, self.member_of = self.store.members, self.store.weights, self.store.member_of

    def interleaved(self, scenes: np.ndarray) -> np.ndarray:
        """Return an order of items from these scenes in which the members take turns, as often as their weights say.

        However many are taken from its start, each member has its share of them, unless it has run out of items.
        The first few are one of each member. The items of one member keep their order.
        """
        members, turns = self.member_of[scenes], np.zeros(len(scenes))
        for member, weight in enumerate(self.weights):
            turns[members == member] = np.arange(np.count_nonzero(members == member)) / weight
        return turns.argsort(kind="stable")

    def load(self, windows: Sequence[int] | np.ndarray, key: int, with_latents: bool = True) -> list[LoadedWindow]:
        """Read these windows from disk. `key` seeds their hazards."""
        loaded, read_scene = [], lru_cache(1)(self.store.__getitem__)
        for number, (scene, start, stop) in zip(windows, self.spans[windows].tolist(), strict=True):
            window = cut_window(read_scene(scene), start, stop, self.edits)
            if self.hazards:
                window = with_hazards(window, self.hazards, np.random.default_rng([key, number]))
            encoded = self.latents.encoded[scene][start:stop]
            latents = self.latents.read(scene, start, stop)[encoded] if with_latents else np.zeros(0)
            # A log that lacks one of the cameras has no latents either, and no episode is played in it.
            cameras = calibration(read_scene(scene), self.cameras if encoded.any() else ())
            loaded.append(LoadedWindow(window, latents, encoded, cameras))
        return loaded


def open_dataset(scenes: Scenes, planner: Planner, device: torch.device, hazards: float = 0.0) -> Dataset:
    """Return the scenes with the planner's latents, which are checked against its encoder on `device`."""
    return Dataset(open_latents(open_scenes(scenes), planner, device), latent_space(planner).cameras, hazards=hazards)
