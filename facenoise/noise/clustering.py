"""k-means into a few clusters."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits
from torch import Tensor

from facenoise.distributed import all_sum, from_main
from facenoise.embedding.store import EmbeddingStore

_FITTED_ON = 20_000  # A few centres are well fixed by a sample of this size.


def cluster(embeddings: EmbeddingStore, count: int, rng: np.random.Generator) -> Tensor:
    """Clusters the embeddings with k-means, fitted on a sample of them.

    Args:
        embeddings: N rows, from `run.scan`.
        count: k. It is meant to be small.
        rng: `run.rng`. Nothing is drawn for one cluster.

    Returns:
        (N,) each row's cluster, from 0 to k − 1. Some clusters may be empty.
    """
    clusters = torch.zeros(len(embeddings), dtype=torch.long, device=embeddings.device)
    if count == 1:
        return clusters
    centres = _fit_centres(embeddings, count, rng)
    for ids, rows in embeddings.own_chunks():
        clusters[ids] = torch.cdist(rows, centres).argmin(1)
    return all_sum(clusters)


def _fit_centres(embeddings: EmbeddingStore, count: int, rng: np.random.Generator) -> Tensor:
    _, sample = embeddings.sample(_FITTED_ON, rng)
    model = KMeans(min(count, len(sample)), n_init=1, random_state=int(rng.integers(2**31)))
    # Threads would add partial sums in no fixed order, and a resumed run must find the same clusters.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(sample.cpu().numpy())
    centres = torch.from_numpy(model.cluster_centers_).to(embeddings.device)
    from_main(centres)  # Another kind of CPU may round differently.
    return centres
