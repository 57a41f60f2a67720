"""The estimate that training uses: how likely each label is to be wrong, from embeddings and given labels alone.

A class centre is partly made of the sample in question, so a wrong label would confirm itself. Each sample's *own
score* is therefore its cosine to the rest of its class. A wrong label then scores like a random class, and that
distribution, the *null*, can be sampled. These are steps 1 to 4 in docs/extended-t.md.

A rank holds the embeddings and centroids of its own classes. Per-sample results are the same on all ranks.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.isotonic import isotonic_regression
from torch import Tensor

from facenoise.distributed import all_sum, merge_top_k, own_span
from facenoise.noise.search import nearest
from facenoise.noise.store import EmbeddingStore
from facenoise.noise.views import whiten_view

MIN_CLASS_SIZE = 3  # Of two images that disagree, nothing says which is wrong.
_PASSES = 3  # Each cleans the centroids further, and reads the embeddings twice.
_FULL_WEIGHT = 1.001  # Over 1, so that a class whose labels all seem wrong still has a centroid.
# The null is so many samples, each against so many random classes. More would only refine its quantiles.
_NULL_ROWS = 20_000
_NULL_DRAWS = 8
_BINS = 20  # Of the null's quantiles. More give P(wrong) finer steps, each from fewer samples.
_OVERLAP_QUANTILE = 0.9  # Under this quantile of the null, a right label passes for a wrong one.
_MAX_RATE = 0.95  # Under 1, since the overlap is a share of the right labels.
_MIN_GAP_DIFFERENCE = 0.1  # A network that places nobody clearly must not claim to place the wrong labels.


@dataclass(frozen=True)
class LabelEstimate:
    """Whether each of N labels is right. A sample that cannot be checked gets the rates of the whole set.

    Attributes:
        p_clean: (N,) the probability that the label is right.
        p_closed: (N,) that the image shows another listed person.
        p_open: (N,) that it shows nobody listed.
        nearest_other: (N,) the nearest class other than the given one: the likely label of a closed-set sample. It
            is the given class if there are under 3 classes, or if no sample can be checked.
        own_scores: (N,) the cosine to the rest of the given class; 1 where the sample cannot be checked.
        checked: (N,) bool: the image is readable, and its class has at least `MIN_CLASS_SIZE` images.
        noise_rate: The share of the checked labels that are wrong.
        overlap: The share of right labels that score like wrong ones: under the 90th percentile of cosines to random
            classes. The higher it is, the weaker the embedder, and the less the estimate is worth.
    """

    p_clean: Tensor
    p_closed: Tensor
    p_open: Tensor
    nearest_other: Tensor
    own_scores: Tensor
    checked: Tensor
    noise_rate: float
    overlap: float

    @property
    def probabilities(self) -> Tensor:
        """(N, 3) clean, closed-set and open-set."""
        return torch.stack([self.p_clean, self.p_closed, self.p_open], dim=1)


@dataclass(frozen=True)
class _WrongLabels:
    """The result of steps 1 to 3. Its other fields are as in `LabelEstimate`."""

    p_wrong: Tensor  # (N,)
    centroids: Tensor  # Of this rank's classes: unit vectors, with suspect samples weighted down.
    own_scores: Tensor
    checked: Tensor
    noise_rate: float
    overlap: float


def estimate_labels(
    embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator, *, whiten: bool = False
) -> LabelEstimate:
    """Estimates, for each image, whether its label is right, and if not, whether its person is listed.

    Args:
        embeddings: N unit vectors, from a `run.scan` of all samples. A zero vector marks an unreadable image.
        labels: (N,) the given labels, from 0 to c − 1.
        classes: c.
        rng: `run.rng`.
        whiten: Whether to even out the directions of the embeddings first, which helps with a young network. They
            are read whitened from then on.

    Returns:
        The probabilities of clean, closed-set and open-set, and the nearest other class.
    """
    if whiten:
        whiten_view(embeddings, rng)
    wrong = _find_wrong_labels(embeddings, labels, classes, rng)
    closed_if_wrong, nearest_other = _tell_closed_from_open(embeddings, labels, classes, wrong)
    return LabelEstimate(
        p_clean=1 - wrong.p_wrong,
        p_closed=wrong.p_wrong * closed_if_wrong,
        p_open=wrong.p_wrong * (1 - closed_if_wrong),
        nearest_other=nearest_other,
        own_scores=wrong.own_scores,
        checked=wrong.checked,
        noise_rate=wrong.noise_rate,
        overlap=wrong.overlap,
    )


def own_scores(embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator) -> Tensor:
    """The (N,) `own_scores` of `estimate_labels` with the same arguments, without its search over all classes."""
    return _find_wrong_labels(embeddings, labels, classes, rng).own_scores


# Steps 1 to 3: is the label wrong?


def _find_wrong_labels(
    embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator
) -> _WrongLabels:
    owned = own_span(classes)
    local_labels = labels - owned.start
    null_ids, null_rows = embeddings.sample(_NULL_ROWS, rng)
    p_wrong = torch.zeros_like(labels, dtype=torch.float)
    noise_rate = 0.0
    overlap = 0.0
    for _ in range(_PASSES):
        weights = _FULL_WEIGHT - p_wrong
        sums = embeddings.own_sums(local_labels, weights, owned.stop - owned.start)
        scores, readable = _leave_one_out_scores(embeddings, local_labels, weights, sums)
        checked = readable & (labels.bincount()[labels] >= MIN_CLASS_SIZE)

        centroids = F.normalize(sums)
        null = _null_scores(null_rows, local_labels[null_ids], centroids, local_labels[checked], rng)
        if not len(null):
            break
        quantiles = _quantiles(scores[checked], null)
        # Wrong labels spread evenly over the null's quantiles, and right ones hardly reach the lower half.
        noise_rate = min(2 * _share(quantiles < 0.5), _MAX_RATE)
        overlap = (_share(quantiles < _OVERLAP_QUANTILE) - _OVERLAP_QUANTILE * noise_rate) / (1 - noise_rate)
        p_wrong.fill_(noise_rate)
        p_wrong[checked] = _null_posterior(quantiles, noise_rate, torch.ones_like(quantiles))
    return _WrongLabels(p_wrong, centroids, scores.where(checked, 1), checked, noise_rate, overlap)


def _leave_one_out_scores(
    embeddings: EmbeddingStore, local_labels: Tensor, weights: Tensor, sums: Tensor
) -> tuple[Tensor, Tensor]:
    """(N,) each sample's cosine to its class's sum without it, and (N,) whether it is readable."""
    scores = torch.zeros_like(weights)
    readable = torch.zeros_like(local_labels)
    for ids, rows in embeddings.own_chunks():
        rest_of_class = sums[local_labels[ids]] - weights[ids, None] * rows
        scores[ids] = F.cosine_similarity(rows, rest_of_class)
        readable[ids] = rows.any(1).long()
    return all_sum(scores), all_sum(readable).bool()


def _null_scores(rows: Tensor, given: Tensor, centroids: Tensor, pool: Tensor, rng: np.random.Generator) -> Tensor:
    """Sorted cosines of `rows` to classes drawn from `pool`, other than `given`. Classes count from this rank's."""
    if not len(pool):
        return rows.new_empty(0)
    scores = []
    for _ in range(_NULL_DRAWS):
        drawn = pool[torch.from_numpy(rng.integers(len(pool), size=len(rows)))]
        held = drawn.clamp(0, len(centroids) - 1)
        is_held = held == drawn
        cosines = all_sum((rows * centroids[held]).sum(1) * is_held)
        scores.append(cosines[drawn != given])
    return torch.cat(scores).sort().values


# Step 4: if it is wrong, is the person listed?


def _tell_closed_from_open(
    embeddings: EmbeddingStore, labels: Tensor, classes: int, wrong: _WrongLabels
) -> tuple[Tensor, Tensor]:
    """(N,) P(closed-set | wrong label), and (N,) the nearest other class.

    A listed person's face is clearly nearest to one class: there is a wide *gap* to the second nearest. A stranger's
    gap is no wider than a rightly labelled face's is among the classes other than its own.
    """
    checked = wrong.checked
    if classes < 3 or not checked.any():
        return torch.zeros_like(wrong.p_wrong), labels
    other_scores, nearest_other = _two_nearest_others(embeddings, labels, classes, wrong.centroids)
    gap = _top_two_gap(other_scores)
    all_scores = torch.cat([other_scores, wrong.own_scores[:, None]], dim=1)
    gap_with_own_class = _top_two_gap(all_scores.topk(2).values)
    p_wrong = wrong.p_wrong * checked
    p_right = (1 - wrong.p_wrong) * checked

    # The wrong labels' mean gap lies between a stranger's and a listed person's. Where it lies gives the share.
    stranger_gap = _weighted_mean(gap, p_right)
    listed_gap = _weighted_mean(gap_with_own_class, p_right)
    position = (_weighted_mean(gap, p_wrong) - stranger_gap) / max(listed_gap - stranger_gap, _MIN_GAP_DIFFERENCE)
    closed_share = float(np.clip(position, 0, 1))

    # Here the null is a stranger's gap, as the surer half of the right labels show it.
    surely_right = checked & (p_right >= p_right[checked].median())
    null = gap[surely_right].sort().values
    closed_if_wrong = 1 - _null_posterior(_quantiles(gap, null), 1 - closed_share, p_wrong)
    return closed_if_wrong.where(checked, closed_share), nearest_other


def _two_nearest_others(
    embeddings: EmbeddingStore, labels: Tensor, classes: int, centroids: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, 2) the two best cosines to classes other than the given one, and (N,) the class of the best."""
    scores = torch.empty(len(labels), 2, device=labels.device)
    nearest_other = torch.empty_like(labels)
    first_class = own_span(classes).start
    for ids, rows in embeddings.chunks():
        cosines, found = nearest(rows, centroids, 3)  # One of the three may be the given class.
        cosines, found = merge_top_k(cosines, found + first_class, 3)
        cosines, order = cosines.where(found != labels[ids, None], -1).topk(2)
        scores[ids] = cosines
        nearest_other[ids] = found.gather(1, order)[:, 0]
    return scores, nearest_other


def _top_two_gap(two_best: Tensor) -> Tensor:
    """The log ratio of the (N, 2) cosines' distances. Unlike a difference, it does not shrink in a crowded region."""
    log_distances = (1 - two_best).clamp(min=1e-3).log()
    return log_distances[:, 1] - log_distances[:, 0]


# Comparing scores with a null.


def _quantiles(values: Tensor, sorted_null: Tensor) -> Tensor:
    """The share of the null that lies under each value."""
    return torch.searchsorted(sorted_null, values) / len(sorted_null)


def _null_posterior(quantiles: Tensor, null_share: float, weights: Tensor) -> Tensor:
    """P(drawn from the null | quantile) = share × null density / observed density. The null's density is 1."""
    bins = (quantiles * _BINS).long().clamp(max=_BINS - 1)
    counts = np.bincount(bins.cpu(), weights.cpu(), _BINS) + 1e-9
    density = isotonic_regression(counts * _BINS / counts.sum())  # A higher score is never more suspect.
    posterior_of_bin = np.minimum(null_share / density, 1)
    return torch.from_numpy(posterior_of_bin).to(quantiles)[bins]


def _share(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def _weighted_mean(values: Tensor, weights: Tensor) -> float:
    return float((values * weights).sum() / weights.sum().clamp(min=1e-9))
