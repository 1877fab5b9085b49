"""Finds a camera's image for each frame of a drive, in a folder of files that are named by their frames."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from flowsim_gym.errors import InputError, MissingError
from flowsim_gym.readers.csv.calibration import CAMERAS
from flowsim_gym.scenes.cameras import Camera
from flowsim_gym.scenes.sensors import names_in

IMAGE_NAME = re.compile(r"([0-9]+)(\.(?:jpe?g|png))", re.IGNORECASE)


class Naming(NamedTuple):
    """How a camera's files are named. It stays the same when a missing image arrives under the usual name."""

    digits: int
    suffix: str
    exceptions: dict[int, str]  # by frame

    def of(self, frame: int) -> str:
        return self.exceptions.get(frame) or f"{frame:0{self.digits}d}{self.suffix}"


def image_files(
    folder: Path, root: Path, cameras: Mapping[str, Camera], frames: Sequence[int]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return each camera's file at each frame as a path from `root`, and remarks on missing and unused images."""
    sensor_files, remarks = {}, []
    for camera, calibration in cameras.items():
        if not (images := images_in(folder / camera)):
            raise MissingError(
                f"{folder / camera} has no images with names such as {frames[0]}.jpg or {frames[0]:04d}.png. "
                f"Put them there, or remove the camera {camera!r} from {CAMERAS}."
            )
        _check_images(folder / camera, images, frames, calibration.width, calibration.height)
        naming, within = naming_of(images), (folder / camera).relative_to(root).as_posix()
        sensor_files[camera] = [f"{within}/{naming.of(frame)}" for frame in frames]
        if lacking := [frame for frame in frames if frame not in images]:
            remarks.append(
                f"When it was converted, {len(lacking)} of the {len(frames)} images of {camera} were missing, "
                f"such as {naming.of(lacking[0])}."
            )
    remarks += [f"{other}/ is not read, as no {CAMERAS} names it." for other in _other_image_folders(folder, cameras)]
    return sensor_files, remarks


def images_in(folder: Path) -> dict[int, str]:
    """Return the name of each frame's image. Hidden files and files with other names are passed over."""
    images: dict[int, str] = {}
    for match in filter(None, map(IMAGE_NAME.fullmatch, sorted(names_in(folder)))):
        if (other := images.setdefault(int(match[1]), match[0])) != match[0]:
            raise InputError(f"{folder} has two images of frame {int(match[1])}, {other} and {match[0]}. Remove one.")
    return images


def naming_of(images: dict[int, str]) -> Naming:
    parts = [name.partition(".") for name in images.values()]
    digits = max((len(stem) for stem, _, _ in parts if stem.startswith("0")), default=1)
    usual = Naming(digits, "." + Counter(suffix for *_, suffix in parts).most_common(1)[0][0], {})
    return usual._replace(exceptions={frame: name for frame, name in images.items() if name != usual.of(frame)})


def _check_images(folder: Path, images: dict[int, str], frames: Sequence[int], width: int, height: int) -> None:
    """Refuse images that are numbered differently from the frames, or that the calibration does not describe."""
    numbers = sorted(images)
    shifts = {number - frame for number, frame in zip(numbers, frames, strict=False)}
    if images.keys().isdisjoint(frames) or (len(numbers) == len(frames) and len(shifts) == 1 and shifts != {0}):
        raise InputError(
            f"The images in {folder} are numbered {numbers[0]} to {numbers[-1]}, but the frames in ego.csv are "
            f"{frames[0]} to {frames[-1]}. Name each image by its frame."
        )
    for path in (folder / images[frame] for frame in frames if frame in images):
        try:
            with Image.open(path) as image:  # which reads only the header
                size = image.size
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as an image ({error}). Replace it, or delete it.") from error
        if size != (width, height):
            raise InputError(
                f"{path} has {size[0]} x {size[1]} pixels, but cameras.json gives {width} x {height}. If the images "
                f"were resized, give their new width and height there, and multiply the first row of intrinsics by "
                f"{size[0] / width:.6g} and the second by {size[1] / height:.6g}. If they were cropped, give their new "
                "size, and subtract the left and top margins from the last column."
            )


def _other_image_folders(folder: Path, cameras: Mapping[str, Camera]) -> Iterator[str]:
    for name in sorted(names_in(folder) - cameras.keys()):
        if not name.startswith(".") and any(map(IMAGE_NAME.fullmatch, names_in(folder / name))):
            yield name
