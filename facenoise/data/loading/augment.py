"""Augments a whole batch on its device, so that every loader gives the same views."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.devices import send
from facenoise.errors import require
from facenoise.seeding import derive, uniform_by_id

# Each image needs these random values: mirror, angle, zoom, two shifts, contrast, brightness and three tints.
_DRAWS = 10
# Covering a face needs these values: whether, which shape, two shifts, two sizes, a grey and three tints.
_COVER_DRAWS = 10
_GLASSES_SHARE = 0.7  # The other covers are masks.


def to_inputs(pixels: Tensor) -> Tensor:
    """Convert (B, H, W, 3) uint8 RGB to (B, 3, H, W) float in [-1, 1], in channels-last memory format."""
    return pixels.permute(0, 3, 1, 2).float().sub_(127.5).div_(127.5)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Random changes to each training image. Each amount is the bound of a uniform distribution around 0.

    Attributes:
        flip: Whether half of the images are mirrored.
        rotate: The largest rotation, in degrees.
        zoom: The largest change of scale, as a share of the side.
        shift: The largest shift, as a share of the side.
        colour: The largest change of contrast and of brightness. Each channel's tint changes by up to a quarter of it.
        crop: The largest shift of CIFAR's random crop, in whole pixels. The uncovered edge is black.
        erase: The share of the aligned faces that get the eyes or the mouth painted over, as by sunglasses or a mask.
    """

    flip: bool = True
    rotate: float = 0.0
    zoom: float = 0.0
    shift: float = 0.0
    colour: float = 0.0
    crop: int = 0
    erase: float = 0.0

    def __post_init__(self) -> None:
        sound = 0 <= self.rotate <= 180 and all(0 <= value < 1 for value in (self.zoom, self.shift, self.colour))
        require(sound, "data.augment: rotate must be from 0 to 180, and zoom, shift and colour from 0 to under 1.")
        require(0 <= self.erase <= 1, "data.augment.erase is a share of the images, from 0 to 1.")
        require(0 <= self.crop <= 16, "data.augment.crop must be from 0 to 16 pixels.")
        require(
            not self.crop or not (self.rotate or self.zoom or self.shift),
            "data.augment.crop replaces rotate, zoom and shift.",
        )

    def apply(self, images: Tensor, ids: np.ndarray, seed: int) -> Tensor:
        """Augment (B, 3, H, W) `images` in [-1, 1]. A sample's view depends only on the seed and the sample's id."""
        if self.erase:
            cover_draws = send(uniform_by_id(derive(seed, "erase"), ids, _COVER_DRAWS), images.device)
            images = _covered(images, cover_draws, self.erase)
        draws = send(2 * uniform_by_id(seed, ids, _DRAWS) - 1, images.device)
        side, angle, zoom, right, down, contrast, brightness = draws.T[:7]
        tint = draws[:, 7:]
        mirrored = (side < 0) & self.flip
        if self.rotate or self.zoom or self.shift:
            images = self._warped(images, angle, zoom, down, right, mirrored)
        elif self.crop:
            images = self._cropped(images, down, right, mirrored)
        elif self.flip:
            images = torch.where(mirrored[:, None, None, None], images.flip(3), images)
        if self.colour:
            gain = 1 + self.colour * contrast[:, None]
            offset = self.colour * (brightness[:, None] + tint / 4)
            images = (images * gain[..., None, None]).add_(offset[..., None, None])
        return images

    def _warped(
        self, images: Tensor, angle: Tensor, zoom: Tensor, down: Tensor, right: Tensor, mirrored: Tensor
    ) -> Tensor:
        """Rotate, zoom, shift and mirror the images. Each random draw is (B,), from −1 to 1."""
        radians = angle * math.radians(self.rotate)
        scale = 1 + zoom * self.zoom
        sign = torch.where(mirrored, -1.0, 1.0)
        cos = scale * radians.cos()
        sin = scale * radians.sin()
        x_row = [cos * sign, -sin, 2 * self.shift * right]
        y_row = [sin * sign, cos, 2 * self.shift * down]
        matrices = torch.stack([*x_row, *y_row], 1).view(-1, 2, 3)
        grid = _affine_grid(matrices, *images.shape[2:])
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _cropped(self, images: Tensor, down: Tensor, right: Tensor, mirrored: Tensor) -> Tensor:
        """Shift and mirror the images, by picking every pixel from the padded batch in one indexing operation."""
        count, _, side, _ = images.shape
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, *[self.crop] * 4), value=-1)
        padded_side = side + 2 * self.crop

        def offset(draw: Tensor) -> Tensor:
            return ((draw + 1) * (self.crop + 0.5)).long().clamp(max=2 * self.crop)[:, None]

        along = torch.arange(side, device=images.device)
        first_rows = padded_side * torch.arange(count, device=images.device)[:, None]
        rows = offset(down) + along + first_rows
        columns = offset(right) + torch.where(mirrored[:, None], along.flip(0), along)
        positions = padded_side * rows[:, :, None] + columns[:, None, :]
        pixels = padded.reshape(-1, 3).index_select(0, positions.flatten())
        return pixels.view(count, side, side, 3).permute(0, 3, 1, 2)


def _covered(images: Tensor, draws: Tensor, share: float) -> Tensor:
    """Paint a flat shape over the eyes or the mouth of a `share` of the faces. The (B, 10) `draws` are from 0 to 1.

    The shapes follow the alignment template. Their places and sizes are shares of the crop's side.
    """
    chance, shape, down, right, height, width, grey = draws.T[:7, :, None, None, None]
    x = torch.linspace(0, 1, images.shape[3], device=images.device)
    y = torch.linspace(0, 1, images.shape[2], device=images.device)[:, None]

    from_eye_level = (y - 0.45 - 0.04 * down) / (0.075 + 0.05 * height)
    from_nearer_eye = ((x - 0.48 - 0.04 * right).abs() - 0.175) / (0.13 + 0.05 * width)
    lenses = from_eye_level.abs() ** 3 + from_nearer_eye.abs() ** 3 < 1
    mask = ((y - 0.86) / (0.25 + 0.1 * height)) ** 2 + ((x - 0.5) / (0.33 + 0.12 * width)) ** 2 < 1

    is_glasses = shape < _GLASSES_SHARE
    level = torch.where(is_glasses, 1.5 * grey**3 - 0.85, 1.8 * grey - 0.9)  # Most lenses are dark.
    colour = (level + 0.4 * draws[:, 7:, None, None] - 0.2).clamp(-1, 1)
    return torch.where(torch.where(is_glasses, lenses, mask) & (chance < share), colour, images)


def _affine_grid(matrices: Tensor, height: int, width: int) -> Tensor:
    """Return `F.affine_grid` of the (B, 2, 3) `matrices`. One matrix product is over ten times faster on a CPU."""
    identity = torch.eye(2, 3, device=matrices.device)[None]
    points = F.affine_grid(identity, [1, 1, height, width], align_corners=False).view(-1, 2)
    moved = matrices.flatten(0, 1) @ F.pad(points, (0, 1), value=1).T
    return moved.view(-1, 2, height, width).permute(0, 2, 3, 1)
