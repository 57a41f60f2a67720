"""BoundaryFace (Wu and Gong 2022): corrects closed-set labels during each step, and emphasises hard samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.plugin import Batch, Method, Net, OneLoss, Setup, Share, require

_HARD_WEIGHT = math.pi  # This is the paper's λ, the weight of the hard samples' term.


@dataclass(frozen=True, kw_only=True)
class BoundaryFace(OneLoss):
    """ArcFace with labels that are corrected at each step, plus a term for the samples inside the margin.

    1. A sample with label y is trained as class j if cos(θⱼ + m) > cos θ_y. The correction is not stored.
    2. With the corrected y, the loss adds π times the mean of max(0, max_{j≠y} cos θⱼ − cos(θ_y + m)).

    Departure from the paper: each of the four compared cosines is clamped at 0, as in the authors' code.
    No gradient flows through the margin, even in step 2.

    Attributes:
        warmup: The share of the schedule that uses plain ArcFace. The default is the authors' value for CASIA-WebFace.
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
            """Return the (B,) cosines to the classes `labels`, and the (B,) highest cosines to any other class."""
            nearest_other = torch.where(two_nearest[:, 0] == labels, two_nearest[:, 1], two_nearest[:, 0])
            cosines = logits.take(torch.stack([labels, nearest_other], dim=1)) / net.head.scale
            return cosines[:, 0], cosines[:, 1]

        def with_margin(cosines: Tensor) -> Tensor:
            return cosines - net.head.options.penalty(cosines.detach())

        own, best_other = own_and_best_other(batch.labels)
        moves = with_margin(best_other).relu() > own.relu()
        # If any class beats the given label, the nearest class does.
        labels = torch.where(moves, two_nearest[:, 0], batch.labels)

        own, best_other = own_and_best_other(labels)
        hardness = (best_other.relu() - with_margin(own).relu()).relu()
        loss = logits.margin_loss(labels).mean() + _HARD_WEIGHT * hardness.mean()
        return {"loss": loss, "relabelled": moves.float().mean()}
