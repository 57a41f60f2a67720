"""Networks that train in minutes on a CPU. They are for experiments, not for products."""

import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.models.layers import conv_norm

RESOLUTION = 56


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
    shape = ((24, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1))
    return nn.Sequential(Shrink(RESOLUTION), *_plain(shape, 7 * 7, embedding_size, dropout))


def tiny(embedding_size: int, dropout: float) -> nn.Module:
    """A sixth of `small`'s work."""
    shape = ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1))
    return nn.Sequential(Shrink(RESOLUTION), InnerFace(), *_plain(shape, 6 * 5, embedding_size, dropout))


def _plain(shape: tuple[tuple[int, int], ...], area: int, embedding_size: int, dropout: float) -> list[nn.Module]:
    """`shape` has each convolution's width and stride, and `area` is the last one's."""
    layers: list[nn.Module] = []
    width = 3
    for outputs, stride in shape:
        layers += [*conv_norm(width, outputs, 3, stride=stride), nn.ReLU(inplace=True)]
        width = outputs
    linear = nn.Linear(width * area, embedding_size, bias=False)
    return [*layers, nn.Flatten(), nn.Dropout(dropout), linear, nn.BatchNorm1d(embedding_size)]
