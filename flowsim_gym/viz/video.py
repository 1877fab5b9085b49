"""Writes pictures as a video."""

from collections.abc import Sequence
from pathlib import Path

import imageio.v3 as imageio
import numpy as np

from flowsim_gym.files import write_atomically


def write_video(path: Path, pictures: Sequence[np.ndarray], fps: float) -> None:
    """An H.264 MP4 of RGB pictures."""
    write_atomically(
        path,
        imageio.imwrite("<bytes>", np.stack(pictures), extension=".mp4", fps=fps, quality=7, ffmpeg_log_level="error"),
    )
