"""The margins. Each changes the cosine between a sample and the centre of its given class."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# A margin takes the (B, K) cosines and each sample's (B, 1) quality, and returns the changed cosines.
Margin = Callable[[Tensor, Tensor], Tensor]

_QUALITY_SCALE = 0.333  # This is AdaFace's h. It maps three standard deviations to a quality of 1.
_EDGE = 1e-3  # This value, from AdaFace's code, keeps the gradient of acos finite.


def quality_of(embeddings: Tensor) -> Tensor:
    """Return (B,) each (B, d) embedding's length relative to its batch, from −1 to 1. Poor images score low."""
    lengths = embeddings.detach().norm(dim=1)
    return (_QUALITY_SCALE * (lengths - lengths.mean()) / (lengths.std(correction=0) + _EDGE)).clamp(-1, 1)


def arcface_penalty(cosine: Tensor, margin: float) -> Tensor:
    """Return cos θ − cos(θ + m), the amount by which ArcFace lowers the cosine (Deng et al. 2019)."""
    sine = (1 - cosine.square()).clamp(min=0).sqrt()
    rotated = cosine * math.cos(margin) - sine * math.sin(margin)
    # Past θ + m = π, cos(θ + m) would rise again and reward the worst samples.
    turned = cosine < -math.cos(margin)
    return torch.where(turned, margin * math.sin(margin), cosine - rotated)


def combined(cosine: Tensor, m1: float, m2: float, m3: float) -> Tensor:
    """Return cos(m₁θ + m₂) − m₃, the ArcFace paper's combined margin. The angle is capped at π."""
    return (m1 * cosine.clamp(-1, 1).acos() + m2).clamp(max=math.pi).cos() - m3


def adaface(cosine: Tensor, quality: Tensor, margin: float) -> Tensor:
    """Return cos(θ − mq) − m(1 + q) (Kim, Jain and Liu 2022), which stresses hard samples of good quality."""
    angle = cosine.clamp(-1 + _EDGE, 1 - _EDGE).acos() - margin * quality
    return angle.clamp(_EDGE, math.pi - _EDGE).cos() - margin * (1 + quality)
