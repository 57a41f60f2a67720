"""Iterative learning with open-set noise (Wang et al. 2018)."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.noise.outliers import outlier_factors, outlier_scores
from facenoise.plugin import Batch, Method, MethodOptions, Round, Run, Setup, Stream, plain_loss, weighted_mean


@dataclass(frozen=True, kw_only=True)
class ILON(MethodOptions):
    warmup: float = 0.02  # The share of the schedule before the first detection.
    interval: float = 0.1  # The share of the schedule between detections.
    contrast: float = 1.0  # η
    per_class: int = 1  # With many classes, a random batch holds no two images of one.

    def __post_init__(self) -> None:
        self._check(shares="warmup interval", counts="per_class")

    def build(self, setup: Setup) -> Method:
        return ILONMethod(setup, self)


def contrastive_loss(features: Tensor, labels: Tensor, outliers: Tensor) -> Tensor:
    """d² for two inliers of one class; max(0, 1 − d)² for other pairs, except two outliers."""
    unit = F.normalize(features)
    squares = (2 - 2 * unit @ unit.T).clamp(min=1e-6)
    counted = ~(outliers[:, None] & outliers).triu(1) & torch.ones_like(squares, dtype=torch.bool).triu(1)
    alike = (labels[:, None] == labels) & ~(outliers[:, None] | outliers)
    pushed = (1 - squares.sqrt()).relu().square()
    return weighted_mean(squares, (counted & alike).float()) + weighted_mean(pushed, (counted & ~alike).float())


class ILONMethod(Method):
    def __init__(self, setup: Setup, options: ILON) -> None:
        super().__init__(setup)
        self.options = options
        self.factors = nn.Buffer(torch.zeros(len(setup.labels)))  # Summed over the detections so far.
        self.scores = nn.Buffer(torch.zeros(len(setup.labels)))

    def plan(self) -> list[Round]:
        options, schedule = self.options, self.setup.schedule
        warm, interval = schedule.part(options.warmup), schedule.part(options.interval) or 1
        step, plain = partial(Round, optim=schedule.optim(self.net)), partial(plain_loss, self.net)
        iterate = partial(step, stage="iterate", loss=self.loss, streams=lambda: [Stream(per_class=options.per_class)])
        return [
            *(step(stage="warm-up", epoch=e, loss=plain) for e in range(warm)),
            *(
                iterate(epoch=e, prepare=None if (e - warm) % interval else self.detect)
                for e in range(warm, schedule.epochs)
            ),
        ]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        features, scores = self.net.features(batch.images), self.scores[batch.ids]
        weights = (1 - scores).where(scores > 0.5, 1)
        contrast = contrastive_loss(features, batch.labels, scores > 0.5)
        loss = weighted_mean(self.net.head(features).margin_loss(batch.labels), weights)
        return {"loss": loss + self.options.contrast * contrast, "contrast": contrast}

    def detect(self, run: Run) -> None:
        with run.scan(lambda images: F.normalize(self.net.embed(images))) as features:
            self.factors.add_(outlier_factors(features, self.setup.labels))
        self.scores.copy_(outlier_scores(self.factors, self.setup.labels))
        run.log({"noise_rate": float((self.scores > 0.5).float().mean())})
