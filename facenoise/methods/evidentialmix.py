"""EvidentialMix (Sachdeva et al. 2021). NetS splits the data three ways, and NetD learns from that split."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.methods.mixmatch import MixMatch, MixMatchStep
from facenoise.methods.mixtures import low_posterior, scale_by_class, split_losses
from facenoise.plugin import (
    Batch,
    Count,
    Logits,
    Method,
    NoiseEstimate,
    Round,
    Run,
    Schedule,
    Setup,
    Share,
    Stream,
    plain_loss,
    weighted_mean,
    with_teacher,
)
from facenoise.plugin.maths import CLEAN, CLOSED, OPEN

log = logging.getLogger("facenoise")

_COMPONENTS = 20  # The mixture has this many Gaussians, as in the paper.
# A class is *starved* if the split calls a smaller share of it clean. The paper's noisiest setting has 0.4 clean.
_MIN_CLEAN_SHARE = 0.05
_MAX_STARVED_SHARE = 0.05  # The split is unusable if the starved classes hold more than this share of the samples.
_MAX_LOGIT = 60  # Clamping keeps the sum of exp(logit) over many classes within float32.


@dataclass(frozen=True, kw_only=True)
class EvidentialMix(MixMatch):
    """Two networks, NetS and NetD, that warm up on the given labels and then repeat four steps in each epoch.

    1. Split the samples into clean, closed-set and open-set, with a Gaussian mixture on NetS's (N,) losses (Eq. 2).
    2. Train NetD with MixMatch. Clean samples are labelled, closed-set samples are unlabelled, and open-set samples are
       left out.
    3. Relabel each sample with NetD's posterior, weighted by its P(closed-set).
    4. Train NetS on the new labels.

    A weak NetS leaves whole classes with no clean sample. In such an epoch, NetD's own losses split the samples, and
    NetD trains on the clean ones with plain cross entropy, because mixup would slow a weak network further.

    NetD is evaluated and exported. The options `split` and `scaling` offer departures from the paper for faces.
    `MixMatch` describes step 2 and the other options.

    A teacher takes the place of NetS, so only step 2 remains. Each step then also draws from all faces, on which NetD
    learns to match the teacher.

    Attributes:
        warmup: The share of the schedule in which NetD trains on the given labels. The paper has 10 epochs of 210.
        ramp: The share of the schedule over which λ_u rises from 0. The authors' code has 16 epochs.
        evidence_warmup: The number of passes that NetS makes in each epoch of the warm-up.
        split: How step 1 splits the samples. "relu" is the paper's evidential loss, with relu(logit) as the evidence.
            That loss is nearly constant with many classes, so there are two variants for faces. "exp" takes exp(logit)
            as the evidence. "cosines" compares each face with the class centroids instead.
        scaling: How the losses are scaled to [0, 1] for the mixture. "range" is the authors' min-max scaling.
            "by_class" uses the rank of each loss within its class.
        evidence_milestones: The points in the schedule at which NetS's learning rate falls tenfold. The authors' code
            has no such points. With None, NetS follows NetD's schedule.
        clean_under: A component of the mixture is clean if its mean is at most this.
        closed_over: A component is closed-set if its mean is at least this. The remaining components are open-set.
    """

    takes_teacher = True

    warmup: Share = 10 / 210
    ramp: Share = 16 / 210
    evidence_warmup: Count = 3
    split: Literal["relu", "exp", "cosines"] = "relu"
    scaling: Literal["range", "by_class"] = "range"
    evidence_milestones: tuple[float, ...] | None = ()
    clean_under: Share = 0.3
    closed_over: Share = 0.7

    def build(self, setup: Setup) -> Method:
        return EvidentialMixMethod(setup, self)


def evidential_loss(logits: Logits, labels: Tensor, *, exponential: bool = False) -> Tensor:
    """Return the (B,) losses of Eq. 2, in closed form.

    The loss is 1 − 2μ_y + Q + (1 − Q) / (S + 1), with S = Σα, μ = α / S and Q = Σμ².

    α is 1 + the evidence, which is relu(z), or exp(z) if `exponential`.
    """

    def alpha(z: Tensor) -> Tensor:
        evidence = z.clamp(max=_MAX_LOGIT).exp() if exponential else z.relu()
        return evidence + 1

    strength = logits.sum(alpha)
    squares = logits.sum(lambda z: (alpha(z) / strength[:, None]).square())
    squared_error = 1 - 2 * alpha(logits.take(labels)) / strength + squares
    variance = (1 - squares) / (strength + 1)
    return squared_error + variance


def _starved_share(is_clean: Tensor, labels: Tensor) -> float:
    """Return the share of the samples whose class has almost no clean sample. Both arguments are (N,)."""
    sizes = labels.bincount()
    is_starved = labels[is_clean].bincount(minlength=len(sizes)) < _MIN_CLEAN_SHARE * sizes
    return float(sizes[is_starved].sum() / len(labels))


class EvidentialMixMethod(Method):
    """EvidentialMix's state and steps.

    Attributes:
        net: NetD, the network that is exported.
        net_s: NetS, the network that splits the samples.
        probabilities: (N, 3) the probabilities of clean, closed-set and open-set, from the latest split. All samples
            start as clean.
        relabelled: (N,) the labels that NetS trains on.
        has_switched: Whether the latest split comes from NetD, because NetS was too weak.
    """

    former_names: ClassVar = {"judge": "net_s", "kinds": "probabilities"}

    def __init__(self, setup: Setup, options: EvidentialMix) -> None:
        super().__init__(setup)
        self.options = options
        self.net_s = setup.new_net()
        self.probabilities = nn.Buffer(torch.eye(3)[CLEAN].repeat(len(setup.labels), 1))
        self.relabelled = nn.Buffer(setup.labels.clone())
        self.has_switched = nn.Buffer(torch.tensor(False))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the state. A checkpoint from a release that never switched has no `has_switched`."""
        return super().load_state_dict({"has_switched": torch.tensor(False), **state_dict}, strict, assign)

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        step = MixMatchStep(self.setup, self.options, self.net, self.probabilities[:, CLEAN])
        warmup_epochs = step.warmup_epochs
        train_net_d = partial(Round, optim=schedule.optim(self.net))
        mix_match = partial(train_net_d, stage="mix", draw=step.draw, streams=partial(self.net_d_streams, step))
        loss = partial(self.taught_loss if self.net.imitation else self.net_d_loss, step)
        if self.setup.has_teacher:
            return [mix_match(epoch=epoch, prepare=self.divide, loss=loss) for epoch in range(schedule.epochs)]

        # Checkpoints store the optimiser under this name.
        net_s_optim = self._net_s_schedule().optim(self.net_s, name="judge")
        train_net_s = partial(Round, optim=net_s_optim, loss=self.net_s_loss)
        warm_up_net_d = partial(train_net_d, stage="warm-up", loss=partial(plain_loss, self.net))

        rounds = []
        for epoch in range(warmup_epochs):
            for _ in range(self.options.evidence_warmup):
                rounds.append(train_net_s(stage="warm-up", epoch=epoch))
            rounds.append(warm_up_net_d(epoch=epoch))
        for epoch in range(warmup_epochs, schedule.epochs):
            rounds.append(mix_match(epoch=epoch, prepare=self.divide, loss=loss))
            rounds.append(train_net_s(stage="mix", epoch=epoch, prepare=self.relabel, streams=self.net_s_streams))
        return rounds

    def _net_s_schedule(self) -> Schedule:
        milestones = self.options.evidence_milestones
        if milestones is None:
            return self.setup.schedule
        return replace(self.setup.schedule, decay="step", milestones=milestones, ramp=0)

    def divide(self, run: Run) -> None:
        """Split the samples (step 1). The split always judges the given labels, and never the labels of step 3."""
        by_cosines = self.options.split == "cosines" or self.setup.has_teacher
        split = self._split_by_cosines if by_cosines else self._split_by_evidence
        self.probabilities.copy_(split(run))
        noise_types = self.probabilities.argmax(1)
        _, closed_rate, open_rate = (noise_types.bincount(minlength=3) / len(noise_types)).tolist()
        noise_rate = closed_rate + open_rate
        run.log({"noise_rate": noise_rate, "closed_rate": closed_rate, "open_rate": open_rate})

    def _split_by_evidence(self, run: Run) -> Tensor:
        options = self.options

        def noise_type_of(means: np.ndarray) -> np.ndarray:
            return np.select([means <= options.clean_under, means >= options.closed_over], [CLEAN, CLOSED], OPEN)

        losses = run.score(lambda batch: self.sample_loss(batch)[:, None])[:, 0]
        if options.scaling == "by_class":
            losses = scale_by_class(losses, self.setup.labels)
        probabilities = split_losses(losses, _COMPONENTS, noise_type_of, groups=3, rng=run.rng)

        starved_share = _starved_share(probabilities.argmax(1) == CLEAN, self.setup.labels)
        self.has_switched.fill_(starved_share > _MAX_STARVED_SHARE)
        run.log({"switched": float(self.has_switched)})
        if not self.has_switched:
            return probabilities
        log.info(
            f"NetS is too weak for the paper's split, which would leave {starved_share:.0%} of the set in classes with "
            "almost no clean sample. In this epoch, NetD trains with cross entropy on its own small losses."
        )
        return self._split_by_small_loss(run)

    def _split_by_small_loss(self, run: Run) -> Tensor:
        """Return a (N, 3) one-hot split into clean and closed-set samples, from NetD's cross entropy.

        Two Gaussians give the share of clean samples, as in DivideMix. Every class then keeps that share, so that the
        hard classes are not starved.
        """
        net_d_cross_entropy = super().sample_loss
        losses = run.score(lambda batch: net_d_cross_entropy(batch)[:, None])[:, 0]
        clean_share = (low_posterior(losses, run.rng) > 0.5).float().mean()
        is_clean = scale_by_class(losses, self.setup.labels) <= clean_share
        return F.one_hot(torch.where(is_clean, CLEAN, CLOSED), 3).float()

    def sample_loss(self, batch: Batch) -> Tensor:
        if self.setup.has_teacher:
            return super().sample_loss(batch)
        return evidential_loss(self.net_s(batch.images), batch.labels, exponential=self.options.split != "relu")

    def _split_by_cosines(self, run: Run) -> Tensor:
        """Return (N, 3) probabilities of the noise types, from each face's similarity to the class centroids.

        A face is clean if it is near its given class, closed-set if it is near only another class, and otherwise
        open-set.
        """
        estimate = run.judge(self.net_s)
        # A closed-set face whose true class is unknown counts as open-set. Otherwise NetS would learn it under a wrong
        # label.
        p_unplaced = (1 - estimate.p_clean - estimate.p_nearest).clamp(min=0)
        return torch.stack([estimate.p_clean, estimate.p_nearest, p_unplaced], dim=1)

    def net_d_streams(self, step: MixMatchStep) -> list[Stream]:
        """Return the labelled and unlabelled streams of step 2, and last any stream for distillation."""
        if self.has_switched:  # The weights keep the epoch at its full length.
            return [Stream(weights=self.probabilities[:, CLEAN])]
        noise_types = self.probabilities.argmax(1)
        streams = step.streams(labelled=noise_types == CLEAN, unlabelled=noise_types == CLOSED)
        return [*streams, Stream(share=0.5)] if self.net.imitation else streams

    def net_d_loss(self, step: MixMatchStep, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of step 2. It is plain cross entropy after a switch, when the batch has only one view."""
        return plain_loss(self.net, batch) if len(batch.views) == 1 else step.loss(batch)

    def taught_loss(self, step: MixMatchStep, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of step 2, plus the distillation loss on the last stream."""
        *unlabelled, any_faces = batch.others
        terms = step.loss(replace(batch, others=tuple(unlabelled)))
        return with_teacher(terms, self.net, self.net.features(any_faces.images), any_faces)

    def relabel(self, run: Run) -> None:
        """Relabel the samples (step 3).

        The new label is the argmax of w·p + (1 − w)·onehot(y), where w is P(closed-set) and p is NetD's posterior.
        """

        def new_labels(batch: Batch) -> Tensor:
            p_closed = self.probabilities[batch.ids, CLOSED]
            logits = self.net(batch.images)
            likeliest = logits.topk(1)[1][:, 0]  # Only the likeliest class can beat the given label.
            advantage = logits.probability(likeliest) - logits.probability(batch.labels)
            beats_label = p_closed * advantage > 1 - p_closed
            return torch.where(beats_label, likeliest, batch.labels)[:, None]

        can_change = self.probabilities[:, CLOSED] > 0.5
        ids = np.flatnonzero(can_change.cpu())
        self.relabelled.copy_(self.setup.labels)
        if len(ids):
            self.relabelled[ids] = run.score(new_labels, ids)[:, 0]
        run.log({"relabelled": float((self.relabelled != self.setup.labels).float().mean())})

    def net_s_streams(self) -> list[Stream]:
        return [Stream(labels=self.relabelled)]

    def net_s_loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of NetS, in its warm-up and in step 4."""
        logits = self.net_s(batch.images)
        if self.options.split == "relu":
            return {"loss": evidential_loss(logits, batch.labels).mean()}
        # With many classes the evidential loss has no useful gradient, so the variants use the margin loss. Open-set
        # samples are weighted down, because that loss would memorise them.
        p_listed = 1 - self.probabilities[batch.ids, OPEN]
        return {"loss": weighted_mean(logits.margin_loss(batch.labels), p_listed)}

    def noise_estimate(self) -> NoiseEstimate:
        _, closed_rate, open_rate = self.probabilities.mean(0).tolist()
        return NoiseEstimate(
            closed_rate=closed_rate,
            open_rate=open_rate,
            settled=not self.has_switched,
            trust=self.probabilities[:, CLEAN],
            kinds=self.probabilities,
        )
