"""Computes local outlier factors within each class."""

import math

import torch
from torch import Tensor

from facenoise.distributed import all_sum
from facenoise.embedding.store import EmbeddingStore

_MAX_FACTOR = 1e3  # The factor is capped, because it is unbounded near duplicate images, whose distance is 0.
_MIN_DISTANCE = 1e-10
_MAX_CANDIDATES = 512  # A larger class draws its neighbours from a subsample, so that the cost stays linear.


def outlier_factors(embeddings: EmbeddingStore, labels: Tensor) -> Tensor:
    """Return each sample's local outlier factor (Breunig et al. 2000) in its class, with half the class as neighbours.

    Args:
        embeddings: N embeddings from a `run.scan` of all samples.
        labels: (N,) the given labels.

    Returns:
        (N,) the factors. A typical sample has 1, and a more isolated sample has a higher value. Every sample in a class
            of one or two images gets 1.
    """
    factors = torch.zeros(len(labels), device=labels.device)
    for ids, rows in embeddings.own_groups(labels):
        factors[ids] = _factors_in_class(rows).to(factors) if len(ids) > 2 else 1.0
    return all_sum(factors)


def _factors_in_class(rows: Tensor) -> Tensor:
    """Return the (n,) local outlier factors of one class's (n, d) embeddings."""
    stride = math.ceil(len(rows) / _MAX_CANDIDATES)
    candidates = rows[::stride]
    distances = torch.cdist(rows, candidates)
    distances[::stride].fill_diagonal_(torch.inf)  # A sample is not its own neighbour.
    to_neighbours, neighbours = distances.topk(len(candidates) // 2, largest=False, sorted=False)

    # A neighbour is never counted as nearer than the radius of its own neighbourhood.
    radii = to_neighbours[::stride].amax(1)
    densities = 1 / (torch.maximum(to_neighbours, radii[neighbours]).mean(1) + _MIN_DISTANCE)
    return (densities[::stride][neighbours].mean(1) / densities).clamp(max=_MAX_FACTOR)
