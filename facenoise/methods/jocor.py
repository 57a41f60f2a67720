"""Joint training with co-regularisation (Wei et al. 2020)."""

from dataclasses import dataclass

from torch import Tensor

from facenoise.methods.co_teaching import CoTeaching, smallest
from facenoise.plugin import Batch, Logits, weighted_mean


@dataclass(frozen=True, kw_only=True)
class JoCoR(CoTeaching):
    agreement: float = 0.9  # λ, as the authors recommend for CIFAR-10.

    def __post_init__(self) -> None:
        self._check(shares="forget_rate ramp agreement")

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        """(1 − λ)(CE¹ + CE²) + λ(KL(p¹‖p²) + KL(p²‖p¹)), over the smallest. Only training sees the margin."""
        labels, one, two = batch.labels, first.logsumexp()[:, None], second.logsumexp()[:, None]
        divergence = first.sum(lambda a, b: ((a - one).exp() - (b - two).exp()) * (a - one - b + two), second)
        judged = first.cross_entropy(labels) + second.cross_entropy(labels)
        trained = first.margin_loss(labels) + second.margin_loss(labels)
        kept = smallest(judged.lerp(divergence, self.agreement), batch.drawn["forget"])
        return weighted_mean(trained.lerp(divergence, self.agreement), kept), kept
