"""Joint training with co-regularisation (Wei et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.methods.co_teaching import CoTeaching, keep_smallest
from facenoise.plugin import Batch, Logits, Share, weighted_mean


@dataclass(frozen=True, kw_only=True)
class JoCoR(CoTeaching):
    """Two networks that minimise one joint loss, over the samples in each batch for which it is smallest.

    A sample's loss is (1 − λ)(CE¹ + CE²) + λ(KL(p¹‖p²) + KL(p²‖p¹)), where p¹ and p² are the (B, c) posteriors.
    Departure from the paper, for a margin head: samples are selected without the margin, and trained with it.

    Attributes:
        agreement: λ, the weight of the divergences. The default is the authors' recommendation for CIFAR-10.
            `CoTeaching` describes the other options.
    """

    agreement: Share = 0.9

    def loss(self, first: Logits, second: Logits, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = batch.labels
        divergence = _symmetric_kl(first, second)
        without_margin = first.cross_entropy(labels) + second.cross_entropy(labels)
        with_margin = first.margin_loss(labels) + second.margin_loss(labels)
        kept = keep_smallest(torch.lerp(without_margin, divergence, self.agreement), batch.drawn["forget"])
        return weighted_mean(torch.lerp(with_margin, divergence, self.agreement), kept), kept


def _symmetric_kl(first: Logits, second: Logits) -> Tensor:
    """Return the (B,) sum of both KL divergences, Σ_k (p¹_k − p²_k)(log p¹_k − log p²_k)."""
    first_total = first.logsumexp()[:, None]
    second_total = second.logsumexp()[:, None]

    def term(first_z: Tensor, second_z: Tensor) -> Tensor:
        difference = (first_z - first_total).exp() - (second_z - second_total).exp()
        log_ratio = first_z - first_total - second_z + second_total
        return difference * log_ratio

    return first.sum(term, second)
