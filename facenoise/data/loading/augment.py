"""Augmentation of a whole batch on its device, so that every loader gives the same views."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.devices import send
from facenoise.errors import require
from facenoise.seeding import uniform_by_id


def to_inputs(pixels: Tensor) -> Tensor:
    """(B, H, W, 3) uint8 RGB to (B, 3, H, W) float in [-1, 1], channels last in memory."""
    return pixels.permute(0, 3, 1, 2).float().sub_(127.5).div_(127.5)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Each amount is the bound of a uniform draw."""

    flip: bool = True
    rotate: float = 0.0  # degrees
    zoom: float = 0.0  # share of the side
    shift: float = 0.0  # share of the side
    colour: float = 0.0  # contrast and brightness, and a quarter as much per channel
    crop: int = 0  # CIFAR's random crop: a shift by whole pixels, with black at the edge

    def __post_init__(self) -> None:
        sound = 0 <= self.rotate <= 180 and all(0 <= value < 1 for value in (self.zoom, self.shift, self.colour))
        require(sound, "data.augment: rotate must be from 0 to 180, and zoom, shift and colour from 0 to under 1.")
        require(0 <= self.crop <= 16, "data.augment.crop must be from 0 to 16 pixels.")
        require(
            not self.crop or not (self.rotate or self.zoom or self.shift),
            "data.augment.crop replaces rotate, zoom and shift.",
        )

    def apply(self, images: Tensor, ids: np.ndarray, seed: int) -> Tensor:
        """`images` is (B, 3, H, W) in [-1, 1]. A sample's view depends on the seed and its id alone."""
        draws = send(2 * uniform_by_id(seed, ids, 10) - 1, images.device)
        side, angle, zoom, right, down, contrast, brightness = draws.T[:7]
        if self.rotate or self.zoom or self.shift:
            angle, zoom = angle * math.radians(self.rotate), 1 + zoom * self.zoom
            mirror = torch.where((side < 0) & self.flip, -1.0, 1.0)
            cos, sin = zoom * angle.cos(), zoom * angle.sin()
            rows = [cos * mirror, -sin, 2 * self.shift * right, sin * mirror, cos, 2 * self.shift * down]
            grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
            images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        elif self.crop:
            images = self._cropped(images, down, right, (side < 0) & self.flip)
        elif self.flip:
            images = torch.where(side[:, None, None, None] < 0, images.flip(3), images)
        if self.colour:
            gain = 1 + self.colour * contrast[:, None]
            offset = self.colour * (brightness[:, None] + draws[:, 7:] / 4)
            images = torch.addcmul(offset[..., None, None], images, gain[..., None, None])
        return images

    def _cropped(self, images: Tensor, down: Tensor, right: Tensor, mirror: Tensor) -> Tensor:
        count, _, side, _ = images.shape
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, *[self.crop] * 4), value=-1)
        top, left = (
            ((draw + 1) * (self.crop + 0.5)).long().clamp(max=2 * self.crop)[:, None] for draw in (down, right)
        )
        along, wide = torch.arange(side, device=images.device), side + 2 * self.crop
        rows = top + along + wide * torch.arange(count, device=images.device)[:, None]
        columns = left + torch.where(mirror[:, None], along.flip(0), along)
        pixels = padded.reshape(-1, 3).index_select(0, (wide * rows[:, :, None] + columns[:, None, :]).flatten())
        return pixels.view(count, side, side, 3).permute(0, 3, 1, 2)
