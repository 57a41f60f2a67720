"""A benchmark made from any labelled set of unseen people."""

from itertools import combinations
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.evaluation.pair_set import PairSet, assign_folds
from facenoise.seeding import generator


def sample_pairs(name: str, data: Dataset, others: int | None = None) -> PairSet:
    """Every same-person pair, and `others` pairs of two people (default: as many). They are the same in every run."""
    members = np.split(np.argsort(data.labels, kind="stable"), np.cumsum(data.class_sizes())[:-1])
    matches = np.array([pair for group in members for pair in combinations(group, 2)], np.int64).reshape(-1, 2)
    others = len(matches) if others is None else others
    drawn = generator(0, "pairs").integers(max(len(data), 1), size=(2 * others * bool(len(data)), 2))
    mismatches = drawn[data.labels[drawn[:, 0]] != data.labels[drawn[:, 1]]][:others]
    pairs = np.concatenate([matches, mismatches])
    same = np.arange(len(pairs)) < len(matches)
    return PairSet(name, data.images, pairs, same, assign_folds(same, Path(name)))
