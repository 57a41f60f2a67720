"""Ways to see stored embeddings: as unit vectors, centred, or whitened. A zero row (an unreadable image) stays zero."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.noise.store import EmbeddingStore

# Samples of these sizes fix a mean or a d × d matrix well, at a cost that does not grow with the set.
_EVEN_SAMPLE = 50_000
_WHITENING_SAMPLE = 20_000
_RIDGE = 0.3  # Of the mean variance, added to each. With less, whitening magnifies directions that hold only noise.


def even_sample(count: int) -> Tensor:
    """Evenly spaced positions among `count`: all of them, unless they are many."""
    return torch.arange(0, count, count // _EVEN_SAMPLE + 1)


def unit_view(embeddings: np.ndarray) -> EmbeddingStore:
    """The (N, d) `embeddings`, each scaled to length 1."""
    store = EmbeddingStore(embeddings)
    store.view_through(lambda rows: _scale_in_place(rows, 1))
    return store


def centred_view(embeddings: np.ndarray) -> EmbeddingStore:
    """The (N, d) `embeddings` as unit vectors, less their mean, and scaled to length 1 again."""
    store = unit_view(embeddings)
    mean = store.rows(even_sample(len(store))).mean(0)

    def centred(rows: Tensor) -> Tensor:
        unit = _scale_in_place(rows, 1)
        is_readable = unit.norm(dim=1, keepdim=True) > 0
        return _scale_in_place(unit.sub_(mean), length=is_readable)

    store.view_through(centred)
    return store


def whiten_view(embeddings: EmbeddingStore, rng: np.random.Generator) -> None:
    """From now on, `embeddings` are read as unit vectors with about the same variance in every direction.

    A young network spends most of its variance on pose and light.
    """
    _, sample = embeddings.sample(_WHITENING_SAMPLE, rng)
    sample = sample.double()
    mean = sample.mean(0)
    covariance = (sample - mean).T @ (sample - mean) / len(sample)
    variances, axes = torch.linalg.eigh(covariance)
    scales = (variances + _RIDGE * variances.mean() + 1e-9).rsqrt()
    # Symmetric, so that it does not depend on the axes' signs.
    matrix = from_main(((axes * scales) @ axes.T).float())

    def whitened(rows: Tensor) -> Tensor:
        is_readable = rows.any(1, keepdim=True)
        return F.normalize((rows - mean.float()) @ matrix) * is_readable

    embeddings.view_through(whitened)


def _scale_in_place(rows: Tensor, length: Tensor | int) -> Tensor:
    return rows.mul_(length / rows.norm(dim=1, keepdim=True).clamp(min=1e-12))
