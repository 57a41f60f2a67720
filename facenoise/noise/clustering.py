"""Groups embeddings into a few clusters with k-means."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits
from torch import Tensor

from facenoise.distributed import all_sum, from_main
from facenoise.embedding.store import EmbeddingStore

_FITTED_ON = 20_000  # The size of the sample that k-means is fitted on. It is ample for a few centres.


def cluster(embeddings: EmbeddingStore, count: int, rng: np.random.Generator) -> Tensor:
    """Cluster the embeddings with k-means, which is fitted on a random sample of them.

    Args:
        embeddings: N embeddings from `run.scan`.
        count: The number of clusters, k. It should be small.
        rng: The run's generator, `run.rng`. It is not used if k is 1.

    Returns:
        (N,) the cluster of each embedding, from 0 to k − 1. Some clusters may be empty.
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
    # Several threads would add partial sums in a varying order, but a resumed run must find the same clusters.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(sample.cpu().numpy())
    centres = torch.from_numpy(model.cluster_centers_).to(embeddings.device)
    from_main(centres)  # All ranks use rank 0's centres, because another CPU may round differently.
    return centres
