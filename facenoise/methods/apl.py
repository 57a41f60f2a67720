"""Active passive loss: normalised cross entropy plus reverse cross entropy (Ma et al. 2020)."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.plugin import Batch, Net, NonNegative, OneLoss


@dataclass(frozen=True, kw_only=True)
class APL(OneLoss):
    """The loss α·NCE + β·RCE, where NCE = log p_y / Σ_k log p_k and RCE = |A|·(1 − p_y).

    p is the (B, c) posterior, and y is the given label.

    Departures from the paper, for a margin head: NCE uses the logits with the margin. It is also multiplied by the
    number of classes, because it is only about 1 / c.

    Attributes:
        warmup: The share of the schedule that uses plain cross entropy first. A margin head needs a warm-up.
        alpha: α, the weight of NCE.
        beta: β, the weight of RCE.
        log_zero: |A|, where A replaces log 0 in RCE. The default follows the authors' code, and the paper has 4.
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
            classes = with_margin.sum(lambda z: z.new_ones(()).expand_as(z))  # Partial FC uses fewer than c classes.
            normalised = normalised * classes
        reverse = self.log_zero * (1 - logits.probability(batch.labels))
        return {"loss": (self.alpha * normalised + self.beta * reverse).mean()}
