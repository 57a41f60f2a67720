"""Negative learning for noisy labels (Kim et al. 2019)."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.methods.stages import stage
from facenoise.plugin import (
    Batch,
    Count,
    Logits,
    Method,
    MethodOptions,
    NonNegative,
    Optim,
    Round,
    Run,
    Setup,
    Share,
    Stream,
    plain_loss,
    require,
    weighted_mean,
)

_CONFIDENCE_EPOCHS = 10  # A sample's confidence is its mean p_y over this many epochs, as in the authors' code.
_FLOOR = 1e-3  # 1 − p is clamped to at least this. Below it, the gradient has few correct digits in float32.
_NOT_SEEN = -1


@dataclass(frozen=True, kw_only=True)
class NLNL(MethodOptions):
    """A method that searches for the clean samples in three stages, and then trains two new networks in turn.

    1. Negative learning: minimise −log(1 − p_k), for random classes k other than the given label.
    2. Continue on only the samples whose confidence, their recent mean p_y, is above 1 / c.
    3. Minimise cross entropy on the samples whose confidence is above `threshold`.
    4. Train a new network on these samples, for the whole schedule.
    5. Train another new network on all samples, with the previous network's predictions as soft labels.

    Departures from the paper: a soft label keeps only `top_k` classes, so the labels take (N, top_k) instead of (N, c).
    For many classes, `warmup` and `negatives=None` give negative learning a gradient.
    Unlike the authors' code, the loss has no class weights, and 1 − p is clamped at 1e-3.

    Attributes:
        search: The length of each of the first three stages, as a share of the schedule.
        search_lr: The constant learning rate of these three stages.
        warmup: The length of plain training before stage 1, as a share of the schedule. A margin head needs a warm-up.
        negatives: The number of classes k that are drawn for each sample at each step. None uses all other classes.
        threshold: The confidence above which a sample counts as clean.
        top_k: The number of classes that each soft label keeps.
    """

    search: NonNegative[float] = 1.5
    search_lr: NonNegative[float] = 0.02
    warmup: Share = 0.0
    negatives: Count | None = 1
    threshold: Share = 0.5
    top_k: Count = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.search_lr > 0, "method.search_lr must be above 0.")

    def build(self, setup: Setup) -> Method:
        return NLNLMethod(setup, self)


def negative_loss(logits: Logits, labels: Tensor, negatives: Tensor | None) -> Tensor:
    """Return the (B,) losses −Σ log(1 − p_k), over the (B, K) classes `negatives` or else all but the label."""

    def term(probability: Tensor) -> Tensor:
        return -(-probability.clamp(max=1 - _FLOOR)).log1p()

    if negatives is not None:
        return term(logits.probability(negatives)).sum(1)
    log_partition = logits.logsumexp()[:, None]
    over_all_classes = logits.sum(lambda z: term((z - log_partition).exp()))
    return over_all_classes - term(logits.probability(labels))


class NLNLMethod(Method):
    """NLNL's state and steps.

    Attributes:
        recent: (N, 10) a ring buffer of each sample's p_y in the latest epochs.
        selected: (N,) whether the current stage trains on each sample.
        soft_classes: (N, top_k) the classes of each soft label.
        soft_weights: (N, top_k) the probabilities of these classes.
    """

    def __init__(self, setup: Setup, options: NLNL) -> None:
        super().__init__(setup)
        require(self.net.head.options.sample_rate == 1, "NLNL relabels among all classes. Set head.sample_rate=1.")
        self.options = options
        samples = len(setup.labels)
        top_k = min(options.top_k, setup.classes)
        self.recent = nn.Buffer(torch.full((samples, _CONFIDENCE_EPOCHS), _NOT_SEEN, dtype=torch.half))
        self.selected = nn.Buffer(torch.ones(samples, dtype=torch.bool))
        self.soft_classes = nn.Buffer(torch.zeros(samples, top_k, dtype=torch.int32))
        self.soft_weights = nn.Buffer(torch.zeros(samples, top_k, dtype=torch.half))

    def plan(self) -> list[Round]:
        options = self.options
        schedule = self.setup.schedule
        constant = replace(schedule, lr=options.search_lr, decay="step", milestones=(), ramp=0)
        search = partial(stage, optim=constant.optim(self.net), draw=self.draw, every=1)
        above_chance = partial(self.select, above=1 / self.setup.classes)
        above_threshold = partial(self.select, above=options.threshold)
        # The stages follow each other, and each gets its range of epochs.
        warmup_epochs = self.setup.warmup_epochs(options.warmup)
        lengths = [warmup_epochs, *[schedule.part(options.search)] * 3, *[schedule.epochs] * 2]
        warm_up, negative, selective_negative, selective_positive, clean, soft = (
            range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))
        )
        return [
            *search("warm-up", warm_up, loss=partial(plain_loss, self.net)),
            *search("negative", negative, loss=self.negative),
            *search("selective negative", selective_negative, prepare=above_chance, loss=self.negative),
            *search("selective positive", selective_positive, prepare=above_threshold, loss=self.positive),
            *stage(
                "clean",
                clean,
                prepare=self.begin_clean,
                optim=self._new_optim(clean.start),
                loss=partial(plain_loss, self.net),
                streams=lambda: [Stream(members=self.selected)],
            ),
            *stage(
                "soft labels",
                soft,
                prepare=self.begin_soft,
                optim=self._new_optim(soft.start),
                loss=self.soft_loss,
            ),
        ]

    def _new_optim(self, start: int) -> Optim:
        """Return a new optimiser for stage 4 or 5, whose schedule begins at the epoch `start`."""
        return self.setup.schedule.optim(self.net, name=f"from {start}", start=start)

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, np.ndarray | float]:
        """Return each negative class's offset from the given label, and this epoch's slot in the ring buffer."""
        steps = rng.integers(1, self.setup.classes, (size, self.options.negatives or 0))
        return {"steps": steps, "slot": np.full(size, int(epoch) % _CONFIDENCE_EPOCHS)}

    def _logits_and_remember(self, batch: Batch) -> Logits:
        logits = self.net(batch.images)
        self.recent[batch.ids, batch.drawn["slot"]] = logits.probability(batch.labels).detach().half()
        return logits

    def negative(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of stages 1 and 2."""
        negatives = None
        if self.options.negatives:
            negatives = (batch.labels[:, None] + batch.drawn["steps"]) % self.setup.classes
        losses = negative_loss(self._logits_and_remember(batch), batch.labels, negatives)
        return {"loss": weighted_mean(losses, self.selected[batch.ids].float())}

    def positive(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of stage 3."""
        losses = self._logits_and_remember(batch).margin_loss(batch.labels)
        return {"loss": weighted_mean(losses, self.selected[batch.ids].float())}

    def soft_loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of stage 5."""
        losses = self.net(batch.images).margin_loss(self.soft_classes[batch.ids].long())
        return {"loss": weighted_mean(losses, self.soft_weights[batch.ids].float())}

    def select(self, run: Run, above: float) -> None:
        """Select the samples whose confidence is greater than `above`."""
        times_seen = (self.recent >= 0).sum(1)
        confidence = self.recent.clamp(min=0).sum(1) / times_seen.clamp(min=1)
        self.selected.copy_(confidence > above)
        run.log({"selected": float(self.selected.float().mean())})

    def begin_clean(self, run: Run) -> None:
        self.select(run, self.options.threshold)
        self.reset(self.net)

    def begin_soft(self, run: Run) -> None:
        def soft_labels(batch: Batch) -> Tensor:
            logits = self.net(batch.images)
            _, classes = logits.topk(self.soft_classes.shape[1])
            return torch.cat([classes, logits.probability(classes)], dim=1)

        classes, weights = run.score(soft_labels).chunk(2, dim=1)
        self.soft_classes.copy_(classes)
        self.soft_weights.copy_(weights)
        self.reset(self.net)
