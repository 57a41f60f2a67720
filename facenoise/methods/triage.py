"""Triage, this project's method, trains on the samples that seem clean, and sets the rest aside."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.plugin import (
    Batch,
    Count,
    Method,
    MethodOptions,
    NoiseEstimate,
    NonNegative,
    Round,
    Run,
    Setup,
    Share,
    Stream,
    require,
    weighted_mean,
    with_teacher,
)
from facenoise.plugin.maths import CLEAN, LabelEstimate

# A moved label is moved back if its probability falls to this threshold. Training pulls a face towards its new label,
# so a new label that is still no likelier than not was wrong.
_UNDO_THRESHOLD = 0.5
# A teacher's verdict, or a pretrained model's first one, has no second scan to confirm it. So it must be this sure.
_SURE_AT_ONCE = 0.9
_MASKED = -1e4  # This logit adds nothing to a softmax. It is finite, so that no gradient is NaN.


@dataclass(frozen=True, kw_only=True)
class Triage(MethodOptions):
    """Triage trains one network with a margin head in one run. It does not need to know the noise rate.

    1. Warm up, treating every label as correct. A pretrained start or a teacher makes this unnecessary.
    2. Every few epochs, scan the set and estimate each sample's P(clean), P(closed-set) and P(open-set).
    3. Optionally, move a label when the face is probably another class's, or is under a person's second name, and
       two consecutive scans name that class. Move it back if a later scan no longer finds that likely.
    4. Draw each sample in proportion to its weight: P(clean)², or 1 if its label has moved.
    5. Optionally, add the batch's faces with other labels to the softmax, as further classes.

    A teacher replaces the scans. Distillation also uses the mislabelled faces, so with it all faces are drawn equally
    often, and the weights multiply the margin loss.

    Attributes:
        warmup: The share of the schedule for step 1. None means one epoch, however long the schedule is.
        interval: The number of epochs between scans.
        memory: The weight of earlier scans in a sample's probabilities.
        relabel: The threshold on the other class's probability above which a label moves. With 1, no label moves. None
            means 0.9 with a teacher, and otherwise 1.
        power: The exponent of P(clean) in a sample's weight. With 0, all weights are equal.
        resample: Whether the weights decide how often a sample is drawn. If not, they multiply its loss.
        negatives: The weight of each in-batch negative in the softmax denominator. With 0, step 5 is skipped.
    """

    takes_teacher = True

    warmup: Share | None = None
    interval: Count = 2
    memory: Share = 0.5
    relabel: Share | None = None
    power: NonNegative[float] = 2.0
    resample: bool = True
    negatives: NonNegative[float] = 0.0

    def build(self, setup: Setup) -> Method:
        return TriageMethod(setup, self)


class TriageMethod(Method):
    """The state and the steps of Triage.

    Attributes:
        probabilities: (N, 3) P(clean), P(closed-set) and P(open-set), averaged over the scans. P(clean) starts at 1.
        targets: (N,) the labels to train on.
        nearest_other: (N,) the likeliest class other than the given label, in the last scan.
        scanned: Whether there has been a scan.
        settled: Whether the last scan told right labels from wrong well enough to be relied on.
    """

    # Checkpoints of format 1 have these buffers under their former names.
    former_names: ClassVar = {"kinds": "probabilities", "rivals": "nearest_other"}

    def __init__(self, setup: Setup, options: Triage) -> None:
        super().__init__(setup)
        require(not self.net.is_linear, "Triage needs a margin head. Set head.kind=arcface.")
        self.options = options
        # Only a teacher moves labels by default. A network's own relabelling gained nothing in our comparisons.
        usual_threshold = _SURE_AT_ONCE if setup.has_teacher else 1
        self.move_threshold = usual_threshold if options.relabel is None else options.relabel
        self.resample = options.resample and not self.net.imitation
        self.probabilities = nn.Buffer(torch.eye(3)[CLEAN].repeat(len(setup.labels), 1))
        self.targets = nn.Buffer(setup.labels.clone())
        self.nearest_other = nn.Buffer(setup.labels.clone())
        self.scanned = nn.Buffer(torch.tensor(False))
        self.settled = nn.Buffer(torch.tensor(False))

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        # One epoch is enough, because each scan measures how well the network separates faces and allows for that.
        warmup_epochs = 1 if self.options.warmup is None else schedule.part(self.options.warmup)
        if self.setup.can_judge_at_once:
            warmup_epochs = 0
        train = partial(Round, optim=schedule.optim(self.net), loss=self.loss)

        rounds = [train(stage="warm-up", epoch=epoch) for epoch in range(warmup_epochs)]
        for epoch in range(warmup_epochs, schedule.epochs):
            scan_is_due = (epoch - warmup_epochs) % self.options.interval == 0
            prepare = self.update_labels if scan_is_due else None
            rounds.append(train(stage="triage", epoch=epoch, prepare=prepare, streams=self.streams))
        return rounds

    def streams(self) -> list[Stream]:
        """Return the stream of step 4. Sampling by weight saves the batch's places for samples that teach something."""
        weights = self.weights(slice(None)) if self.resample else None
        return [Stream(labels=self.targets, weights=weights)]

    def weights(self, ids: Tensor | slice) -> Tensor:
        """Return the weight of each sample in `ids`: a power of P(clean), or 1 if its label has moved."""
        has_moved = self.targets[ids] != self.setup.labels[ids]
        return torch.where(has_moved, 1, self.probabilities[ids, CLEAN] ** self.options.power)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the margin loss, with the in-batch negatives of step 5."""
        labels = batch.labels
        features = self.net.features(batch.images)
        logits = self.net.head(features).with_margin(labels)
        log_partition = logits.logsumexp()
        if self.options.negatives:
            batch_logits = _logits_to_other_labels(features, labels, self.net.head.scale)
            of_batch = batch_logits.logsumexp(dim=1) + math.log(self.options.negatives)
            log_partition = torch.logaddexp(log_partition, of_batch)
        losses = log_partition - logits.take(labels)

        weights = self.weights(batch.ids)
        loss = losses.mean() if self.resample else weighted_mean(losses, weights)
        return with_teacher({"loss": loss, "weight": weights.mean()}, self.net, features, batch)

    def update_labels(self, run: Run) -> None:
        """Judge the labels, update the probabilities, and move labels (steps 2 and 3)."""
        given_labels = self.setup.labels
        estimate = run.judge(self.net)
        latest = estimate.probabilities
        other_class, p_other_class = _better_label(estimate, given_labels)

        # A relabelled sample's probabilities are frozen, because training on its new label biases later scans.
        stays_moved = (self.targets != given_labels) & (self.targets == other_class) & (p_other_class > _UNDO_THRESHOLD)
        memory = self.options.memory * self.scanned  # The first scan has nothing to remember.
        averaged = torch.lerp(latest, self.probabilities, memory)
        scans_agree = other_class == self.nearest_other
        if self.setup.has_teacher or (self.setup.is_warm and not self.scanned):
            scans_agree = (p_other_class > _SURE_AT_ONCE) & estimate.reliable
        moves = ~stays_moved & (p_other_class > self.move_threshold) & scans_agree
        self.probabilities[~stays_moved] = torch.where(moves[:, None], latest, averaged)[~stays_moved]
        self.targets.copy_(torch.where(stays_moved | moves, other_class, given_labels))

        self.nearest_other.copy_(other_class)
        self.scanned.fill_(True)
        self.settled.fill_(estimate.reliable)
        moved_share = float((self.targets != given_labels).float().mean())
        run.log({"noise_rate": estimate.noise_rate, "overlap": estimate.overlap, "relabelled": moved_share})

    def noise_estimate(self) -> NoiseEstimate:
        _, closed_rate, open_rate = self.probabilities.mean(0).tolist()
        return NoiseEstimate(
            closed_rate=closed_rate,
            open_rate=open_rate,
            settled=bool(self.settled),
            trust=self.probabilities[:, CLEAN],
            kinds=self.probabilities,
        )


def _better_label(estimate: LabelEstimate, given_labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N,) the likeliest class other than the given label, and (N,) its probability.

    For a rightly labelled face under a person's second name, that class is the person's main class.
    """
    main_class = estimate.main_class[given_labels]
    is_merged = (main_class != given_labels) & (estimate.p_clean > estimate.p_nearest)
    return main_class.where(is_merged, estimate.nearest_other), estimate.p_clean.where(is_merged, estimate.p_nearest)


def _logits_to_other_labels(features: Tensor, labels: Tensor, scale: Tensor | float) -> Tensor:
    """Return (B, B) s·cos θ between the batch's faces, masked where two have the same label."""
    unit = F.normalize(features)
    return torch.where(labels[:, None] != labels, scale * unit @ unit.T, _MASKED)
