"""How much higher or lower than the average a rightly labelled face can be expected to score."""

import torch
from torch import Tensor

from facenoise.noise.store import EmbeddingStore
from facenoise.noise.views import even_sample

_SIZE_PENALTY = 1e-3  # One slope cannot overfit, so this only keeps it finite when all classes have one size.
_FACE_PENALTY = 1  # There is a slope for each of d directions, which a small set could overfit.


def expected_shifts(
    unit: EmbeddingStore, own_scores: Tensor, weights: Tensor, own_sizes: Tensor, other_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """How far from the average each face would score against its own person, by two ridge regressions.

    They learn that a centroid of few images gives lower scores, and so do profiles and blurs.

    Args:
        unit: The N embeddings as unit vectors.
        own_scores: (N,) each image's cosine to the rest of its class, which the regressions predict.
        weights: (N,) how sure it is that this is a score against the image's own person.
        own_sizes: (N,) how many other images the centroid of its class is made of.
        other_sizes: (N,) the same for its nearest other class.

    Returns:
        (N,) the shift if its person is the given class, and (N,) if that is the nearest other class.
    """
    ids = even_sample(len(unit))
    weights = weights[ids] + 1e-6

    inverse_sizes = 1 / (1 + torch.stack([own_sizes, other_sizes]).clamp(min=1))
    mean, slope = _ridge(inverse_sizes[0, ids, None], own_scores[ids], weights, _SIZE_PENALTY)
    by_own_size, by_other_size = (inverse_sizes - mean) * slope

    unexplained = own_scores - by_own_size
    mean, slope = _ridge(unit.rows(ids), unexplained[ids], weights, _FACE_PENALTY)
    by_face = torch.cat([rows @ slope for _, rows in unit.chunks()]) - mean @ slope
    return by_face + by_own_size, by_face + by_other_size


def _ridge(rows: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Weighted ridge regression of (n,) `targets` on (n, d) `rows`. Returns the rows' mean and the slope, both (d,)."""
    row_mean = weights @ rows / weights.sum()
    target_mean = weights @ targets / weights.sum()
    weighted = (rows - row_mean).T * weights
    moments = weighted @ (rows - row_mean) + penalty * torch.eye(len(row_mean))
    return row_mean, torch.linalg.solve(moments, weighted @ (targets - target_mean))
