"""Makes a pair set from a labelled set of people who are not trained on."""

from itertools import combinations
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.evaluation.pair_set import PairSet, assign_folds
from facenoise.seeding import generator


def sample_pairs(name: str, data: Dataset, others: int | None = None) -> PairSet:
    """Return every same-person pair in `data`, and random pairs of two people, which are the same in every run.

    Args:
        name: The pair set's name in results.
        data: The images of people who are not trained on.
        others: The number of pairs of two people. The default is the number of same-person pairs.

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
    """Return up to (count, 2) positions of two people. Twice as many are drawn, since some show one person."""
    if not len(labels):
        return np.empty((0, 2), np.int64)
    drawn = generator(0, "pairs").integers(len(labels), size=(2 * count, 2))
    two_people = labels[drawn[:, 0]] != labels[drawn[:, 1]]
    return drawn[two_people][:count]
