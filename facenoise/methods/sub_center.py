"""Sub-center ArcFace (Deng et al. 2020): train with several centres a class, drop the far samples, train afresh."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.plugin import Method, MethodOptions, Net, Round, Run, Setup, Stream, plain_loss


@dataclass(frozen=True, kw_only=True)
class SubCenter(MethodOptions):
    centres: int = 3
    angle: float = 75.0  # Degrees from the class's dominant centre, past which a sample is dropped.
    search: float = 1.0  # The length of the first training, as a share of the schedule.

    def __post_init__(self) -> None:
        self._check(counts="centres")
        require(self.search > 0 and self.angle <= 180, "method.search must be above 0, and method.angle at most 180.")

    def build(self, setup: Setup) -> Method:
        return SubCenterMethod(setup, self)


def near_dominant(cosines: Tensor, labels: Tensor, angle: float) -> Tensor:
    """(N,) whether each is within `angle` of the centre that most of its class is nearest to. `cosines` is (N, K)."""
    centres = cosines.shape[1]
    votes = (labels * centres + cosines.argmax(1)).bincount(minlength=(int(labels.max()) + 1) * centres)
    dominant = votes.view(-1, centres).argmax(1)[labels]
    return cosines.gather(1, dominant[:, None])[:, 0] >= math.cos(math.radians(angle))


class SubCenterMethod(Method):
    def __init__(self, setup: Setup, options: SubCenter) -> None:
        super().__init__(setup)
        require(not self.net.is_linear, "SubCenter needs a margin head. Set head.kind=arcface.")
        head = setup.new_net(replace(self.net.head.options, sub_centres=options.centres)).head
        self.options, self.first = options, Net(self.net.backbone, head, bf16=self.net.bf16)
        self.kept = nn.Buffer(torch.ones(len(setup.labels), dtype=torch.bool))
        self.retraining = nn.Buffer(torch.tensor(False))

    def plan(self) -> list[Round]:
        schedule, start = self.setup.schedule, self.setup.schedule.part(self.options.search)
        first = replace(schedule, epochs=start).optim(self.first, name="first")
        search = partial(Round, stage="sub-centres", optim=first, loss=partial(plain_loss, self.first))
        retrain = partial(Round, stage="retrain", optim=schedule.optim(self.net, start=start))
        retrain = partial(retrain, loss=partial(plain_loss, self.net), streams=lambda: [Stream(members=self.kept)])
        return [
            *(search(epoch=e) for e in range(start)),
            *(retrain(epoch=start + e, prepare=None if e else self.drop) for e in range(schedule.epochs)),
        ]

    def drop(self, run: Run) -> None:
        cosines = run.score(lambda batch: self.first.head.sub_cosines(self.first.features(batch.images), batch.labels))
        self.kept.copy_(near_dominant(cosines, self.setup.labels, self.options.angle))
        self.retraining.fill_(True)
        self.reset(self.net)
        run.log({"noise_rate": 1 - float(self.kept.float().mean())})

    def predict(self, images: Tensor) -> Tensor:
        return (self.net if self.retraining else self.first)(images).topk(1)[1][:, 0]
