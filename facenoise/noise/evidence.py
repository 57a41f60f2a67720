"""How likely each label is to be wrong, from embeddings and given labels alone.

A class centre is partly made of the sample being judged, so a wrong label would confirm itself. Each sample
is therefore judged against the rest of its class. A wrong label then scores like a random class, and that
distribution, the null, can be sampled. docs/extended-t.md gives the steps.

A rank holds the embeddings and centroids of its own classes. Per-sample results are the same on all ranks.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.isotonic import isotonic_regression
from torch import Tensor

from facenoise.distributed import all_sum, from_main, merge_top_k, own_span
from facenoise.noise.search import nearest
from facenoise.noise.store import EmbeddingStore

MIN_CLASS_SIZE = 3  # Of two images that disagree, nothing says which is wrong.
_PASSES = 3
_NULL_ROWS, _NULL_DRAWS = 20_000, 8
_BINS = 20
_RIDGE = 0.3
_MAX_RATE = 0.95
_MIN_LEAD = 0.1  # A network that places nobody clearly must not claim to place the wrong labels.


@dataclass(frozen=True)
class Doubt:
    own: Tensor  # (N,) cosine to the rest of the sample's class; 1 where it cannot be judged
    wrong: Tensor  # (N,) P(wrong label); the overall rate where it cannot be judged
    judged: Tensor  # (N,) bool
    classes: int
    centroids: Tensor  # Of this rank's classes: unit, with doubted samples weighted down
    null: Tensor  # Cosines of samples to random classes.
    rate: float
    overlap: float  # The share of right labels that score under the null's 90th percentile.


def whiten(features: EmbeddingStore, rng: np.random.Generator) -> None:
    """Evens out the directions of `features`. A young network spends most of its variance on pose and light."""
    sample = features.sample(_NULL_ROWS, rng)[1].double()
    centre = sample.mean(0)
    variances, axes = torch.linalg.eigh((sample - centre).T @ (sample - centre) / len(sample))
    # Symmetric, so that it does not depend on the axes' signs.
    matrix = from_main(((axes * (variances + _RIDGE * variances.mean() + 1e-9).rsqrt()) @ axes.T).float())
    features.view_through(lambda rows: F.normalize((rows - centre.float()) @ matrix) * rows.any(1, keepdim=True))


def doubt_labels(features: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator) -> Doubt:
    """`features` are unit vectors, or zero for an unreadable image."""
    owned = own_span(classes)
    local = labels - owned.start
    wrong, readable = torch.zeros_like(labels, dtype=torch.float), torch.zeros_like(labels)
    null_ids, null_rows = features.sample(_NULL_ROWS, rng)
    rate = overlap = 0.0
    for _ in range(_PASSES):
        weights = 1.001 - wrong  # Never zero, so that a class doubted as a whole still has a centroid.
        sums = torch.zeros(owned.stop - owned.start, features.width, device=labels.device)
        for ids, rows in features.own_chunks():
            sums.index_add_(0, local[ids], weights[ids, None] * rows)
        own = torch.zeros_like(wrong)
        for ids, rows in features.own_chunks():
            own[ids] = F.cosine_similarity(rows, sums[local[ids]] - weights[ids, None] * rows)
            readable[ids] = rows.any(1).long()
        own, centroids = all_sum(own), F.normalize(sums)
        judged = all_sum(readable).bool() & (labels.bincount()[labels] >= MIN_CLASS_SIZE)
        null = _null_scores(null_rows, local[null_ids], centroids, local[judged], rng)
        if not len(null):
            break
        ranks = torch.searchsorted(null, own[judged]) / len(null)
        # Wrong labels spread evenly over the ranks, and right ones hardly reach the lower half.
        rate = min(2 * _share(ranks < 0.5), _MAX_RATE)
        overlap = (_share(ranks < 0.9) - 0.9 * rate) / (1 - rate)
        wrong.fill_(rate)[judged] = _null_posterior(ranks, rate, torch.ones_like(ranks))
    return Doubt(own.where(judged, 1), wrong, judged, classes, centroids, null, rate, overlap)


def split_doubt(features: EmbeddingStore, labels: Tensor, doubt: Doubt) -> tuple[Tensor, Tensor]:
    """For each sample: P(closed-set | wrong label), and its nearest other class.

    A listed person's face is clearly nearest to one class. A stranger's nearest class leads the next by no
    more than a rightly labelled face's nearest *other* class does.
    """
    if doubt.classes < 3 or not doubt.judged.any():
        return torch.zeros_like(doubt.wrong), labels
    scores, rivals = nearest_others(features, labels, doubt)
    lead = _lead(scores)
    lead_with_own = _lead(torch.cat([scores, doubt.own[:, None]], 1).topk(2).values)
    wrong, right = doubt.wrong * doubt.judged, (1 - doubt.wrong) * doubt.judged

    # The doubted samples' mean lead lies between a stranger's and a listed person's. Where, gives the share.
    stranger, listed = _mean(lead, right), _mean(lead_with_own, right)
    closed_share = float(np.clip((_mean(lead, wrong) - stranger) / max(listed - stranger, _MIN_LEAD), 0, 1))
    null = lead[doubt.judged & (right >= right[doubt.judged].median())].sort().values
    closed = 1 - _null_posterior(torch.searchsorted(null, lead) / len(null), 1 - closed_share, wrong)
    return closed.where(doubt.judged, closed_share), rivals


def nearest_others(features: EmbeddingStore, labels: Tensor, doubt: Doubt) -> tuple[Tensor, Tensor]:
    """(N, 2) the two best cosines to classes other than the given one, and (N,) the best class."""
    scores, rivals = torch.empty(len(labels), 2, device=labels.device), torch.empty_like(labels)
    first_class = own_span(doubt.classes).start
    for ids, rows in features.chunks():
        values, best = nearest(rows, doubt.centroids, 3)
        values, best = merge_top_k(values, best + first_class, 3)
        values, order = values.where(best != labels[ids, None], -1).topk(2)
        scores[ids], rivals[ids] = values, best.gather(1, order)[:, 0]
    return scores, rivals


def _lead(two_best: Tensor) -> Tensor:
    """The log ratio of the two distances. Unlike a difference, it does not shrink in a crowded region."""
    distances = (1 - two_best).clamp(min=1e-3).log()
    return distances[:, 1] - distances[:, 0]


def _null_scores(rows: Tensor, given: Tensor, centroids: Tensor, pool: Tensor, rng: np.random.Generator) -> Tensor:
    """Sorted cosines of samples to the classes of random other samples. Classes count from this rank's first."""
    scores = [rows.new_empty(0)]
    for _ in range(_NULL_DRAWS if len(pool) else 0):
        drawn = pool[torch.from_numpy(rng.integers(len(pool), size=len(rows)))]
        held = drawn.clamp(0, len(centroids) - 1)
        scores.append(all_sum((rows * centroids[held]).sum(1) * (held == drawn))[drawn != given])
    return torch.cat(scores).sort().values


def _null_posterior(ranks: Tensor, null_share: float, weights: Tensor) -> Tensor:
    """P(drawn from the null | rank) = share × null density / observed density. The null's ranks are uniform."""
    bins = (ranks * _BINS).long().clamp(max=_BINS - 1)
    counts = np.bincount(bins.cpu(), weights.cpu(), _BINS) + 1e-9
    density = isotonic_regression(counts * _BINS / counts.sum())  # A higher score is never more suspect.
    return torch.from_numpy(np.minimum(null_share / density, 1)).to(ranks)[bins]


def _share(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def _mean(values: Tensor, weights: Tensor) -> float:
    return float((values * weights).sum() / weights.sum().clamp(min=1e-9))
