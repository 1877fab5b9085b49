"""The view of a store that holds the frames between its 0.5 s ticks too."""

import hashlib
import zlib
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from flowsim_gym.scenes.full_rate import phase_scene
from flowsim_gym.scenes.scene import Scene
from flowsim_gym.storage.shard import Index
from flowsim_gym.storage.store import Store
from flowsim_gym.storage.view import StoreView

ALL_FRAMES = "all_frames"  # the folder for the latents of a store's phases


class PhaseStore(StoreView):
    """A view of a store in which each log that has frames between its ticks is replaced by its phases.

    A phase is a sequence of recorded frames at about 2 Hz, with their own poses, boxes and sensor files. Together the
    phases hold every recorded frame, up to about 10 Hz. The view has its own latents, and is never written or edited.
    """

    def __init__(self, parent: Store) -> None:
        self.parent, index = parent, parent.summary
        counts = index.phases.clip(1).tolist()  # a scene without phases stands for itself
        self._phases = phases = [(scene, phase) for scene, count in enumerate(counts) for phase in range(count)]
        scenes = [scene for scene, _ in phases]
        super().__init__([parent], [(0, scene) for scene in scenes])
        self.path, self.label, self.recipe, self.files = parent.path, parent.label, parent.recipe, parent.files
        self.identity = hashlib.sha256(f"{parent.identity} {ALL_FRAMES}".encode()).hexdigest()
        self.names = [parent.names[scene] + f"#phase-{phase}" * bool(index.phases[scene]) for scene, phase in phases]
        sizes = (sum(counts[shard.start : shard.stop]) for shard in parent.shards)
        self.shards = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

        of_phases = iter(np.split(index.phase_anchors, index.phase_lengths.cumsum()))
        anchors = [next(of_phases) if index.phases[scene] else parent.anchors[scene] for scene in scenes]
        checksums = [zlib.crc32(f"{index.checksums[scene]} {phase}".encode()) for scene, phase in phases]
        self.summary = Index(
            frames=np.array([len(each) for each in anchors], np.int64),
            anchors=np.concatenate(anchors),
            named=np.zeros(sum(map(len, anchors)), bool),
            tokens=index.tokens[:0],
            edited=index.edited[scenes],
            window_bytes=index.window_bytes[scenes],  # near enough for a pool's budget
            checksums=np.array(checksums, np.int64),
            mapped=index.mapped[scenes],
            phases=np.zeros(len(scenes), np.int64),
            phase_lengths=index.phase_lengths[:0],
            phase_anchors=index.phase_anchors[:0],
        )

    def __getitem__(self, index: int) -> Scene:  # type: ignore[override]
        number, phase = self._phases[index]
        scene = self.parent[number]
        return phase_scene(scene, phase, self.names[index]) if self.parent.summary.phases[number] else scene

    def latents_folder(self, fingerprint: str) -> Path:
        """Return a folder inside that of the parent's latents, so that deleting those deletes these too."""
        return self.parent.latents_folder(fingerprint) / ALL_FRAMES
