"""Small-loss selection with two networks: Co-teaching (Han et al. 2018) and Co-teaching+ (Yu et al. 2019)."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.plugin import Batch, Logits, Method, MethodOptions, Round, Setup, Share, weighted_mean

_ROUNDING = 1e-4  # Added before a floor, so that float32 cannot turn 18 into 17.


def keep_smallest(losses: Tensor, forget_rate: Tensor, among: Tensor | None = None) -> Tensor:
    """(B,) 1 for the ⌊(1 − forget_rate)·n⌋ smallest losses of the n rows `among`, and at least for one; otherwise 0."""
    if among is None:
        among = torch.ones_like(losses, dtype=torch.bool)
    ranks = losses.detach().where(among, torch.inf).argsort(stable=True).argsort()
    count = ((1 - forget_rate) * among.sum() + _ROUNDING).floor().clamp(min=1)
    return (ranks < count).float()


def teach_each_other(
    first: Logits, second: Logits, labels: Tensor, forget_rate: Tensor, among: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each network keeps its smallest losses, and the other learns from those rows.

    Returns:
        The sum of both networks' losses, and the (B,) rows that the first and the second kept, as 0 or 1.
    """
    kept_by_first = keep_smallest(first.cross_entropy(labels), forget_rate, among)
    kept_by_second = keep_smallest(second.cross_entropy(labels), forget_rate, among)
    first_loss = weighted_mean(first.margin_loss(labels), kept_by_second)
    second_loss = weighted_mean(second.margin_loss(labels), kept_by_first)
    return first_loss + second_loss, kept_by_first, kept_by_second


@dataclass(frozen=True, kw_only=True)
class CoTeaching(MethodOptions):
    """Two networks see each batch. Each picks its smallest losses, and the other learns from those.

    The first network is the one that is tested and exported.

    Attributes:
        forget_rate: The share of each batch to drop: the assumed noise rate. Default: `data.noise_rate`, as the
            papers are told it.
        ramp: The share of the schedule over which that rate rises from 0.
    """

    forget_rate: Share | None = None
    ramp: Share = 0.05

    def build(self, setup: Setup) -> Method:
        return TwoNets(setup, self)

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """From both networks' logits: the loss, and the (B,) rows that the first network learns from, as 0 or 1."""
        loss, _, kept_by_second = teach_each_other(first, second, batch.labels, batch.drawn["forget"])
        return loss, kept_by_second


@dataclass(frozen=True, kw_only=True)
class CoTeachingPlus(CoTeaching):
    """Co-teaching among the rows on which the networks disagree, or among all if there is none.

    Attributes:
        warmup: The share of the schedule that is plain Co-teaching. The other options are `CoTeaching`'s.
    """

    warmup: Share = 0.1

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        _, first_classes = first.topk(1)
        _, second_classes = second.topk(1)
        disagree = first_classes[:, 0] != second_classes[:, 0]
        is_warming_up = batch.drawn["done"] < self.warmup
        among = disagree | ~disagree.any() | is_warming_up

        forget_rate = batch.drawn["forget"]
        keeps_any = (1 - forget_rate) * among.sum() >= 1
        forget_rate = forget_rate.where(keeps_any, 0)  # Rather than keep none, keep all.
        loss, _, kept_by_second = teach_each_other(first, second, batch.labels, forget_rate, among)
        return loss, kept_by_second


class TwoNets(Method):
    """Trains `net` and `peer` together on the options' `loss`.

    Attributes:
        is_small: (c,) whether a class has at most the median number of images.
    """

    def __init__(self, setup: Setup, options: CoTeaching) -> None:
        super().__init__(setup)
        self.options = options
        self.peer = setup.new_net()
        sizes = setup.labels.bincount(minlength=setup.classes)
        self.is_small = nn.Buffer(sizes <= sizes.median())

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        train = partial(Round, stage="train", optim=schedule.optim(self.net, self.peer), loss=self.loss, draw=self.draw)
        return [train(epoch=epoch) for epoch in range(schedule.epochs)]

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, float]:
        """This epoch's forget rate, and the share of the schedule that is done."""
        options = self.options
        done = int(epoch) / self.setup.schedule.epochs
        forget_rate = self.setup.told_noise_rate if options.forget_rate is None else options.forget_rate
        if options.ramp:
            forget_rate *= min(done / options.ramp, 1.0)
        return {"forget": forget_rate, "done": done}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        loss, kept = self.options.loss(self.net(batch.images), self.peer(batch.images), batch)
        # Logged because small losses favour large classes.
        kept_of_small_classes = weighted_mean(kept, self.is_small[batch.labels].float())
        return {"loss": loss, "kept": kept.mean(), "kept_of_small_classes": kept_of_small_classes}
