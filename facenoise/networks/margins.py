"""The margins: what each makes of the cosine between a sample and its given class."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# From the (B, K) cosines, and each sample's (B, 1) `quality`, to the cosines with their margin.
Margin = Callable[[Tensor, Tensor], Tensor]

_QUALITY_SCALE = 0.333  # AdaFace's h: three deviations span the range.
_EDGE = 1e-3  # As in AdaFace's code. It keeps acos's gradient finite.


def quality_of(embeddings: Tensor) -> Tensor:
    """(B,) from −1 to 1: how long each of the (B, d) `embeddings` is for its batch. Poor images give short ones."""
    lengths = embeddings.detach().norm(dim=1)
    return (_QUALITY_SCALE * (lengths - lengths.mean()) / (lengths.std(correction=0) + _EDGE)).clamp(-1, 1)


def arcface_penalty(cosine: Tensor, margin: float) -> Tensor:
    """cos θ − cos(θ + m) (Deng et al. 2019)."""
    sine = (1 - cosine.square()).clamp(min=0).sqrt()
    rotated = cosine * math.cos(margin) - sine * math.sin(margin)
    # Past θ + m = π, cos(θ + m) would rise again and reward the worst samples.
    turned = cosine < -math.cos(margin)
    return torch.where(turned, margin * math.sin(margin), cosine - rotated)


def combined(cosine: Tensor, m1: float, m2: float, m3: float) -> Tensor:
    """cos(m₁θ + m₂) − m₃, from the same paper. The angle stops at π."""
    return (m1 * cosine.clamp(-1, 1).acos() + m2).clamp(max=math.pi).cos() - m3


def adaface(cosine: Tensor, quality: Tensor, margin: float) -> Tensor:
    """cos(θ − mq) − m(1 + q) (Kim, Jain and Liu 2022). It stresses hard samples of good quality, and not of poor."""
    angle = cosine.clamp(-1 + _EDGE, 1 - _EDGE).acos() - margin * quality
    return angle.clamp(_EDGE, math.pi - _EDGE).cos() - margin * (1 + quality)
