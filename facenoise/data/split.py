"""The noisy validation split."""

import numpy as np

from facenoise.data.dataset import rank_in_class
from facenoise.seeding import generator

KEPT_PER_CLASS = 4


def split_validation(labels: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted positions for training and for validation.

    A class's first few images are worth too much to hold out, and a class with none left could never be
    predicted. So the share is drawn from the rest, and comes out smaller if too few are left.
    """
    shuffled = generator(seed, "validation").permutation(len(labels))
    spare = np.flatnonzero(rank_in_class(labels[shuffled]) >= KEPT_PER_CLASS)
    count = min(round(share * len(labels)), len(spare))
    held_out = np.zeros(len(labels), bool)
    held_out[shuffled[generator(seed, "held out").choice(spare, count, replace=False)]] = True
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)
