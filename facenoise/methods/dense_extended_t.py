"""Extended T (Xia et al. 2020) as in its CIFAR experiments: a linear head with an extra output, and dense matrices.

g is the posterior over the c classes and the *meta class* of all open-set images. T* is the (c + 1) × c matrix of
P(given label j | true class i).
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from facenoise.methods.calibration import NO_META, meta_logit_for
from facenoise.methods.dense_transition import DenseMatrices, Estimator, estimate_rows
from facenoise.methods.extended_t import MAX_CLUSTERS
from facenoise.methods.stages import stage
from facenoise.plugin import (
    Batch,
    Method,
    MethodOptions,
    NonNegative,
    Optim,
    Round,
    Run,
    Setup,
    Share,
    plain_loss,
    require,
)
from facenoise.plugin.maths import cluster

_MAX_META_SHARE = 0.9  # The meta class's share is capped below 1, because a share of 1 would need an infinite logit.


@dataclass(frozen=True, kw_only=True)
class DenseExtendedT(MethodOptions):
    """Extended T for a classifier with few classes.

    1. Warm up on the given labels.
    2. Find the meta class among c + 1 clusters of the features, and estimate T* once in each of k clusters.
    3. Minimise β·ℓ, with the weight β = g_y / (T*ᵀg)_y held constant (Eq. 7).
    4. Revise: learn a correction to the matrices, and train the network, with gradients flowing through β.

    The defaults depart from the paper. Its choices are estimator="anchors", top=0.03, shrink=0, meta="smallest" and
    weighted="corrected".

    Attributes:
        clusters: The number of matrices, which is the k in "Extended T-k".
        warmup: The share of the schedule that trains on the given labels.
        estimator: How a row of T* is estimated. "anchors" takes one sample's posterior. "counts" counts the given
            labels of all the class's anchors.
        top: The share of the set that are a class's anchors: its most confident samples. 0 takes a single sample.
        shrink: How far T is shrunk towards the identity, from 0 to 1.
        meta: How the meta class is chosen among the c + 1 clusters. "unmatched" takes the cluster that is left over
            when classes and clusters are matched one to one. "smallest" takes the smallest cluster.
        weighted: The loss ℓ that β weights. "plain" is −log g_y, and "corrected" is Eq. 7's −log (T*ᵀg)_y.
        revise: The length of step 4 as a share of the schedule. These epochs come after the schedule.
        revise_lr: Adam's learning rate in step 4. The default is the paper's.
    """

    clusters: NonNegative[int] = 1
    warmup: Share = 1 / 6
    estimator: Estimator = "counts"
    top: Share = 0.01
    shrink: Share = 0.3
    meta: Literal["unmatched", "smallest"] = "unmatched"
    weighted: Literal["plain", "corrected"] = "plain"
    revise: NonNegative[float] = 0.1
    revise_lr: NonNegative[float] = 5e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.clusters <= MAX_CLUSTERS, f"method.clusters must be from 1 to {MAX_CLUSTERS}.")

    def build(self, setup: Setup) -> Method:
        return DenseExtendedTMethod(setup, self)


def meta_cluster(assigned: Tensor, labels: Tensor, classes: int, rule: str) -> int:
    """Return which of the c + 1 clusters in the (N,) `assigned` is the meta class. `rule` is the option `meta`."""
    clusters = classes + 1
    counts = (assigned * classes + labels).bincount(minlength=clusters * classes).view(clusters, classes).cpu()
    if rule == "smallest":
        return int(counts.sum(1).argmin())
    matched, _ = linear_sum_assignment(counts.numpy(), maximize=True)
    (unmatched,) = set(range(clusters)) - set(matched.tolist())
    return unmatched


class DenseExtendedTMethod(Method):
    """The state and steps of Extended T with dense matrices.

    Attributes:
        matrices: The matrix T* of each cluster.
        cluster: (N,) the index of the matrix that each sample uses.
        meta: The layer that gives the meta class's logit. Its probability is 0 until `estimate` initialises it.
    """

    def __init__(self, setup: Setup, options: DenseExtendedT) -> None:
        super().__init__(setup)
        require(self.net.is_linear, "DenseExtendedT needs head.kind=linear. With a margin head, use ExtendedT.")
        self.options = options
        self.matrices = DenseMatrices(options.clusters, setup.classes, meta=True)
        self.cluster = nn.Buffer(torch.zeros(len(setup.labels), dtype=torch.uint8))
        self.meta = nn.Linear(self.net.head.embedding_size, 1)
        nn.init.constant_(self.meta.bias, NO_META)

    def plan(self) -> list[Round]:
        options = self.options
        schedule = self.setup.schedule
        warmup_epochs = schedule.part(options.warmup)
        train = partial(stage, optim=schedule.optim(self.net, self.meta), keep_best=True)
        warm_up = train("warm-up", range(warmup_epochs), loss=partial(plain_loss, self.net))
        reweight = train("reweight", range(warmup_epochs, schedule.epochs), prepare=self.estimate, loss=self.loss)
        revise = stage(
            "revise",
            range(schedule.epochs, schedule.epochs + schedule.part(options.revise)),
            prepare=lambda run: run.restore_best("reweight"),
            optim=Optim.constant_adam(self, options.revise_lr),
            loss=partial(self.loss, revising=True),
        )
        return warm_up + reweight + revise

    def log_posteriors(self, images: Tensor) -> Tensor:
        """Return log g, of shape (B, c + 1)."""
        features = self.net.features(images)
        return torch.cat([self.net.head(features).dense(), self.meta(features)], dim=1).log_softmax(1)

    def loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """Return the mean of β·ℓ, with β = g_y / f_y and f = T*ᵀg.

        Gradients flow through β only during revision. Otherwise the network could lower the loss by assigning every
        image to the meta class.
        """
        labels = batch.labels[:, None]
        log_g = self.log_posteriors(batch.images)
        log_g_y = log_g.gather(1, labels)
        f = self.matrices.label_probabilities(log_g.exp(), self.cluster[batch.ids].long())
        log_f_y = f.gather(1, labels).log()
        beta = (log_g_y - log_f_y).exp()
        if not revising:
            beta = beta.detach()
        log_likelihoods = log_g_y if self.options.weighted == "plain" else log_f_y
        loss = -(beta * log_likelihoods).mean()
        return {"loss": loss, "weight": beta.mean(), "meta_probability": log_g[:, -1].exp().mean()}

    @torch.no_grad()
    def estimate(self, run: Run) -> None:
        """Estimate the matrices by the paper's Algorithm 1, with the best network of the warm-up."""
        run.restore_best("warm-up")
        options = self.options
        labels = self.setup.labels
        classes = self.setup.classes

        # Cluster twice: c + 1 clusters find the meta class, and k clusters give each sample its matrix.
        with run.scan(self.net.embed) as embeddings:
            assigned = cluster(embeddings, classes + 1, run.rng)
            self.cluster.copy_(cluster(embeddings, options.clusters, run.rng))
            features = torch.cat([rows for _, rows in embeddings.chunks()])
        is_meta = assigned == meta_cluster(assigned, labels, classes, options.meta)
        meta_centroid = features[is_meta].sum(0) / is_meta.sum().clamp(min=1)

        # A class's anchors have the highest posterior. The meta class's anchors are nearest to its centroid.
        logits = self.net.head(features).dense()
        meta_distances = (features - meta_centroid).norm(dim=1, keepdim=True)
        confidences = torch.cat([logits.log_softmax(1), -meta_distances], dim=1)
        estimate, borrowed = estimate_rows(
            confidences, logits.softmax(1), labels, self.cluster, options.clusters, options.estimator, options.top
        )
        self.matrices.set(estimate, options.shrink)

        meta_share = float(is_meta.float().mean().clamp(max=_MAX_META_SHARE))
        self._start_meta_output(features, logits, meta_centroid, meta_share)
        diagonal = float(estimate.diagonal(dim1=1, dim2=2).mean())
        run.log({"diagonal": diagonal, "meta_share": meta_share, "borrowed_rows": borrowed})

    def _start_meta_output(self, features: Tensor, logits: Tensor, centroid: Tensor, share: float) -> None:
        """Initialise the meta class's output so that its mean probability is `share`.

        Its weight vector points towards `centroid`, and is as long as a typical class's weight vector.
        """
        width = len(centroid)
        # These include the bias, which does not affect `std`.
        class_weights = self.net.head(torch.eye(width).to(centroid)).dense()
        length = (class_weights.std(0) * width**0.5).mean()
        self.meta.weight.copy_(length * F.normalize(centroid - features.mean(0), dim=0))
        self.meta.bias.fill_(meta_logit_for(logits.logsumexp(1) - features @ self.meta.weight[0], share))

    def predict_label(self, images: Tensor) -> Tensor:
        return (self.log_posteriors(images).exp() @ self.transition()).argmax(1)

    def transition(self) -> Tensor:
        """Return the (c + 1, c) mean of the clusters' matrices, weighted by the clusters' sizes."""
        shares = self.cluster.bincount(minlength=self.options.clusters) / len(self.cluster)
        return (shares[:, None, None] * self.matrices.entries().detach()).sum(0)
