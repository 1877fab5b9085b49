"""Converts between UniAD's frame (at the lidar; x right, y ahead) and ours (at the rear axle; x ahead, y left)."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

LIDAR_AHEAD_M = 0.965  # nuScenes' two cars have it at 0.944 and 0.986 m
SUBSTEPS = 8


def latent_of(bev: Tensor, side: int) -> Tensor:
    """Turn UniAD's BEV (cells, batch, C), whose columns run to the right, into our latent. (batch, C, side, side)"""
    return bev.permute(1, 2, 0).reshape(bev.shape[1], -1, side, side).flip(-1)


def bev_of(latent: Tensor) -> Tensor:
    return latent.flip(-1).flatten(2).permute(2, 0, 1).contiguous()


def points_of(points: Tensor) -> Tensor:
    """Return UniAD's points (..., 2) in our frame."""
    return torch.stack([points[..., 1] + LIDAR_AHEAD_M, -points[..., 0]], -1)


def boxes_of(boxes: Tensor, second_yaw: bool) -> Tensor:
    """Turn UniAD's x, y, z, width, length, height and yaw into our x, y, heading, length and width. (boxes, 5)

    With `second_yaw`, the yaw is as in the SECOND detector: -π/2 less the angle from the x axis.
    """
    heading = (-math.pi / 2 - boxes[:, 6] if second_yaw else boxes[:, 6]) - math.pi / 2
    return torch.cat([points_of(boxes[:, :2]), heading.sin().atan2(heading.cos())[:, None], boxes[:, [4, 3]]], 1)


def lidar_motion(odometry: Tensor) -> tuple[Tensor, Tensor]:
    """Return R (1, 3, 3) and t (1, 3), such that p @ R + t takes p from the present lidar frame to the earlier one."""
    x, y, turn, _ = odometry.tolist()
    cos, sin = math.cos(turn), math.sin(turn)
    rotation = [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]
    translation = [-(y + LIDAR_AHEAD_M * sin), x + LIDAR_AHEAD_M * (cos - 1), 0]
    return odometry.new_tensor([rotation]), odometry.new_tensor([translation])


def plan_of(points: Tensor) -> Tensor:
    """Turn the lidar's planned positions (poses, 2) into poses of the rear axle. (poses, 3)

    The axle trails the lidar and cannot slide sideways, which fixes the heading. Unlike the direction from one point
    to the next, that is steady when the points jitter around a standing car.
    """
    knots = np.append(0, points.double().cpu().numpy() @ [-1j, 1])  # ahead + i left
    slopes, at = np.gradient(knots, edge_order=2)[:, None], np.arange(1, SUBSTEPS + 1) / SUBSTEPS
    curve = knots[:-1, None] + np.diff(knots)[:, None] * at**2 * (3 - 2 * at)
    curve += at * (1 - at) * (slopes[:-1] * (1 - at) - slopes[1:] * at)
    headings = [0.0]
    for move in np.diff(np.append(0, curve)):
        # On a straight piece, the tangent of half the angle between car and path decays exponentially.
        half = np.angle(move * np.exp(-1j * headings[-1])) / 2
        remaining = math.atan2(math.sin(half) * math.exp(-abs(move) / LIDAR_AHEAD_M), math.cos(half))
        headings.append(headings[-1] + 2 * (half - remaining))
    forward = np.exp(1j * np.array(headings[SUBSTEPS::SUBSTEPS]))
    axles = knots[1:] + LIDAR_AHEAD_M * (1 - forward)
    return points.new_tensor(np.stack([axles.real, axles.imag, np.angle(forward)], 1))
