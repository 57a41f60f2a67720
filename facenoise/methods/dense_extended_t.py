"""Extended T (Xia et al. 2020) as in its CIFAR experiments: a linear head with an extra output, and dense matrices.

g is the posterior over the c classes and the *meta class* of all open-set images. T* is the (c + 1) × c matrix of
P(given label j | true class i).
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.methods.calibration import NO_META, meta_logit_for
from facenoise.methods.dense_meta_class import estimate_open_rate, meta_cluster, soft_targets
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
    Stream,
    plain_loss,
    require,
    weighted_mean,
)
from facenoise.plugin.maths import cluster

log = logging.getLogger("facenoise")

# A network memorises if its mean loss on held-out labels exceeds that on training labels by this many standard errors.
_MEMORISING_STANDARD_ERRORS = 4
_WRONG_LABEL_WEIGHT = 0.3  # A soft target that rejects its label is less certain, so it counts for less than 1.
_MAX_META_SHARE = 0.9  # The meta class's share is capped below 1, because a share of 1 would need an infinite logit.


@dataclass(frozen=True, kw_only=True)
class DenseExtendedT(MethodOptions):
    """Extended T for a classifier with few classes.

    1. Warm up on the given labels.
    2. Find samples of the meta class, and estimate T* once in each of k clusters of the features.
    3. Train with the loss that `weighted` names. The paper's is β·ℓ, with the weight β = g_y / (T*ᵀg)_y (Eq. 7).
    4. Revise: learn a correction to the matrices, and train the network, with gradients flowing through β.

    The defaults depart from the paper. Its choices are estimator="anchors", top=0.03, shrink=0, meta="smallest" and
    weighted="corrected". With its loss, the probability of the meta class falls to nearly 0.

    Attributes:
        clusters: The number of matrices, which is the k in "Extended T-k".
        warmup: The share of the schedule that trains on the given labels.
        estimator: How a row of T* is estimated. "anchors" takes one sample's posterior. "counts" counts the given
            labels of all the class's anchors.
        top: The share of the set that are a class's anchors: its most confident samples. 0 takes a single sample.
        shrink: How far T is shrunk towards the identity, from 0 to 1.
        meta: How the meta class is found. "unconfident" takes the samples with the lowest confidence, and estimates
            their share from the labels. The other rules choose one of c + 1 clusters: "unmatched" the cluster that is
            left over when classes and clusters are matched one to one, and "smallest" the smallest cluster.
        weighted: The loss of step 3. "posterior" is cross entropy with a soft target: the posterior over the c + 1
            classes, given the image and its label. Each class, and so the meta class too, keeps its share.
            "plain" is −β·log g_y, and "corrected" is Eq. 7's −β·log (T*ᵀg)_y.
        sharpen: The inverse temperature of g in the soft target of weighted="posterior".
        wait: Whether weighted="posterior" extends the warm-up until the network fits its training labels better than
            the validation labels. It needs a validation split.
        open_rate: The share of open-set images, in place of the estimate. With 0, the method has no meta class.
        revise: The length of step 4 as a share of the schedule. These epochs come after the schedule.
        revise_lr: Adam's learning rate in step 4. The default is the paper's.
    """

    clusters: NonNegative[int] = 1
    warmup: Share = 1 / 6
    estimator: Estimator = "counts"
    top: Share = 0.01
    shrink: Share = 0.3
    meta: Literal["unconfident", "unmatched", "smallest"] = "unconfident"
    weighted: Literal["posterior", "plain", "corrected"] = "posterior"
    revise: NonNegative[float] = 0.1
    revise_lr: NonNegative[float] = 5e-7
    sharpen: NonNegative[float] = 1.5
    wait: bool = True
    open_rate: Share | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.clusters <= MAX_CLUSTERS, f"method.clusters must be from 1 to {MAX_CLUSTERS}.")
        require(self.sharpen > 0, "method.sharpen must be above 0.")

    def build(self, setup: Setup) -> Method:
        method = SoftExtendedTMethod if self.weighted == "posterior" else DenseExtendedTMethod
        return method(setup, self)


class _MetaClass(NamedTuple):
    """A first estimate of the meta class."""

    confidences: Tensor  # (N,) any score that is highest for the meta class's anchors
    share: float
    weight: Tensor  # (d,) the initial weights of the meta class's output


class DenseExtendedTMethod(Method):
    """The state and steps of Extended T with dense matrices, and with a loss that β weights.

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
        return torch.cat([self.net.head(features).dense(), self.meta_logits(features)], dim=1).log_softmax(1)

    def meta_logits(self, features: Tensor) -> Tensor:
        """Return the (B, 1) logits of the meta class."""
        return self.meta(features)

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
        log_likelihoods = log_f_y if self.options.weighted == "corrected" else log_g_y
        loss = -(beta * log_likelihoods).mean()
        return {"loss": loss, "weight": beta.mean(), "meta_probability": log_g[:, -1].exp().mean()}

    @torch.no_grad()
    def estimate(self, run: Run) -> None:
        """Estimate the matrices by the paper's Algorithm 1. If the warm-up has just ended, use its best epoch."""
        run.restore_best("warm-up")
        options = self.options
        labels = self.setup.labels
        classes = self.setup.classes

        # The c + 1 clusters are candidates for the meta class, and the k clusters give each sample its matrix.
        with run.scan(self.net.embed) as embeddings:
            candidates = None if options.meta == "unconfident" else cluster(embeddings, classes + 1, run.rng)
            self.cluster.copy_(cluster(embeddings, options.clusters, run.rng))
            features = torch.cat([rows for _, rows in embeddings.chunks()])
        logits = self.net.head(features).dense()
        log_posteriors = logits.log_softmax(1)
        if candidates is None:
            meta = _MetaClass(-log_posteriors.amax(1), self._estimate_open_rate(run), torch.zeros_like(features[0]))
        else:
            meta = self._meta_from_clusters(candidates, features)

        confidences = torch.cat([log_posteriors, meta.confidences[:, None]], dim=1)
        estimate, borrowed = estimate_rows(
            confidences, logits.softmax(1), labels, self.cluster, options.clusters, options.estimator, options.top
        )
        self.matrices.set(estimate, options.shrink)

        share = min(meta.share if options.open_rate is None else options.open_rate, _MAX_META_SHARE)
        log.info(f"Extended T gives the meta class {share:.0%} of the set. The option open_rate sets that share.")
        self.start_meta_class(meta._replace(share=share), features, logits)
        diagonal = float(estimate.diagonal(dim1=1, dim2=2).mean())
        run.log({"diagonal": diagonal, "meta_share": share, "borrowed_rows": borrowed})

    def _estimate_open_rate(self, run: Run) -> float:
        def logits_and_label(batch: Batch) -> Tensor:
            return torch.cat([self.net(batch.images).dense(), batch.labels[:, None]], dim=1)

        # The network has begun to memorise the training labels, so they would give too low an estimate.
        rows = run.score(logits_and_label, validation=self.setup.has_validation)
        return estimate_open_rate(rows[:, :-1], rows[:, -1].long())

    def _meta_from_clusters(self, candidates: Tensor, features: Tensor) -> _MetaClass:
        """Choose the meta class among the (N,) `candidates`, which are c + 1 clusters of the (N, d) `features`.

        Its anchors are nearest to its centroid. Its weight vector points towards that centroid, and is as long as a
        typical class's weight vector.
        """
        is_meta = candidates == meta_cluster(candidates, self.setup.labels, self.setup.classes, self.options.meta)
        centroid = features[is_meta].sum(0) / is_meta.sum().clamp(min=1)
        width = len(centroid)
        # These include the bias, which does not affect `std`.
        class_weights = self.net.head(torch.eye(width).to(centroid)).dense()
        length = (class_weights.std(0) * width**0.5).mean()
        return _MetaClass(
            confidences=-(features - centroid).norm(dim=1),
            share=float(is_meta.float().mean()),
            weight=length * F.normalize(centroid - features.mean(0), dim=0),
        )

    def start_meta_class(self, meta: _MetaClass, features: Tensor, logits: Tensor) -> None:
        """Initialise the meta class's output, so that its mean probability on the (N, d) `features` is its share."""
        self.meta.weight.copy_(meta.weight)
        self.meta.bias.fill_(meta_logit_for(logits.logsumexp(1) - features @ meta.weight, meta.share))

    def predict_label(self, images: Tensor) -> Tensor:
        # An open-set image's label cannot be predicted, so the meta class would only add noise to the validation.
        return (self.net(images).dense().softmax(1) @ self.transition()[:-1]).argmax(1)

    def transition(self) -> Tensor:
        """Return the (c + 1, c) mean of the clusters' matrices, weighted by the clusters' sizes."""
        shares = self.cluster.bincount(minlength=self.options.clusters) / len(self.cluster)
        return (shares[:, None, None] * self.matrices.entries().detach()).sum(0)


class SoftExtendedTMethod(DenseExtendedTMethod):
    """Extended T with soft targets, in which the meta class keeps its share of the set.

    No label names the meta class, so a loss on the given labels alone drives its probability to 0.

    Attributes:
        prior: (c + 1,) each class's share of the set, with the meta class last.
        has_estimated: Whether T* has been estimated. Until then, the targets are the given labels.
    """

    def __init__(self, setup: Setup, options: DenseExtendedT) -> None:
        super().__init__(setup, options)
        self.prior = nn.Buffer(setup.labels.bincount(minlength=setup.classes + 1) / len(setup.labels))
        self.has_estimated = nn.Buffer(torch.tensor(False))
        nn.init.zeros_(self.meta.bias)

    def meta_logits(self, features: Tensor) -> Tensor:
        # A mask switches the meta class off. Weight decay on a huge bias would build momentum that outlasts the wait.
        return self.meta(features).where(self.has_estimated, NO_META)

    def plan(self) -> list[Round]:
        """Return the same rounds, except that each reweighting epoch may make the estimate, and draws two views."""
        with_soft_targets = partial(replace, prepare=self.estimate_when_ready, streams=lambda: [Stream(views=2)])
        return [with_soft_targets(round_) if round_.stage == "reweight" else round_ for round_ in super().plan()]

    def estimate_when_ready(self, run: Run) -> None:
        """Estimate the matrices once, but not before the network begins to memorise labels.

        Sharpened targets would reinforce the wrong predictions of a network that is still underfitted.
        """
        if self.has_estimated:
            return
        if self.options.wait and self.setup.has_validation and not self._is_memorising(run):
            log.info("The network does not memorise labels yet, so Extended T continues to warm up.")
            return
        self.estimate(run)
        self.has_estimated.fill_(True)

    def _is_memorising(self, run: Run) -> bool:
        def losses(batch: Batch) -> Tensor:
            return self.sample_loss(batch)[:, None]

        trained = run.score(losses)
        held_out = run.score(losses, validation=True)
        standard_error = (trained.var() / len(trained) + held_out.var() / len(held_out)).sqrt()
        return bool(held_out.mean() - trained.mean() > _MEMORISING_STANDARD_ERRORS * standard_error)

    def start_meta_class(self, meta: _MetaClass, features: Tensor, logits: Tensor) -> None:
        super().start_meta_class(meta, features, logits)
        self.prior.mul_(1 - meta.share)
        self.prior[-1] = meta.share

    def loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """Return the cross entropy between g and the soft targets. The revision keeps the paper's loss instead.

        The targets come from a second view of each image, so that the network does not merely confirm its own output.
        A sample's weight rises with the posterior of its given label, as the paper's β does.
        """
        if revising:
            return super().loss(batch, revising)
        with torch.no_grad():
            logits = self.options.sharpen * self.log_posteriors(batch.views[-1])
            columns = self.matrices.entries()[self.cluster[batch.ids].long(), :, batch.labels]
            targets = soft_targets(logits, columns, self.prior)
            p_clean = targets.gather(1, batch.labels[:, None])[:, 0]
            weights = _WRONG_LABEL_WEIGHT + (1 - _WRONG_LABEL_WEIGHT) * p_clean
        log_g = self.log_posteriors(batch.images)
        loss = weighted_mean(-(targets * log_g).sum(1), weights)
        return {"loss": loss, "meta_probability": log_g[:, -1].exp().mean()}
