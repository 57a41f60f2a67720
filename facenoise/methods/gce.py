"""Generalised cross entropy (Zhang and Sabuncu 2018)."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.plugin import Batch, Net, OneLoss, Share, require, weighted_mean


@dataclass(frozen=True, kw_only=True)
class GCE(OneLoss):
    """The loss (1 − p_y^q) / q, where p_y is the (B,) posterior of the given labels.

    Its gradient is p_y^q times the gradient of cross entropy. Departure from the paper, for a margin head: the margin
    loss is weighted by p_y^q, which is computed without the margin and held constant.
    The paper's truncated variant is not implemented.

    Attributes:
        warmup: The share of the schedule that uses plain cross entropy first. A margin head needs a warm-up.
        q: The exponent. Near 0 the loss is cross entropy, and at 1 it is 1 − p_y. The default is the paper's.
    """

    q: Share = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.q > 0, "method.q must be above 0.")

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        logits = net(batch.images)
        log_p_to_q = -self.q * logits.cross_entropy(batch.labels)
        if net.is_linear:
            return {"loss": -log_p_to_q.expm1().mean() / self.q}
        return {"loss": weighted_mean(logits.margin_loss(batch.labels), log_p_to_q.detach().exp())}
