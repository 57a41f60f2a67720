"""Loss correction with one closed-set matrix: Forward (Patrini et al. 2017) and T-Revision (Xia et al. 2019).

p is the network's posterior, T[i, j] = P(given label j | true class i), and f = Tᵀp.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from facenoise.methods.dense_transition import DenseMatrices, Estimator, estimate_rows
from facenoise.methods.sparse_transition import ExtendedMatrices
from facenoise.methods.stages import stage
from facenoise.plugin import (
    Batch,
    Logits,
    Method,
    MethodOptions,
    NonNegative,
    Optim,
    Round,
    Run,
    Setup,
    Share,
    plain_loss,
    weighted_mean,
)

_TINY = 1e-30


@dataclass(frozen=True, kw_only=True)
class Forward(MethodOptions):
    """A method that corrects the loss with a transition matrix.

    1. Warm up on the given labels.
    2. Estimate the (c, c) matrix T once.
    3. Minimise −log f_y, where y is the given label.

    Departures from the paper: the defaults of `estimator` and `shrink` differ. With a margin head, T is sparse and is
    counted from the network's predictions, and `warmup` is the only option that applies.
    The warm-up is the start of the schedule, and not a separate training.

    Attributes:
        warmup: The share of the schedule that trains on the given labels.
        estimator: How a row of T is estimated. "anchors" is the papers' rule, which takes one sample's posterior.
            "counts" counts the given labels of all the class's anchors.
        top: The share of the set that are a class's anchors: its most confident samples. 0 takes a single sample.
        shrink: How far T is shrunk towards the identity, from 0 to 1. The papers have 0.
    """

    warmup: Share = 1 / 6
    estimator: Estimator = "counts"
    top: Share = 0.01
    shrink: Share = 0.3

    def build(self, setup: Setup) -> Method:
        return ForwardMethod(setup, self)


@dataclass(frozen=True, kw_only=True)
class TRevision(Forward):
    """A method that weights the loss with a transition matrix, and then learns a correction to that matrix.

    1. Warm up and estimate T, as `Forward` does.
    2. Minimise β·CE, with the (B,) weights β = p_y / f_y held constant.
    3. Revise: learn a correction Δ to T, and train the network, with gradients flowing through β.

    Departures from the paper, besides those of `Forward`: T + Δ is clamped at 0 and its rows are renormalised. With a
    margin head, β weights the margin loss, and the weights are divided by their sum.

    Attributes:
        revise: The length of step 3 as a share of the schedule. These epochs come after the schedule.
        revise_lr: Adam's learning rate in step 3. The default is the paper's. `Forward` describes the other options.
    """

    revise: NonNegative[float] = 0.1
    revise_lr: NonNegative[float] = 5e-7

    def build(self, setup: Setup) -> Method:
        return TRevisionMethod(setup, self)


class ForwardMethod(Method):
    """Forward's state and steps. `matrices` holds T, which is dense for a linear head and sparse for a margin head."""

    def __init__(self, setup: Setup, options: Forward) -> None:
        super().__init__(setup)
        self.options = options
        self.matrices = DenseMatrices(1, setup.classes) if self.net.is_linear else ExtendedMatrices(1, setup.classes)

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        warmup_epochs = self.setup.warmup_epochs(self.options.warmup)
        train = partial(stage, optim=schedule.optim(self.net), keep_best=True)
        warm_up = train("warm-up", range(warmup_epochs), loss=partial(plain_loss, self.net))
        correct = train("correct", range(warmup_epochs, schedule.epochs), prepare=self.estimate, loss=self.loss)
        return warm_up + correct

    def label_probability(self, logits: Logits, labels: Tensor) -> Tensor:
        """Return f_y, the (B,) probability of each given label."""
        if isinstance(self.matrices, DenseMatrices):
            return self.matrices.label_probabilities(logits.dense().softmax(1)).gather(1, labels[:, None])[:, 0]
        one_cluster = torch.zeros_like(labels)
        return self.matrices.likelihoods(logits, labels, one_cluster).if_listed.clamp(min=_TINY)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the mean of −log f_y.

        Its gradient with respect to the logits is p − r, with r_i = T_iy·p_i / f_y. So a margin head trains with r as a
        soft target.
        """
        logits = self.net(batch.images)
        if isinstance(self.matrices, DenseMatrices):
            return {"loss": -self.label_probability(logits, batch.labels).log().mean()}
        classes, target = self._soft_target(self.matrices, logits, batch.labels)
        return {"loss": weighted_mean(logits.margin_loss(classes), target)}

    @torch.no_grad()
    def _soft_target(self, matrices: ExtendedMatrices, logits: Logits, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes of each soft target r and their weights, both (B, 1 + K).

        The classes are the given label and the K listed classes in its column of T. The part of r that comes from the
        floor of T is left out, because it is nearly proportional to p and so cancels in the gradient.
        """
        entries = matrices.entries()
        classes = torch.cat([labels[:, None], matrices.sources[0, labels]], dim=1)
        column = torch.cat([entries.diagonal[0, labels, None], entries.listed[0, labels]], dim=1)
        return classes, column * logits.probability(classes) / self.label_probability(logits, labels)[:, None]

    def estimate(self, run: Run) -> None:
        """Estimate T with the best network of the warm-up."""
        run.restore_best("warm-up")
        if isinstance(self.matrices, DenseMatrices):
            diagonal = self._estimate_dense(self.matrices, run)
        else:
            diagonal = self._estimate_sparse(self.matrices, run)
        run.log({"diagonal": float(diagonal.mean())})

    def _estimate_dense(self, matrices: DenseMatrices, run: Run) -> Tensor:
        """Estimate T from anchors, and return its (c,) diagonal."""
        options = self.options
        labels = self.setup.labels
        one_cluster = torch.zeros_like(labels)
        log_p = run.score(lambda batch: self.net(batch.images).dense().log_softmax(1))
        estimate, _ = estimate_rows(log_p, log_p.exp(), labels, one_cluster, 1, options.estimator, options.top)
        matrices.set(estimate, options.shrink)
        return estimate[0].diagonal()

    def _estimate_sparse(self, matrices: ExtendedMatrices, run: Run) -> Tensor:
        """Estimate T by counting pairs of (predicted class, given label), and return its diagonal.

        Anchors do not work with a margin head, because their softmax saturates.
        """

        def prediction(batch: Batch) -> Tensor:
            logits = self.net(batch.images)
            _, likeliest = logits.topk(1)
            return torch.cat([likeliest, logits.probability(likeliest)], dim=1)

        labels = self.setup.labels
        predicted, confidence = run.score(prediction).unbind(1)
        # Each prediction counts only by its confidence. Otherwise a weak network's guesses at a few popular classes
        # would pull every face towards these classes.
        p_closed = (predicted != labels) * confidence
        one_cluster = torch.zeros_like(labels)
        matrices.count(labels, one_cluster, predicted.long(), p_closed, p_open=torch.zeros_like(p_closed))
        return matrices.entries().diagonal.detach()

    def predict_label(self, images: Tensor) -> Tensor:
        if isinstance(self.matrices, DenseMatrices):
            return self.matrices.label_probabilities(self.net(images).dense().softmax(1)).argmax(1)
        return self.predict(images)

    def transition(self) -> Tensor | None:
        if isinstance(self.matrices, DenseMatrices):
            return self.matrices.entries()[0].detach()
        return None


class TRevisionMethod(ForwardMethod):
    """T-Revision's steps: Forward's rounds with the weighted loss, and then the revision."""

    options: TRevision

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        revise = stage(
            "revise",
            range(schedule.epochs, schedule.epochs + schedule.part(self.options.revise)),
            prepare=lambda run: run.restore_best("correct"),
            optim=Optim.constant_adam(self, self.options.revise_lr),
            loss=partial(self.loss, revising=True),
        )
        return super().plan() + revise

    def loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """Return the mean of β·CE, with β = p_y / f_y. Gradients flow through β only during revision."""
        labels = batch.labels
        logits = self.net(batch.images)
        with torch.set_grad_enabled(revising):
            beta = logits.probability(labels) / self.label_probability(logits, labels)
        losses = logits.margin_loss(labels)
        loss = (beta * losses).mean() if self.net.is_linear else weighted_mean(losses, beta)
        return {"loss": loss, "weight": beta.mean()}
