"""The noisy validation split."""

import numpy as np

from facenoise.data.dataset import rank_in_class
from facenoise.seeding import generator

# Never held out. A class's first few images are worth too much, and one with none left could never be predicted.
KEPT_PER_CLASS = 4


def split_validation(labels: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a random share of the samples, noise and all.

    Args:
        labels: (N,) class indices.
        share: Of all N. It comes out smaller if too few are left once each class has kept `KEPT_PER_CLASS`.
        seed: Decides which.

    Returns:
        The sorted positions for training, and those for validation.
    """
    shuffled = generator(seed, "validation").permutation(len(labels))
    spare = np.flatnonzero(rank_in_class(labels[shuffled]) >= KEPT_PER_CLASS)
    count = min(round(share * len(labels)), len(spare))
    drawn = generator(seed, "held out").choice(spare, count, replace=False)
    held_out = np.zeros(len(labels), bool)
    held_out[shuffled[drawn]] = True
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)
