"""EvidentialMix (Sachdeva et al. 2021). NetS splits the data three ways, and NetD learns from that split."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.methods.mixmatch import MixMatch, MixMatchStep
from facenoise.noise.evidence import doubt_labels, split_doubt
from facenoise.noise.mixtures import scale_by_class, split_losses
from facenoise.plugin import Batch, Logits, Method, NoiseEstimate, Round, Run, Setup, Stream, plain_loss, weighted_mean

_COMPONENTS = 20


@dataclass(frozen=True, kw_only=True)
class EvidentialMix(MixMatch):
    """`split="relu"` is the paper's. It goes flat with many classes, so "exp" and "cosines" are variants for faces."""

    warmup: float = 10 / 210  # NetD's.
    ramp: float = 16 / 210
    evidence_warmup: int = 3  # NetS's passes in each epoch of the warm-up.
    split: Literal["relu", "exp", "cosines"] = "relu"
    scaling: Literal["range", "by_class"] = "range"  # "range" is the authors'. It needs a well-trained NetS.
    # Where NetS's rate falls tenfold. In the authors' code it never does. None follows NetD's schedule.
    evidence_milestones: tuple[float, ...] | None = ()
    clean_under: float = 0.3  # Of a component's mean, on the scaled evidential loss.
    closed_over: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(shares="clean_under closed_over", counts="evidence_warmup")

    def build(self, setup: Setup) -> Method:
        return EvidentialMixMethod(setup, self)


def evidential_loss(logits: Logits, labels: Tensor, *, exponential: bool = False) -> Tensor:
    """(B,) Eq. 2 in closed form: 1 − 2μ_y + Q + (1 − Q) / (S + 1), with S = Σα, μ = α / S and Q = Σμ²."""

    def alpha(z: Tensor) -> Tensor:
        return (z.clamp(max=60).exp() if exponential else z.relu()) + 1

    strength = logits.sum(alpha)
    squares = logits.sum(lambda z: (alpha(z) / strength[:, None]).square())
    return 1 - 2 * alpha(logits.take(labels)) / strength + squares + (1 - squares) / (strength + 1)


class EvidentialMixMethod(Method):
    """`net` is NetD, and `judge` is NetS."""

    def __init__(self, setup: Setup, options: EvidentialMix) -> None:
        super().__init__(setup)
        self.options, self.judge = options, setup.new_net()
        self.kinds = nn.Buffer(torch.eye(3)[CLEAN].repeat(len(setup.labels), 1))
        self.relabelled = nn.Buffer(setup.labels.clone())

    def plan(self) -> list[Round]:
        options, schedule = self.options, self.setup.schedule
        step = MixMatchStep(self.setup, options, self.net, self.kinds[:, CLEAN])
        falls = options.evidence_milestones
        own = schedule if falls is None else replace(schedule, decay="step", milestones=falls, ramp=0)
        net_d = partial(Round, optim=schedule.optim(self.net))
        net_s = partial(Round, optim=own.optim(self.judge, name="judge"), loss=self.judge_loss)
        warm_up = [
            *[partial(net_s, stage="warm-up")] * options.evidence_warmup,
            partial(net_d, stage="warm-up", loss=partial(plain_loss, self.net)),
        ]
        mix = [
            partial(
                net_d,
                stage="mix",
                prepare=self.divide,
                loss=step.loss,
                draw=step.draw,
                streams=partial(self.streams, step),
            ),
            partial(net_s, stage="mix", prepare=self.relabel, streams=lambda: [Stream(labels=self.relabelled)]),
        ]
        warm = schedule.part(options.warmup)
        return [turn(epoch=epoch) for epoch in range(schedule.epochs) for turn in (warm_up if epoch < warm else mix)]

    def streams(self, step: MixMatchStep) -> list[Stream]:
        kind = self.kinds.argmax(1)
        return step.streams(kind == CLEAN, kind == CLOSED)

    def judge_loss(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.judge(batch.images)
        if self.options.split == "relu":
            return {"loss": evidential_loss(logits, batch.labels).mean()}
        # With many classes the evidential loss has no gradient. And a margin would memorise the outsiders.
        return {"loss": weighted_mean(logits.margin_loss(batch.labels), 1 - self.kinds[batch.ids, OPEN])}

    def divide(self, run: Run) -> None:
        """Against the original labels, every epoch."""
        self.kinds.copy_(self._by_cosines(run) if self.options.split == "cosines" else self._by_evidence(run))
        _, closed, outside = (self.kinds.argmax(1).bincount(minlength=3) / len(self.kinds)).tolist()
        run.log({"noise_rate": closed + outside, "closed_rate": closed, "open_rate": outside})

    def _by_evidence(self, run: Run) -> Tensor:
        options = self.options

        def kind(means: np.ndarray) -> np.ndarray:
            return np.select([means <= options.clean_under, means >= options.closed_over], [CLEAN, CLOSED], OPEN)

        losses = run.score(lambda batch: self.sample_loss(batch)[:, None])[:, 0]
        scaled = scale_by_class(losses, self.setup.labels) if options.scaling == "by_class" else losses
        return split_losses(scaled, _COMPONENTS, kind, 3, run.rng)

    def sample_loss(self, batch: Batch) -> Tensor:
        return evidential_loss(self.judge(batch.images), batch.labels, exponential=self.options.split != "relu")

    def _by_cosines(self, run: Run) -> Tensor:
        """Near the given class: clean. Near another only: closed-set. Near none: open-set."""
        with run.scan(lambda images: F.normalize(self.judge.embed(images))) as features:
            doubt = doubt_labels(features, self.setup.labels, self.setup.classes, run.rng)
            closed, _ = split_doubt(features, self.setup.labels, doubt)
        return torch.stack([1 - doubt.wrong, doubt.wrong * closed, doubt.wrong * (1 - closed)], 1)

    def relabel(self, run: Run) -> None:
        """argmax of w·p + (1 − w)·onehot(y), with w = P(closed-set). Only the likeliest class can beat the label."""

        def choose(batch: Batch) -> Tensor:
            logits, closed = self.net(batch.images), self.kinds[batch.ids, CLOSED]
            best = logits.topk(1)[1][:, 0]
            lead = logits.probability(best) - logits.probability(batch.labels)
            return best.where(closed * lead > 1 - closed, batch.labels)[:, None]

        ids = np.flatnonzero((self.kinds[:, CLOSED] > 0.5).cpu())  # No other label can change.
        self.relabelled.copy_(self.setup.labels)
        if len(ids):
            self.relabelled[ids] = run.score(choose, ids)[:, 0]
        run.log({"relabelled": float((self.relabelled != self.setup.labels).float().mean())})

    def noise_estimate(self) -> NoiseEstimate:
        _, closed, outside = self.kinds.mean(0).tolist()
        return NoiseEstimate(closed_rate=closed, open_rate=outside, trust=self.kinds[:, CLEAN], kinds=self.kinds)
