"""Sub-center ArcFace (Deng et al. 2020): train with several centres a class, drop the far samples, train afresh."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from facenoise.plugin import (
    Batch,
    Count,
    Method,
    MethodOptions,
    Net,
    NonNegative,
    Round,
    Run,
    Setup,
    Stream,
    plain_loss,
    require,
)


@dataclass(frozen=True, kw_only=True)
class SubCenter(MethodOptions):
    """Trains with sub-centres, drops the samples far from their class's dominant one, and trains a new network.

    Attributes:
        centres: Sub-centres for each class.
        angle: Degrees from the class's dominant centre, past which a sample is dropped.
        search: The length of the first training, as a share of the schedule.
    """

    centres: Count = 3
    angle: NonNegative[float] = 75.0
    search: NonNegative[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.search > 0 and self.angle <= 180, "method.search must be above 0, and method.angle at most 180.")

    def build(self, setup: Setup) -> Method:
        return SubCenterMethod(setup, self)


def near_dominant(cosines: Tensor, labels: Tensor, angle: float) -> Tensor:
    """(N,) whether each is within `angle` of the centre that most of its class is nearest to. `cosines` is (N, K)."""
    centres = cosines.shape[1]
    classes = int(labels.max()) + 1
    nearest_centre = cosines.argmax(1)
    votes = (labels * centres + nearest_centre).bincount(minlength=classes * centres).view(classes, centres)
    dominant_centre = votes.argmax(1)[labels]
    return cosines.gather(1, dominant_centre[:, None])[:, 0] >= math.cos(math.radians(angle))


class SubCenterMethod(Method):
    """Sub-center ArcFace's state and steps.

    Attributes:
        first: The network of the first training: `net`'s backbone, under a head with sub-centres.
        kept: (N,) whether a sample is in the second training.
        retraining: Whether that has begun.
    """

    def __init__(self, setup: Setup, options: SubCenter) -> None:
        super().__init__(setup)
        require(not self.net.is_linear, "SubCenter needs a margin head. Set head.kind=arcface.")
        self.options = options
        head = setup.new_net(replace(self.net.head.options, sub_centres=options.centres)).head
        self.first = Net(self.net.backbone, head, bf16=self.net.bf16, fp16=self.net.fp16)
        self.kept = nn.Buffer(torch.ones(len(setup.labels), dtype=torch.bool))
        self.retraining = nn.Buffer(torch.tensor(False))

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        search_epochs = schedule.part(self.options.search)
        search_optim = replace(schedule, epochs=search_epochs).optim(self.first, name="first")
        search = partial(Round, stage="sub-centres", optim=search_optim, loss=partial(plain_loss, self.first))
        retrain = partial(
            Round,
            stage="retrain",
            optim=schedule.optim(self.net, start=search_epochs),
            loss=partial(plain_loss, self.net),
            streams=lambda: [Stream(members=self.kept)],
        )

        rounds = [search(epoch=epoch) for epoch in range(search_epochs)]
        for epoch in range(schedule.epochs):
            rounds.append(retrain(epoch=search_epochs + epoch, prepare=self.drop if epoch == 0 else None))
        return rounds

    def drop(self, run: Run) -> None:
        """Drops the far samples, and starts the network afresh."""

        def cosines_to_own_centres(batch: Batch) -> Tensor:
            return self.first.head.sub_cosines(self.first.features(batch.images), batch.labels)

        self.kept.copy_(near_dominant(run.score(cosines_to_own_centres), self.setup.labels, self.options.angle))
        self.retraining.fill_(True)
        self.reset(self.net)
        run.log({"noise_rate": 1 - float(self.kept.float().mean())})

    def predict(self, images: Tensor) -> Tensor:
        net = self.net if self.retraining else self.first
        _, classes = net(images).topk(1)
        return classes[:, 0]
