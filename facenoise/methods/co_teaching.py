"""Small-loss selection with two networks: Co-teaching (Han et al. 2018) and Co-teaching+ (Yu et al. 2019)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.methods.stages import stage
from facenoise.plugin import Batch, Logits, Method, MethodOptions, Round, Setup, Share, weighted_mean

_ROUNDING = 1e-4  # This is added before rounding down, so that a float32 error cannot turn 18 into 17.


def keep_smallest(losses: Tensor, forget_rate: Tensor, among: Tensor | None = None) -> Tensor:
    """Return a (B,) mask of 0 and 1 that selects the ⌊(1 − forget_rate)·n⌋ smallest losses, but at least one.

    The candidates are the n rows that the (B,) mask `among` marks, or all rows by default.
    """
    if among is None:
        among = torch.ones_like(losses, dtype=torch.bool)
    ranks = losses.detach().where(among, torch.inf).argsort(stable=True).argsort()
    count = ((1 - forget_rate) * among.sum() + _ROUNDING).floor().clamp(min=1)
    return (ranks < count).float()


def teach_each_other(
    first: Logits, second: Logits, labels: Tensor, forget_rate: Tensor, among: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Let each network select its smallest losses, and train the other network on the selected samples.

    Returns:
        The sum of both networks' losses, and the (B,) masks of the samples that the first and the second selected.
    """
    kept_by_first = keep_smallest(first.cross_entropy(labels), forget_rate, among)
    kept_by_second = keep_smallest(second.cross_entropy(labels), forget_rate, among)
    first_loss = weighted_mean(first.margin_loss(labels), kept_by_second)
    second_loss = weighted_mean(second.margin_loss(labels), kept_by_first)
    return first_loss + second_loss, kept_by_first, kept_by_second


@dataclass(frozen=True, kw_only=True)
class CoTeaching(MethodOptions):
    """Two networks that select each other's training samples.

    1. Both networks compute the cross entropy of the same batch of B samples.
    2. Each selects its ⌊(1 − r)·B⌋ smallest losses, where r is the forget rate.
    3. Each minimises its mean loss over the other network's selection.

    The first network is evaluated and exported. Departure from the paper, for a margin head: samples are selected
    without the margin, and trained with it.

    Attributes:
        forget_rate: r, the share of each batch to drop, which is the assumed noise rate. The default is
            `data.noise_rate`, because the papers assume that the rate is known.
        ramp: The share of the schedule over which r rises from 0.
    """

    forget_rate: Share | None = None
    ramp: Share = 0.05

    def build(self, setup: Setup) -> Method:
        return TwoNets(setup, self)

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss from both networks' logits, and the (B,) mask of the samples that train the first network."""
        loss, _, kept_by_second = teach_each_other(first, second, batch.labels, batch.drawn["forget"])
        return loss, kept_by_second


@dataclass(frozen=True, kw_only=True)
class CoTeachingPlus(CoTeaching):
    """Co-teaching on only the samples for which the two networks predict different classes.

    Departure from the paper: if the networks agree on the whole batch, the step is plain Co-teaching.

    Attributes:
        warmup: The share of the schedule that uses plain Co-teaching. `CoTeaching` describes the other options.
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
        forget_rate = forget_rate.where(keeps_any, 0)  # If no sample would be kept, keep all the candidates.
        loss, _, kept_by_second = teach_each_other(first, second, batch.labels, forget_rate, among)
        return loss, kept_by_second


class TwoNets(Method):
    """The method that trains `net` and `peer` together, with the `loss` of its options.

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
        optim = schedule.optim(self.net, self.peer)
        return stage("train", range(schedule.epochs), optim=optim, loss=self.loss, draw=self.draw)

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, float]:
        """Return this epoch's forget rate, and the share of the schedule that is done."""
        options = self.options
        done = int(epoch) / self.setup.schedule.epochs
        forget_rate = self.setup.told_noise_rate if options.forget_rate is None else options.forget_rate
        if options.ramp:
            forget_rate *= min(done / options.ramp, 1.0)
        return {"forget": forget_rate, "done": done}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        loss, kept = self.options.loss(self.net(batch.images), self.peer(batch.images), batch)
        # This figure is recorded because small-loss selection favours large classes.
        kept_of_small_classes = weighted_mean(kept, self.is_small[batch.labels].float())
        return {"loss": loss, "kept": kept.mean(), "kept_of_small_classes": kept_of_small_classes}
