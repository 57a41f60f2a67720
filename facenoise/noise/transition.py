"""Sparse extended transition matrices, one for each cluster of samples.

T[i, j] = P(given label j | true class i), with one more row for the meta class of all unlisted people. A row
is its diagonal, a few listed entries, and a floor spread evenly over the other labels. Entries are stored by
column, since a sample's loss reads only the column of its given label.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from facenoise.models.logits import Logits

_PRIOR = 20.0  # A class's rates start from this many samples' worth of its cluster's.
_MIN_SAMPLES = 3.0  # With fewer in a cluster, a class takes its rate from the whole set.
_TINY = 1e-12


class Entries(NamedTuple):
    diagonal: Tensor  # (k, c)
    floor: Tensor  # (k, c) the row's mass that is spread over the other c − 1 labels
    listed: Tensor  # (k, c, K) by column; `sources` has their rows
    meta: Tensor  # (k, c) the meta class's row


class Likelihoods(NamedTuple):
    """Each is (B,). The last two come along because the ranks have exchanged them already."""

    listed: Tensor  # The given label's probability if the face is a listed person's: (Tᵀ softmax)_y
    unlisted: Tensor  # And if it is not: T°_y
    logsumexp: Tensor
    label_logit: Tensor


class ExtendedMatrices(nn.Module):
    sources: Tensor
    estimate: Tensor

    def __init__(self, clusters: int, classes: int, per_column: int) -> None:
        super().__init__()
        self.clusters, self.classes, self.per_column = clusters, classes, per_column
        self.register_buffer("sources", torch.zeros(clusters, classes, per_column, dtype=torch.int32))
        # The diagonal, the floor, c × the meta row, then the listed entries. Scaled so, all are of order 1,
        # and one step size suits every slack. It starts as the identity.
        estimate = torch.zeros(clusters, classes, 3 + per_column)
        estimate[..., 0] = estimate[..., 2] = 1
        self.register_buffer("estimate", estimate)
        self.slack = nn.Parameter(torch.zeros_like(estimate))  # Δ of T-Revision.

    def entries(self) -> Entries:
        """T + Δ, clamped at 0 and with rows that sum to 1. An entry that was estimated as 0 stays 0."""
        revised = (self.estimate + self.slack * (self.estimate > 0)).clamp(min=0)
        diagonal, floor, meta, listed = *revised[..., :3].unbind(2), revised[..., 3:]
        sources = self.sources.flatten(1).long()
        totals = (diagonal + floor).scatter_add(1, sources, listed.flatten(1)).clamp(min=_TINY)
        return Entries(
            diagonal / totals,
            floor / totals,
            listed / totals.gather(1, sources).view_as(listed),
            meta / meta.sum(1, keepdim=True).clamp(min=_TINY),
        )

    def likelihoods(self, logits: Logits, labels: Tensor, clusters: Tensor) -> Likelihoods:
        """How likely the (B,) given `labels` are, each under the matrix of its sample's cluster."""
        entries = self.entries()
        column = (clusters, labels)
        classes = torch.cat([labels[:, None], self.sources[column].long()], dim=1)
        total, taken, floors = logits.softmax_parts(classes, entries.floor.T)
        p_label = (taken[:, 0] - total).exp()
        p_sources = (taken[:, 1:] - total[:, None]).exp()

        all_floors = floors.gather(1, clusters[:, None])[:, 0]
        from_floors = (all_floors - entries.floor[column] * p_label).clamp(min=0) / (self.classes - 1)
        from_sources = (entries.listed[column] * p_sources).sum(1)
        listed = entries.diagonal[column] * p_label + from_sources + from_floors
        return Likelihoods(listed, entries.meta[column], total, taken[:, 0])

    @torch.no_grad()
    def count(self, labels: Tensor, clusters: Tensor, rivals: Tensor, closed: Tensor, outside: Tensor) -> float:
        """Estimate every matrix from soft counts. `closed` and `outside` are each sample's P(that kind of noise).

        Returns the share of rows that took their rate from the whole set, for want of samples in their cluster.
        """

        def by_class(classes: Tensor, weights: Tensor) -> Tensor:
            cells = weights.new_zeros(self.clusters * self.classes)
            return cells.index_add_(0, clusters * self.classes + classes, weights).view(self.clusters, -1)

        flipped = by_class(rivals, closed)
        members = flipped + by_class(labels, (1 - closed - outside).clamp(min=0))
        enough = members >= _MIN_SAMPLES
        flip_rate = _shrunk(flipped, members).where(enough, _shrunk(flipped.sum(0), members.sum(0)))

        sources, excess = self._frequent_flips(clusters * self.classes + labels, rivals, closed)
        listed = excess * (enough / (members + _PRIOR)).gather(1, sources.flatten(1)).view_as(excess)
        floor = flip_rate.scatter_add(1, sources.flatten(1), -listed.flatten(1)).clamp(min=0)

        given = by_class(labels, torch.ones_like(closed))
        meta = _shrunk(by_class(labels, outside), given) * given + _TINY
        meta *= self.classes / meta.sum(1, keepdim=True)

        self.sources.copy_(sources)
        self.estimate.copy_(torch.cat([torch.stack([1 - flip_rate, floor, meta], 2), listed], 2))
        self.slack.zero_()
        return 1 - float(enough.float().mean())

    def _frequent_flips(self, columns: Tensor, rivals: Tensor, closed: Tensor) -> tuple[Tensor, Tensor]:
        """(k, c, K) each column's commonest true classes, and their counts less one.

        One is taken off, because a flip seen once would otherwise be the evidence for its own weight.
        """
        pairs, pair_of = (columns * self.classes + rivals).unique(return_inverse=True)
        excess = closed.new_zeros(len(pairs)).index_add_(0, pair_of, closed) - 1
        pairs, excess = pairs[excess > 0], excess[excess > 0]
        by_size = excess.argsort(descending=True, stable=True)
        column, by_column = (pairs[by_size] // self.classes).sort(stable=True)
        order = by_size[by_column]
        slot = torch.arange(len(column), device=column.device) - torch.searchsorted(column, column)
        kept = slot < self.per_column
        sources = torch.zeros_like(self.sources, dtype=torch.long)
        counts = torch.zeros_like(self.sources, dtype=torch.float)
        sources.view(-1, self.per_column)[column[kept], slot[kept]] = pairs[order[kept]] % self.classes
        counts.view(-1, self.per_column)[column[kept], slot[kept]] = excess[order[kept]]
        return sources, counts


def _shrunk(hits: Tensor, trials: Tensor) -> Tensor:
    """hits / trials for each class, drawn towards the rate of all classes."""
    overall = hits.sum(-1, keepdim=True) / trials.sum(-1, keepdim=True).clamp(min=_TINY)
    return (hits + _PRIOR * overall) / (trials + _PRIOR)
