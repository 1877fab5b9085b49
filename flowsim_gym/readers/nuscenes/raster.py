"""The raster map that comes with every nuScenes download: one mask of where the road is, without lanes."""

from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import Image

from flowsim_gym.errors import InputError
from flowsim_gym.scenes.atlas import Excerpt

PIXEL_M = 0.1


class Raster:
    """A city's mask, at a byte a pixel and up to 1.2 GB. Importing the devkit has lifted Pillow's limit on that."""

    def __init__(self, file: Path) -> None:
        try:
            with Image.open(file) as self._image:
                self._image.load()
            if self._image.mode != "L":
                raise ValueError(f"its pixels are {self._image.mode}, not grey")
        except (OSError, ValueError, SyntaxError) as error:
            raise InputError(f"{file} is damaged ({error!r:.200}). Download the metadata again.") from error

    def excerpt(self, region: np.ndarray, origin: np.ndarray) -> Excerpt:
        """Return what `Atlas.excerpt` would: the mask's outline to within a pixel, and no lanes."""
        west, south, east, north = (shapely.total_bounds(region) / PIXEL_M).round().astype(int).tolist()
        height = self._image.height  # the devkit has y = 0 at the middle of the row just below the image
        mask = np.asarray(self._image.crop((west, height - north, east, height - south)))
        contours, tree = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings: dict[int, list[np.ndarray]] = {}
        for number, contour in enumerate(contours):  # an outer ring comes before its holes
            pixels, outer = cv2.approxPolyDP(contour, 1.0, True)[:, 0], tree[0, number, 3]
            if len(pixels) > 2 and (outer < 0 or outer in rings):
                ring = (pixels * [1, -1] + [west, north]) * PIXEL_M - origin
                rings.setdefault(number if outer < 0 else outer, []).append(ring)
        areas = [shapely.make_valid(shapely.Polygon(outer, holes)) for outer, *holes in rings.values()]
        # A contour runs through the middles of the outermost pixels.
        return Excerpt({}, [], shapely.buffer(areas, PIXEL_M / 2, join_style="bevel"), np.array([]), [])
