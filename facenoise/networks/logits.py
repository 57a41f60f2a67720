"""Defines the head's options, and `Logits`, through which methods read a head that is sharded over ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import all_sum, merge_top_k, stack_ranks, world_size
from facenoise.errors import require
from facenoise.networks.margins import Margin, adaface, arcface_penalty, combined

ABSENT = -1e9  # The logit of a class that Partial FC did not sample. It is finite, so that no gradient is NaN.
_MAX_COSINE = 1 - 1e-6  # Cosines are clamped to this, so that a margin's acos has a finite gradient.


@dataclass(frozen=True, kw_only=True)
class Head:
    """The classifier that trains the backbone, and is then thrown away.

    Attributes:
        kind: The margin. "arcface" adds `margin` to the angle of the given class, and "cosface" subtracts it from the
            cosine. "combined" uses the three `margins`, and "adaface" varies `margin` with the image's quality. It may
            also be a `Margin` function of your own. "linear" is a plain classifier with a bias, and no scale or margin.
        scale: The factor s by which cosines are multiplied, or its upper limit if s is learned.
        learn_scale: Whether s starts low and is trained. A fixed s that is too high for the noise in the labels makes
            the embeddings collapse (docs/methods.md).
        margin: The margin m. For ArcFace it is in radians.
        margins: m₁, m₂ and m₃ of the combined margin, cos(m₁θ + m₂) − m₃.
        sub_centres: The number of centres for each class. A class's cosine is the cosine to its nearest centre.
        sample_rate: The share of the classes that Partial FC uses in a step, besides the batch's classes.
        filter: The threshold of Partial FC's inter-class filter. Another class with a higher cosine may be the same
            person, so its logit is set to 0.
        init: A run folder. A class that has the same name in that run starts from that run's centre.
    """

    kind: Literal["arcface", "cosface", "combined", "adaface", "linear"] | Margin = "arcface"
    scale: float = 32.0
    learn_scale: bool = True
    margin: float = 0.5
    margins: tuple[float, ...] = (1.0, 0.3, 0.2)
    sub_centres: int = 1
    sample_rate: float = 1.0
    filter: float | None = None
    init: str | None = None

    def __post_init__(self) -> None:
        require(self.scale > 0, "head.scale must be above 0.")
        require(0 <= self.margin < 1.5, "head.margin must be at least 0 and below 1.5 (radians, for ArcFace).")
        is_valid = len(self.margins) == 3 and self.margins[0] > 0 and min(self.margins) >= 0
        require(is_valid, "head.margins must be three non-negative numbers, such as 1,0.3,0.2. The first cannot be 0.")
        require(self.sub_centres >= 1, "head.sub_centres must be at least 1.")
        require(0 < self.sample_rate <= 1, "head.sample_rate must be above 0, and at most 1.")
        require(self.filter is None or 0 < self.filter < 1, "head.filter must be a cosine between 0 and 1, or none.")
        plain = self.sub_centres == self.sample_rate == 1 and self.filter is None
        require(plain or self.kind != "linear", "head.sub_centres, sample_rate and filter need a margin head.")

    @property
    def is_adaptive(self) -> bool:
        """Whether the margin may depend on each image's quality."""
        return self.kind == "adaface" or callable(self.kind)

    def penalty(self, cosine: Tensor, quality: Tensor | None = None) -> Tensor:
        """Return what the margin subtracts from the target's cosine. The default `quality` is an average image's."""
        if self.kind == "cosface":
            return torch.full_like(cosine, self.margin)
        if self.kind == "combined":
            return cosine - combined(cosine, *self.margins)
        if not self.is_adaptive:
            return arcface_penalty(cosine, self.margin)
        quality = torch.zeros_like(cosine) if quality is None else quality
        return cosine - (self.kind(cosine, quality) if callable(self.kind) else adaface(cosine, quality, self.margin))


@dataclass(frozen=True)
class Columns:
    """The classes in this rank's block of logits.

    Attributes:
        count: The number of classes on all ranks together.
        owned: The range of classes that this rank holds.
        classes: The class of each column.
        places: With Partial FC, the column of each owned class, or -1 if the class was not sampled.
    """

    count: int
    owned: slice
    classes: Tensor
    places: Tensor | None = None

    def find(self, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each class's column, whether the block has the class, and whether this rank owns the class.

        A class that is not in the block gets an arbitrary valid column, which the caller must mask.
        """
        local = (classes - self.owned.start).clamp(0, self.owned.stop - self.owned.start - 1)
        owned = local + self.owned.start == classes
        columns = local if self.places is None else self.places[local]
        return columns.clamp(min=0), owned & (columns >= 0), owned


class SoftmaxParts(NamedTuple):
    """The result of `Logits.softmax_parts`. Without weights, `class_sum` has the shape (B, 0)."""

    logsumexp: Tensor
    taken: Tensor
    class_sum: Tensor


@dataclass(frozen=True)
class Logits:
    """The logits z = s·cos θ for the B samples of the global batch and c classes, in fp32.

    A rank holds only the columns of its shard. Every result below covers all classes, and is the same on all ranks.
    With several ranks, each result needs one message between them, and its gradient needs another.
    """

    _block: Tensor
    _head: Head
    _columns: Columns
    _learned_scale: Tensor | None = None
    _quality: Tensor | None = None  # (B,) each image's quality, if the head is adaptive.

    @property
    def _scale(self) -> Tensor | float:
        """The scale s, detached from autograd. A gradient through the margin would drive a learned s to 0."""
        return self._head.scale if self._learned_scale is None else self._learned_scale.detach()

    def with_margin(self, labels: Tensor) -> "Logits":
        """Return the logits with the head's margin applied to each row's class in the (B,) `labels`."""
        head = self._head
        if head.kind == "linear":
            return self
        block = self._block
        target, here, _ = self._columns.find(labels[:, None])
        if head.filter is not None:
            too_close = block > self._scale * head.filter
            others_too_close = too_close.scatter(1, target, too_close.gather(1, target) & ~here)
            block = block.masked_fill(others_too_close, 0)
        penalty = self._penalty(block.gather(1, target))
        return replace(self, _block=block.scatter_add(1, target, -penalty.where(here, 0)))

    def margin_loss(self, classes: Tensor) -> Tensor:
        """Return the cross entropy with the margin, in the shape of `classes`, which is (B,) or (B, K).

        Each of a row's K losses has the margin on its target class only.
        """
        head = self._head
        if classes.dim() == 1:
            return self.with_margin(classes).cross_entropy(classes)
        taken = self.take(classes)
        if head.kind == "linear":
            return self.logsumexp()[:, None] - taken

        # Subtracting the target's term from the total would lose all precision, so the other classes are summed
        # directly: first the classes that the row does not list, and then each of its other listed classes once.
        columns, here, _ = self._columns.find(classes)
        is_listed = torch.zeros_like(self._block).scatter_add_(1, columns, here.float()) > 0
        unlisted = replace(self, _block=self._filtered(self._block).masked_fill(is_listed, ABSENT)).logsumexp()
        same = classes[:, :, None] == classes[:, None, :]
        is_repeat = same.tril(-1).any(2)
        other_listed = self._filtered(taken)[:, None, :].where(~same & ~is_repeat[:, None, :], ABSENT)
        target = taken - self._penalty(taken)
        others = torch.logaddexp(other_listed.logsumexp(2), unlisted[:, None])
        return torch.logaddexp(others, target) - target

    def _penalty(self, logits: Tensor) -> Tensor:
        """Return what the margin subtracts from each of the (B, K) `logits`.

        A fixed margin stays outside autograd, since its derivative favours samples that fit already (docs/methods.md).
        An adaptive margin keeps its gradient, because it works through that gradient.
        """
        if self._quality is None:
            return self._scale * self._head.penalty((logits.detach() / self._scale).clamp(min=-1))
        cosine = logits / (self._head.scale if self._learned_scale is None else self._learned_scale)
        return self._scale * self._head.penalty(cosine.clamp(-_MAX_COSINE, _MAX_COSINE), self._quality[:, None])

    def _filtered(self, values: Tensor) -> Tensor:
        head = self._head
        return values if head.filter is None else values.masked_fill(values > self._scale * head.filter, 0)

    def rows(self, span: slice) -> "Logits":
        """Return the logits of the samples in `span`."""
        return replace(self, _block=self._block[span], _quality=None if self._quality is None else self._quality[span])

    def plus(self, other: "Logits") -> "Logits":
        """Return the sum with another network's logits for the same samples and classes."""
        return replace(self, _block=self._block + other._block)

    def times(self, factor: Tensor | float) -> "Logits":
        """Return the logits multiplied by `factor`, an inverse temperature. Apply any margin first."""
        return replace(self, _block=self._block * factor)

    def sum(self, function: Callable[..., Tensor], *others: "Logits") -> Tensor:
        """Return (B,) Σ_j function(z_j, others' z_j).

        `function` receives (B, n) blocks of any n classes, so it must treat every column in the same way.
        """
        values = function(self._block, *(other._block for other in others))
        if self._columns.places is not None:
            sampled = self._block > ABSENT / 1e3  # Even after `times`, an absent logit is far below this bound.
            values = values.where(sampled, 0)
        return all_sum(values.sum(1))

    def dense(self) -> Tensor:
        """Return all (B, c) logits on every rank. Use this only when there are few classes."""
        if self._is_whole:
            return self._block
        every_class = torch.arange(self._columns.count, device=self._block.device)
        return self.take(every_class.repeat(len(self._block), 1))

    def probability(self, classes: Tensor) -> Tensor:
        """Return each row's softmax probability of its `classes`, in their shape, which is (B,) or (B, K)."""
        total, taken, _ = self.softmax_parts(classes)
        return (taken - (total if classes.dim() == 1 else total[:, None])).exp()

    def logsumexp(self) -> Tensor:
        """Return (B,) log Σ_j exp z_j."""
        own = _LogSumExp.apply(self._block)
        return stack_ranks(own).logsumexp(0) if world_size() > 1 else own

    def take(self, classes: Tensor) -> Tensor:
        """Return each row's logits of its `classes`, in their shape, which is (B,) or (B, K)."""
        return all_sum(self._take_own(classes)).view_as(classes)

    def _take_own(self, classes: Tensor) -> Tensor:
        """Return this rank's (B, K) part of `take`, with 0 for the classes of other ranks."""
        columns, here, owned = self._columns.find(classes.reshape(len(classes), -1))
        return self._block.gather(1, columns).where(here, ABSENT * owned)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Return each row's k largest logits and their classes, both (B, k)."""
        values, columns = self._block.topk(min(k, self._block.shape[1]))
        return merge_top_k(values, self._columns.classes[columns], k)

    def class_sum(self, weights: Tensor) -> Tensor:
        """Return (B, K) Σ_j softmax_j · weights[j], for (c, K) `weights`."""
        any_class = self._columns.classes.new_zeros(len(self._block))
        return self.softmax_parts(any_class, weights).class_sum

    def softmax_parts(self, classes: Tensor, weights: Tensor | None = None) -> SoftmaxParts:
        """Return `logsumexp()`, `take(classes)` and `class_sum(weights)`, using only one message between ranks."""
        total = _LogSumExp.apply(self._block)
        taken = self._take_own(classes)
        class_sum = self._block.new_empty(len(total), 0)
        if weights is not None:
            columns = self._columns
            own_weights = weights[columns.owned if columns.places is None else columns.classes]
            class_sum = self._block.softmax(1) @ own_weights
        if world_size() > 1:
            message = stack_ranks(torch.cat([total[:, None], taken, class_sum], dim=1))
            totals, takens, class_sums = message.split([1, taken.shape[1], class_sum.shape[1]], dim=2)
            total = totals.logsumexp(0)[:, 0]
            taken = takens.sum(0)
            class_sum = (class_sums * totals.softmax(0)).sum(0)  # A rank's weight is its share of the softmax.
        return SoftmaxParts(total, taken.view_as(classes), class_sum)

    def cross_entropy(self, labels: Tensor) -> Tensor:
        """Return (B,) −log softmax at the (B,) `labels`."""
        if self._is_whole:
            return F.cross_entropy(self._block, labels, reduction="none")  # The fused kernel is quicker.
        total, taken, _ = self.softmax_parts(labels)
        return total - taken

    @property
    def _is_whole(self) -> bool:
        """Whether the block has every class, in order."""
        return world_size() == 1 and self._columns.places is None


class _LogSumExp(torch.autograd.Function):
    """A row-wise logsumexp whose backward allocates one tensor of the block's size, where PyTorch's needs several."""

    @staticmethod
    def forward(ctx: Any, block: Tensor) -> Tensor:
        totals = block.logsumexp(1)
        ctx.save_for_backward(block, totals)
        return totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        block, totals = ctx.saved_tensors
        return (block - totals[:, None]).exp_().mul_(gradient[:, None])
