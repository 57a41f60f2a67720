"""Sub-center ArcFace (Deng et al. 2020): several centres for each class reveal the samples to drop."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from facenoise.methods.stages import stage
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
    """A method that trains twice, and uses the first training to clean the data for the second.

    1. Train with K sub-centres for each class. A sample's cosine to a class is its cosine to the nearest sub-centre.
    2. Find each class's dominant sub-centre, which is the nearest for the largest number of its samples.
    3. Drop the samples that are more than `angle` from the dominant sub-centre of their class.
    4. Train a new network on the remaining samples.

    Attributes:
        centres: K, the number of sub-centres for each class.
        angle: The threshold of step 3, in degrees.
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
    """Return an (N,) mask of the samples within `angle` degrees of their class's dominant sub-centre.

    `cosines` is (N, K), and holds each sample's cosines to the sub-centres of its class.
    """
    centres = cosines.shape[1]
    classes = int(labels.max()) + 1
    nearest_centre = cosines.argmax(1)
    votes = (labels * centres + nearest_centre).bincount(minlength=classes * centres).view(classes, centres)
    dominant_centre = votes.argmax(1)[labels]
    return cosines.gather(1, dominant_centre[:, None])[:, 0] >= math.cos(math.radians(angle))


class SubCenterMethod(Method):
    """Sub-center ArcFace's state and steps.

    Attributes:
        first: The network of the first training, which is `net`'s backbone with a head that has sub-centres.
        kept: (N,) whether a sample is in the second training.
        retraining: Whether the second training has begun.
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
        search = stage("sub-centres", range(search_epochs), optim=search_optim, loss=partial(plain_loss, self.first))
        retrain = stage(
            "retrain",
            range(search_epochs, search_epochs + schedule.epochs),
            prepare=self.drop,
            optim=schedule.optim(self.net, start=search_epochs),
            loss=partial(plain_loss, self.net),
            streams=lambda: [Stream(members=self.kept)],
        )
        return search + retrain

    def drop(self, run: Run) -> None:
        """Drop the samples that are far from their dominant sub-centre, and give the network new weights."""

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
