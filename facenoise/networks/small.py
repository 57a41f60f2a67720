"""Networks that train in minutes on a CPU. They are for experiments, not for products."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.networks.layers import conv_norm

RESOLUTION = 56  # Half of a crop's side, for a quarter of the work.


class Shrink(nn.Module):
    """Resizes images to `side`. Training shrinks them before it augments them, which is cheaper."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        return images if images.shape[-1] == self.side else F.interpolate(images, self.side, mode="bilinear")


class InnerFace(nn.Module):
    """48×40 of 56×56: from the forehead down, and from cheek to cheek."""

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 8:, 8:48]


def small(embedding_size: int, dropout: float) -> nn.Module:
    """Six plain convolutions over the whole crop."""
    layers = _plain(
        widths=(24, 32, 64, 64, 128, 128),
        strides=(2, 1, 2, 1, 2, 1),
        last_area=7 * 7,
        embedding_size=embedding_size,
        dropout=dropout,
    )
    return nn.Sequential(Shrink(RESOLUTION), *layers)


def tiny(embedding_size: int, dropout: float) -> nn.Module:
    """Five plain convolutions over the inner face: a sixth of `small`'s work."""
    layers = _plain(
        widths=(16, 32, 32, 64, 64),
        strides=(2, 2, 1, 2, 1),
        last_area=6 * 5,
        embedding_size=embedding_size,
        dropout=dropout,
    )
    return nn.Sequential(Shrink(RESOLUTION), InnerFace(), *layers)


def _plain(
    widths: tuple[int, ...], strides: tuple[int, ...], last_area: int, embedding_size: int, dropout: float
) -> list[nn.Module]:
    """3×3 convolutions, then a linear layer over the last one's `last_area` cells."""
    layers: list[nn.Module] = []
    for (inputs, outputs), stride in zip(pairwise((3, *widths)), strides, strict=True):
        layers += [*conv_norm(inputs, outputs, 3, stride=stride), nn.ReLU(inplace=True)]
    linear = nn.Linear(widths[-1] * last_area, embedding_size, bias=False)
    return [*layers, nn.Flatten(), nn.Dropout(dropout), linear, nn.BatchNorm1d(embedding_size)]
