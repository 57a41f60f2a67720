"""Whole transition matrices, for a classifier with few classes. T[i, j] = P(given label j | true class i)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.plugin import require

Estimator = Literal["counts", "anchors"]
MAX_CLASSES = 1000  # The estimate holds an (N, c) table of posteriors.
_MIN_ANCHORS = 30  # With fewer in a cluster, a class takes its row from the whole set.
_TINY = 1e-12


class DenseMatrices(nn.Module):
    """One matrix for each of k clusters of samples. They start as the identity, with an even row for any meta class.

    Attributes:
        estimate: (k, c, c), or (k, c + 1, c) with `meta`.
        slack: The same shape: T-Revision's Δ.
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
        """Takes `estimate`, drawn by the share `shrink` towards the identity.

        A network's own errors pass for label noise, and overcorrecting costs most.
        """
        classes = estimate.shape[2]
        self.estimate.copy_(estimate)
        self.estimate[:, :classes].lerp_(torch.eye(classes, device=estimate.device), shrink)

    def entries(self) -> Tensor:
        """(k, rows, c) T + Δ, clamped at 0 and with rows that sum to 1: the loss falls as any entry grows."""
        return F.normalize((self.estimate + self.slack).clamp(min=0), p=1, dim=2)

    def label_probabilities(self, posteriors: Tensor, clusters: Tensor | None = None) -> Tensor:
        """(B, c) f = Tᵀp for the (B, rows) `posteriors`, each with its cluster's matrix, or else with the first."""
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
    """Estimates each row of each cluster's matrix from its *anchors*: the samples surest to be of the row's class.

    Args:
        confidences: (N, rows) any score of how sure each sample is to be of each row's class.
        posteriors: (N, c) the network's softmax.
        labels: (N,) the given labels.
        clusters: (N,) each sample's cluster.
        count: k, the number of clusters.
        estimator: "anchors" is the papers' rule: the posterior of the one sample at the edge of the `top` share.
            "counts" counts the given labels within that share, which does not rely on a calibrated posterior.
        top: The share of the set that are a row's anchors; 0 for its one surest sample.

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
    counts = labels[anchors].bincount(minlength=classes) + 1 / classes  # One more sample, so that no entry is 0.
    return F.normalize(counts, p=1, dim=0)


def _anchor_count(top: float, samples: int) -> int:
    return max(round(top * samples), 1)
