"""Extended T (Xia et al. 2020) for a margin head with many classes. docs/extended-t.md names each departure."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.noise.clustering import cluster
from facenoise.noise.evidence import MIN_CLASS_SIZE, doubt_labels, split_doubt
from facenoise.noise.transition import ExtendedMatrices
from facenoise.plugin import (
    Batch,
    Logits,
    Method,
    MethodOptions,
    NoiseEstimate,
    Optim,
    Round,
    Run,
    Setup,
    plain_loss,
    weighted_mean,
)
from facenoise.progress import log

_PER_COLUMN = 4
_CALIBRATED_ON, _CALIBRATION_BATCH = 2048, 256
_SHARPNESSES = (0.05, 0.1, 0.15, 0.2, 0.27, 0.35, 0.45, 0.6, 0.8, 1.0)
_SETTLES_UNDER = 0.6  # A network that knows nothing reports a higher rate, with any overlap.
_NO_META = -1e4
_TINY = 1e-30


@dataclass(frozen=True, kw_only=True)
class ExtendedT(MethodOptions):
    clusters: int = 1  # The k of Extended T-k: how many matrices.
    warmup: float = 0.15  # The share of the schedule that believes every label: at least one epoch.
    settle: float = 0.2  # T is estimated each epoch, until under this share of right labels overlap the wrong.
    revise_epochs: int = 1  # They follow the schedule.
    revise_lr: float = 5e-7

    def __post_init__(self) -> None:
        require(1 <= self.clusters <= 16, "method.clusters must be from 1 to 16.")
        require(0 <= self.warmup < 1, "method.warmup is a share of the schedule, from 0 to under 1.")
        require(0 <= self.settle <= 1, "method.settle must be from 0 to 1.")
        require(min(self.revise_epochs, self.revise_lr) >= 0, "method.revise_epochs and revise_lr cannot be negative.")

    def build(self, setup: Setup) -> "ExtendedTMethod":
        return ExtendedTMethod(setup, self)


class ExtendedTMethod(Method):
    cluster: Tensor  # (N,) which matrix each sample uses
    trust: Tensor  # (N,)
    rates: Tensor  # closed-set, open-set
    estimated: Tensor
    settled: Tensor
    sharpness: Tensor  # The posterior g is softmax(sharpness · s · cos θ, meta logit).
    meta_logit: Tensor

    def __init__(self, setup: Setup, options: ExtendedT) -> None:
        super().__init__(setup)
        require(not self.net.is_linear, "ExtendedT is for a margin head. With head.kind=linear, use DenseExtendedT.")
        self.options = options
        self.matrices = ExtendedMatrices(options.clusters, setup.classes, _PER_COLUMN)
        self.register_buffer("cluster", torch.zeros(len(setup.labels), dtype=torch.uint8))
        self.register_buffer("trust", torch.ones(len(setup.labels), dtype=torch.half))
        self.kinds = nn.Buffer(torch.zeros(len(setup.labels), 3, dtype=torch.half))
        self.register_buffer("rates", torch.zeros(2))
        self.register_buffer("estimated", torch.tensor(False))
        self.register_buffer("settled", torch.tensor(False))
        self.register_buffer("sharpness", torch.tensor(1.0))
        self.register_buffer("meta_logit", torch.tensor(_NO_META))

    def plan(self) -> list[Round]:
        options, epochs = self.options, self.setup.schedule.epochs
        warm = max(round(options.warmup * epochs), 1)
        sgd = self.setup.schedule.optim(self.net)
        adam = Optim.gentle(self, options.revise_lr)
        warm_up = partial(Round, stage="warm-up", optim=sgd, loss=partial(plain_loss, self.net))
        reweight = partial(Round, stage="reweight", optim=sgd, loss=self.reweighted_loss, prepare=self.refresh)
        revise = partial(Round, stage="revise", optim=adam, loss=partial(self.reweighted_loss, revising=True))
        return [
            *(warm_up(epoch=e) for e in range(warm)),
            *(reweight(epoch=e, keep_best=options.revise_epochs > 0) for e in range(warm, epochs)),
            *(
                revise(epoch=epochs + e, prepare=None if e else self.begin_revision)
                for e in range(options.revise_epochs)
            ),
        ]

    def reweighted_loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """Σ β·ArcFace / Σ β, after Eq. 7. β is a constant, except that revision learns through it."""
        logits = self.net(batch.images)
        with torch.set_grad_enabled(revising):
            beta = self.weights(logits, batch.labels, self.cluster[batch.ids].long())
        return {"loss": weighted_mean(logits.margin_loss(batch.labels), beta), "weight": beta.mean()}

    def weights(self, logits: Logits, labels: Tensor, clusters: Tensor) -> Tensor:
        """(B,) β = g_y / (T*ᵀg)_y. The margin stays out: it depends on the label, so g would be no posterior."""
        listed, unlisted, total, label_logit = self.matrices.likelihoods(logits.times(self.sharpness), labels, clusters)
        given = _extended(total, self.meta_logit, listed, unlisted)
        return (label_logit - torch.logaddexp(total, self.meta_logit) - given.log()).exp()

    def refresh(self, run: Run) -> None:
        if self.settled:
            # A falling sharpness would now only be fitting wrong labels that the estimate missed.
            self.calibrate(run, lowest=float(self.sharpness))
        else:
            self.estimate(run)
            self.calibrate(run, lowest=0)
        closed, outside = self.rates.tolist()
        run.log({"noise_rate": closed + outside, "closed_rate": closed, "open_rate": outside})

    def begin_revision(self, run: Run) -> None:
        run.restore_best("reweight")
        if self.settled:  # The matrices stay, but the finished network ranks the labels better.
            with run.scan(self.features) as features:
                self.trust.copy_(doubt_labels(features, self.setup.labels, self.setup.classes, run.rng).own)
        self.refresh(run)

    def features(self, images: Tensor) -> Tensor:
        return F.normalize(self.net.embed(images))

    def estimate(self, run: Run) -> None:
        """Algorithm 1: cluster the features, and count an extended matrix in each cluster."""
        labels = self.setup.labels
        with run.scan(self.features) as features:
            doubt = doubt_labels(features, labels, self.setup.classes, run.rng)
            closed_if_wrong, rivals = split_doubt(features, labels, doubt)
            clusters = cluster(features, self.options.clusters, run.rng)
        if not doubt.judged.any():
            log.warning("No class has %d images, so no label can be judged and all are believed.", MIN_CLASS_SIZE)
        closed, outside = doubt.wrong * closed_if_wrong, doubt.wrong * (1 - closed_if_wrong)
        borrowed = self.matrices.count(labels, clusters, rivals, closed, outside)
        self.cluster.copy_(clusters)
        self.trust.copy_(doubt.own)
        self.kinds.copy_(torch.stack([1 - doubt.wrong, closed, outside], 1))
        self.rates.copy_(torch.stack([closed.mean(), outside.mean()]))
        self.estimated.fill_(True)
        # Once right and wrong labels stand apart, more training only hides wrong ones by memorising them.
        self.settled.fill_(doubt.overlap < self.options.settle and doubt.rate < _SETTLES_UNDER)
        run.log({"overlap": doubt.overlap, "borrowed_rows": borrowed})

    @torch.no_grad()
    def calibrate(self, run: Run, lowest: float) -> None:
        """Choose the sharpness under which the given labels are likeliest, and the meta logit that goes with it.

        A weak network is sure of wrong answers. Taken at its word, it would leave a few samples all the weight.
        """
        count = len(self.cluster)
        ids = np.sort(run.rng.choice(count, min(count, _CALIBRATED_ON), replace=False))
        labels, clusters = self.setup.labels[ids], self.cluster[ids].long()
        sharpnesses, parts = [value for value in _SHARPNESSES if value > lowest - 1e-6], []
        with run.scan(self.features, ids) as features:
            for at, rows in features.chunks(_CALIBRATION_BATCH):
                logits = self.net.head(rows)
                parts.append(torch.stack([
                    torch.stack(self.matrices.likelihoods(scaled, labels[at], clusters[at]))
                    for scaled in map(logits.times, sharpnesses)
                ]))  # fmt: skip
        candidates = []
        for sharpness, (listed, unlisted, totals, _) in zip(sharpnesses, torch.cat(parts, 2), strict=True):
            meta_logit = meta_logit_for(totals, float(self.rates[1]))
            fit = float(_extended(totals, meta_logit, listed, unlisted).log().mean())
            candidates.append((fit, sharpness, meta_logit, float(torch.sigmoid(meta_logit - totals).mean())))
        _, sharpness, meta_logit, meta_share = max(candidates)
        self.sharpness.fill_(sharpness)
        self.meta_logit.fill_(meta_logit)
        run.log({"sharpness": sharpness, "meta_probability": meta_share})

    def noise_estimate(self) -> NoiseEstimate | None:
        closed, outside = self.rates.tolist()
        estimate = NoiseEstimate(
            closed_rate=closed, open_rate=outside, settled=bool(self.settled), trust=self.trust, kinds=self.kinds
        )
        return estimate if self.estimated else None


def _extended(total: Tensor, meta_logit: Tensor | float, listed: Tensor, unlisted: Tensor) -> Tensor:
    """(T*ᵀg)_y. `total` is the logsumexp of the listed classes' logits."""
    return (torch.sigmoid(total - meta_logit) * listed + torch.sigmoid(meta_logit - total) * unlisted).clamp(min=_TINY)


def meta_logit_for(totals: Tensor, share: float) -> float:
    """The one logit that gives the meta class a mean probability of `share`."""
    if share < 1e-6:
        return _NO_META
    odds = math.log(share / (1 - share))
    low, high = float(totals.min()) + odds - 1, float(totals.max()) + odds + 1
    return brentq(lambda logit: float(torch.sigmoid(logit - totals).mean()) - share, low, high, xtol=1e-4)
