"""BoundaryFace (Wu and Gong 2022): correct closed-set labels as they come, and press on the hard samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.plugin import Batch, Method, Net, OneLoss, Setup, Share, require

_HARD_WEIGHT = math.pi  # The paper's λ.


@dataclass(frozen=True, kw_only=True)
class BoundaryFace(OneLoss):
    """ArcFace on labels that each step corrects for itself, with a term for the samples inside the margin.

    1. A sample of class y trains as class j if cos(θⱼ + m) > cos θ_y. The next epoch judges it anew.
    2. The loss adds π times the mean of max(0, the best other cosine − cos(θ_y + m)), for the corrected y.

    As in the authors' code, and not in the paper's formulas, each of the four compared cosines is floored at 0.

    Attributes:
        warmup: The share of the schedule that is plain ArcFace. The default is the authors' on CASIA-WebFace.
    """

    warmup: Share = 7 / 30

    def build(self, setup: Setup) -> Method:
        method = super().build(setup)
        require(not method.net.is_linear, "BoundaryFace needs a margin head. Set head.kind=arcface.")
        return method

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        logits = net(batch.images)
        _, two_nearest = logits.topk(2)

        def own_and_best_other(labels: Tensor) -> tuple[Tensor, Tensor]:
            """Two (B,) cosines."""
            nearest_other = torch.where(two_nearest[:, 0] == labels, two_nearest[:, 1], two_nearest[:, 0])
            cosines = logits.take(torch.stack([labels, nearest_other], dim=1)) / net.head.scale
            return cosines[:, 0], cosines[:, 1]

        def with_margin(cosines: Tensor) -> Tensor:
            return cosines - net.head.options.penalty(cosines.detach())

        own, best_other = own_and_best_other(batch.labels)
        moves = with_margin(best_other).relu() > own.relu()
        labels = torch.where(moves, two_nearest[:, 0], batch.labels)  # A class that beats the label is the nearest.

        own, best_other = own_and_best_other(labels)
        hardness = (best_other.relu() - with_margin(own).relu()).relu()
        loss = logits.margin_loss(labels).mean() + _HARD_WEIGHT * hardness.mean()
        return {"loss": loss, "relabelled": moves.float().mean()}
