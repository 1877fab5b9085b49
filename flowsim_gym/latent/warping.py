"""Moves an anchor's latent to the ego's present pose, as far as geometry alone can."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsim_gym.latent.conditions import Conditions
from flowsim_gym.planners.latent_spec import Grid, Part, Tokens, Views

# Image features have no depth, so each is taken to lie on the ground, on a wall beside the ego, or far away.
WALL_M, FAR_M = 12.0, 100.0
NEAREST_M = 0.1  # a point nearer than this to a camera's plane is not in its image


class Warp(nn.Module):
    """Moves one part of a latent, given as an image (envs, C, H, W). This base class leaves it where it is."""

    def forward(self, image: Tensor, conditions: Conditions) -> Tensor:
        return image

    def with_coverage(self, image: Tensor, conditions: Conditions) -> Tensor:
        """Also return how much of each cell the anchor saw, as a last channel. (envs, C + 1, H, W)"""
        return self(functional.pad(image, (0, 0, 0, 0, 0, 1), value=1.0), conditions)


class PlanarWarp(Warp):
    """Shifts and turns a top-down grid. What the anchor did not cover is zero."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self._centre_m = sum(grid.x_m) / 2, sum(grid.y_m) / 2
        self._reach_m = (grid.x_m[1] - grid.x_m[0]) / 2, (grid.y_m[1] - grid.y_m[0]) / 2

    def forward(self, image: Tensor, conditions: Conditions) -> Tensor:
        (x, y, cos, sin), (ahead_m, left_m), (x_m, y_m) = conditions.ego[:, :4].unbind(1), self._centre_m, self._reach_m
        if ahead_m or left_m:
            x, y = x + ahead_m * (cos - 1) - left_m * sin, y + ahead_m * sin + left_m * (cos - 1)
        # grid_sample wants columns (our y) before rows (our x).
        matrix = torch.stack([cos, sin * (x_m / y_m), y / y_m, sin * -(y_m / x_m), cos, x / x_m], 1).view(-1, 2, 3)
        with torch.autocast(image.device.type, enabled=False):  # bfloat16 cannot tell the cells of a large grid apart
            grid = functional.affine_grid(matrix, list(image.shape), align_corners=False)
            return functional.grid_sample(image, grid, align_corners=False)


class Reprojection(Warp):
    """Looks up each cell of each view where the anchor's cameras saw the same point.

    A cell prefers its own camera. Where no camera saw its point, it takes the nearest cell of its own.
    """

    cameras: Tensor
    centres: Tensor
    middles: Tensor
    reaches: Tensor
    own: Tensor

    def __init__(self, views: Views, cameras: Sequence[str]) -> None:
        super().__init__()
        self._views, crops = views, np.array(views.crops)
        middles, reaches = (crops[:, 2:] + crops[:, :2]) / 2, (crops[:, 2:] - crops[:, :2]) / 2
        cells = np.stack(np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in (views.columns, views.rows))), -1)
        centres = middles[:, None] + reaches[:, None] * cells.reshape(-1, 2)  # in shares of each image
        constants = {
            "cameras": torch.tensor([cameras.index(name) for name in views.cameras]),
            "centres": functional.pad(torch.tensor(centres).float(), (0, 1), value=1.0),
            "middles": torch.tensor(middles).float(),
            "reaches": torch.tensor(reaches).float(),
            "own": torch.eye(len(crops), dtype=torch.bool)[:, None],
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, image: Tensor, conditions: Conditions) -> Tensor:
        return self._sample(image, conditions)[0]

    def with_coverage(self, image: Tensor, conditions: Conditions) -> Tensor:
        return torch.cat(self._sample(image, conditions), 1)

    def _sample(self, image: Tensor, conditions: Conditions) -> tuple[Tensor, Tensor]:
        count, rows, columns = len(self.cameras), self._views.rows, self._views.columns
        with torch.autocast(image.device.type, enabled=False):
            image_from_ego, ego_from_image = conditions.cameras.index_select(1, self.cameras).unbind(2)
            points = self._points_at_anchor(ego_from_image, conditions.ego)
            # Each is (envs, camera now, cells, camera at the anchor, ...).
            projected = torch.einsum("ekij,ecnj->ecnki", image_from_ego, functional.pad(points, (0, 1), value=1.0))
            places = (projected[..., :2] / projected[..., 2:].clamp(min=NEAREST_M) - self.middles) / self.reaches
            off_centre = places.abs().amax(-1)
            seen = (off_centre <= 1) & (projected[..., 2] > NEAREST_M)
            cost = torch.where(self.own, torch.where(seen, -1.0, 2.0), off_centre.masked_fill(~seen, 3.0))
            camera = cost.argmin(-1, keepdim=True)
            across, down = places.gather(3, camera[..., None].expand(-1, -1, -1, 1, 2)).unbind(-1)
            # The views lie side by side in one image, and no sample may mix two of them.
            across = (across.clamp(1 / columns - 1, 1 - 1 / columns) + 2 * camera + 1) / count - 1
            found = torch.cat([across, down, seen.any(-1, keepdim=True)], -1)
            found = found.view(-1, count, rows, columns, 3).transpose(1, 2).flatten(2, 3)
            moved = functional.grid_sample(image, found[..., :2], padding_mode="border", align_corners=False)
        return moved, found[:, None, ..., 2]

    def _points_at_anchor(self, ego_from_image: Tensor, change: Tensor) -> Tensor:
        """Return the point that each cell is taken to show, in the anchor's ego frame. (envs, cameras, cells, 3)"""
        rays, eye = self.centres @ ego_from_image[..., :3].mT, ego_from_image[:, :, None, :, 3]
        nearness = torch.stack(
            [
                -rays[..., 2] / eye[..., 2].clamp(min=NEAREST_M),
                rays[..., 1] / (WALL_M - eye[..., 1]),
                -rays[..., 1] / (WALL_M + eye[..., 1]),
                rays.norm(dim=-1) / FAR_M,
            ]
        )
        ahead, left, up = (eye + rays / nearness.amax(0)[..., None]).unbind(-1)
        x, y, cos, sin = change[:, :4, None, None].unbind(1)
        return torch.stack([x + cos * ahead - sin * left, y + sin * ahead + cos * left, up], -1)


def warp_for(part: Part, cameras: Sequence[str] = ()) -> Warp:
    """Return what moves `part` with the ego. `cameras` are those whose calibration the conditions list."""
    match part:
        case Grid():
            return PlanarWarp(part)
        case Views():
            return Reprojection(part, cameras)
        case Tokens():
            return Warp()
