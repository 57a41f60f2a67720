"""Plain training, which treats every label as correct."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.plugin import Batch, Net, OneLoss, plain_loss


@dataclass(frozen=True, kw_only=True)
class CE(OneLoss):
    """Cross entropy, with the head's margin if it has one."""

    noise_aware = False
    takes_teacher = True

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        return plain_loss(net, batch)


@dataclass(frozen=True, kw_only=True)
class ArcFace(CE):
    """ArcFace, which is CE with a margin head (Deng et al. 2019). With `head.kind="cosface"` it is CosFace."""
