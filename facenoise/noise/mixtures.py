"""Splitting per-sample losses with a Gaussian mixture."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits
from torch import Tensor

from facenoise.progress import log

_FITTED_ON, _CHUNK = 50_000, 1 << 18


def split_losses(
    losses: Tensor, components: int, group_of: Callable[[np.ndarray], np.ndarray], groups: int, rng: np.random.Generator
) -> Tensor:
    """(N, groups) posteriors. Losses are scaled to [0, 1], and `group_of` sorts the components by their means.

    Losses that are all alike say nothing, so every sample goes to the first group.
    """
    values, spread = losses.double().cpu().numpy(), float(losses.max() - losses.min())
    if not spread > 1e-7:
        log.warning("Every sample has the same loss, so this epoch believes every label.")
        return torch.eye(groups, device=losses.device)[0].repeat(len(losses), 1)
    values = (values[:, None] - values.min()) / spread
    sample = values[rng.permutation(len(values))[:_FITTED_ON]]
    count, seed = min(components, len(np.unique(sample))), int(rng.integers(2**31))
    mixture = GaussianMixture(
        count, covariance_type="spherical", max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=seed
    )
    # Threads would add partial sums in no fixed order, and a resumed run must find the same split.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        member = np.eye(groups)[group_of(mixture.fit(sample).means_[:, 0]).astype(int)]
        parts = [mixture.predict_proba(values[at : at + _CHUNK]) @ member for at in range(0, len(values), _CHUNK)]
    return torch.from_numpy(np.concatenate(parts)).to(losses.device, torch.float)


def scale_by_class(losses: Tensor, labels: Tensor) -> Tensor:
    """Each loss's rank within its class, from 0 to 1.

    A weak network's losses differ more between classes than between kinds of noise, so any split of the losses
    themselves starves its hard classes.
    """
    order, sizes = losses.argsort(stable=True), labels.bincount()
    ranks = order[labels[order].argsort(stable=True)].argsort() - (sizes.cumsum(0) - sizes)[labels]
    return ranks / (sizes[labels] - 1).clamp(min=1)


def low_posterior(losses: Tensor, rng: np.random.Generator) -> Tensor:
    """(N,) the posterior of the lower of two components."""
    return split_losses(losses, 2, lambda means: means > means.min(), 2, rng)[:, 0]
