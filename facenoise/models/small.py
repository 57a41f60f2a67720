"""A six-convolution network that trains in minutes on a CPU. It is for experiments, not for products."""

import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.models.layers import conv_norm

RESOLUTION = 56
_LAYERS = ((24, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1))  # width, stride


class Shrink(nn.Module):
    """Resizes images to `side`. Training shrinks them before it augments them, which is cheaper."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        return images if images.shape[-1] == self.side else F.interpolate(images, self.side, mode="bilinear")


def small(embedding_size: int, dropout: float) -> nn.Module:
    layers: list[nn.Module] = [Shrink(RESOLUTION)]
    width = 3
    for outputs, stride in _LAYERS:
        layers += [*conv_norm(width, outputs, 3, stride=stride), nn.ReLU(inplace=True)]
        width = outputs
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(width * 7 * 7, embedding_size, bias=False),
        nn.BatchNorm1d(embedding_size),
    )
