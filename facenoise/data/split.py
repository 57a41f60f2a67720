"""Splits off a validation set, whose labels are as noisy as the training set's."""

import numpy as np

from facenoise.data.dataset import rank_in_class
from facenoise.seeding import generator

# Each class keeps this many images for training. Its first few images are the most valuable, and a class with no
# training images could never be predicted.
KEPT_PER_CLASS = 4


def split_validation(labels: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a random share of the samples, including samples with wrong labels.

    Args:
        labels: (N,) the given label of each sample.
        share: The share of all N samples to hold out. Fewer are held out if too few remain after each class has kept
            `KEPT_PER_CLASS`.
        seed: The seed of the random choice.

    Returns:
        The sorted positions of the training samples, and the sorted positions of the validation samples.
    """
    shuffled = generator(seed, "validation").permutation(len(labels))
    spare = np.flatnonzero(rank_in_class(labels[shuffled]) >= KEPT_PER_CLASS)
    count = min(round(share * len(labels)), len(spare))
    drawn = generator(seed, "held out").choice(spare, count, replace=False)
    held_out = np.zeros(len(labels), bool)
    held_out[shuffled[drawn]] = True
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)
