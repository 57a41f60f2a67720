"""Negative learning for noisy labels (Kim et al. 2019)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.plugin import Batch, Logits, Method, MethodOptions, Round, Run, Setup, Stream, plain_loss, weighted_mean

_REMEMBERED = 10  # Confidence is p_y over so many epochs.
_FLOOR = 1e-3  # Of 1 − p. Below it, float32 leaves the gradient few right digits.


@dataclass(frozen=True, kw_only=True)
class NLNL(MethodOptions):
    """Three stages find the clean samples. Then two fresh networks each train for the schedule."""

    search: float = 1.5  # The length of each of the first three stages, as a share of the schedule.
    search_lr: float = 0.02
    warmup: float = 0.0  # Plain training before them. A margin head needs some.
    negatives: int | None = 1  # Drawn for each sample at each step; none for all other classes.
    threshold: float = 0.5
    top_k: int = 10  # The classes kept of each soft label.

    def __post_init__(self) -> None:
        self._check(shares="warmup threshold", counts="negatives top_k")
        require(self.search_lr > 0, "method.search_lr must be above 0.")

    def build(self, setup: Setup) -> Method:
        return NLNLMethod(setup, self)


def negative_loss(logits: Logits, labels: Tensor, negatives: Tensor | None) -> Tensor:
    """(B,) −Σ log(1 − p_k), over the (B, K) `negatives`, or over every class but the label."""

    def term(probability: Tensor) -> Tensor:
        return -(-probability.clamp(max=1 - _FLOOR)).log1p()

    if negatives is not None:
        return term(logits.probability(negatives)).sum(1)
    total = logits.logsumexp()[:, None]
    return logits.sum(lambda z: term((z - total).exp())) - term(logits.probability(labels))


class NLNLMethod(Method):
    def __init__(self, setup: Setup, options: NLNL) -> None:
        super().__init__(setup)
        require(self.net.head.options.sample_rate == 1, "NLNL relabels among all classes. Set head.sample_rate=1.")
        self.options, count, kept = options, len(setup.labels), min(options.top_k, setup.classes)
        self.recent = nn.Buffer(torch.full((count, _REMEMBERED), -1, dtype=torch.half))  # −1: not seen yet
        self.selected = nn.Buffer(torch.ones(count, dtype=torch.bool))
        self.soft_classes = nn.Buffer(torch.zeros(count, kept, dtype=torch.int32))
        self.soft_weights = nn.Buffer(torch.zeros(count, kept, dtype=torch.half))

    def plan(self) -> list[Round]:
        options, schedule = self.options, self.setup.schedule
        steady = replace(schedule, lr=options.search_lr, decay="step", milestones=(), ramp=0)
        search = partial(Round, optim=steady.optim(self.net), draw=self.draw)
        plain, length = partial(plain_loss, self.net), schedule.part(options.search)
        above_chance, confident = (partial(self.select, above=p) for p in (1 / self.setup.classes, options.threshold))
        stages = [
            *[partial(search, stage="warm-up", loss=plain)] * schedule.part(options.warmup),
            *[partial(search, stage="negative", loss=self.negative)] * length,
            *[partial(search, stage="selective negative", loss=self.negative, prepare=above_chance)] * length,
            *[partial(search, stage="selective positive", loss=self.positive, prepare=confident)] * length,
        ]
        rounds = [stage(epoch=epoch) for epoch, stage in enumerate(stages)]
        clean = partial(Round, stage="clean", loss=plain, streams=lambda: [Stream(members=self.selected)])
        soft = partial(Round, stage="soft labels", loss=self.soft)
        for stage, begin in ((clean, self.begin_clean), (soft, self.begin_soft)):
            start = len(rounds)
            optim = schedule.optim(self.net, name=f"from {start}", start=start)
            rounds += [
                stage(epoch=start + e, optim=optim, prepare=None if e else begin) for e in range(schedule.epochs)
            ]
        return rounds

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, np.ndarray | float]:
        steps = rng.integers(1, self.setup.classes, (size, self.options.negatives or 0))
        return {"steps": steps, "slot": np.full(size, int(epoch) % _REMEMBERED)}

    def _remembered(self, batch: Batch) -> Logits:
        logits = self.net(batch.images)
        self.recent[batch.ids, batch.drawn["slot"]] = logits.probability(batch.labels).detach().half()
        return logits

    def negative(self, batch: Batch) -> dict[str, Tensor]:
        negatives = (batch.labels[:, None] + batch.drawn["steps"]) % self.setup.classes
        losses = negative_loss(self._remembered(batch), batch.labels, negatives if self.options.negatives else None)
        return {"loss": weighted_mean(losses, self.selected[batch.ids].float())}

    def positive(self, batch: Batch) -> dict[str, Tensor]:
        losses = self._remembered(batch).margin_loss(batch.labels)
        return {"loss": weighted_mean(losses, self.selected[batch.ids].float())}

    def soft(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.net(batch.images).margin_loss(self.soft_classes[batch.ids].long())
        return {"loss": weighted_mean(losses, self.soft_weights[batch.ids].float())}

    def select(self, run: Run, above: float) -> None:
        confidence = self.recent.clamp(min=0).sum(1) / (self.recent >= 0).sum(1).clamp(min=1)
        self.selected.copy_(confidence > above)
        run.log({"selected": float(self.selected.float().mean())})

    def begin_clean(self, run: Run) -> None:
        self.select(run, self.options.threshold)
        self.reset(self.net)

    def begin_soft(self, run: Run) -> None:
        def likeliest(batch: Batch) -> Tensor:
            logits = self.net(batch.images)
            classes = logits.topk(self.soft_classes.shape[1])[1]
            return torch.cat([classes, logits.probability(classes)], 1)

        classes, weights = run.score(likeliest).chunk(2, 1)
        self.soft_classes.copy_(classes)
        self.soft_weights.copy_(weights)
        self.reset(self.net)
