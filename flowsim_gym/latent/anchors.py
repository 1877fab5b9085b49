"""The logged frames at which episodes may start. What one prediction starts from is a `conditions.Anchor`."""

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.latent.dataset import Dataset
from flowsim_gym.scenes.columns import FRAME_S
from flowsim_gym.scenes.window import MAX_STEPS, WINDOW_ANCHORS
from flowsim_gym.storage.attack_record import attack_record

# An array of anchors has these fields. `frame` counts within the window, and `log_frame` within the scene.
# `room` is how many steps the log and its latents cover from there. `slot` is set by `Pool.resident_anchors`.
ANCHOR = np.dtype([(name, np.int64) for name in ("scene", "log_frame", "window", "frame", "room", "slot")])


class Anchors:
    """Lists each encoded frame at which the ego is on the road and touches nothing, those with the most room first.

    Episodes from them end at least `margin` frames before the log does.
    """

    def __init__(self, dataset: Dataset, margin: int = 0) -> None:
        self._store, self._margin, latents = dataset.store, margin, dataset.latents
        frames = [
            np.flatnonzero(allowed & encoded)
            for allowed, encoded in zip(self._store.anchors, latents.encoded, strict=True)
        ]
        covered = np.concatenate([latents.covered_steps(scene)[own] for scene, own in enumerate(frames)])
        scene, log_frame = np.arange(len(frames)).repeat([len(own) for own in frames]), np.concatenate(frames)
        window = np.searchsorted(dataset.spans[:, 0], scene) + log_frame // WINDOW_ANCHORS
        # In a store of crashes, the adversaries' scripts end at the horizon of the attack.
        attacks = [attack_record(member) for member in dataset.members]
        most = np.array([round(each["settings"]["horizon_s"] / FRAME_S) if each else MAX_STEPS for each in attacks])
        room = np.minimum(covered, self._store.summary.frames[scene] - 1 - margin - log_frame)
        room = room.clip(0, most[dataset.member_of[scene]])
        fields = [scene, log_frame, window, log_frame - dataset.spans[window, 1], room, 0 * room]
        self.all = np.asarray(np.rec.fromarrays(fields, ANCHOR))[np.argsort(-room, kind="stable")]

    def select(self, fewest_steps: int, scene: str | int | None = None, frame: int | None = None) -> np.ndarray:
        """Return the anchors that allow so many steps, in one scene and at one frame of its log if those are given."""
        anchors, where = self.all, self._store.label
        if scene is None:  # a horizon that is too long for one of a mixture's stores must not silently leave it out
            for number, member in enumerate(self._store.members):
                self.allowing(anchors[self._store.member_of[anchors["scene"]] == number], fewest_steps, member.label)
        else:
            index = self._store.find(scene)
            anchors, where = anchors[anchors["scene"] == index], f"scene {self._store.names[index]!r}"
        if frame is not None:
            if scene is None:
                raise InputError("The reset option 'frame' needs the option 'scene' too.")
            if not isinstance(frame, int | np.integer) or frame not in anchors["log_frame"]:
                raise InputError(
                    f"No episode can start at frame {frame!r} of {where}: it is not in the split or not encoded, "
                    f"or the ego is in contact or off the road there. "
                    f"Choose from {sorted(anchors['log_frame'].tolist())}."
                )
            anchors, where = anchors[anchors["log_frame"] == frame], f"frame {frame} of {where}"
        return self.allowing(anchors, fewest_steps, where)

    def allowing(self, anchors: np.ndarray, fewest_steps: int, where: str) -> np.ndarray:
        """Return those of some anchors that allow so many steps, or say why there are none `where` they are."""
        if not len(anchors):
            raise InputError(
                f"No episode can start in {where}: at each frame, the ego is in contact or off the road, or there is "
                "no latent. Choose other scenes."
            )
        if anchors["room"][0] < fewest_steps:
            raise InputError(
                f"A horizon of {fewest_steps * FRAME_S:g} s is too long for {where}, whose log and latents "
                f"cover at most {anchors['room'][0] * FRAME_S:g} s"
                + (f" besides the {self._margin * FRAME_S:g} s that the reward looks ahead" if self._margin else "")
                + ". Choose a shorter horizon_s."
            )
        return anchors[: np.count_nonzero(anchors["room"] >= fewest_steps)]
