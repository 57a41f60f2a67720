"""The semi-supervised step that DivideMix and EvidentialMix share."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.errors import require
from facenoise.plugin import Batch, Logits, MethodOptions, Net, Setup, Stream
from facenoise.plugin.mixup import blend
from facenoise.progress import log


@dataclass(frozen=True, kw_only=True)
class MixMatch(MethodOptions, ABC):
    warmup: float  # The share of the schedule that believes every label.
    unlabelled_weight: float = 25.0  # λ_u
    ramp: float  # The share of the schedule over which λ_u rises from 0.
    mixing: float = 4.0  # Mixup draws from Beta(mixing, mixing); 0 for no mixing.
    temperature: float = 0.5
    top_k: int = 2  # A margin head guesses among so many classes for each view.

    def __post_init__(self) -> None:
        self._check(shares="warmup ramp temperature", counts="top_k")
        require(self.temperature > 0, "method.temperature must be above 0.")


class MixMatchStep:
    """It has no state: `trust` is a buffer of the method, with each sample's P(clean)."""

    def __init__(self, setup: Setup, options: MixMatch, net: Net, trust: Tensor, peer: Net | None = None) -> None:
        require(net.head.options.sample_rate == 1, "This method guesses among all classes. Set head.sample_rate=1.")
        self.setup, self.options, self.net, self.trust, self.peer = setup, options, net, trust, peer

    def streams(self, labelled: Tensor, unlabelled: Tensor) -> list[Stream]:
        if not labelled.any():
            log.warning("The split found no clean sample, so this epoch trains on all of them.")
        wanted = unlabelled.any() and (self.options.mixing or self.options.unlabelled_weight)
        return [
            Stream(members=members, share=0.5, views=2)
            for members in ((labelled, unlabelled) if wanted else (labelled,))
        ]

    def draw(self, rng: np.random.Generator, epoch: float, size: int) -> dict[str, np.ndarray | float]:
        options, schedule = self.options, self.setup.schedule
        share = rng.beta(options.mixing, options.mixing) if options.mixing else 1.0
        ramp = min((epoch - schedule.part(options.warmup)) / max(options.ramp * schedule.epochs, 1e-9), 1.0)
        return {
            "share": max(share, 1 - share),
            "keys": rng.random(4 * size),
            "weight": ramp * options.unlabelled_weight,
        }

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Rows are two views of the labelled samples, then two views of the unlabelled."""
        views, labelled = [view for stream in (batch, *batch.others) for view in stream.views], 2 * len(batch.ids)
        with torch.set_grad_enabled(not self.options.mixing):
            logits = self.net(*views)
        classes, weights = self.targets(logits, batch)
        if self.options.mixing:
            share, order = batch.drawn["share"], batch.drawn["keys"][: len(weights)].argsort()
            logits = self.net(blend(views, order, share))
            if self.net.is_linear:
                weights = weights[order].lerp(weights, share)
            else:
                classes = torch.cat([classes, classes[order]], 1)
                weights = torch.cat([share * weights, (1 - share) * weights[order]], 1)

        losses = (weights * logits.margin_loss(classes)).sum(1)
        terms = {
            "labelled": losses[:labelled].mean(),
            "unlabelled": losses.new_zeros(()),
            "prior": losses.new_zeros(()),
        }
        if self.net.is_linear:  # With many classes the squared error is at most 2 / c, and a batch covers few.
            posteriors = logits.dense().softmax(1)
            losses = (posteriors - weights).square().mean(1)
            terms["prior"] = -(self.setup.classes * posteriors.mean(0)).clamp(min=1e-12).log().mean()
        if batch.others:
            terms["unlabelled"] = losses[labelled:].mean()
        return {"loss": terms["labelled"] + batch.drawn["weight"] * terms["unlabelled"] + terms["prior"], **terms}

    @torch.no_grad()
    def targets(self, logits: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """Classes and their weights, both (rows, K). With a linear head, the K classes are all of them in order."""
        views = _split(logits, [len(stream.ids) for stream in (batch, *batch.others) for _ in stream.views])
        classes, guess = self._guess(views[:2], batch.labels)
        given = (classes == batch.labels[:, None]) & _is_first(classes)
        parts = [(classes, guess.lerp(given.float(), self.trust[batch.ids, None].float()))]
        for other in batch.others:
            peers = _split(self.peer(*other.views), [len(other.ids)] * 2) if self.peer else []
            parts.append(self._guess([*views[2:], *peers], other.labels))
        weights = torch.cat([weights.repeat(2, 1) for _, weights in parts])
        sharpened = F.normalize((weights / weights.amax(1, keepdim=True)) ** (1 / self.options.temperature), p=1)
        return torch.cat([classes.repeat(2, 1) for classes, _ in parts]), sharpened

    def _guess(self, views: Sequence[Logits], labels: Tensor) -> tuple[Tensor, Tensor]:
        if self.net.is_linear:
            classes = torch.arange(self.setup.classes, device=labels.device).repeat(len(labels), 1)
        else:
            k = min(self.options.top_k, self.setup.classes)
            classes = torch.cat([labels[:, None], *(view.topk(k)[1] for view in views[:2])], 1)
        return classes, torch.stack([view.probability(classes) for view in views]).mean(0) * _is_first(classes)


def _split(logits: Logits, sizes: list[int]) -> list[Logits]:
    return [logits.rows(slice(*span)) for span in pairwise(accumulate(sizes, initial=0))]


def _is_first(classes: Tensor) -> Tensor:
    """Whether each entry is the first with its class in its row."""
    return ~(classes[:, :, None] == classes[:, None, :]).tril(-1).any(2)
