"""Step 1 of docs/noise-model.md: the space in which faces are compared."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.scores import class_totals

_FITTED_ON = 20_000  # Enough for a mean and a d × d matrix, at a cost that does not grow with the set.
# Of the mean variance, added to each. With less, whitening magnifies directions that hold only noise.
_RIDGE = 0.3
# A second person in a folder adds variance in the very direction that tells the two apart: up to a class's share of
# the total. So directions with less than so many classes' shares are left alone.
_CLASSES_TO_MATTER = 2


def whitened(embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator) -> EmbeddingStore:
    """A new store of unit vectors: centred, and shrunk in the directions that vary within a class, such as pose.

    Args:
        embeddings: N unit vectors. A zero row, which marks an unreadable image, stays zero.
        labels: (N,) the given labels.
        classes: c.
        rng: Draws the sample.
    """
    ids, sample = embeddings.sample(_FITTED_ON, rng)
    sizes = labels.bincount(minlength=classes)
    # A class far larger than the others would otherwise be the mean, and lose its own direction.
    weights = sample.any(1) / sizes[labels[ids]].clamp(min=sizes[sizes > 0].median())
    weights = weights / weights.sum().clamp(min=1e-12)
    mean = from_main(weights @ sample)

    class_sums = embeddings.sums(labels, torch.ones_like(labels, dtype=torch.float), classes)
    deviations = sample - class_sums[labels[ids]] / sizes[labels[ids], None]
    variances, axes = torch.linalg.eigh(((deviations.T * weights) @ deviations).double())
    share_of_a_class = class_totals(labels[ids], weights, classes).square().sum()
    variances = variances.maximum(_CLASSES_TO_MATTER * share_of_a_class * variances.sum()) + _RIDGE * variances.mean()
    # Symmetric, so that it does not depend on the axes' signs.
    matrix = from_main(((axes * (variances + 1e-9).rsqrt()) @ axes.T).float())

    return embeddings.transformed(lambda rows: F.normalize((rows - mean) @ matrix) * rows.any(1, keepdim=True))
