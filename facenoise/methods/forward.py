"""Loss correction with one closed-set matrix: Forward (Patrini et al. 2017) and T-Revision (Xia et al. 2019).

p is the network's posterior, T[i, j] = P(given label j | true class i), and f = Tᵀp.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from facenoise.methods.dense_transition import DenseMatrices, Estimator, estimate_rows
from facenoise.methods.sparse_transition import ExtendedMatrices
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
    """Warms up, estimates T once, and then minimises −log f_y.

    With a margin head, T is sparse and counted from the network's predictions, and only `warmup` applies.

    Attributes:
        warmup: The share of the schedule that believes every label.
        estimator: "anchors", the papers' rule, takes a row of T from one sample's posterior. "counts" counts the
            labels of the `top` share.
        top: The share of the set that is surest of a class; 0 for its one surest sample.
        shrink: How far T is drawn towards the identity. The papers have 0.
    """

    warmup: Share = 1 / 6
    estimator: Estimator = "counts"
    top: Share = 0.01
    shrink: Share = 0.3

    def build(self, setup: Setup) -> Method:
        return ForwardMethod(setup, self)


@dataclass(frozen=True, kw_only=True)
class TRevision(Forward):
    """Estimates T as `Forward` does, and weights cross entropy by β = p_y / f_y. Then it learns a correction to T.

    Attributes:
        revise: The length of that revision, which follows the schedule, as a share of it.
        revise_lr: Adam's rate in it. The default is the paper's. The other options are `Forward`'s.
    """

    revise: NonNegative[float] = 0.1
    revise_lr: NonNegative[float] = 5e-7

    def build(self, setup: Setup) -> Method:
        return TRevisionMethod(setup, self)


class ForwardMethod(Method):
    """Forward's steps. `matrices` holds T: whole for a linear head, and sparse for a margin head."""

    def __init__(self, setup: Setup, options: Forward) -> None:
        super().__init__(setup)
        self.options = options
        self.matrices = DenseMatrices(1, setup.classes) if self.net.is_linear else ExtendedMatrices(1, setup.classes)

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        warmup_epochs = schedule.part(self.options.warmup)
        train = partial(Round, optim=schedule.optim(self.net), keep_best=True)
        warm_up = partial(train, stage="warm-up", loss=partial(plain_loss, self.net))
        correct = partial(train, stage="correct", loss=self.loss)

        rounds = [warm_up(epoch=epoch) for epoch in range(warmup_epochs)]
        for epoch in range(warmup_epochs, schedule.epochs):
            rounds.append(correct(epoch=epoch, prepare=self.estimate if epoch == warmup_epochs else None))
        return rounds

    def label_probability(self, logits: Logits, labels: Tensor) -> Tensor:
        """(B,) f_y"""
        if isinstance(self.matrices, DenseMatrices):
            return self.matrices.label_probabilities(logits.dense().softmax(1)).gather(1, labels[:, None])[:, 0]
        one_cluster = torch.zeros_like(labels)
        return self.matrices.likelihoods(logits, labels, one_cluster).if_listed.clamp(min=_TINY)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """−log f_y. Its logit gradient is p − r with r_i = T_iy·p_i / f_y, so r is a margin head's soft target."""
        logits = self.net(batch.images)
        if isinstance(self.matrices, DenseMatrices):
            return {"loss": -self.label_probability(logits, batch.labels).log().mean()}
        classes, target = self._soft_target(self.matrices, logits, batch.labels)
        return {"loss": weighted_mean(logits.margin_loss(classes), target)}

    @torch.no_grad()
    def _soft_target(self, matrices: ExtendedMatrices, logits: Logits, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The label and its column's listed classes, and r at each, both (B, 1 + K).

        The floor's part of r is left out: it is nearly in proportion to p, and so cancels.
        """
        entries = matrices.entries()
        classes = torch.cat([labels[:, None], matrices.sources[0, labels]], dim=1)
        column = torch.cat([entries.diagonal[0, labels, None], entries.listed[0, labels]], dim=1)
        return classes, column * logits.probability(classes) / self.label_probability(logits, labels)[:, None]

    def estimate(self, run: Run) -> None:
        """Estimates T with the best network of the warm-up."""
        run.restore_best("warm-up")
        if isinstance(self.matrices, DenseMatrices):
            diagonal = self._estimate_dense(self.matrices, run)
        else:
            diagonal = self._estimate_sparse(self.matrices, run)
        run.log({"diagonal": float(diagonal.mean())})

    def _estimate_dense(self, matrices: DenseMatrices, run: Run) -> Tensor:
        """From anchors. Returns the diagonal."""
        options = self.options
        labels = self.setup.labels
        one_cluster = torch.zeros_like(labels)
        log_p = run.score(lambda batch: self.net(batch.images).dense().log_softmax(1))
        estimate, _ = estimate_rows(log_p, log_p.exp(), labels, one_cluster, 1, options.estimator, options.top)
        matrices.set(estimate, options.shrink)
        return estimate[0].diagonal()

    def _estimate_sparse(self, matrices: ExtendedMatrices, run: Run) -> Tensor:
        """By counting (predicted class, given label), as an anchor's softmax saturates. Returns the diagonal."""

        def prediction(batch: Batch) -> Tensor:
            logits = self.net(batch.images)
            _, likeliest = logits.topk(1)
            return torch.cat([likeliest, logits.probability(likeliest)], dim=1)

        labels = self.setup.labels
        predicted, confidence = run.score(prediction).unbind(1)
        # Counted whole, a weak network's guesses at a few popular classes would draw every face to those.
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
    """Forward's rounds with another loss, and then the revision."""

    options: TRevision

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        adam = Optim.constant_adam(self, self.options.revise_lr)
        revise = partial(Round, stage="revise", optim=adam, loss=partial(self.loss, revising=True))

        rounds = super().plan()
        for epoch in range(schedule.part(self.options.revise)):
            rounds.append(revise(epoch=schedule.epochs + epoch, prepare=self.begin_revision if epoch == 0 else None))
        return rounds

    def begin_revision(self, run: Run) -> None:
        run.restore_best("correct")

    def loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """β·CE with β = p_y / f_y, which is a constant until revision learns through it."""
        labels = batch.labels
        logits = self.net(batch.images)
        with torch.set_grad_enabled(revising):
            beta = logits.probability(labels) / self.label_probability(logits, labels)
        losses = logits.margin_loss(labels)
        loss = (beta * losses).mean() if self.net.is_linear else weighted_mean(losses, beta)
        return {"loss": loss, "weight": beta.mean()}
