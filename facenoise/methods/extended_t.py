"""Extended T (Xia et al. 2020) for a margin head with many classes.

g is the posterior over the c classes and the *meta class* of all unlisted people. T* is the (c + 1) × c matrix of
P(given label j | true class i).
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.methods.calibration import NO_META, calibration_at, label_probability
from facenoise.methods.sparse_transition import ExtendedMatrices, Likelihoods
from facenoise.methods.stages import stage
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
    Share,
    Stream,
    plain_loss,
    require,
    weighted_mean,
    with_teacher,
)
from facenoise.plugin.maths import MIN_CLASS_SIZE, EmbeddingStore, LabelEstimate, cluster, estimate_labels

log = logging.getLogger("facenoise")

MAX_CLUSTERS = 16  # The paper uses up to 3 clusters. Each further cluster leaves fewer samples to estimate each matrix.
# β is recomputed after this many epochs. Scanning before every epoch gained at most 0.2 points of accuracy.
SCAN_INTERVAL = 2
_LEAST_DIAGONAL = 0.1  # This limits β to 10 in a class whose images nearly all have other labels.
_CALIBRATION_SAMPLES = 2048  # This is enough to fit two numbers.
_LOGITS_BATCH = 256  # Outside a step, logits are computed for this many samples at a time.
# Calibration tries each of these inverse temperatures.
_INVERSE_TEMPERATURES = (0.05, 0.1, 0.15, 0.2, 0.27, 0.35, 0.45, 0.6, 0.8, 1.0)
# An estimate can be final only if its noise rate is under this. An untrained network reports a higher rate, and may
# still seem to separate right labels from wrong labels.
_MAX_FINAL_NOISE_RATE = 0.6


@dataclass(frozen=True, kw_only=True)
class ExtendedT(MethodOptions):
    """A method that weights each sample by a transition matrix. It trains one network, and needs no noise rate.

    1. Warm up on the given labels.
    2. Cluster the samples, and estimate a matrix T* for each cluster (Algorithm 1).
    3. Weight each sample by β = g_y / (T*ᵀg)_y (Eq. 7).
    4. Revise: learn a correction to the matrices, and train the network, with gradients flowing through β.

    It departs from the paper in these ways, for reasons that docs/extended-t.md gives:

    - The warm-up is the start of the schedule, and not a separate full training.
    - T* is sparse, and is counted from the noise model's probabilities instead of from anchor points.
    - Step 2 repeats until the estimate is final, as the option `settle` defines.
    - The meta class is one calibrated logit, and the noise model finds its samples.
    - g has a fitted temperature and no margin, and β weights the margin loss.
    - By default, β decides how often a sample is drawn, instead of multiplying its loss.
    - With a teacher, steps 2 and 3 use the teacher's embeddings. Distillation also uses the mislabelled faces, so
      with it all faces are drawn equally often, and β multiplies the margin loss.

    Attributes:
        clusters: The number of matrices, which is the k in "Extended T-k".
        warmup: The share of the schedule that trains on the given labels. It lasts at least one epoch, but a
            pretrained start or a teacher skips it.
        settle: The estimate of step 2 becomes final when less than this share of the right labels score like wrong
            labels, and the noise rate is under 0.6. From then on the matrices are not estimated again.
        resample: If true, β comes from a scan every second epoch, and decides how often a sample is drawn. If false, β
            comes from the logits of each step and multiplies the loss, as in the paper.
        revise_epochs: The number of epochs in step 4. They come after the schedule.
        revise_lr: Adam's learning rate in step 4. The default is the paper's.
    """

    takes_teacher = True

    clusters: int = 1
    warmup: float = 0.15
    settle: Share = 0.2
    revise_epochs: int = 1
    revise_lr: float = 5e-7
    resample: bool = True

    def __post_init__(self) -> None:
        require(1 <= self.clusters <= MAX_CLUSTERS, f"method.clusters must be from 1 to {MAX_CLUSTERS}.")
        require(0 <= self.warmup < 1, "method.warmup is a share of the schedule, from 0 to under 1.")
        super().__post_init__()
        require(min(self.revise_epochs, self.revise_lr) >= 0, "method.revise_epochs and revise_lr cannot be negative.")

    def build(self, setup: Setup) -> "ExtendedTMethod":
        return ExtendedTMethod(setup, self)


class ExtendedTMethod(Method):
    """Extended T's state and steps. The posterior g is softmax(inverse_temperature · s·cos θ, meta_logit).

    Attributes:
        matrices: The matrix T* of each cluster.
        cluster: (N,) the index of the matrix that each sample uses.
        trust: (N,) each sample's cosine to the rest of its class, by which the report ranks the labels.
        probabilities: (N, 3) each sample's probabilities of clean, closed-set and open-set.
        rates: (2,) the estimated rates of closed-set and open-set noise.
        estimated: Whether there has been an estimate.
        settled: Whether the estimate is final.
        beta: (N,) the weights by which samples are drawn. This buffer exists only with `resample` or a teacher.
    """

    # Checkpoints of format 1 have these buffers under their former names.
    former_names: ClassVar = {"kinds": "probabilities", "sharpness": "inverse_temperature"}

    def __init__(self, setup: Setup, options: ExtendedT) -> None:
        super().__init__(setup)
        require(not self.net.is_linear, "ExtendedT is for a margin head. With head.kind=linear, use DenseExtendedT.")
        self.options = options
        samples = len(setup.labels)
        self.matrices = ExtendedMatrices(options.clusters, setup.classes)
        self.cluster = nn.Buffer(torch.zeros(samples, dtype=torch.uint8))
        self.trust = nn.Buffer(torch.ones(samples, dtype=torch.half))
        self.probabilities = nn.Buffer(torch.zeros(samples, 3, dtype=torch.half))
        self.rates = nn.Buffer(torch.zeros(2))
        self.estimated = nn.Buffer(torch.tensor(False))
        self.settled = nn.Buffer(torch.tensor(False))
        self.inverse_temperature = nn.Buffer(torch.tensor(1.0))
        self.meta_logit = nn.Buffer(torch.tensor(NO_META))
        if options.resample or setup.has_teacher:
            self.beta = nn.Buffer(torch.ones(samples))

    def plan(self) -> list[Round]:
        options = self.options
        schedule = self.setup.schedule
        warmup_epochs = 0 if self.setup.can_judge_at_once else max(schedule.part(options.warmup), 1)
        main = schedule.optim(self.net)
        unweighted_loss = partial(plain_loss, self.net)
        warm_up = stage("warm-up", range(warmup_epochs), optim=main, loss=unweighted_loss)

        later_epochs = range(warmup_epochs, schedule.epochs)
        train = partial(stage, "reweight", later_epochs, optim=main, keep_best=options.revise_epochs > 0)
        if self.net.imitation or (self.setup.has_teacher and not options.resample):
            reweight = train(prepare=self.ask_teacher, loss=self.taught_loss)
        elif self.setup.has_teacher:
            reweight = train(prepare=self.ask_teacher, streams=self.streams, loss=unweighted_loss)
        elif options.resample:
            scan = partial(self.refresh, weigh=True)
            reweight = train(prepare=scan, every=SCAN_INTERVAL, streams=self.streams, loss=unweighted_loss)
        else:
            reweight = train(prepare=self.refresh, every=1, loss=self.reweighted_loss)

        revise = stage(
            "revise",
            range(schedule.epochs, schedule.epochs + options.revise_epochs),
            prepare=self.begin_revision,
            optim=Optim.constant_adam(self, options.revise_lr),
            loss=partial(self.reweighted_loss, revising=True),
        )
        return warm_up + reweight + revise

    def streams(self) -> list[Stream]:
        """Return a stream that draws samples in proportion to β.

        The expected loss is the same as with β as a weight, but no place in a batch goes to a sample with no weight.
        """
        return [Stream(weights=self.beta)]

    def reweighted_loss(self, batch: Batch, revising: bool = False) -> dict[str, Tensor]:
        """Return Σ β·ArcFace / Σ β, after Eq. 7. Gradients flow through β only during revision."""
        features = self.net.features(batch.images)
        logits = self.net.head(features)
        with torch.set_grad_enabled(revising):
            beta = self.weights(logits, batch.labels, self.cluster[batch.ids].long())
        terms = {"loss": weighted_mean(logits.margin_loss(batch.labels), beta), "weight": beta.mean()}
        return with_teacher(terms, self.net, features, batch)

    def taught_loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return Σ β·ArcFace / Σ β with the teacher's β, plus any distillation loss."""
        features = self.net.features(batch.images)
        loss = weighted_mean(self.net.head(features).margin_loss(batch.labels), self.beta[batch.ids])
        return with_teacher({"loss": loss}, self.net, features, batch)

    @torch.no_grad()
    def ask_teacher(self, run: Run) -> None:
        """Estimate the matrices from the teacher's embeddings, and store each sample's β.

        By Bayes' rule P(clean) = T_yy·g_y / (T*ᵀg)_y, so β is the teacher's P(clean) divided by T_yy.
        """
        assert run.teacher_embeddings
        estimate = run.judge(self.net)
        self.estimate(run, run.teacher_embeddings, estimate)
        self.settled.fill_(estimate.reliable)
        diagonal = self.matrices.entries().diagonal[self.cluster.long(), self.setup.labels]
        self.beta.copy_(estimate.p_clean / diagonal.clamp(min=_LEAST_DIAGONAL))
        run.log({"noise_rate": float(self.rates.sum()), "weight": float(self.beta.mean())})

    def weights(self, logits: Logits, labels: Tensor, clusters: Tensor) -> Tensor:
        """Return the (B,) weights β = g_y / (T*ᵀg)_y.

        g has no margin, because the margin depends on the label, and g would then not be a posterior.
        """
        likelihoods = self.matrices.likelihoods(logits.times(self.inverse_temperature), labels, clusters)
        log_g = likelihoods.label_logit - torch.logaddexp(likelihoods.logsumexp, self.meta_logit)
        return (log_g - label_probability(likelihoods, self.meta_logit).log()).exp()

    def refresh(self, run: Run, weigh: bool = False) -> None:
        """Estimate the matrices unless they are final, and calibrate g. With `weigh`, also store each sample's β."""
        # Once the estimate is final, the inverse temperature may only rise. A softer posterior would only fit the wrong
        # labels that the estimate missed.
        lowest = float(self.inverse_temperature) if self.settled else 0
        if self.settled and not weigh:
            self.calibrate(run, lowest)
            return
        with run.scan(self.unit_embeddings) as embeddings:
            if not self.settled:
                estimate = estimate_labels(embeddings, self.setup.labels, self.setup.classes, run.rng)
                self.estimate(run, embeddings, estimate)
            self.calibrate(run, lowest)
            if weigh:
                self.store_weights(run, embeddings)

    @torch.no_grad()
    def store_weights(self, run: Run, embeddings: EmbeddingStore) -> None:
        """Compute and store every sample's β, from its embedding without augmentation."""
        for span, rows in embeddings.chunks(_LOGITS_BATCH):
            self.beta[span] = self.weights(self.net.head(rows), self.setup.labels[span], self.cluster[span].long())
        run.log({"weight": float(self.beta.mean())})

    def begin_revision(self, run: Run) -> None:
        run.restore_best("reweight")
        if self.setup.has_teacher:
            self.calibrate(run, 0)
            return
        if self.settled:  # The matrices are final, but the fully trained network ranks the labels better.
            self.trust.copy_(_trust(run.judge(self.net)))
        self.refresh(run)

    def unit_embeddings(self, images: Tensor) -> Tensor:
        return F.normalize(self.net.embed(images))

    def estimate(self, run: Run, embeddings: EmbeddingStore, estimate: LabelEstimate) -> None:
        """Cluster the embeddings, and count an extended matrix in each cluster (Algorithm 1)."""
        labels = self.setup.labels
        clusters = cluster(embeddings, self.options.clusters, run.rng)
        if not estimate.checked.any():
            log.warning("No class has %d images, so no label can be judged and all are trusted.", MIN_CLASS_SIZE)
        borrowed = self.matrices.count(labels, clusters, estimate.nearest_other, estimate.p_closed, estimate.p_open)
        self.cluster.copy_(clusters)
        self.trust.copy_(_trust(estimate))
        self.probabilities.copy_(estimate.probabilities)
        self.rates.copy_(torch.stack([estimate.p_closed.mean(), estimate.p_open.mean()]))
        self.estimated.fill_(True)
        # Stop estimating once right and wrong labels are well separated. Further training would only hide wrong labels
        # by memorising them.
        self.settled.fill_(estimate.overlap < self.options.settle and estimate.noise_rate < _MAX_FINAL_NOISE_RATE)
        run.log({"overlap": estimate.overlap, "borrowed_rows": borrowed})

    @torch.no_grad()
    def calibrate(self, run: Run, lowest: float) -> None:
        """Set the inverse temperature, at least `lowest`, and the meta logit that make the given labels likeliest.

        A weak network is confident in wrong answers. Without calibration, a few samples would get all the weight.
        """
        candidates = [value for value in _INVERSE_TEMPERATURES if value > lowest - 1e-6]
        closed_rate, open_rate = self.rates.tolist()
        likelihoods = self._sample_likelihoods(run, candidates)
        best = max(calibration_at(*pair, open_rate) for pair in zip(candidates, likelihoods, strict=True))
        self.inverse_temperature.fill_(best.inverse_temperature)
        self.meta_logit.fill_(best.meta_logit)
        # "sharpness" is the inverse temperature's name in metrics.json.
        run.log({"sharpness": best.inverse_temperature, "meta_probability": best.meta_probability})
        run.log({"noise_rate": closed_rate + open_rate, "closed_rate": closed_rate, "open_rate": open_rate})

    def _sample_likelihoods(self, run: Run, inverse_temperatures: list[float]) -> list[Likelihoods]:
        """Return the likelihoods of a random subset of the given labels, at each of `inverse_temperatures`."""
        samples = len(self.cluster)
        ids = np.sort(run.rng.choice(samples, min(samples, _CALIBRATION_SAMPLES), replace=False))
        labels = self.setup.labels[ids]
        clusters = self.cluster[ids].long()
        parts: dict[float, list[Tensor]] = {value: [] for value in inverse_temperatures}
        with run.scan(self.unit_embeddings, ids) as embeddings:
            for span, rows in embeddings.chunks(_LOGITS_BATCH):
                logits = self.net.head(rows)
                for value in inverse_temperatures:
                    likelihoods = self.matrices.likelihoods(logits.times(value), labels[span], clusters[span])
                    parts[value].append(torch.stack(likelihoods))
        return [Likelihoods(*torch.cat(parts[value], dim=1)) for value in inverse_temperatures]

    def noise_estimate(self) -> NoiseEstimate | None:
        if not self.estimated:
            return None
        closed_rate, open_rate = self.rates.tolist()
        return NoiseEstimate(
            closed_rate=closed_rate,
            open_rate=open_rate,
            settled=bool(self.settled),
            trust=self.trust,
            kinds=self.probabilities,
        )


def _trust(estimate: LabelEstimate) -> Tensor:
    """Return each sample's (N,) cosine to the rest of its class, or 1 if its label cannot be checked."""
    return estimate.own_scores.where(estimate.checked, 1)
