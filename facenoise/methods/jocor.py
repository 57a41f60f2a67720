"""Joint training with co-regularisation (Wei et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.methods.co_teaching import CoTeaching, keep_smallest
from facenoise.plugin import Batch, Logits, Share, weighted_mean


@dataclass(frozen=True, kw_only=True)
class JoCoR(CoTeaching):
    """Two networks minimise (1 − λ)(CE¹ + CE²) + λ(KL(p¹‖p²) + KL(p²‖p¹)), over the rows where it is smallest.

    Attributes:
        agreement: λ. The default is what the authors recommend for CIFAR-10. The other options are `CoTeaching`'s.
    """

    agreement: Share = 0.9

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = batch.labels
        divergence = _symmetric_kl(first, second)
        # Rows are selected without the margin, and trained with it.
        without_margin = first.cross_entropy(labels) + second.cross_entropy(labels)
        with_margin = first.margin_loss(labels) + second.margin_loss(labels)
        kept = keep_smallest(torch.lerp(without_margin, divergence, self.agreement), batch.drawn["forget"])
        return weighted_mean(torch.lerp(with_margin, divergence, self.agreement), kept), kept


def _symmetric_kl(first: Logits, second: Logits) -> Tensor:
    """(B,) Σ_k (p¹_k − p²_k)(log p¹_k − log p²_k)"""
    first_total = first.logsumexp()[:, None]
    second_total = second.logsumexp()[:, None]

    def term(first_z: Tensor, second_z: Tensor) -> Tensor:
        difference = (first_z - first_total).exp() - (second_z - second_total).exp()
        log_ratio = first_z - first_total - second_z + second_total
        return difference * log_ratio

    return first.sum(term, second)
