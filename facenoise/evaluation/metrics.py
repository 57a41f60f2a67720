"""Computes the verification figures from the pairs' scores."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy import stats

from facenoise.errors import require
from facenoise.evaluation.pair_set import PairSet

FARS = (0.1, 0.01, 0.001)  # The false accept rates at which the true accept rate is reported.
TEMPLATE_FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)  # The rates that IJB's protocol reports.
_CONFIDENCE = 0.95
# InsightFace's thresholds, on the squared distance between unit vectors, which is 2 − 2·cosine.
_THRESHOLDS = np.arange(400) * 0.01
_PAIRS_AT_ONCE = 500  # The embeddings of this many pairs fit in a CPU's cache.


@dataclass(frozen=True)
class Verification:
    """The figures of one model on one benchmark.

    Attributes:
        name: The benchmark's name.
        pairs: The number of pairs.
        accuracy: The mean accuracy of the folds, in percent. Each uses the threshold that is best on the other folds.
        std: The population standard deviation of the folds' accuracies, in percent.
        accuracy_interval: The 95% confidence interval of `accuracy`, from the folds' spread.
        threshold: The mean of the folds' thresholds, as a cosine.
        auc: The area under the ROC curve, from 0 to 1.
        tar_at_far: The true accept rate in percent, at the false accept rates "0.1", "0.01" and "0.001"; for IJB, from
            "1e-06" to "0.1".
        threshold_at_far: The lowest accepted cosine at each of those rates, or 1 if no pair can be accepted.
        tar_interval: The 95% confidence interval of each true accept rate, given its threshold.
        unsupported_fars: The false accept rates that cannot be measured, because they allow less than one impostor.
        balanced_accuracy: The balanced accuracy in percent, at the best threshold for all pairs, with no folds.
        sha256: The hash of the benchmark's file, if that is a .bin.
        roc: The false and the true accept rate at each corner of the curve, from 0 to 1.
        groups: Each group's error rates at `threshold`, if groups were given.
        cosines: (P,) each pair's score.
    """

    name: str
    pairs: int
    accuracy: float
    std: float
    accuracy_interval: list[float]
    threshold: float
    auc: float
    tar_at_far: dict[str, float]
    threshold_at_far: dict[str, float]
    tar_interval: dict[str, list[float]]
    unsupported_fars: list[str]
    balanced_accuracy: float
    sha256: str | None
    roc: tuple[np.ndarray, np.ndarray]
    groups: dict[str, Any] | None = None
    cosines: np.ndarray | None = field(default=None, repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Return every field except the arrays, for JSON."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name not in ("roc", "cosines")}


def score(pair_set: PairSet, embeddings: np.ndarray) -> Verification:
    """Return the figures for `embeddings`, which has a row of any length for each of the pair set's images."""
    return score_cosines(pair_set, pair_cosines(pair_set.pairs, embeddings))


def score_cosines(pair_set: PairSet, cosines: np.ndarray) -> Verification:
    """Return the figures for the (P,) `cosines` of the pairs."""
    accuracies, thresholds = cross_validate(2 - 2 * cosines, pair_set.same, pair_set.folds)
    genuine = np.sort(cosines[pair_set.same])
    impostor = np.sort(cosines[~pair_set.same])
    limits = {str(limit): limit for limit in (TEMPLATE_FARS if pair_set.templates else FARS)}

    # The curve's corners lie at and just above each genuine score, so millions of impostors add no points.
    levels = np.unique(genuine)[::-1]
    far = np.r_[0, _accepted(impostor, levels) / len(impostor), 1]
    tar = np.r_[0, _accepted(genuine, levels) / len(genuine), 1]
    # Each rate is read at an actual threshold, because interpolating between two thresholds fails on ties.
    points = {key: int(np.flatnonzero(far <= limit)[-1]) for key, limit in limits.items()}
    return Verification(
        name=pair_set.name,
        pairs=len(cosines),
        accuracy=100 * float(accuracies.mean()),
        std=100 * float(accuracies.std()),
        accuracy_interval=_interval_of_mean(accuracies),
        threshold=1 - float(thresholds.mean()) / 2,
        auc=_auc(genuine, impostor),
        tar_at_far={key: 100 * float(tar[point]) for key, point in points.items()},
        threshold_at_far={key: _threshold(genuine, impostor, limit) for key, limit in limits.items()},
        tar_interval={
            key: binomial_interval(round(tar[point] * len(genuine)), len(genuine)) for key, point in points.items()
        },
        unsupported_fars=[key for key, limit in limits.items() if limit * len(impostor) < 1],
        balanced_accuracy=100 * float((tar + 1 - far).max()) / 2,
        sha256=pair_set.sha256,
        roc=(far, tar),
        cosines=cosines,
    )


def _accepted(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return how many of the sorted `scores` reach each threshold."""
    return len(scores) - np.searchsorted(scores, thresholds)


def _auc(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Return how often a genuine score exceeds an impostor score, counting a tie as a half. Both arrays are sorted."""
    beaten = np.searchsorted(impostor, genuine, "left") + np.searchsorted(impostor, genuine, "right")
    return float(beaten.mean() / 2 / len(impostor))


def _threshold(genuine: np.ndarray, impostor: np.ndarray, limit: float) -> float:
    """Return the lowest of the sorted scores at which the false accept rate is within `limit`."""
    highest_rejected = impostor[-1 - int(round(limit * len(impostor), 6))]  # 0.001 is inexact, so round first.
    higher = [scores[np.searchsorted(scores, highest_rejected, "right") :][:1] for scores in (genuine, impostor)]
    return float(np.concatenate(higher).min(initial=1))


def _interval_of_mean(accuracies: np.ndarray) -> list[float]:
    """Return Student's confidence interval for the mean accuracy, in percent."""
    reach = stats.t.ppf((1 + _CONFIDENCE) / 2, len(accuracies) - 1) * stats.sem(accuracies)
    return (100 * (accuracies.mean() + np.array([-reach, reach])).clip(0, 1)).tolist()


def binomial_interval(count: int, total: int) -> list[float]:
    """Return Wilson's interval in percent. Pairs that share people are dependent, so the true interval is wider."""
    interval = stats.binomtest(count, total).proportion_ci(_CONFIDENCE, "wilson")
    return [100 * float(interval.low), 100 * float(interval.high)]


def pair_cosines(pairs: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Return the (P,) cosines of the (P, 2) `pairs` of rows of `embeddings`.

    Raises:
        UserError: If an embedding is not finite.
    """
    require(np.isfinite(embeddings).all(), "The model gives embeddings that are not finite. Check the model.")
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-12)
    chunks = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
    return np.concatenate([np.einsum("pd,pd->p", unit[chunk[:, 0]], unit[chunk[:, 1]]) for chunk in chunks])


def cross_validate(distances: np.ndarray, same: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Test each fold at the first threshold that is best on the other folds.

    Args:
        distances: (P,) squared distances. A pair is accepted if its distance is strictly under the threshold.
        same: (P,) bool, whether the pair shows one person.
        folds: (P,) each pair's fold.

    Returns:
        Each fold's accuracy, from 0 to 1, and each fold's threshold.
    """
    members = [folds == fold for fold in np.unique(folds)]
    correct = np.stack([_count_correct(distances[member], same[member]) for member in members])  # (folds, thresholds)
    correct_elsewhere = correct.sum(0) - correct
    best = correct_elsewhere.argmax(1)
    fold_sizes = np.sum(members, axis=1)
    return correct[np.arange(len(best)), best] / fold_sizes, _THRESHOLDS[best]


def _count_correct(distances: np.ndarray, same: np.ndarray) -> np.ndarray:
    """Return how many pairs each threshold classifies correctly."""
    true_accepts = np.searchsorted(np.sort(distances[same]), _THRESHOLDS, side="left")
    false_accepts = np.searchsorted(np.sort(distances[~same]), _THRESHOLDS, side="left")
    true_rejects = (~same).sum() - false_accepts
    return true_accepts + true_rejects
