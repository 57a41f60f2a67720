"""Triage, this project's own method: weight the clean, relabel the closed-set, and keep the rest as negatives."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.errors import require
from facenoise.noise.evidence import doubt_labels, split_doubt, whiten
from facenoise.plugin import Batch, Method, MethodOptions, NoiseEstimate, Round, Run, Setup, Stream, weighted_mean

_MAX_OVERLAP = 0.2  # Past this share of right labels that score like wrong ones, the estimate is a guess.


@dataclass(frozen=True, kw_only=True)
class Triage(MethodOptions):
    warmup: float = 0.15  # The share of the schedule that believes every label.
    interval: int = 2  # Epochs between scans.
    memory: float = 0.5  # The weight of earlier scans in a sample's verdict.
    relabel: float = 0.7  # The P(closed-set) past which a label moves; 1 for never.

    def __post_init__(self) -> None:
        self._check(shares="warmup memory relabel", counts="interval")

    def build(self, setup: Setup) -> Method:
        return TriageMethod(setup, self)


class TriageMethod(Method):
    def __init__(self, setup: Setup, options: Triage) -> None:
        super().__init__(setup)
        require(not self.net.is_linear, "Triage needs a margin head. Set head.kind=arcface.")
        self.options = options
        self.kinds = nn.Buffer(torch.eye(3)[CLEAN].repeat(len(setup.labels), 1))
        self.targets = nn.Buffer(setup.labels.clone())
        self.rivals = nn.Buffer(setup.labels.clone())  # The nearest other class in the last scan.
        self.scanned = nn.Buffer(torch.tensor(False))
        self.settled = nn.Buffer(torch.tensor(False))

    def plan(self) -> list[Round]:
        schedule, options = self.setup.schedule, self.options
        step, warm = partial(Round, optim=schedule.optim(self.net), loss=self.loss), schedule.part(options.warmup)
        triage = partial(step, stage="triage", streams=lambda: [Stream(labels=self.targets)])
        return [
            *(step(stage="warm-up", epoch=e) for e in range(warm)),
            *(
                triage(epoch=e, prepare=None if (e - warm) % options.interval else self.judge)
                for e in range(warm, schedule.epochs)
            ),
        ]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The head's loss, weighted by P(clean)², with the batch's faces of other labels as further classes.

        So a face that gets no weight still teaches the network who the others are not.
        """
        features, labels = self.net.features(batch.images), batch.labels
        weights = self.kinds[batch.ids, CLEAN].square().where(labels == self.setup.labels[batch.ids], 1)
        logits, unit = self.net.head(features).with_margin(labels), F.normalize(features)
        pairs = (self.net.head.options.scale * unit @ unit.T).where(labels[:, None] != labels, -1e4)
        losses = torch.logaddexp(logits.logsumexp(), pairs.logsumexp(1)) - logits.take(labels)
        return {"loss": weighted_mean(losses, weights), "weight": weights.mean()}

    def judge(self, run: Run) -> None:
        labels, options = self.setup.labels, self.options
        with run.scan(lambda images: F.normalize(self.net.embed(images))) as features:
            whiten(features, run.rng)
            doubt = doubt_labels(features, labels, self.setup.classes, run.rng)
            closed, rivals = split_doubt(features, labels, doubt)
        kinds = torch.stack([1 - doubt.wrong, doubt.wrong * closed, doubt.wrong * (1 - closed)], 1)
        # Training on a new label would confirm it, so a moved sample is not judged again.
        moved = self.targets != labels
        self.kinds.copy_(self.kinds.where(moved[:, None], kinds.lerp(self.kinds, options.memory * self.scanned)))
        move = ~moved & (kinds[:, CLOSED] > options.relabel) & (rivals == self.rivals)
        self.targets.copy_(rivals.where(move, self.targets))
        self.kinds.copy_(kinds.where(move[:, None], self.kinds))
        self.rivals.copy_(rivals)
        self.scanned.fill_(True)
        self.settled.fill_(doubt.overlap <= _MAX_OVERLAP)
        run.log({"noise_rate": doubt.rate, "relabelled": float((self.targets != labels).float().mean())})

    def noise_estimate(self) -> NoiseEstimate:
        _, closed, outside = self.kinds.mean(0).tolist()
        return NoiseEstimate(
            closed_rate=closed,
            open_rate=outside,
            settled=bool(self.settled),
            trust=self.kinds[:, CLEAN],
            kinds=self.kinds,
        )
