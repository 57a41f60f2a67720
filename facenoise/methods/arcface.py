"""The baseline, which believes every label."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.plugin import Batch, Net, OneLoss


@dataclass(frozen=True, kw_only=True)
class ArcFace(OneLoss):
    """Cross entropy with the head's margin (Deng et al. 2019). With `head.kind="cosface"` it is CosFace."""

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        return {"loss": net(batch.images).with_margin(batch.labels).cross_entropy(batch.labels).mean()}
