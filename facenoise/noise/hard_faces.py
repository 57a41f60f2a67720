"""Step 4 of docs/noise-model.md: which faces score low against their own person, such as profiles and blurs."""

import torch
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore

_PENALTY = 1  # There is a slope for each of d directions, which a small set could overfit.
_FOLDS = 4


def face_shifts(
    faces: EmbeddingStore, labels: Tensor, ids: Tensor, rows: Tensor, surprises: Tensor, weights: Tensor
) -> Tensor:
    """How far from the usual each face can be expected to score against its own person, by a ridge regression.

    A face's shift is learned from other classes alone. Otherwise a group of wrong labels would excuse itself.

    Args:
        faces: N whitened embeddings.
        labels: (N,) their classes.
        ids: (n,) the sample of them to learn from.
        rows: (n, d) its embeddings.
        surprises: (n,) by how much each scores higher against its class than is usual for a class of that size.
        weights: (n,) how sure it is that the class is its person.

    Returns:
        (N,) shifts, which are all near 0 if a face's embedding does not foretell its score.
    """
    weights = weights + 1e-6
    mean = weights @ rows / weights.sum()
    surprises = surprises - weights @ surprises / weights.sum()
    folds = labels % _FOLDS
    slopes = from_main(_slopes_without_each_fold(rows - mean, surprises, weights, folds[ids]))
    shifts = faces.for_each_row(lambda part, chunk: ((chunk - mean) * slopes.index_select(0, folds[part])).sum(1))

    # The regression counts only as far as its forecasts come true.
    credit = weights @ (shifts[ids] * surprises) / (weights @ shifts[ids].square() + 1e-12)
    return from_main(credit.clamp(0, 1) * shifts)


def _slopes_without_each_fold(rows: Tensor, targets: Tensor, weights: Tensor, folds: Tensor) -> Tensor:
    """(`_FOLDS`, d) weighted ridge regressions of the (n,) `targets` on the centred (n, d) `rows`."""
    masks = [folds == fold for fold in range(_FOLDS)]
    moments = torch.stack([(rows[mask].T * weights[mask]) @ rows[mask] for mask in masks])
    products = torch.stack([(weights * targets * mask) @ rows for mask in masks])
    penalty = _PENALTY * torch.eye(rows.shape[1], device=rows.device)
    return torch.linalg.solve(moments.sum(0) - moments + penalty, (products.sum(0) - products)[..., None])[..., 0]
