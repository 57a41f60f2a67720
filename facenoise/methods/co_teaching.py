"""Small-loss selection with two networks: Co-teaching (Han et al. 2018) and Co-teaching+ (Yu et al. 2019)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.plugin import Batch, Logits, Method, MethodOptions, Round, Setup, weighted_mean


def smallest(losses: Tensor, forget: Tensor, among: Tensor | None = None) -> Tensor:
    """(B,) 1 for the ⌊(1 − forget)·n⌋ smallest losses of the n rows `among`, and at least for one; otherwise 0."""
    among = torch.ones_like(losses, dtype=torch.bool) if among is None else among
    ranks = losses.detach().where(among, torch.inf).argsort(stable=True).argsort()
    return (ranks < ((1 - forget) * among.sum() + 1e-4).floor().clamp(min=1)).float()


def exchange(first: Logits, second: Logits, labels: Tensor, kept: list[Tensor]) -> Tensor:
    """Each network learns from what the other kept."""
    return weighted_mean(first.margin_loss(labels), kept[1]) + weighted_mean(second.margin_loss(labels), kept[0])


@dataclass(frozen=True, kw_only=True)
class CoTeaching(MethodOptions):
    forget_rate: float | None = None  # The assumed noise rate. Default: data.noise_rate, as the papers are told it.
    ramp: float = 0.05  # The share of the schedule over which forgetting rises from 0.

    def __post_init__(self) -> None:
        self._check(shares="forget_rate ramp")

    def build(self, setup: Setup) -> Method:
        return TwoNets(setup, self)

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and which rows the first network learns from."""
        kept = [smallest(net.cross_entropy(batch.labels), batch.drawn["forget"]) for net in (first, second)]
        return exchange(first, second, batch.labels, kept), kept[1]


@dataclass(frozen=True, kw_only=True)
class CoTeachingPlus(CoTeaching):
    warmup: float = 0.1  # The share of the schedule that is plain Co-teaching.

    def __post_init__(self) -> None:
        self._check(shares="forget_rate ramp warmup")

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """Co-teaching among the rows on which the networks disagree; among all, if there is none."""
        forget, differ = batch.drawn["forget"], first.topk(1)[1][:, 0] != second.topk(1)[1][:, 0]
        among = differ | ~differ.any() | (batch.drawn["done"] < self.warmup)
        forget = forget * ((1 - forget) * among.sum() >= 1)  # Rather than keep none, keep all.
        kept = [smallest(net.cross_entropy(batch.labels), forget, among) for net in (first, second)]
        return exchange(first, second, batch.labels, kept), kept[1]


class TwoNets(Method):
    def __init__(self, setup: Setup, options: CoTeaching) -> None:
        super().__init__(setup)
        self.options, self.peer = options, setup.new_net()
        sizes = setup.labels.bincount(minlength=setup.classes)
        self.is_small = nn.Buffer(sizes <= sizes.median())

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        optim = schedule.optim(self.net, self.peer)
        return [
            Round(stage="train", epoch=e, optim=optim, loss=self.loss, draw=self.draw) for e in range(schedule.epochs)
        ]

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, float]:
        options, done = self.options, int(epoch) / self.setup.schedule.epochs
        rate = self.setup.told_noise_rate if options.forget_rate is None else options.forget_rate
        return {"forget": rate * min(done / options.ramp, 1.0) if options.ramp else rate, "done": done}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        loss, kept = self.options.loss(self.net(batch.images), self.peer(batch.images), batch)
        # Small losses favour large classes.
        of_small = weighted_mean(kept, self.is_small[batch.labels].float())
        return {"loss": loss, "kept": kept.mean(), "kept_of_small_classes": of_small}
