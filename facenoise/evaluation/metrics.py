"""Verification figures from pair scores."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from sklearn.metrics import auc, roc_curve

from facenoise.evaluation.pair_set import PairSet

FARS = (0.1, 0.01, 0.001)  # The false accept rates at which the true accept rate is reported.
# InsightFace's thresholds, on the squared distance between unit vectors, which is 2 − 2·cosine.
_THRESHOLDS = np.arange(400) * 0.01
_PAIRS_AT_ONCE = 10_000  # Bounds the copies of embeddings that scoring makes.


@dataclass(frozen=True)
class Verification:
    """How well a model tells the same-person pairs of one benchmark from the others.

    Attributes:
        name: The benchmark's.
        pairs: Their number.
        accuracy: Percent, the mean over folds. Each fold uses the threshold that is best on the other folds.
        std: Percent, the population deviation over folds.
        threshold: The mean of the folds' thresholds, as a cosine.
        auc: The area under the ROC curve, from 0 to 1.
        tar_at_far: The true accept rate in percent, at the false accept rates "0.1", "0.01" and "0.001".
        unsupported_fars: Those keys that the pairs of two people are too few to measure: not one may be accepted.
        balanced_accuracy: Percent, at the best threshold for all pairs, with no folds.
        sha256: Of the file, if the benchmark is a .bin.
        roc: The false and the true accept rate at every threshold, from 0 to 1.
    """

    name: str
    pairs: int
    accuracy: float
    std: float
    threshold: float
    auc: float
    tar_at_far: dict[str, float]
    unsupported_fars: list[str]
    balanced_accuracy: float
    sha256: str | None
    roc: tuple[np.ndarray, np.ndarray]

    def as_dict(self) -> dict[str, Any]:
        """Every field but `roc`, for JSON."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "roc"}


def score(pair_set: PairSet, embeddings: np.ndarray) -> Verification:
    """The figures for `embeddings`, which has a row for each of the pair set's images. They need not be unit."""
    cosines = _pair_cosines(pair_set.pairs, embeddings)
    accuracies, thresholds = cross_validate(2 - 2 * cosines, pair_set.same, pair_set.folds)
    far, tar, _ = roc_curve(pair_set.same, cosines, drop_intermediate=False)
    return Verification(
        name=pair_set.name,
        pairs=len(cosines),
        accuracy=100 * float(accuracies.mean()),
        std=100 * float(accuracies.std()),
        threshold=1 - float(thresholds.mean()) / 2,
        auc=float(auc(far, tar)),
        # A threshold that exists, not a point between two: interpolation fails on ties.
        tar_at_far={str(limit): 100 * float(tar[far <= limit].max()) for limit in FARS},
        unsupported_fars=[str(limit) for limit in FARS if limit * np.sum(~pair_set.same) < 1],
        balanced_accuracy=100 * float((tar + 1 - far).max()) / 2,
        sha256=pair_set.sha256,
        roc=(far, tar),
    )


def _pair_cosines(pairs: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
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
    """How many pairs each threshold gets right."""
    true_accepts = np.searchsorted(np.sort(distances[same]), _THRESHOLDS, side="left")
    false_accepts = np.searchsorted(np.sort(distances[~same]), _THRESHOLDS, side="left")
    true_rejects = (~same).sum() - false_accepts
    return true_accepts + true_rejects
