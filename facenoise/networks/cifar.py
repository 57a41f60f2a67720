"""Backbones for CIFAR. They end in average pooling, so their last width is the embedding's."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.networks.layers import conv_norm

RESOLUTION = 32
# Frozen features cannot be augmented. Dropping this share of them makes two views of an image differ.
_FEATURE_DROPOUT = 0.1
_MASKS_PER_BATCH = 16


class Staged(nn.Module):
    """A sequence of stages, followed by average pooling and dropout. `widths` has each stage's output channels."""

    def __init__(self, stages: list[nn.Module], widths: tuple[int, ...], dropout: float) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.widths = widths
        self.dropout = nn.Dropout(dropout)

    def pooled_stages(self, x: Tensor) -> list[Tensor]:
        """Return each stage's output for the images `x`, averaged over space to (B, the stage's width)."""
        pooled = []
        for stage in self.stages:
            x = stage(x)
            pooled.append(_pool(x))
        return pooled

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = stage(x)
        return self.dropout(_pool(x))


def _pool(x: Tensor) -> Tensor:
    """Average (B, d, H, W) feature maps over space. (B, d) features are returned as they are."""
    return x.mean((2, 3)) if x.dim() == 4 else x


class PreActBlock(nn.Module):
    """A residual block whose batch norm and ReLU come before each convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.layers = nn.Sequential(
            *conv_norm(inputs, outputs, 3, stride=stride),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = F.relu(self.norm(x))
        return self.layers(active) + (self.shortcut(active) if self.shortcut else x)


def preact18(embedding_size: int, dropout: float, *, active_stem: bool = False) -> nn.Module:
    """Return a PreAct ResNet-18 (He et al. 2016).

    `active_stem` moves the last batch norm and ReLU to the stem, as DivideMix's code has them.

    Raises:
        UserError: Unless `embedding_size` is 512.
    """
    widths = (64, 128, 256, 512)
    require(embedding_size == widths[-1], "PreAct ResNet-18 needs model.embedding_size=512.")
    stages = []
    for inputs, outputs in pairwise((widths[0], *widths)):
        stride = outputs // inputs  # The side halves wherever the width doubles.
        stages.append(nn.Sequential(PreActBlock(inputs, outputs, stride), PreActBlock(outputs, outputs, 1)))
    conv, norm = conv_norm(3, widths[0], 3)
    if active_stem:
        stages[0] = nn.Sequential(conv, norm, nn.ReLU(inplace=True), *stages[0])
    else:
        stages[0].insert(0, conv)
        stages[-1].extend(nn.Sequential(nn.BatchNorm2d(widths[-1]), nn.ReLU(inplace=True)))
    return Staged([*stages], widths, dropout)


def small32(embedding_size: int, dropout: float) -> nn.Module:
    """Return a network of four convolutions, which a CPU trains in minutes."""
    widths = (16, 32, 64, embedding_size)
    strides = (2, 2, 2, 1)
    stages: list[nn.Module] = [
        nn.Sequential(*conv_norm(inputs, outputs, 3, stride=stride), nn.ReLU(inplace=True))
        for (inputs, outputs), stride in zip(pairwise((3, *widths)), strides, strict=True)
    ]
    return Staged(stages, widths, dropout)


class _FeatureDropout(nn.Module):
    """Dropout whose rows choose among a few new masks. A mask for every row would take a quarter of a CPU's step."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        masks = F.dropout(x.new_ones(_MASKS_PER_BATCH, x.shape[1]), _FEATURE_DROPOUT)
        return masks.index_select(0, torch.randint(_MASKS_PER_BATCH, (len(x),), device=x.device)).mul_(x)


def on_features(features: int, embedding_size: int, dropout: float) -> nn.Module:
    """Return an MLP with two layers of `embedding_size` units, whose inputs are a frozen network's (B, `features`)."""
    widths = (features, embedding_size, embedding_size)
    layers = [
        nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True))
        for inputs, outputs in pairwise(widths)
    ]
    return Staged([_FeatureDropout(), *layers], widths, dropout)
