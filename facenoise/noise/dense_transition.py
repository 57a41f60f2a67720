"""Whole transition matrices, for a classifier with few classes. T[i, j] = P(given label j | true class i)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.errors import require

Estimator = Literal["counts", "anchors"]
MAX_CLASSES = 1000
_MIN_ANCHORS = 30  # With fewer in a cluster, a class takes its row from the whole set.
_TINY = 1e-12


class DenseMatrices(nn.Module):
    def __init__(self, clusters: int, classes: int, *, meta: bool = False) -> None:
        super().__init__()
        require(classes <= MAX_CLASSES, f"Dense matrices are for up to {MAX_CLASSES:,} classes. Use a margin head.")
        rows = torch.cat([torch.eye(classes), torch.full((int(meta), classes), 1 / classes)])
        self.estimate = nn.Buffer(rows.repeat(clusters, 1, 1))
        self.slack = nn.Parameter(torch.zeros_like(self.estimate))  # Δ of T-Revision.

    def set(self, estimate: Tensor, shrink: float) -> None:
        """Drawn towards the identity: a network's own errors pass for label noise, and overcorrecting costs most."""
        classes = estimate.shape[2]
        self.estimate.copy_(estimate)
        self.estimate[:, :classes].lerp_(torch.eye(classes, device=estimate.device), shrink)

    def entries(self) -> Tensor:
        """(k, rows, c) T + Δ, clamped at 0 and with rows that sum to 1: the loss falls as any entry grows."""
        return F.normalize((self.estimate + self.slack).clamp(min=0), p=1, dim=2)

    def given(self, posteriors: Tensor, clusters: Tensor | None = None) -> Tensor:
        """(B, c) f = Tᵀp, each sample with its own cluster's matrix."""
        each = posteriors @ self.entries()
        return (each[0] if clusters is None else each[clusters, torch.arange(len(each[0]), device=each.device)]).clamp(
            min=_TINY
        )


def estimate_row(confidence: Tensor, posteriors: Tensor, labels: Tensor, estimator: Estimator, top: float) -> Tensor:
    """One row of T, from the samples that are surest to be of its class.

    "anchors" is the papers' rule: the posterior of the one sample at the edge of the `top` share. "counts" counts
    the given labels within that share, which does not rely on the posterior being calibrated.
    """
    chosen = confidence.argsort(descending=True, stable=True)[: max(round(top * len(labels)), 1)]
    if estimator == "anchors":
        return posteriors[chosen[-1]]
    classes = posteriors.shape[1]
    return F.normalize(labels[chosen].bincount(minlength=classes) + 1 / classes, p=1, dim=0)


def estimate_rows(
    confidences: Tensor,
    posteriors: Tensor,
    labels: Tensor,
    clusters: Tensor,
    count: int,
    estimator: Estimator,
    top: float,
) -> tuple[Tensor, float]:
    """(k, rows, c) from each sample's (N, rows) confidence in each row's class, and the share of borrowed rows."""
    rows, borrowed = [], 0
    for confidence in confidences.T:
        overall = estimate_row(confidence, posteriors, labels, estimator, top)
        sure = confidence >= confidence.topk(max(round(top * len(labels)), 1)).values[-1]
        for inside in (clusters == cluster for cluster in range(count)):
            anchors = int((sure & inside).sum())
            lacks = count > 1 and anchors < _MIN_ANCHORS
            borrowed += lacks
            if lacks or count == 1:
                rows.append(overall)
            else:
                share = anchors / int(inside.sum())
                rows.append(estimate_row(confidence[inside], posteriors[inside], labels[inside], estimator, share))
    return torch.stack(rows).view(-1, count, posteriors.shape[1]).transpose(0, 1), borrowed / len(rows)
