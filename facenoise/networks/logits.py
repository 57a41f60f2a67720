"""The view of a head's output that methods use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import all_sum, merge_top_k, stack_ranks, world_size
from facenoise.errors import require
from facenoise.networks.margins import Margin, adaface, arcface_penalty, combined

ABSENT = -1e9  # The logit of a class that Partial FC did not sample. Finite, so that no gradient is NaN.
_MOST_COSINE = 1 - 1e-6  # So that a margin may take its acos, and have a finite gradient.


@dataclass(frozen=True, kw_only=True)
class Head:
    """The classifier that trains the backbone, and is then thrown away.

    Attributes:
        kind: "arcface" adds `margin` to the angle of the given class, and "cosface" takes it off the cosine.
            "combined" has the three `margins`, and "adaface" varies `margin` with the image's quality. Or give a
            `Margin` function of your own. "linear" is a plain classifier with a bias, and no scale or margin.
        scale: s, by which cosines are multiplied.
        learn_scale: Whether s starts low and is trained, with `scale` as its upper limit. A fixed s that is too high
            for the labels makes the embeddings collapse (docs/methods.md).
        margin: m. For ArcFace it is in radians.
        margins: m₁, m₂ and m₃ of the combined margin, cos(m₁θ + m₂) − m₃.
        sub_centres: Centres for each class. A class's cosine is that of its nearest.
        sample_rate: Partial FC: the share of the classes that a step uses, besides the batch's own.
        filter: Partial FC: another class above this cosine may be the same person, and is ignored.
        init: A run folder. The classes that have a name in it start from its centres.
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
        require(0 <= self.margin < 1.5, "head.margin must be from 0 to under 1.5 (radians, for ArcFace).")
        is_sound = len(self.margins) == 3 and self.margins[0] > 0 and min(self.margins) >= 0
        require(is_sound, "head.margins is three numbers, such as 1,0.3,0.2. The first is above 0, and none is below.")
        require(self.sub_centres >= 1, "head.sub_centres must be at least 1.")
        require(0 < self.sample_rate <= 1, "head.sample_rate must be above 0, and at most 1.")
        require(self.filter is None or 0 < self.filter < 1, "head.filter is a cosine between 0 and 1, or none.")
        plain = self.sub_centres == self.sample_rate == 1 and self.filter is None
        require(plain or self.kind != "linear", "head.sub_centres, sample_rate and filter need a margin head.")

    @property
    def is_adaptive(self) -> bool:
        """Whether the margin may depend on each image's quality."""
        return self.kind == "adaface" or callable(self.kind)

    def penalty(self, cosine: Tensor, quality: Tensor | None = None) -> Tensor:
        """What the margin takes off the target's cosine. Without a `quality`, that of a middling image."""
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


class SoftmaxParts(NamedTuple):
    """What `Logits.softmax_parts` returns."""

    logsumexp: Tensor  # (B,)
    taken: Tensor  # As `Logits.take`.
    class_sum: Tensor  # As `Logits.class_sum`; (B, 0) without weights.


@dataclass(frozen=True)
class Logits:
    """s·cos θ for the B samples of the global batch and c classes, in fp32.

    A rank holds only its own classes' columns. Every result below is over all classes, and the same on all ranks.
    On several ranks, each result costs a message, and so does its gradient.
    """

    _block: Tensor
    _head: Head
    _columns: Columns
    _learned_scale: Tensor | None = None
    _quality: Tensor | None = None  # (B,), if the head is adaptive.

    @property
    def _scale(self) -> Tensor | float:
        """s, outside autograd. A margin with a gradient would drive a learned s to 0."""
        return self._head.scale if self._learned_scale is None else self._learned_scale.detach()

    def with_margin(self, labels: Tensor) -> "Logits":
        """The logits with the head's margin on each row's class, of the (B,) `labels`."""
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
        """Cross entropy with the margin. For (B, K) classes, (B, K) losses: each has the margin on its own class."""
        head = self._head
        if classes.dim() == 1:
            return self.with_margin(classes).cross_entropy(classes)
        taken = self.take(classes)
        if head.kind == "linear":
            return self.logsumexp()[:, None] - taken

        # Taking a class's share out of the total would lose every digit, so the other classes are summed apart:
        # first those that the row does not list, and then its other listed ones, each once.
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
        """What the margin takes off each of the (B, K) `logits`.

        A fixed margin stays outside autograd, since its derivative favours samples that fit already (docs/methods.md).
        An adaptive one works through its derivative.
        """
        if self._quality is None:
            return self._scale * self._head.penalty((logits.detach() / self._scale).clamp(min=-1))
        cosine = logits / (self._head.scale if self._learned_scale is None else self._learned_scale)
        return self._scale * self._head.penalty(cosine.clamp(-_MOST_COSINE, _MOST_COSINE), self._quality[:, None])

    def _filtered(self, values: Tensor) -> Tensor:
        head = self._head
        return values if head.filter is None else values.masked_fill(values > self._scale * head.filter, 0)

    def rows(self, span: slice) -> "Logits":
        """The logits of the samples in `span`."""
        return replace(self, _block=self._block[span], _quality=None if self._quality is None else self._quality[span])

    def plus(self, other: "Logits") -> "Logits":
        """The sum with another network's logits for the same samples and classes."""
        return replace(self, _block=self._block + other._block)

    def times(self, factor: Tensor | float) -> "Logits":
        """The logits at another temperature. Apply it after any margin."""
        return replace(self, _block=self._block * factor)

    def sum(self, function: Callable[..., Tensor], *others: "Logits") -> Tensor:
        """(B,) Σ_j function(z_j, others' z_j). It gets (B, n) blocks of any n classes, and treats columns alike."""
        values = function(self._block, *(other._block for other in others))
        if self._columns.places is not None:
            sampled = self._block > ABSENT / 1e3  # Even after `times`, an absent logit is far below that.
            values = values.where(sampled, 0)
        return all_sum(values.sum(1))

    def dense(self) -> Tensor:
        """(B, c) on every rank: for few classes only."""
        if self._is_whole:
            return self._block
        every_class = torch.arange(self._columns.count, device=self._block.device)
        return self.take(every_class.repeat(len(self._block), 1))

    def probability(self, classes: Tensor) -> Tensor:
        """The softmax at each row's own classes: (B,) or (B, K), like `classes`."""
        total, taken, _ = self.softmax_parts(classes)
        return (taken - (total if classes.dim() == 1 else total[:, None])).exp()

    def logsumexp(self) -> Tensor:
        """(B,) log Σ_j exp z_j"""
        own = _LogSumExp.apply(self._block)
        return stack_ranks(own).logsumexp(0) if world_size() > 1 else own

    def take(self, classes: Tensor) -> Tensor:
        """The logits of each row's own classes: (B,) or (B, K), like `classes`."""
        return all_sum(self._take_own(classes)).view_as(classes)

    def _take_own(self, classes: Tensor) -> Tensor:
        """(B, K), with 0 for the classes of other ranks."""
        columns, here, owned = self._columns.find(classes.reshape(len(classes), -1))
        return self._block.gather(1, columns).where(here, ABSENT * owned)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k largest logits and their classes, both (B, k)."""
        values, columns = self._block.topk(min(k, self._block.shape[1]))
        return merge_top_k(values, self._columns.classes[columns], k)

    def class_sum(self, weights: Tensor) -> Tensor:
        """Σ_j softmax_j · weights[j]: (c, K) weights give (B, K)."""
        any_class = self._columns.classes.new_zeros(len(self._block))
        return self.softmax_parts(any_class, weights).class_sum

    def softmax_parts(self, classes: Tensor, weights: Tensor | None = None) -> SoftmaxParts:
        """`logsumexp()`, `take(classes)` and `class_sum(weights)`, for the price of one message between ranks."""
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
            class_sum = (class_sums * totals.softmax(0)).sum(0)  # By each rank's share of the softmax.
        return SoftmaxParts(total, taken.view_as(classes), class_sum)

    def cross_entropy(self, labels: Tensor) -> Tensor:
        """(B,) −log softmax at the (B,) `labels`."""
        if self._is_whole:
            return F.cross_entropy(self._block, labels, reduction="none")  # Fused, so quicker.
        total, taken, _ = self.softmax_parts(labels)
        return total - taken

    @property
    def _is_whole(self) -> bool:
        """Whether the block has every class, in order."""
        return world_size() == 1 and self._columns.places is None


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
