"""Active passive loss: normalised plus reverse cross entropy (Ma et al. 2020)."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.plugin import Batch, Net, NonNegative, OneLoss


@dataclass(frozen=True, kw_only=True)
class APL(OneLoss):
    """α·NCE + β·RCE, where NCE = log p_y / Σ_k log p_k and RCE = |A|·(1 − p_y).

    NCE is about 1 / c, so with a margin head it is multiplied by c.

    Attributes:
        warmup: The share of the schedule that uses plain cross entropy first. A margin head needs some.
        alpha: α.
        beta: β.
        log_zero: |A|, where A stands for log 0. The default is the authors' code's, and the paper has 4.
    """

    alpha: NonNegative[float] = 1.0
    beta: NonNegative[float] = 1.0
    log_zero: NonNegative[float] = 9.21

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        logits = net(batch.images)
        with_margin = logits.with_margin(batch.labels)
        log_partition = with_margin.logsumexp()[:, None]
        cross_entropy = with_margin.cross_entropy(batch.labels)
        normalised = cross_entropy / with_margin.sum(lambda z: log_partition - z)
        if not net.is_linear:
            classes = with_margin.sum(lambda z: z.new_ones(()).expand_as(z))  # Fewer than c, with Partial FC.
            normalised = normalised * classes
        reverse = self.log_zero * (1 - logits.probability(batch.labels))
        return {"loss": (self.alpha * normalised + self.beta * reverse).mean()}
