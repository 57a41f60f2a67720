"""Converts RGB crops in [-1, 1] to the input that another trainer's network expects."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.data.images import CROP

CHANNELS = ("rgb", "bgr")
# For each scaling: the mean and the standard deviation that normalise each channel's levels, which run from 0 to 255.
SCALINGS = {
    "-1..1": ((127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
    "0..1": ((0, 0, 0), (255, 255, 255)),
    "0..255": ((0, 0, 0), (1, 1, 1)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
USUAL_SCALING = "-1..1"
NARROW = 96  # The width of the older 96×112 template, which is the middle of a 112×112 crop.
_GREY = (0.299, 0.587, 0.114)  # The luma weights of ITU-R BT.601.


class PixelFormat(NamedTuple):
    """A channel order, which is one of `CHANNELS` or "grey", and a scaling, which is one of `SCALINGS`."""

    channels: str
    scaling: str

    def __str__(self) -> str:
        return f"{self.channels.upper()} {self.scaling}"

    def convert(self, images: Tensor) -> Tensor:
        """Return (B, 3, H, W) RGB images in [-1, 1] in this format."""
        return InputAdapter(self, (images.shape[3], images.shape[2])).to(images.device)(images)


USUAL_FORMAT = PixelFormat("rgb", USUAL_SCALING)


def is_narrow(size: tuple[int, int]) -> bool:
    """Return whether (width, height) has the proportions of the 96×112 template."""
    return size[0] * CROP == size[1] * NARROW


class InputAdapter(nn.Module):
    """A layer from (B, 3, H, W) RGB in [-1, 1] to a network's input. The images are crops, or have the given size.

    Args:
        pixels: The network's pixel format.
        size: The width and height of its input.
        channels_last: Whether it takes (B, H, W, C), not (B, C, H, W).
    """

    def __init__(self, pixels: PixelFormat, size: tuple[int, int] = (CROP, CROP), channels_last: bool = False) -> None:
        super().__init__()
        self.arguments = (pixels, size, channels_last)
        # These are buffers because a CUDA graph cannot copy numbers from the host.
        mean, deviation = torch.tensor(SCALINGS[pixels.scaling], dtype=torch.float)[..., None, None]
        self.mean = nn.Buffer(mean, persistent=False)
        self.deviation = nn.Buffer(deviation, persistent=False)
        self.luma = nn.Buffer(torch.tensor(_GREY)[:, None, None], persistent=False)

    def extra_repr(self) -> str:
        return repr(self.arguments)

    def forward(self, images: Tensor) -> Tensor:
        pixels, size, channels_last = self.arguments
        images = _fitted(images, size)
        if pixels.scaling != USUAL_SCALING:
            images = (images * 127.5 + 127.5 - self.mean) / self.deviation
        if pixels.channels == "grey":
            images = (images * self.luma).sum(1, keepdim=True)
        elif pixels.channels == "bgr":
            images = images.flip(1)
        return images.permute(0, 2, 3, 1) if channels_last else images


def _fitted(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the images at the (width, height) `size`, without their sides if that is the narrow template."""
    height_and_width = size[::-1]
    if images.shape[2:] != height_and_width and is_narrow(size):
        margin = (CROP - NARROW) // 2
        images = images[..., margin:-margin]
    if images.shape[2:] == height_and_width:
        return images
    # Antialiasing changes nothing when enlarging, and fewer runtimes support it in an exported file.
    return F.interpolate(images, height_and_width, mode="bilinear", antialias=size[1] < images.shape[2])
