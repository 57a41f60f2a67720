"""DivideMix (Li et al. 2020): each of two networks learns semi-supervised from the other's split."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from facenoise.methods.mixmatch import MixMatch, MixMatchStep
from facenoise.methods.mixtures import low_posterior
from facenoise.plugin import Batch, Method, Net, Round, Run, Setup, Share, Stream

_LABELLED_OVER = 0.5  # The paper's threshold on P(clean).


@dataclass(frozen=True, kw_only=True)
class DivideMix(MixMatch):
    """After a warm-up, each epoch splits the set by each network's losses, and trains the other on that split.

    The first network is the one that is exported. The other options are `MixMatch`'s.

    Attributes:
        warmup: The share of the schedule that believes every label. The paper has 10 epochs of 300.
        ramp: The share over which λ_u rises from 0. The authors' code has 16 epochs.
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
        trust: (2, N) each sample's P(clean): for training `net`, and for training `peer`.
    """

    def __init__(self, setup: Setup, options: DivideMix) -> None:
        super().__init__(setup)
        self.options = options
        self.peer = setup.new_net()
        self.trust = nn.Buffer(torch.ones(2, len(setup.labels)))

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        warmup_epochs = schedule.part(self.options.warmup)
        warm_up_net, mix_net = self._rounds_of(0, self.net, other=self.peer)
        warm_up_peer, mix_peer = self._rounds_of(1, self.peer, other=self.net)

        rounds = []
        for epoch in range(warmup_epochs):
            rounds += [warm_up_net(epoch=epoch), warm_up_peer(epoch=epoch)]
        for epoch in range(warmup_epochs, schedule.epochs):
            rounds += [mix_net(epoch=epoch, prepare=self.divide), mix_peer(epoch=epoch)]
        return rounds

    def _rounds_of(self, index: int, net: Net, other: Net) -> tuple[partial[Round], partial[Round]]:
        """One network's two types of round, which still lack their epoch."""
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
        """Each network's `trust` is the low component of a mixture fitted to the other network's losses."""

        def losses_of_the_other(batch: Batch) -> Tensor:
            for_net = self.peer(batch.images).cross_entropy(batch.labels)
            for_peer = self.net(batch.images).cross_entropy(batch.labels)
            return torch.stack([for_net, for_peer], dim=1)

        for trust, losses in zip(self.trust, run.score(losses_of_the_other).T, strict=True):
            trust.copy_(low_posterior(losses, run.rng))
        run.log({"noise_rate": float((self.trust <= _LABELLED_OVER).float().mean())})

    def predict(self, images: Tensor) -> Tensor:
        """By the sum of both networks' logits."""
        _, classes = self.net(images).plus(self.peer(images)).topk(1)
        return classes[:, 0]
