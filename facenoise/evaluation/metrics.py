"""Verification figures from pair scores."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from sklearn.metrics import auc, roc_curve

from facenoise.evaluation.pair_set import PairSet

FARS = (0.1, 0.01, 0.001)
_THRESHOLDS = np.arange(400) * 0.01  # On the squared distance between unit vectors, which is 2 − 2·cosine.


@dataclass(frozen=True)
class Verification:
    name: str
    pairs: int
    accuracy: float  # percent, the mean over folds
    std: float
    threshold: float  # cosine, the mean over folds
    auc: float
    tar_at_far: dict[str, float]  # percent, by false accept rate
    balanced_accuracy: float  # percent, at the best threshold for all pairs: no folds
    sha256: str | None
    roc: tuple[np.ndarray, np.ndarray]  # false and true accept rates

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "roc"}


def score(benchmark: PairSet, embeddings: np.ndarray) -> Verification:
    """`embeddings` has one row for each of the benchmark's images, of any length."""
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-12)
    chunks = np.array_split(benchmark.pairs, len(benchmark.pairs) // 10_000 + 1)
    cosines = np.concatenate([np.einsum("pd,pd->p", unit[chunk[:, 0]], unit[chunk[:, 1]]) for chunk in chunks])
    accuracies, thresholds = cross_validate(2 - 2 * cosines, benchmark.same, benchmark.folds)
    far, tar, _ = roc_curve(benchmark.same, cosines, drop_intermediate=False)
    return Verification(
        name=benchmark.name,
        pairs=len(cosines),
        accuracy=100 * float(accuracies.mean()),
        std=100 * float(accuracies.std()),
        threshold=1 - float(thresholds.mean()) / 2,
        auc=float(auc(far, tar)),
        # A threshold that exists, not a point between two: interpolation fails on ties.
        tar_at_far={str(limit): 100 * float(tar[far <= limit].max()) for limit in FARS},
        balanced_accuracy=50 * float((tar + 1 - far).max()),
        sha256=benchmark.sha256,
        roc=(far, tar),
    )


def cross_validate(distances: np.ndarray, same: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each fold: its accuracy at the first threshold that is best on the other folds, and that threshold."""

    def below(chosen: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(distances[chosen]), _THRESHOLDS, side="left")

    members = [folds == fold for fold in np.unique(folds)]
    right = np.stack([below(fold & same) + (fold & ~same).sum() - below(fold & ~same) for fold in members])
    best = (right.sum(0) - right).argmax(1)
    return right[np.arange(len(best)), best] / np.sum(members, axis=1), _THRESHOLDS[best]
