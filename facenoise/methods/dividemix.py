"""DivideMix (Li et al. 2020): each of two networks splits the data for the other's semi-supervised training."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from facenoise.methods.mixmatch import MixMatch, MixMatchStep
from facenoise.methods.mixtures import low_posterior
from facenoise.plugin import Batch, Method, Net, Round, Run, Setup, Share, Stream

_LABELLED_OVER = 0.5  # A sample keeps its label if its P(clean) is over this threshold, as in the paper.


@dataclass(frozen=True, kw_only=True)
class DivideMix(MixMatch):
    """Two networks that warm up on the given labels, and then repeat three steps in each epoch.

    1. Fit a mixture of two Gaussians to each network's (N,) losses. P(clean) is the posterior of the lower one.
    2. Treat the samples with P(clean) > 0.5 as labelled, and the rest as unlabelled.
    3. Train each network with MixMatch on the other network's split.

    The first network is exported. `MixMatch` describes the loss, its departures from the paper and the other options.

    Attributes:
        warmup: The share of the schedule that trains on the given labels. The paper has 10 epochs of 300.
        ramp: The share of the schedule over which λ_u rises from 0. The authors' code has 16 epochs.
        entropy_penalty: Whether the warm-up penalises confident predictions, as the paper does for asymmetric noise.
    """

    warmup: Share = 10 / 300
    ramp: Share = 16 / 300
    entropy_penalty: bool = False

    def build(self, setup: Setup) -> Method:
        return DivideMixMethod(setup, self)


class DivideMixMethod(Method):
    """DivideMix's state and steps.

    Attributes:
        peer: The second network.
        trust: (2, N) each sample's P(clean). The first row is used to train `net`, and the second to train `peer`.
    """

    def __init__(self, setup: Setup, options: DivideMix) -> None:
        super().__init__(setup)
        self.options = options
        self.peer = setup.new_net()
        self.trust = nn.Buffer(torch.ones(2, len(setup.labels)))

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        warmup_epochs = self.setup.warmup_epochs(self.options.warmup)
        warm_up_net, mix_net = self._rounds_of(0, self.net, other=self.peer)
        warm_up_peer, mix_peer = self._rounds_of(1, self.peer, other=self.net)

        rounds = []
        for epoch in range(warmup_epochs):
            rounds += [warm_up_net(epoch=epoch), warm_up_peer(epoch=epoch)]
        for epoch in range(warmup_epochs, schedule.epochs):
            rounds += [mix_net(epoch=epoch, prepare=self.divide), mix_peer(epoch=epoch)]
        return rounds

    def _rounds_of(self, index: int, net: Net, other: Net) -> tuple[partial[Round], partial[Round]]:
        """Return the warm-up round and the MixMatch round of one network, each as a function of the epoch."""
        step = MixMatchStep(self.setup, self.options, net, self.trust[index], other)
        train = partial(Round, optim=self.setup.schedule.optim(net, name=f"net {index}"))
        warm_up = partial(train, stage="warm-up", loss=partial(self.warm_up_loss, net))
        mix = partial(train, stage="mix", loss=step.loss, draw=step.draw, streams=partial(self.streams, step))
        return warm_up, mix

    def streams(self, step: MixMatchStep) -> list[Stream]:
        return step.streams(labelled=step.trust > _LABELLED_OVER, unlabelled=step.trust <= _LABELLED_OVER)

    def warm_up_loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        logits = net(batch.images)
        losses = logits.margin_loss(batch.labels)
        if self.options.entropy_penalty:
            log_partition = logits.logsumexp()[:, None]
            negative_entropy = logits.sum(lambda z: (z - log_partition).exp() * (z - log_partition))
            losses = losses + negative_entropy
        return {"loss": losses.mean()}

    def divide(self, run: Run) -> None:
        """Set each network's `trust` from a Gaussian mixture that is fitted to the other network's losses."""

        def losses_of_the_other(batch: Batch) -> Tensor:
            for_net = self.peer(batch.images).cross_entropy(batch.labels)
            for_peer = self.net(batch.images).cross_entropy(batch.labels)
            return torch.stack([for_net, for_peer], dim=1)

        for trust, losses in zip(self.trust, run.score(losses_of_the_other).T, strict=True):
            trust.copy_(low_posterior(losses, run.rng))
        run.log({"noise_rate": float((self.trust <= _LABELLED_OVER).float().mean())})

    def predict(self, images: Tensor) -> Tensor:
        """Return the (B,) classes with the highest sum of both networks' logits."""
        _, classes = self.net(images).plus(self.peer(images)).topk(1)
        return classes[:, 0]
