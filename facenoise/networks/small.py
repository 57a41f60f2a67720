"""Networks that train in minutes on a CPU. They are for experiments, not for products."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.networks.layers import conv_norm

RESOLUTION = 56  # Halving a crop's side leaves a quarter of the work.


class Shrink(nn.Module):
    """A layer that resizes images to `side`. In training they arrive at that size, which makes augmenting cheaper."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        return images if images.shape[-1] == self.side else F.interpolate(images, self.side, mode="bilinear")


class InnerFace(nn.Module):
    """A layer that crops a 56×56 image to 48 rows and 40 columns: from the forehead down, and from cheek to cheek."""

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 8:, 8:48]


def small(embedding_size: int, dropout: float) -> nn.Module:
    """Return a network of six plain convolutions over the whole crop."""
    layers = _plain(
        widths=(24, 32, 64, 64, 128, 128),
        strides=(2, 1, 2, 1, 2, 1),
        last_area=7 * 7,
        embedding_size=embedding_size,
        dropout=dropout,
    )
    return nn.Sequential(Shrink(RESOLUTION), *layers)


def tiny(embedding_size: int, dropout: float) -> nn.Module:
    """Return a network of five plain convolutions over the inner face. It does a sixth of the work of `small`."""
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
    """Return 3×3 convolutions, followed by a linear layer over the `last_area` cells of the last feature map."""
    layers: list[nn.Module] = []
    for (inputs, outputs), stride in zip(pairwise((3, *widths)), strides, strict=True):
        layers += [*conv_norm(inputs, outputs, 3, stride=stride), nn.ReLU(inplace=True)]
    linear = nn.Linear(widths[-1] * last_area, embedding_size, bias=False)
    return [*layers, nn.Flatten(), nn.Dropout(dropout), linear, nn.BatchNorm1d(embedding_size)]
