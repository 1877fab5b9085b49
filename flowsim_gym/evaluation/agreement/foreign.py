"""Latents that were made elsewhere, such as by encoding rendered images, as a folder of NumPy files.

A scene's folder has its name, or else "#" and its index, since not every name can be a folder's.
"""

import os
import re
from pathlib import Path

import numpy as np

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.store import Store

LAYOUT = "SCENE/FRAME.npy, or SCENE/ANCHOR-FRAME.npy for one that was predicted from an anchor"


class ForeignLatents:
    def __init__(self, folder: str | os.PathLike[str], store: Store, shape: tuple[int, int, int]) -> None:
        self.name, self._shape, root = str(folder), shape, Path(folder).expanduser()
        self._paths: dict[tuple[int, int | None, int], Path] = {}
        for path in sorted([*root.glob("[!.]*.npy"), *root.glob("[!.]*/**/[!.]*.npy")]):  # `rglob` skips linked scenes
            named, scene = re.fullmatch(r"(?:(\d+)-)?(\d+)", path.stem), path.parent.relative_to(root).as_posix()
            if not named or scene == ".":
                raise InputError(f"{path} is not named as a latent. Name it {LAYOUT}.")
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
                raise InputError(f"{path} names an anchor past its scene's end. Name it {LAYOUT}.")
            if (other := self._paths.setdefault((index, anchor, frame), path)) != path:  # type: ignore[arg-type]
                raise InputError(f"{other} and {path} are of the same frame. Remove one.")
        if not self._paths:
            raise InputError(f"The folder {folder} has no latents. Save each as {LAYOUT}.")

    def has(self, scenes: np.ndarray, anchors: np.ndarray, steps: int) -> np.ndarray:
        """Whether there is a latent `steps` after each anchor, a frame of its scene's log."""
        return np.array([path is not None for path in self._find(scenes, anchors, steps)])

    def read(self, scenes: np.ndarray, anchors: np.ndarray, steps: int) -> np.ndarray:
        """Zero where there is none. (anchors, C, H, W)"""
        latents = np.zeros((len(scenes), *self._shape), np.float32)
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
        try:
            latent = np.lib.format.open_memmap(path, "r")
        except Exception as error:  # a damaged header can raise anything
            raise InputError(f"{path} is damaged or is not an array ({error}). Write it with numpy.save.") from error
        if latent.shape not in (self._shape, (1, *self._shape)) or latent.dtype.kind != "f":
            raise InputError(f"{path} holds {latent.dtype} {latent.shape}. Save floats of shape {self._shape}.")
        if not (np.abs(latent) <= np.finfo(np.float16).max).all():  # as for stored latents
            raise InputError(f"{path} holds NaN, infinity or huge values. Make it again, or remove it.")
        return latent
