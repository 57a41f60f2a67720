"""Step 4 of docs/noise-model.md: predicts which faces score low against their own person, such as profiles."""

import torch
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore

_PENALTY = 1  # The ridge penalty. Without it, a small set would overfit the d coefficients.
_FOLDS = 4


def face_shifts(
    faces: EmbeddingStore, labels: Tensor, ids: Tensor, rows: Tensor, residuals: Tensor, weights: Tensor
) -> Tensor:
    """Predict how much higher than usual each face scores against its own person, by ridge regression.

    The regression is cross-validated over classes, so a face's shift is learned from other classes only. Otherwise a
    group of wrong labels could explain away its own low scores.

    Args:
        faces: N whitened embeddings.
        labels: (N,) the class of each embedding.
        ids: (n,) the images that the regression is fitted on.
        rows: (n, d) the embeddings of those images.
        residuals: (n,) each image's own score, minus the usual score in a class of that size.
        weights: (n,) the probability that each of those images shows its class's person.

    Returns:
        (N,) the predicted shifts. They are all near 0 if the embeddings do not predict the residuals.
    """
    weights = weights + 1e-6
    mean = weights @ rows / weights.sum()
    residuals = residuals - weights @ residuals / weights.sum()
    folds = labels % _FOLDS
    slopes = from_main(_slopes_without_each_fold(rows - mean, residuals, weights, folds[ids]))
    shifts = faces.for_each_row(lambda part, chunk: ((chunk - mean) * slopes.index_select(0, folds[part])).sum(1))

    # Shrink the predictions by how well they match the held-out residuals.
    credit = weights @ (shifts[ids] * residuals) / (weights @ shifts[ids].square() + 1e-12)
    return from_main(credit.clamp(0, 1) * shifts)


def _slopes_without_each_fold(rows: Tensor, targets: Tensor, weights: Tensor, folds: Tensor) -> Tensor:
    """Return (folds, d) for each fold, the weighted ridge regression of `targets` on the `rows` of the other folds."""
    masks = [folds == fold for fold in range(_FOLDS)]
    moments = torch.stack([(rows[mask].T * weights[mask]) @ rows[mask] for mask in masks])
    products = torch.stack([(weights * targets * mask) @ rows for mask in masks])
    penalty = _PENALTY * torch.eye(rows.shape[1], device=rows.device)
    return torch.linalg.solve(moments.sum(0) - moments + penalty, (products.sum(0) - products)[..., None])[..., 0]
