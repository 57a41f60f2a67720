"""Generalised cross entropy (Zhang and Sabuncu 2018)."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.errors import require
from facenoise.plugin import Batch, Net, OneLoss, weighted_mean


@dataclass(frozen=True, kw_only=True)
class GCE(OneLoss):
    q: float = 0.7

    def __post_init__(self) -> None:
        self._check(shares="warmup q")
        require(self.q > 0, "method.q must be above 0.")

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        """(1 − p_y^q) / q, whose gradient is p_y^q times CE's. A margin head weights its own loss by that factor."""
        logits = net(batch.images)
        log_factor = -self.q * logits.cross_entropy(batch.labels)
        if net.is_linear:
            return {"loss": -log_factor.expm1().mean() / self.q}
        return {"loss": weighted_mean(logits.margin_loss(batch.labels), log_factor.detach().exp())}
