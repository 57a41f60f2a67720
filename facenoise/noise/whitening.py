"""Step 1 of docs/noise-model.md: whitens the embeddings, to get the space in which faces are compared."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.scores import class_totals

_FITTED_ON = 20_000  # The size of the sample from which the mean and the d × d covariance are estimated.
# This share of the mean variance is added to every variance. With less, whitening would magnify directions that contain
# only noise.
_RIDGE = 0.3
# A second person in a class adds within-class variance in exactly the direction that separates the two people, up to
# that class's share of the total variance. Directions with less variance than this many classes' shares are therefore
# not shrunk.
_CLASSES_TO_MATTER = 2


def whitened(embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator) -> EmbeddingStore:
    """Return a new store of unit vectors that are centred, and shrunk in the directions that vary within a class.

    Those directions encode pose, lighting and the like, and say little about identity.

    Args:
        embeddings: N unit vectors. A row of zeros marks an unreadable image, and stays zero.
        labels: (N,) the given labels.
        classes: The number of classes, c.
        rng: The generator that draws the sample.
    """
    ids, sample = embeddings.sample(_FITTED_ON, rng)
    sizes = labels.bincount(minlength=classes)
    # No class weighs more than the median class. A huge class would otherwise define the mean, and centring would
    # remove its direction.
    weights = sample.any(1) / sizes[labels[ids]].clamp(min=sizes[sizes > 0].median())
    weights = weights / weights.sum().clamp(min=1e-12)
    mean = from_main(weights @ sample)

    class_sums = embeddings.sums(labels, torch.ones_like(labels, dtype=torch.float), classes)
    deviations = sample - class_sums[labels[ids]] / sizes[labels[ids], None]
    variances, axes = torch.linalg.eigh(((deviations.T * weights) @ deviations).double())
    share_of_a_class = class_totals(labels[ids], weights, classes).square().sum()
    variances = variances.maximum(_CLASSES_TO_MATTER * share_of_a_class * variances.sum()) + _RIDGE * variances.mean()
    # The matrix is symmetric (ZCA whitening), so it does not depend on the signs of the eigenvectors.
    matrix = from_main(((axes * (variances + 1e-9).rsqrt()) @ axes.T).float())

    return embeddings.transformed(lambda rows: F.normalize((rows - mean) @ matrix) * rows.any(1, keepdim=True))
