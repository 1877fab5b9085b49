"""Writes pictures as a video."""

import io
from collections.abc import Iterable
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from PIL import Image

from flowsim_gym.files import write_new
from flowsim_gym.viz.output import check_output

GIF_COLOURS = 48


def check_video(path: Path) -> None:
    check_output(path, "video", (".mp4", ".gif"))


def write_video(path: Path, pictures: Iterable[np.ndarray], fps: float) -> None:
    """Write RGB pictures as an H.264 MP4, which is encoded as they come, or as a looping GIF."""
    check_video(path)
    file = io.BytesIO()
    if path.suffix.lower() == ".gif":
        frames = (Image.fromarray(picture).quantize(GIF_COLOURS, Image.Quantize.FASTOCTREE) for picture in pictures)
        next(frames).save(file, "gif", save_all=True, append_images=frames, duration=1000 / fps, loop=0)
    else:
        with imageio.get_writer(file, "mp4", fps=fps, quality=7, ffmpeg_log_level="error") as writer:  # type: ignore[arg-type]
            for picture in pictures:
                writer.append_data(picture)
    write_new(path, file.getvalue())
