"""Cosine-margin heads, and the view of their output that methods use."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.errors import require


@dataclass(frozen=True, kw_only=True)
class Head:
    kind: Literal["arcface", "cosface"] = "arcface"
    scale: float = 32.0
    margin: float = 0.5

    def __post_init__(self) -> None:
        require(self.scale > 0, "head.scale must be above 0.")
        require(0 <= self.margin < 1.5, "head.margin must be from 0 to under 1.5 (radians, for ArcFace).")

    def penalty(self, cosine: Tensor) -> Tensor:
        """What the margin takes off the target's cosine."""
        if self.kind == "cosface":
            return torch.full_like(cosine, self.margin)
        sine = (1 - cosine.square()).clamp(min=0).sqrt()
        rotated = cosine * math.cos(self.margin) - sine * math.sin(self.margin)
        # Past θ + m = π, cos(θ + m) would rise again and reward the worst samples.
        turned = cosine < -math.cos(self.margin)
        return torch.where(turned, self.margin * math.sin(self.margin), cosine - rotated)


@dataclass(frozen=True)
class Logits:
    """s·cos θ for B samples and c classes, in fp32.

    Methods reach the classes through these reductions only, so they do not depend on how the head is stored.
    """

    _block: Tensor
    _head: Head

    def with_margin(self, labels: Tensor) -> "Logits":
        """The margin stays outside autograd. Its derivative favours samples that fit already (docs/methods.md)."""
        target = labels[:, None]
        penalty = self._head.scale * self._head.penalty(self.take(target).detach() / self._head.scale)
        return replace(self, _block=self._block.scatter_add(1, target, -penalty))

    def times(self, factor: Tensor | float) -> "Logits":
        """The logits at another temperature. Apply it after any margin."""
        return replace(self, _block=self._block * factor)

    def logsumexp(self) -> Tensor:
        """(B,)"""
        return self._block.logsumexp(1)

    def take(self, classes: Tensor) -> Tensor:
        """The logits of each row's own classes: (B,) or (B, K), like `classes`."""
        return self._block.gather(1, classes.view(len(classes), -1)).view_as(classes)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k largest logits and their classes, both (B, k)."""
        values, classes = self._block.topk(k, dim=1)
        return values, classes

    def class_sum(self, weights: Tensor) -> Tensor:
        """Σ_j softmax_j · weights[j]: (c, K) weights give (B, K)."""
        return self._block.softmax(1) @ weights

    def cross_entropy(self, labels: Tensor) -> Tensor:
        """(B,) −log softmax at `labels`."""
        return F.cross_entropy(self._block, labels, reduction="none")


class CosineHead(nn.Module):
    def __init__(self, options: Head, classes: int, embedding_size: int) -> None:
        super().__init__()
        self.options = options
        self.centres = nn.Parameter(0.01 * torch.randn(classes, embedding_size))

    def forward(self, embeddings: Tensor) -> Logits:
        scaled = self.options.scale * F.normalize(embeddings, eps=1e-6)
        return Logits(scaled @ F.normalize(self.centres, eps=1e-6).T, self.options)
