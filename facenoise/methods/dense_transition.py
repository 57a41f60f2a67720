"""Dense transition matrices, for a classifier with few classes. T[i, j] = P(given label j | true class i)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.plugin import require

Estimator = Literal["counts", "anchors"]
MAX_CLASSES = 1000  # The limit exists because the estimate needs an (N, c) table of posteriors.
_MIN_ANCHORS = 30  # A class with fewer anchors in a cluster takes its row from the whole set.
_TINY = 1e-12


class DenseMatrices(nn.Module):
    """One matrix for each of k clusters of samples. Each starts as the identity, with a uniform row for a meta class.

    Attributes:
        estimate: (k, c, c) the estimated matrices, or (k, c + 1, c) with `meta`.
        slack: The correction Δ that T-Revision learns, with the same shape.
    """

    def __init__(self, clusters: int, classes: int, *, meta: bool = False) -> None:
        super().__init__()
        require(classes <= MAX_CLASSES, f"Dense matrices are for up to {MAX_CLASSES:,} classes. Use a margin head.")
        matrix = torch.eye(classes)
        if meta:
            matrix = torch.cat([matrix, torch.full((1, classes), 1 / classes)])
        self.estimate = nn.Buffer(matrix.repeat(clusters, 1, 1))
        self.slack = nn.Parameter(torch.zeros_like(self.estimate))

    def set(self, estimate: Tensor, shrink: float) -> None:
        """Store `estimate`, shrunk towards the identity by the share `shrink`.

        The estimate mistakes the network's errors for label noise, and too much correction does more harm than too
        little.
        """
        classes = estimate.shape[2]
        self.estimate.copy_(estimate)
        self.estimate[:, :classes].lerp_(torch.eye(classes, device=estimate.device), shrink)

    def entries(self) -> Tensor:
        """Return T + Δ as (k, rows, c), clamped at 0 and with rows that sum to 1.

        Without this normalisation, raising any entry would lower the loss.
        """
        return F.normalize((self.estimate + self.slack).clamp(min=0), p=1, dim=2)

    def label_probabilities(self, posteriors: Tensor, clusters: Tensor | None = None) -> Tensor:
        """Return the (B, c) f = Tᵀp for the (B, rows) `posteriors` p.

        Each sample uses the matrix of its entry in the (B,) `clusters`, or the first matrix by default.
        """
        by_cluster = posteriors @ self.entries()
        if clusters is None:
            return by_cluster[0].clamp(min=_TINY)
        samples = torch.arange(len(posteriors), device=posteriors.device)
        return by_cluster[clusters, samples].clamp(min=_TINY)


def estimate_rows(
    confidences: Tensor,
    posteriors: Tensor,
    labels: Tensor,
    clusters: Tensor,
    count: int,
    estimator: Estimator,
    top: float,
) -> tuple[Tensor, float]:
    """Estimate each row of each cluster's matrix from its *anchors*: the most confident samples of the row's class.

    Args:
        confidences: (N, rows) any score of the confidence that a sample belongs to a row's class.
        posteriors: (N, c) the network's softmax.
        labels: (N,) the given labels.
        clusters: (N,) each sample's cluster.
        count: k, the number of clusters.
        estimator: "anchors" is the papers' rule, which takes the posterior of the least confident anchor. "counts"
            counts the given labels of all anchors, and so does not need a calibrated posterior.
        top: The share of the set that are a row's anchors. 0 takes only the most confident sample.

    Returns:
        The (k, rows, c) matrices, and the share of their rows that were borrowed from the whole set.
    """
    rows = []
    borrowed = 0
    for confidence in confidences.T:
        whole_set_row = _estimate_row(confidence, posteriors, labels, estimator, top)
        if count == 1:
            rows.append(whole_set_row)
            continue
        is_anchor = confidence >= confidence.topk(_anchor_count(top, len(labels))).values[-1]
        for cluster in range(count):
            inside = clusters == cluster
            anchors = int((is_anchor & inside).sum())
            if anchors < _MIN_ANCHORS:
                borrowed += 1
                rows.append(whole_set_row)
            else:
                share = anchors / int(inside.sum())
                rows.append(_estimate_row(confidence[inside], posteriors[inside], labels[inside], estimator, share))
    matrices = torch.stack(rows).view(-1, count, posteriors.shape[1]).transpose(0, 1)
    return matrices, borrowed / len(rows)


def _estimate_row(confidence: Tensor, posteriors: Tensor, labels: Tensor, estimator: Estimator, top: float) -> Tensor:
    anchors = confidence.argsort(descending=True, stable=True)[: _anchor_count(top, len(labels))]
    if estimator == "anchors":
        return posteriors[anchors[-1]]
    classes = posteriors.shape[1]
    counts = labels[anchors].bincount(minlength=classes) + 1 / classes  # One pseudo-count keeps every entry above 0.
    return F.normalize(counts, p=1, dim=0)


def _anchor_count(top: float, samples: int) -> int:
    return max(round(top * samples), 1)
