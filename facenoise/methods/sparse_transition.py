"""Sparse extended transition matrices for a head with many classes. Each of k clusters of samples has one matrix.

T[i, j] = P(given label j | true class i). An extra row belongs to the meta class of all unlisted people. A class's row
has three parts: its *diagonal* entry, a few *listed* entries, and a *floor* that is spread evenly over the other
labels. The listed entries are stored by column, K in each, because a sample's loss reads only the column of its given
label.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from facenoise.methods.class_ranks import rank_in_class
from facenoise.plugin import Logits

PER_COLUMN = 4  # This is K. A larger K would describe more look-alikes of a person, but costs memory for every class.
_PRIOR = 20.0  # The prior on a class's rates is its cluster's mean rate, with this many pseudo-counts.
_MIN_SAMPLES = 3.0  # A class with fewer samples in a cluster takes its rate from the whole set.
_TINY = 1e-12
_DIAGONAL, _FLOOR, _META, _FIRST_LISTED = range(4)  # These are the positions on the last axis of `estimate`.


class Entries(NamedTuple):
    """The normalised entries of the k matrices."""

    diagonal: Tensor  # (k, c)
    floor: Tensor  # (k, c) the row's mass that is spread over the other c − 1 labels
    listed: Tensor  # (k, c, K) by column; `sources` has their rows
    meta: Tensor  # (k, c) the meta class's row


class Likelihoods(NamedTuple):
    """The (B,) parts of each given label's probability.

    The two logits are included because the ranks have already exchanged them.
    """

    if_listed: Tensor  # (Tᵀ softmax)_y, the given label's probability if the face shows a listed person
    if_unlisted: Tensor  # T°_y from the meta row, the given label's probability if the face shows nobody listed
    logsumexp: Tensor
    label_logit: Tensor


class ExtendedMatrices(nn.Module):
    """k matrices of shape (c + 1) × c. Each starts as the identity, with a uniform meta row.

    Attributes:
        sources: (k, c, K) the true class of each listed entry.
        estimate: (k, c, 3 + K) the diagonal, the floor, c times the meta row, and the listed entries. With this scaling
            all values are of order 1, so one learning rate suits every entry of `slack`.
        slack: The correction Δ that revision learns, with the same shape as `estimate`.
    """

    def __init__(self, clusters: int, classes: int, per_column: int = PER_COLUMN) -> None:
        super().__init__()
        self.clusters = clusters
        self.classes = classes
        self.per_column = per_column
        estimate = torch.zeros(clusters, classes, _FIRST_LISTED + per_column)
        estimate[..., _DIAGONAL] = 1
        estimate[..., _META] = 1
        self.sources = nn.Buffer(torch.zeros(clusters, classes, per_column, dtype=torch.int32))
        self.estimate = nn.Buffer(estimate)
        self.slack = nn.Parameter(torch.zeros_like(estimate))

    def entries(self) -> Entries:
        """Return T + Δ, clamped at 0 and with rows that sum to 1. An entry that was estimated as 0 stays 0."""
        revised = (self.estimate + self.slack * (self.estimate > 0)).clamp(min=0)
        diagonal, floor, meta = revised[..., :_FIRST_LISTED].unbind(2)
        listed = revised[..., _FIRST_LISTED:]
        sources = self.sources.flatten(1).long()
        row_sums = (diagonal + floor).scatter_add(1, sources, listed.flatten(1)).clamp(min=_TINY)
        return Entries(
            diagonal=diagonal / row_sums,
            floor=floor / row_sums,
            listed=listed / row_sums.gather(1, sources).view_as(listed),
            meta=meta / meta.sum(1, keepdim=True).clamp(min=_TINY),
        )

    def likelihoods(self, logits: Logits, labels: Tensor, clusters: Tensor) -> Likelihoods:
        """Return the likelihoods of the (B,) given `labels`, each under the matrix of its sample's cluster."""
        entries = self.entries()
        column = (clusters, labels)
        classes = torch.cat([labels[:, None], self.sources[column].long()], dim=1)
        logsumexp, taken, floors_by_cluster = logits.softmax_parts(classes, entries.floor.T)
        p_label = (taken[:, 0] - logsumexp).exp()
        p_sources = (taken[:, 1:] - logsumexp[:, None]).exp()

        all_floors = floors_by_cluster.gather(1, clusters[:, None])[:, 0]
        from_floors = (all_floors - entries.floor[column] * p_label).clamp(min=0) / (self.classes - 1)
        from_sources = (entries.listed[column] * p_sources).sum(1)
        from_diagonal = entries.diagonal[column] * p_label
        if_listed = from_diagonal + from_sources + from_floors
        return Likelihoods(if_listed, entries.meta[column], logsumexp, label_logit=taken[:, 0])

    @torch.no_grad()
    def count(self, labels: Tensor, clusters: Tensor, nearest_other: Tensor, p_closed: Tensor, p_open: Tensor) -> float:
        """Estimate every matrix from soft counts, and reset Δ to 0.

        Args:
            labels: (N,) the given labels.
            clusters: (N,) the matrix that each sample counts towards.
            nearest_other: (N,) each sample's true class, if it is closed-set.
            p_closed: (N,) each sample's probability of being closed-set.
            p_open: (N,) each sample's probability of being open-set.

        Returns:
            The share of rows that took their rate from the whole set, because their cluster had too few samples.
        """

        def sum_by_class(classes: Tensor, weights: Tensor) -> Tensor:
            cells = weights.new_zeros(self.clusters * self.classes)
            return cells.index_add_(0, clusters * self.classes + classes, weights).view(self.clusters, -1)

        # The diagonal is the share of each true class's images that kept their label.
        p_clean = (1 - p_closed - p_open).clamp(min=0)
        flipped = sum_by_class(nearest_other, p_closed)
        members = flipped + sum_by_class(labels, p_clean)
        has_enough = members >= _MIN_SAMPLES
        whole_set_rate = _shrunk_rate(flipped.sum(0), members.sum(0))
        flip_rate = torch.where(has_enough, _shrunk_rate(flipped, members), whole_set_rate)

        # Flips that recur are listed, and the rest of the flip rate is the floor.
        sources, flips = self._frequent_flips(clusters * self.classes + labels, nearest_other, p_closed)
        rate_per_flip = has_enough / (members + _PRIOR)
        listed = flips * rate_per_flip.gather(1, sources.flatten(1)).view_as(flips)
        floor = flip_rate.scatter_add(1, sources.flatten(1), -listed.flatten(1)).clamp(min=0)

        # The meta row is the distribution of the labels that open-set images were given.
        labelled = sum_by_class(labels, torch.ones_like(p_closed))
        meta = _shrunk_rate(sum_by_class(labels, p_open), labelled) * labelled + _TINY
        meta *= self.classes / meta.sum(1, keepdim=True)

        self.sources.copy_(sources)
        self.estimate[..., _DIAGONAL] = 1 - flip_rate
        self.estimate[..., _FLOOR] = floor
        self.estimate[..., _META] = meta
        self.estimate[..., _FIRST_LISTED:] = listed
        self.slack.zero_()
        return 1 - float(has_enough.float().mean())

    def _frequent_flips(self, columns: Tensor, nearest_other: Tensor, p_closed: Tensor) -> tuple[Tensor, Tensor]:
        """Return each column's most frequent true classes and their counts minus one, both (k, c, K).

        One is subtracted, because a flip that is seen only once would otherwise explain itself and raise its own
        weight.
        """
        cells, cell_of_sample = (columns * self.classes + nearest_other).unique(return_inverse=True)
        counts = p_closed.new_zeros(len(cells)).index_add_(0, cell_of_sample, p_closed) - 1
        recurs = counts > 0
        cells = cells[recurs]
        counts = counts[recurs]

        # The K cells with the highest counts in a column fill that column's slots.
        column = cells // self.classes
        slot = rank_in_class(-counts, column)
        chosen = slot < self.per_column
        place = (column[chosen], slot[chosen])

        sources = torch.zeros_like(self.sources, dtype=torch.long)
        flips = torch.zeros_like(self.sources, dtype=torch.float)
        sources.view(-1, self.per_column)[place] = cells[chosen] % self.classes
        flips.view(-1, self.per_column)[place] = counts[chosen]
        return sources, flips


def _shrunk_rate(hits: Tensor, trials: Tensor) -> Tensor:
    """Return hits / trials for each class, shrunk towards the rate over all classes."""
    overall = hits.sum(-1, keepdim=True) / trials.sum(-1, keepdim=True).clamp(min=_TINY)
    return (hits + _PRIOR * overall) / (trials + _PRIOR)
