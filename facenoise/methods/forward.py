"""Loss correction with one closed-set matrix: Forward (Patrini et al. 2017) and T-Revision (Xia et al. 2019)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from facenoise.noise.dense_transition import DenseMatrices, Estimator, estimate_rows
from facenoise.noise.transition import ExtendedMatrices
from facenoise.plugin import Batch, Logits, Method, MethodOptions, Optim, Round, Run, Setup, plain_loss, weighted_mean

_PER_COLUMN = 4
_TINY = 1e-30


@dataclass(frozen=True, kw_only=True)
class Forward(MethodOptions):
    warmup: float = 1 / 6  # The share of the schedule that believes every label, before T is estimated.
    estimator: Estimator = "counts"  # For a linear head. "anchors" is the papers'.
    top: float = 0.01  # The share of the set that is surest of a class; 0 for its one surest sample.
    shrink: float = 0.3  # How far T is drawn towards the identity. The papers have 0.

    def __post_init__(self) -> None:
        self._check(shares="warmup top shrink")

    def build(self, setup: Setup) -> Method:
        return ForwardMethod(setup, self)


@dataclass(frozen=True, kw_only=True)
class TRevision(Forward):
    revise: float = 0.1  # The length of revision, which follows the schedule, as a share of it.
    revise_lr: float = 5e-7

    def build(self, setup: Setup) -> Method:
        return TRevisionMethod(setup, self)


class ForwardMethod(Method):
    def __init__(self, setup: Setup, options: Forward) -> None:
        super().__init__(setup)
        self.options, classes = options, setup.classes
        self.matrices = DenseMatrices(1, classes) if self.net.is_linear else ExtendedMatrices(1, classes, _PER_COLUMN)

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        step, warm = partial(Round, optim=schedule.optim(self.net), keep_best=True), schedule.part(self.options.warmup)
        plain = partial(plain_loss, self.net)
        return [
            *(step(stage="warm-up", epoch=e, loss=plain) for e in range(warm)),
            *(
                step(stage="correct", epoch=e, loss=self.loss, prepare=self.estimate if e == warm else None)
                for e in range(warm, schedule.epochs)
            ),
        ]

    def given(self, logits: Logits, labels: Tensor) -> Tensor:
        """(B,) f_y = (Tᵀp)_y"""
        if isinstance(self.matrices, DenseMatrices):
            return self.matrices.given(logits.dense().softmax(1)).gather(1, labels[:, None])[:, 0]
        return self.matrices.likelihoods(logits, labels, torch.zeros_like(labels)).listed.clamp(min=_TINY)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """−log f_y. Its logit gradient is p − r with r_i = T_iy·p_i / f_y, so r is a margin head's soft target."""
        logits, labels = self.net(batch.images), batch.labels
        if isinstance(self.matrices, DenseMatrices):
            return {"loss": -self.given(logits, labels).log().mean()}
        with torch.no_grad():
            # The floor's part of r is nearly in proportion to p, and so cancels.
            entries, classes = (
                self.matrices.entries(),
                torch.cat([labels[:, None], self.matrices.sources[0, labels]], 1),
            )
            column = torch.cat([entries.diagonal[0, labels, None], entries.listed[0, labels]], 1)
            target = column * logits.probability(classes) / self.given(logits, labels)[:, None]
        return {"loss": weighted_mean(logits.margin_loss(classes), target)}

    def estimate(self, run: Run) -> None:
        run.restore_best("warm-up")
        labels, options, none = self.setup.labels, self.options, torch.zeros_like(self.setup.labels)
        if isinstance(self.matrices, DenseMatrices):
            log_p = run.score(lambda batch: self.net(batch.images).dense().log_softmax(1))
            rows, _ = estimate_rows(log_p, log_p.exp(), labels, none, 1, options.estimator, options.top)
            self.matrices.set(rows, options.shrink)
            diagonal = rows[0].diagonal()
        else:  # An anchor's softmax saturates at s = 32, so count (predicted class, given label).
            predicted, sureness = run.score(self._likeliest).unbind(1)
            # Counted whole, a weak network's guesses at a few popular classes would draw every face to those.
            self.matrices.count(labels, none, predicted.long(), (predicted != labels) * sureness, none.float())
            diagonal = self.matrices.entries().diagonal.detach()
        run.log({"diagonal": float(diagonal.mean())})

    def _likeliest(self, batch: Batch) -> Tensor:
        logits = self.net(batch.images)
        best = logits.topk(1)[1]
        return torch.cat([best, logits.probability(best)], 1)

    def predict_label(self, images: Tensor) -> Tensor:
        if isinstance(self.matrices, DenseMatrices):
            return self.matrices.given(self.net(images).dense().softmax(1)).argmax(1)
        return self.predict(images)

    def transition(self) -> Tensor | None:
        return self.matrices.entries()[0].detach() if isinstance(self.matrices, DenseMatrices) else None


class TRevisionMethod(ForwardMethod):
    options: TRevision

    def plan(self) -> list[Round]:
        schedule, adam = self.setup.schedule, Optim.gentle(self, self.options.revise_lr)
        revise = partial(Round, stage="revise", optim=adam, loss=partial(self.loss, revising=True))
        more = range(schedule.part(self.options.revise))
        return [*super().plan(), *(revise(epoch=schedule.epochs + e, prepare=None if e else self.begin) for e in more)]

    def begin(self, run: Run) -> None:
        run.restore_best("correct")

    def loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """β·CE with β = p_y / f_y, which is a constant until revision learns through it."""
        logits, labels = self.net(batch.images), batch.labels
        with torch.set_grad_enabled(revising):
            beta = logits.probability(labels) / self.given(logits, labels)
        losses = logits.margin_loss(labels)
        return {
            "loss": (beta * losses).mean() if self.net.is_linear else weighted_mean(losses, beta),
            "weight": beta.mean(),
        }
