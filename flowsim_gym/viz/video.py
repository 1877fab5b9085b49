"""Writes pictures as a video."""

import io
from collections.abc import Iterable
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from PIL import Image

from flowsim_gym.files import write_new
from flowsim_gym.viz.frame import SIDE_BY_SIDE_PX
from flowsim_gym.viz.output import check_output

GIF_COLOURS, PHOTOGRAPH_COLOURS = 48, 208


def check_video(path: Path) -> None:
    check_output(path, "video", (".mp4", ".gif"))


def write_video(path: Path, pictures: Iterable[np.ndarray], fps: float) -> None:
    """Write RGB pictures as an H.264 MP4, which is encoded as they come, or as a looping GIF."""
    check_video(path)
    file = io.BytesIO()
    if path.suffix.lower() == ".gif":
        frames = map(_with_palette, pictures)
        next(frames).save(file, "gif", save_all=True, append_images=frames, duration=1000 / fps, loop=0)
    else:
        with imageio.get_writer(file, "mp4", fps=fps, quality=7, ffmpeg_log_level="error") as writer:  # type: ignore[arg-type]
            for picture in pictures:
                writer.append_data(picture)
    write_new(path, file.getvalue())


def _with_palette(picture: np.ndarray) -> Image.Image:
    """Reduce a picture to a GIF's colours. A photograph gets its own, or it would crowd out those of the legend."""
    photograph, drawn = picture[:-SIDE_BY_SIDE_PX], picture[-SIDE_BY_SIDE_PX:]
    reduced = Image.fromarray(drawn).quantize(GIF_COLOURS, Image.Quantize.FASTOCTREE)
    if not len(photograph):
        return reduced
    own = Image.fromarray(photograph).quantize(PHOTOGRAPH_COLOURS, Image.Quantize.FASTOCTREE)
    reduced.putpalette((reduced.getpalette() or []) + (own.getpalette() or []))
    return Image.fromarray(picture).quantize(palette=reduced, dither=Image.Dither.NONE)
