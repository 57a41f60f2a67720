"""Active passive loss: normalised plus reverse cross entropy (Ma et al. 2020)."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.plugin import Batch, Net, OneLoss


@dataclass(frozen=True, kw_only=True)
class APL(OneLoss):
    alpha: float = 1.0
    beta: float = 1.0
    log_zero: float = 9.21  # |A|, as in the authors' code. The paper has 4.

    def __post_init__(self) -> None:
        self._check(shares="warmup")

    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        """α·log p_y / Σ_k log p_k + β·|A|·(1 − p_y). The first term is about 1 / c, so a margin head scales it by c."""
        logits = net(batch.images)
        trained = logits.with_margin(batch.labels)
        total = trained.logsumexp()[:, None]
        active = trained.cross_entropy(batch.labels) / trained.sum(lambda z: total - z)
        if not net.is_linear:
            active = active * trained.sum(lambda z: z.new_ones(()).expand_as(z))
        passive = self.log_zero * (1 - logits.probability(batch.labels))
        return {"loss": (self.alpha * active + self.beta * passive).mean()}
