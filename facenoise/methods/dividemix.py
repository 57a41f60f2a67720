"""DivideMix (Li et al. 2020): each of two networks learns semi-supervised from the other's split."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from facenoise.methods.mixmatch import MixMatch, MixMatchStep
from facenoise.noise.mixtures import low_posterior
from facenoise.plugin import Batch, Method, Net, Round, Run, Setup, Stream


@dataclass(frozen=True, kw_only=True)
class DivideMix(MixMatch):
    warmup: float = 10 / 300
    ramp: float = 16 / 300
    entropy_penalty: bool = False  # In the warm-up: the paper's choice for asymmetric noise.

    def build(self, setup: Setup) -> Method:
        return DivideMixMethod(setup, self)


class DivideMixMethod(Method):
    def __init__(self, setup: Setup, options: DivideMix) -> None:
        super().__init__(setup)
        self.options, self.peer = options, setup.new_net()
        self.trust = nn.Buffer(torch.ones(2, len(setup.labels)))  # P(clean), for training the net and the peer.

    def plan(self) -> list[Round]:
        schedule, turns = self.setup.schedule, []
        for index, (net, other) in enumerate(((self.net, self.peer), (self.peer, self.net))):
            step = MixMatchStep(self.setup, self.options, net, self.trust[index], other)
            turn = partial(Round, optim=schedule.optim(net, name=f"net {index}"))
            mix = partial(turn, stage="mix", loss=step.loss, draw=step.draw, streams=partial(self.streams, step))
            warm_up = partial(turn, stage="warm-up", loss=partial(self.warm_up, net))
            turns.append((warm_up, partial(mix, prepare=None if index else self.divide)))
        warm = schedule.part(self.options.warmup)
        return [turn[epoch >= warm](epoch=epoch) for epoch in range(schedule.epochs) for turn in turns]

    def streams(self, step: MixMatchStep) -> list[Stream]:
        return step.streams(step.trust > 0.5, step.trust <= 0.5)

    def warm_up(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        logits = net(batch.images)
        losses = logits.margin_loss(batch.labels)
        if self.options.entropy_penalty:
            total = logits.logsumexp()[:, None]
            losses = losses + logits.sum(lambda z: (z - total).exp() * (z - total))
        return {"loss": losses.mean()}

    def divide(self, run: Run) -> None:
        judges = (self.peer, self.net)
        losses = run.score(
            lambda batch: torch.stack([net(batch.images).cross_entropy(batch.labels) for net in judges], 1)
        )
        self.trust.copy_(torch.stack([low_posterior(column, run.rng) for column in losses.T]))
        run.log({"noise_rate": float((self.trust <= 0.5).float().mean())})

    def predict(self, images: Tensor) -> Tensor:
        return self.net(images).plus(self.peer(images)).topk(1)[1][:, 0]
