"""k-means into a few clusters."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits
from torch import Tensor

from facenoise.distributed import all_sum, from_main
from facenoise.noise.store import EmbeddingStore

_FITTED_ON = 20_000  # A few centres are well fixed by a sample of this size.


def cluster(features: EmbeddingStore, count: int, rng: np.random.Generator) -> Tensor:
    """(N,) the cluster of each row. Some clusters may be empty."""
    assigned = torch.zeros(len(features), dtype=torch.long, device=features.device)
    if count == 1:
        return assigned
    sample = features.sample(_FITTED_ON, rng)[1].cpu().numpy()
    model = KMeans(min(count, len(sample)), n_init=1, random_state=int(rng.integers(2**31)))
    # Threads would add partial sums in no fixed order, and a resumed run must find the same clusters.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        centres = torch.from_numpy(model.fit(sample).cluster_centers_).to(features.device)
    from_main(centres)  # Another kind of CPU may round differently.
    for ids, rows in features.own_chunks():
        assigned[ids] = torch.cdist(rows, centres).argmin(1)
    return all_sum(assigned)
