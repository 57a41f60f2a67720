"""The view of a head's output that methods use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import all_max, all_sum, top_k, world_size
from facenoise.errors import require

ABSENT = -1e9  # The logit of a class that Partial FC did not sample. Finite, so that no gradient is NaN.


@dataclass(frozen=True, kw_only=True)
class Head:
    kind: Literal["arcface", "cosface", "linear"] = "arcface"  # "linear" has a bias, and no scale or margin.
    scale: float = 32.0
    margin: float = 0.5
    sub_centres: int = 1  # A class's cosine is that of its nearest.
    sample_rate: float = 1.0  # Partial FC: the share of the classes that a step uses, besides the batch's own.
    filter: float | None = None  # Partial FC: another class above this cosine may be the same person, and is ignored.

    def __post_init__(self) -> None:
        require(self.scale > 0, "head.scale must be above 0.")
        require(0 <= self.margin < 1.5, "head.margin must be from 0 to under 1.5 (radians, for ArcFace).")
        require(self.sub_centres >= 1, "head.sub_centres must be at least 1.")
        require(0 < self.sample_rate <= 1, "head.sample_rate must be above 0, and at most 1.")
        require(self.filter is None or 0 < self.filter < 1, "head.filter is a cosine between 0 and 1, or none.")
        plain = self.sub_centres == self.sample_rate == 1 and self.filter is None
        require(plain or self.kind != "linear", "head.sub_centres, sample_rate and filter need a margin head.")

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
class Columns:
    """Which classes this rank's block of logits holds."""

    count: int  # Of all ranks' classes.
    owned: slice
    classes: Tensor  # The class of each column.
    places: Tensor | None = None  # With Partial FC, the column of each owned class, or -1.

    def find(self, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each of `classes`: a column, whether that column is its own, and whether this rank owns it."""
        local = (classes - self.owned.start).clamp(0, self.owned.stop - self.owned.start - 1)
        owned = local + self.owned.start == classes
        columns = local if self.places is None else self.places[local]
        return columns.clamp(min=0), owned & (columns >= 0), owned


@dataclass(frozen=True)
class Logits:
    """s·cos θ for the B samples of the global batch and c classes, in fp32.

    A rank holds only its own classes' columns. Every result below is over all classes, and the same on all ranks.
    """

    _block: Tensor
    _head: Head
    _columns: Columns

    def with_margin(self, labels: Tensor) -> "Logits":
        """The margin stays outside autograd. Its derivative favours samples that fit already (docs/methods.md)."""
        block, head = self._block, self._head
        if head.kind == "linear":
            return self
        target, here, _ = self._columns.find(labels[:, None])
        if head.filter is not None:
            suspects = block > head.scale * head.filter
            block = block.masked_fill(suspects.scatter(1, target, suspects.gather(1, target) & ~here), 0)
        penalty = head.scale * head.penalty(block.detach().gather(1, target) / head.scale)
        return replace(self, _block=block.scatter_add(1, target, -penalty.where(here, 0)))

    def margin_loss(self, classes: Tensor) -> Tensor:
        """Cross entropy with the margin. For (B, K) classes, (B, K) losses: each has the margin on its own class."""
        head = self._head
        if classes.dim() == 1:
            return self.with_margin(classes).cross_entropy(classes)
        taken = self.take(classes)
        if head.kind == "linear":
            return self.logsumexp()[:, None] - taken
        # Taking a class's share out of the total would lose every digit, so the other classes are summed apart.
        columns, here, _ = self._columns.find(classes)
        listed = torch.zeros_like(self._block).scatter_add_(1, columns, here.float()) > 0
        rest = replace(self, _block=self._filtered(self._block).masked_fill(listed, ABSENT)).logsumexp()
        same = classes[:, :, None] == classes[:, None, :]
        rivals = self._filtered(taken)[:, None, :].where(~same & ~same.tril(-1).any(2)[:, None, :], ABSENT)
        target = taken - head.scale * head.penalty((taken.detach() / head.scale).clamp(min=-1))
        return torch.logaddexp(torch.logaddexp(rivals.logsumexp(2), rest[:, None]), target) - target

    def _filtered(self, values: Tensor) -> Tensor:
        head = self._head
        return values if head.filter is None else values.masked_fill(values > head.scale * head.filter, 0)

    def rows(self, span: slice) -> "Logits":
        return replace(self, _block=self._block[span])

    def plus(self, other: "Logits") -> "Logits":
        return replace(self, _block=self._block + other._block)

    def sum(self, function: Callable[..., Tensor], *others: "Logits") -> Tensor:
        """(B,) Σ_j function(z_j, others' z_j). It gets (B, n) blocks of any n classes, and treats columns alike."""
        values = function(self._block, *(other._block for other in others))
        return all_sum((values if self._columns.places is None else values.where(self._block > ABSENT / 1e3, 0)).sum(1))

    def dense(self) -> Tensor:
        """(B, c) on every rank: for few classes only."""
        if world_size() == 1 and self._columns.places is None:
            return self._block
        return self.take(torch.arange(self._columns.count, device=self._block.device).repeat(len(self._block), 1))

    def probability(self, classes: Tensor) -> Tensor:
        """The softmax at each row's own classes: (B,) or (B, K), like `classes`."""
        total = self.logsumexp()
        return (self.take(classes) - (total if classes.dim() == 1 else total[:, None])).exp()

    def times(self, factor: Tensor | float) -> "Logits":
        """The logits at another temperature. Apply it after any margin."""
        return replace(self, _block=self._block * factor)

    def logsumexp(self) -> Tensor:
        """(B,)"""
        return _across_ranks(_LogSumExp.apply(self._block))

    def take(self, classes: Tensor) -> Tensor:
        """The logits of each row's own classes: (B,) or (B, K), like `classes`."""
        columns, here, owned = self._columns.find(classes.reshape(len(classes), -1))
        return all_sum(self._block.gather(1, columns).where(here, ABSENT * owned)).view_as(classes)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k largest logits and their classes, both (B, k)."""
        return top_k(self._block, self._columns.classes, k)

    def class_sum(self, weights: Tensor) -> Tensor:
        """Σ_j softmax_j · weights[j]: (c, K) weights give (B, K)."""
        columns = self._columns
        own = self._block.softmax(1) @ weights[columns.owned if columns.places is None else columns.classes]
        if world_size() == 1:
            return own
        total = _LogSumExp.apply(self._block)
        return all_sum(own * (total - _across_ranks(total)).exp()[:, None])

    def cross_entropy(self, labels: Tensor) -> Tensor:
        """(B,) −log softmax at `labels`."""
        if world_size() == 1 and self._columns.places is None:
            return F.cross_entropy(self._block, labels, reduction="none")  # Fused, so quicker.
        return self.logsumexp() - self.take(labels)


class _LogSumExp(torch.autograd.Function):
    """Over each row. torch's own backward holds several temporaries the size of the block, and this just one."""

    @staticmethod
    def forward(ctx: Any, block: Tensor) -> Tensor:
        totals = block.logsumexp(1)
        ctx.save_for_backward(block, totals)
        return totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        block, totals = ctx.saved_tensors
        return (block - totals[:, None]).exp_().mul_(gradient[:, None])


def _across_ranks(totals: Tensor) -> Tensor:
    """The logsumexp of each rank's logsumexp."""
    if world_size() == 1:
        return totals
    highest = all_max(totals)
    return all_sum((totals - highest).exp()).log() + highest
