"""Extended T (Xia et al. 2020) as in its CIFAR experiments: a linear head, one more output, and whole matrices."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.methods.extended_t import meta_logit_for
from facenoise.noise.clustering import cluster
from facenoise.noise.dense_transition import DenseMatrices, Estimator, estimate_rows
from facenoise.plugin import Batch, Method, MethodOptions, Optim, Round, Run, Setup, plain_loss

_NO_META = -1e4


@dataclass(frozen=True, kw_only=True)
class DenseExtendedT(MethodOptions):
    """The paper's choices are estimator="anchors", top=0.03, shrink=0, meta="smallest" and weighted="corrected"."""

    clusters: int = 1
    warmup: float = 1 / 6
    estimator: Estimator = "counts"
    top: float = 0.01
    shrink: float = 0.3  # How far T is drawn towards the identity. The papers have 0.
    meta: Literal["unmatched", "smallest"] = "unmatched"  # Which of the c + 1 clusters is the meta class.
    weighted: Literal["plain", "corrected"] = "plain"  # β weights −log g_y, or Eq. 7's −log (T*ᵀg)_y.
    revise: float = 0.1  # The length of revision, which follows the schedule, as a share of it.
    revise_lr: float = 5e-7

    def __post_init__(self) -> None:
        self._check(shares="warmup top shrink")
        require(1 <= self.clusters <= 16, "method.clusters must be from 1 to 16.")

    def build(self, setup: Setup) -> Method:
        return DenseExtendedTMethod(setup, self)


def meta_cluster(assigned: Tensor, labels: Tensor, classes: int, rule: str) -> int:
    """Of c + 1 clusters: the smallest, or the one left over when each class takes the cluster that fits it best."""
    counts = (assigned * classes + labels).bincount(minlength=(classes + 1) * classes).view(-1, classes).cpu()
    if rule == "smallest":
        return int(counts.sum(1).argmin())
    matched, _ = linear_sum_assignment(counts.numpy(), maximize=True)
    return (set(range(classes + 1)) - set(matched.tolist())).pop()


class DenseExtendedTMethod(Method):
    def __init__(self, setup: Setup, options: DenseExtendedT) -> None:
        super().__init__(setup)
        require(self.net.is_linear, "DenseExtendedT needs head.kind=linear. With a margin head, use ExtendedT.")
        self.options = options
        self.matrices = DenseMatrices(options.clusters, setup.classes, meta=True)
        self.cluster = nn.Buffer(torch.zeros(len(setup.labels), dtype=torch.uint8))
        self.meta = nn.Linear(self.net.head.embedding_size, 1)  # The last of the c + 1 outputs.
        nn.init.constant_(self.meta.bias, _NO_META)

    def plan(self) -> list[Round]:
        options, schedule = self.options, self.setup.schedule
        warm, end, plain = schedule.part(options.warmup), schedule.epochs, partial(plain_loss, self.net)
        step = partial(Round, optim=schedule.optim(self.net, self.meta), keep_best=True)
        adam = Optim.gentle(self, options.revise_lr)
        revise = partial(Round, stage="revise", optim=adam, loss=partial(self.loss, revising=True))
        return [
            *(step(stage="warm-up", epoch=e, loss=plain) for e in range(warm)),
            *(
                step(stage="reweight", epoch=e, loss=self.loss, prepare=self.estimate if e == warm else None)
                for e in range(warm, end)
            ),
            *(revise(epoch=end + e, prepare=None if e else self.begin) for e in range(schedule.part(options.revise))),
        ]

    def log_posteriors(self, images: Tensor) -> Tensor:
        """(B, c + 1) log g"""
        features = self.net.features(images)
        return torch.cat([self.net.head(features).dense(), self.meta(features)], 1).log_softmax(1)

    def loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """β·ℓ with β = g_y / (T*ᵀg)_y. Only revision learns through β, or calling everything meta would pay."""
        log_g, labels = self.log_posteriors(batch.images), batch.labels[:, None]
        own = log_g.gather(1, labels)
        given = self.matrices.given(log_g.exp(), self.cluster[batch.ids].long()).gather(1, labels).log()
        beta = (own - given).exp() if revising else (own - given).exp().detach()
        loss = -(beta * (own if self.options.weighted == "plain" else given)).mean()
        return {"loss": loss, "weight": beta.mean(), "meta_probability": log_g[:, -1].exp().mean()}

    @torch.no_grad()
    def estimate(self, run: Run) -> None:
        """Algorithm 1."""
        run.restore_best("warm-up")
        options, labels, classes = self.options, self.setup.labels, self.setup.classes
        with run.scan(self.net.embed) as rows:
            assigned = cluster(rows, classes + 1, run.rng)
            self.cluster.copy_(cluster(rows, options.clusters, run.rng))
            features = torch.cat([chunk for _, chunk in rows.chunks()])
        outside = assigned == meta_cluster(assigned, labels, classes, options.meta)
        centroid = features[outside].sum(0) / outside.sum().clamp(min=1)
        logits = self.net.head(features).dense()
        confidences = torch.cat([logits.log_softmax(1), -(features - centroid).norm(dim=1, keepdim=True)], 1)
        estimate, borrowed = estimate_rows(
            confidences, logits.softmax(1), labels, self.cluster, options.clusters, options.estimator, options.top
        )
        self.matrices.set(estimate, options.shrink)

        # The meta output starts along its centroid, as long as a class's weights, with its cluster's share.
        share = float(outside.float().mean().clamp(max=0.9))
        length = (self.net.head(torch.eye(len(centroid)).to(centroid)).dense().std(0) * len(centroid) ** 0.5).mean()
        self.meta.weight.copy_(length * F.normalize(centroid - features.mean(0), dim=0))
        self.meta.bias.fill_(meta_logit_for(logits.logsumexp(1) - features @ self.meta.weight[0], share))
        diagonal = float(estimate.diagonal(dim1=1, dim2=2).mean())
        run.log({"diagonal": diagonal, "meta_share": share, "borrowed_rows": borrowed})

    def begin(self, run: Run) -> None:
        run.restore_best("reweight")

    def predict_label(self, images: Tensor) -> Tensor:
        return (self.log_posteriors(images).exp() @ self.transition()).argmax(1)

    def transition(self) -> Tensor:
        """The clusters' matrices, weighted by their sizes."""
        sizes = self.cluster.bincount(minlength=self.options.clusters) / len(self.cluster)
        return (sizes[:, None, None] * self.matrices.entries().detach()).sum(0)
