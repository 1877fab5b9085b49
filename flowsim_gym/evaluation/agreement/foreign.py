"""Latents that were made elsewhere, such as by encoding rendered images, as a folder of NumPy files.

A scene's folder has its name, or else "#" and its index, since not every name can be a folder's. A latent is an
.npy file, or an .npz file with an array for each part if the planner declares a dict.
"""

import os
import re
from pathlib import Path

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.planners.latent_spec import LatentSpace
from flowsim_gym.storage.store import Store

LAYOUT = "SCENE/FRAME.npy, or SCENE/ANCHOR-FRAME.npy for one that was predicted from an anchor"


class ForeignLatents:
    def __init__(self, folder: str | os.PathLike[str], store: Store, space: LatentSpace) -> None:
        self.name, self._space, root = str(folder), space, Path(folder).expanduser()
        suffix = ".npz" if space.named else ".npy"
        layout = LAYOUT.replace(".npy", suffix)
        self._paths: dict[tuple[int, int | None, int], Path] = {}
        # `rglob` would skip scenes that are links.
        for path in sorted([*root.glob(f"[!.]*{suffix}"), *root.glob(f"[!.]*/**/[!.]*{suffix}")]):
            named, scene = re.fullmatch(r"(?:(\d+)-)?(\d+)", path.stem), path.parent.relative_to(root).as_posix()
            if not named or scene == ".":
                raise InputError(f"{path} is not named as a latent. Name it {layout}.")
            try:
                index = store.find(
                    int(scene[1:]) if re.fullmatch(r"#\d+", scene) and scene not in store.names else scene
                )
            except InputError as error:
                raise InputError(f"{path} is of no scene in {store.label}. {error}") from error
            anchor, frame = named[1] and int(named[1]), int(named[2])
            if frame >= (frames := len(store.anchors[index])):
                raise InputError(f"{path} is past its scene's end. Number the frames from 0 to {frames - 1}, at 2 Hz.")
            if isinstance(anchor, int) and anchor >= frames:
                raise InputError(f"{path} names an anchor past its scene's end. Name it {layout}.")
            if (other := self._paths.setdefault((index, anchor, frame), path)) != path:  # type: ignore[arg-type]
                raise InputError(f"{other} and {path} are of the same frame. Remove one.")
        if not self._paths:
            raise InputError(f"The folder {folder} has no latents. Save each as {layout}.")

    def has(self, scenes: np.ndarray, anchors: np.ndarray, steps: int) -> np.ndarray:
        """Return whether there is a latent `steps` after each anchor, a frame of its scene's log."""
        return np.array([path is not None for path in self._find(scenes, anchors, steps)])

    def read(self, scenes: np.ndarray, anchors: np.ndarray, steps: int) -> np.ndarray:
        """Return the packed latents `steps` after each anchor, with zeros where there is none."""
        latents = np.zeros((len(scenes), *self._space.shape), np.float32)
        for latent, path in zip(latents, self._find(scenes, anchors, steps), strict=True):
            if path is not None:
                latent[:] = self._load(path)
        return latents

    def _find(self, scenes: np.ndarray, anchors: np.ndarray, steps: int) -> list[Path | None]:
        return [
            self._paths.get((scene, anchor, anchor + steps)) or self._paths.get((scene, None, anchor + steps))
            for scene, anchor in zip(scenes.tolist(), anchors.tolist(), strict=True)
        ]

    def _load(self, path: Path) -> np.ndarray:
        space = self._space
        try:
            parts = (
                dict(np.load(path)) if space.named else dict.fromkeys(space.parts, np.lib.format.open_memmap(path, "r"))
            )
        except Exception as error:  # a damaged header can raise anything
            writer = "numpy.savez" if space.named else "numpy.save"
            raise InputError(f"{path} is damaged or is not an array ({error}). Write it with {writer}.") from error
        for name, part in space.parts.items():
            latent, what = parts.get(name, np.zeros(0)), f"{path}[{name!r}]" if space.named else path
            if latent.shape not in (part.shape, (1, *part.shape)) or latent.dtype.kind != "f":
                raise InputError(f"{what} holds {latent.dtype} {latent.shape}. Save floats of shape {part.shape}.")
            if not (np.abs(latent) <= np.finfo(np.float16).max).all():  # as for stored latents
                raise InputError(f"{what} holds NaN, infinity or huge values. Make it again, or remove it.")
        return np.concatenate([parts[name].ravel() for name in space.parts]).reshape(space.shape)
