"""Makes a pair set from any labelled set of unseen people."""

from itertools import combinations
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.evaluation.pair_set import PairSet, assign_folds
from facenoise.seeding import generator


def sample_pairs(name: str, data: Dataset, others: int | None = None) -> PairSet:
    """Every same-person pair in `data`, and random pairs of two people. They are the same in every run.

    Args:
        name: What results call the pair set.
        data: People who are not trained on.
        others: How many pairs of two people. Default: as many as there are same-person pairs.

    Raises:
        UserError: If there are too few pairs for ten folds.
    """
    by_class = np.argsort(data.labels, kind="stable")
    members = np.split(by_class, np.cumsum(data.class_sizes())[:-1])
    matches = np.array([pair for group in members for pair in combinations(group, 2)], np.int64).reshape(-1, 2)
    mismatches = _draw_mismatches(data.labels, len(matches) if others is None else others)
    pairs = np.concatenate([matches, mismatches])
    same = np.arange(len(pairs)) < len(matches)
    return PairSet(name, data.images, pairs, same, assign_folds(same, Path(name)))


def _draw_mismatches(labels: np.ndarray, count: int) -> np.ndarray:
    """Up to (count, 2) positions. Twice as many are drawn, since some turn out to be of one person."""
    if not len(labels):
        return np.empty((0, 2), np.int64)
    drawn = generator(0, "pairs").integers(len(labels), size=(2 * count, 2))
    two_people = labels[drawn[:, 0]] != labels[drawn[:, 1]]
    return drawn[two_people][:count]
