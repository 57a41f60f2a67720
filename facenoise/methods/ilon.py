"""Iterative learning with open-set noise (Wang et al. 2018)."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.methods.stages import stage
from facenoise.plugin import (
    Batch,
    Count,
    Method,
    MethodOptions,
    NonNegative,
    Round,
    Run,
    Setup,
    Share,
    Stream,
    plain_loss,
    weighted_mean,
)
from facenoise.plugin.maths import outlier_factors

_OUTLIER_OVER = 0.5  # A sample whose score is over this threshold is an outlier, as in the paper.


@dataclass(frozen=True, kw_only=True)
class ILON(MethodOptions):
    """A method that detects each class's outliers, weights them down, and pushes them away from the inliers.

    1. Warm up on the given labels.
    2. Every few epochs, add each sample's local outlier factor within its class to a running sum, and scale the (N,)
       sums to scores o from 0 to 1. A sample with o > 0.5 is an outlier.
    3. Minimise cross entropy, in which an outlier has the weight 1 − o, plus η times a contrastive loss.

    Departure from the paper: the contrastive loss uses every pair in a batch instead of mined pairs, with normalised
    features.

    Attributes:
        warmup: The share of the schedule before the first detection.
        interval: The share of the schedule between detections.
        contrast: η, the weight of the contrastive loss.
        per_class: The number of images of one class that are drawn together. With many classes, a random batch would
            rarely hold two images of the same class.
    """

    warmup: Share = 0.02
    interval: Share = 0.1
    contrast: NonNegative[float] = 1.0
    per_class: Count = 1

    def build(self, setup: Setup) -> Method:
        return ILONMethod(setup, self)


def contrastive_loss(features: Tensor, labels: Tensor, is_outlier: Tensor) -> Tensor:
    """Return the contrastive loss over all pairs of the (B, d) `features`.

    A pair at distance r costs r² if both are inliers of the same class, and otherwise max(0, 1 − r)². Pairs of two
    outliers are left out. The two types of pair are averaged separately.
    """
    unit = F.normalize(features)
    squared_distances = (2 - 2 * unit @ unit.T).clamp(min=1e-6)
    both_outliers = is_outlier[:, None] & is_outlier
    either_outlier = is_outlier[:, None] | is_outlier
    is_counted = (~both_outliers).triu(1)
    is_similar = (labels[:, None] == labels) & ~either_outlier

    squared_shortfalls = (1 - squared_distances.sqrt()).relu().square()
    pull = weighted_mean(squared_distances, (is_counted & is_similar).float())
    push = weighted_mean(squared_shortfalls, (is_counted & ~is_similar).float())
    return pull + push


def outlier_scores(factors: Tensor, labels: Tensor) -> Tensor:
    """Return the (N,) scores max(0, erf(z / √2)), where z is each factor's z-score within its class.

    The score is 0 in a class whose factors are all equal.
    """

    def class_mean(values: Tensor) -> Tensor:
        return (labels.bincount(values.double()) / labels.bincount().clamp(min=1))[labels]

    deviations = factors - class_mean(factors)
    spread = class_mean(deviations.square()).sqrt()
    scores = torch.erf(deviations / (2**0.5 * spread)).clamp(min=0)
    return scores.where(spread > 1e-6, 0).float()


class ILONMethod(Method):
    """ILON's state and steps.

    Attributes:
        factors: (N,) each sample's local outlier factors, summed over the detections so far.
        scores: (N,) the summed factors, scaled to the range from 0 to 1.
    """

    def __init__(self, setup: Setup, options: ILON) -> None:
        super().__init__(setup)
        self.options = options
        self.factors = nn.Buffer(torch.zeros(len(setup.labels)))
        self.scores = nn.Buffer(torch.zeros(len(setup.labels)))

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        warmup_epochs = self.setup.warmup_epochs(self.options.warmup)
        optim = schedule.optim(self.net)
        warm_up = stage("warm-up", range(warmup_epochs), optim=optim, loss=partial(plain_loss, self.net))
        iterate = stage(
            "iterate",
            range(warmup_epochs, schedule.epochs),
            prepare=self.detect,
            every=max(schedule.part(self.options.interval), 1),
            optim=optim,
            loss=self.loss,
            streams=self.streams,
        )
        return warm_up + iterate

    def streams(self) -> list[Stream]:
        return [Stream(per_class=self.options.per_class)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return cross entropy, in which an outlier has the weight 1 − score, plus η times the contrastive loss."""
        scores = self.scores[batch.ids]
        is_outlier = scores > _OUTLIER_OVER
        weights = torch.where(is_outlier, 1 - scores, 1)

        features = self.net.features(batch.images)
        contrast = contrastive_loss(features, batch.labels, is_outlier)
        cross_entropy = weighted_mean(self.net.head(features).margin_loss(batch.labels), weights)
        return {"loss": cross_entropy + self.options.contrast * contrast, "contrast": contrast}

    def detect(self, run: Run) -> None:
        with run.scan(lambda images: F.normalize(self.net.embed(images))) as embeddings:
            self.factors.add_(outlier_factors(embeddings, self.setup.labels))
        self.scores.copy_(outlier_scores(self.factors, self.setup.labels))
        run.log({"noise_rate": float((self.scores > _OUTLIER_OVER).float().mean())})
