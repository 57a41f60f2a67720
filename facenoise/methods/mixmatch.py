"""The semi-supervised step that DivideMix and EvidentialMix share."""

import logging
from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.plugin import Batch, Count, Logits, MethodOptions, Net, NonNegative, Setup, Share, Stream, require
from facenoise.plugin.maths import mix_images

log = logging.getLogger("facenoise")

_VIEWS = 2  # Each image has this many augmented views, as in the papers.


@dataclass(frozen=True, kw_only=True)
class MixMatch(MethodOptions, ABC):
    """The options of the semi-supervised step. The defaults follow the DivideMix paper, which has no `top_k`.

    1. Guess each sample's class from the mean posterior of its two views. For a labelled sample, mix the guess with the
       given label, which has the weight P(clean). Sharpen the result into a soft target.
    2. Mix pairs of images and their targets (mixup).
    3. Minimise CE(labelled) + λ_u·MSE(unlabelled) + KL(uniform ‖ the batch's mean posterior).

    Departures from the paper, for a margin head: a target covers only the likeliest classes and the given label, the
    unlabelled samples also use cross entropy, and the KL term is dropped.

    Attributes:
        warmup: The share of the schedule that trains on the given labels.
        unlabelled_weight: λ_u, the weight of the unlabelled samples' loss.
        ramp: The share of the schedule over which λ_u rises from 0.
        mixing: Mixup draws its mixing weight from Beta(mixing, mixing). 0 turns mixup off.
        temperature: Targets are raised to the power 1 / temperature, and renormalised.
        top_k: The number of classes that each view contributes to a guess, with a margin head.
    """

    warmup: Share
    unlabelled_weight: NonNegative[float] = 25.0
    ramp: Share
    mixing: NonNegative[float] = 4.0
    temperature: Share = 0.5
    top_k: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.temperature > 0, "method.temperature must be above 0.")


class MixMatchStep:
    """The streams, random draws and loss of a round that trains `net`. It holds no state.

    A step's rows are two views of the labelled samples, followed by two views of the unlabelled samples. A soft target
    is K classes and their weights. With a linear head, the K classes are all the classes in order.

    Attributes:
        trust: (N,) each sample's P(clean). This tensor shares its memory with one of the method's buffers.
        warmup_epochs: The length of the method's warm-up, after which λ_u starts to rise.
        peer: An optional second network, which helps to guess the classes of the unlabelled samples.
    """

    def __init__(self, setup: Setup, options: MixMatch, net: Net, trust: Tensor, peer: Net | None = None) -> None:
        require(net.head.options.sample_rate == 1, "This method guesses among all classes. Set head.sample_rate=1.")
        self.setup = setup
        self.options = options
        self.net = net
        self.trust = trust
        self.peer = peer
        self.warmup_epochs = 0 if setup.has_teacher else setup.warmup_epochs(options.warmup)

    def streams(self, labelled: Tensor, unlabelled: Tensor) -> list[Stream]:
        """Return a stream of half a batch for each of the two (N,) masks.

        The unlabelled stream is left out if it is empty, or if the loss would not use it.
        """
        if not labelled.any():
            log.warning("The split found no clean sample, so this epoch trains on all samples.")
        streams = [Stream(members=labelled, share=0.5, views=_VIEWS)]
        uses_unlabelled = self.options.mixing > 0 or self.options.unlabelled_weight > 0
        if uses_unlabelled and unlabelled.any():
            streams.append(Stream(members=unlabelled, share=0.5, views=_VIEWS))
        return streams

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, np.ndarray | float]:
        """Return this step's mixup weight, the random keys that pair the rows for mixup, and λ_u."""
        options = self.options
        schedule = self.setup.schedule
        share = rng.beta(options.mixing, options.mixing) if options.mixing else 1.0
        epochs_since_warmup = epoch - self.warmup_epochs
        ramp = min(epochs_since_warmup / max(options.ramp * schedule.epochs, 1e-9), 1.0)
        return {
            "share": max(share, 1 - share),
            "keys": rng.random(2 * _VIEWS * size),  # There are enough keys for both streams.
            "weight": ramp * options.unlabelled_weight,
        }

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Guess the targets, mix the images and the targets, and return the sum of the paper's three terms."""
        views = [view for stream in (batch, *batch.others) for view in stream.views]
        with torch.set_grad_enabled(not self.options.mixing):  # Without mixup, one pass serves to guess and to train.
            logits = self.net(*views)
        classes, weights = self.targets(logits, batch)
        if self.options.mixing:
            share = batch.drawn["share"]
            partners = batch.drawn["keys"][: len(weights)].argsort()
            logits = self.net(mix_images(views, partners, share))
            classes, weights = self._mix_targets(classes, weights, partners, share)

        labelled_rows = _VIEWS * len(batch.ids)
        cross_entropies = (weights * logits.margin_loss(classes)).sum(1)
        labelled = cross_entropies[:labelled_rows].mean()
        if self.net.is_linear:
            posteriors = logits.dense().softmax(1)
            unlabelled_losses = (posteriors - weights).square().mean(1)
            prior = -(self.setup.classes * posteriors.mean(0)).clamp(min=1e-12).log().mean()  # KL(uniform ‖ mean p)
        else:  # With many classes the squared error is at most 2 / c, and a batch covers too few classes for the prior.
            unlabelled_losses = cross_entropies
            prior = labelled.new_zeros(())
        unlabelled = unlabelled_losses[labelled_rows:].mean() if batch.others else labelled.new_zeros(())
        loss = labelled + batch.drawn["weight"] * unlabelled + prior
        return {"loss": loss, "labelled": labelled, "unlabelled": unlabelled, "prior": prior}

    @torch.no_grad()
    def targets(self, logits: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each row's soft target as its classes and their weights, both (rows, K)."""
        sizes = [len(stream.ids) for stream in (batch, *batch.others) for _ in stream.views]
        views = _split_rows(logits, sizes)

        # A labelled sample's target mixes the network's guess with the given label, weighted by P(clean).
        classes, guess = self._guess(views[:_VIEWS], batch.labels)
        one_hot = (classes == batch.labels[:, None]) & _is_first(classes)
        targets = [(classes, torch.lerp(guess, one_hot.float(), self.trust[batch.ids, None].float()))]

        # An unlabelled sample's target is the guess alone, averaged over both networks if there are two.
        for unlabelled in batch.others:
            guessers = views[_VIEWS:]
            if self.peer:
                guessers += _split_rows(self.peer(*unlabelled.views), [len(unlabelled.ids)] * _VIEWS)
            targets.append(self._guess(guessers, unlabelled.labels))

        all_classes = torch.cat([classes.repeat(_VIEWS, 1) for classes, _ in targets])
        all_weights = torch.cat([weights.repeat(_VIEWS, 1) for _, weights in targets])
        return all_classes, _sharpen(all_weights, self.options.temperature)

    def _guess(self, views: Sequence[Logits], labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return (n, K) classes and their mean probabilities over the views. A repeated class gets probability 0."""
        if self.net.is_linear:
            classes = torch.arange(self.setup.classes, device=labels.device).repeat(len(labels), 1)
        else:
            k = min(self.options.top_k, self.setup.classes)
            likeliest = [view.topk(k)[1] for view in views[:_VIEWS]]
            classes = torch.cat([labels[:, None], *likeliest], dim=1)
        probabilities = torch.stack([view.probability(classes) for view in views]).mean(0)
        return classes, probabilities * _is_first(classes)

    def _mix_targets(self, classes: Tensor, weights: Tensor, partners: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Return share·target + (1 − share)·the partner's target, as classes and weights."""
        if self.net.is_linear:  # Every row lists the same classes.
            return classes, torch.lerp(weights[partners], weights, share)
        both_classes = torch.cat([classes, classes[partners]], dim=1)
        both_weights = torch.cat([share * weights, (1 - share) * weights[partners]], dim=1)
        return both_classes, both_weights


def _sharpen(weights: Tensor, temperature: float) -> Tensor:
    relative = weights / weights.amax(1, keepdim=True)  # This keeps the power from rounding a whole row to 0.
    return F.normalize(relative ** (1 / temperature), p=1)


def _split_rows(logits: Logits, sizes: list[int]) -> list[Logits]:
    return [logits.rows(slice(start, stop)) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _is_first(classes: Tensor) -> Tensor:
    """Return whether each entry of the (n, K) `classes` is the first occurrence of its class in its row."""
    return ~(classes[:, :, None] == classes[:, None, :]).tril(-1).any(2)
