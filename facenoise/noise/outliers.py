"""Computes local outlier factors within each class."""

import warnings

import numpy as np
import torch
from sklearn.neighbors import LocalOutlierFactor
from torch import Tensor

from facenoise.distributed import all_sum
from facenoise.embedding.store import EmbeddingStore

_MAX_FACTOR = 1e3  # The factor is capped, because it is unbounded near duplicate images, whose distance is 0.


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
        if len(ids) <= 2:
            factors[ids] = 1.0
            continue
        detector = LocalOutlierFactor(len(ids) // 2, metric="precomputed")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # scikit-learn warns of duplicates.
            detector.fit(torch.cdist(rows, rows).cpu().numpy())
        capped = np.minimum(-detector.negative_outlier_factor_, _MAX_FACTOR)
        factors[ids] = torch.from_numpy(capped).to(factors)
    return all_sum(factors)
